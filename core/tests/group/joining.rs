//! Every rank calls every other's listener, among strangers.

use std::cell::Cell;
use std::collections::VecDeque;

use fastrand::Rng;
use putlane_core::base::fifo::Fifo;
use putlane_core::base::time::{Duration, Instant};
use putlane_core::group::join::{JoinOutcome, Roster, RosterEntry};
use putlane_core::group::{Contact, MemberInfo};
use putlane_core::link::admission::{Caller, Heard, PendingCallers};
use putlane_core::link::control::{Label, ListenHandle, Secret};

/// With as many ranks as a group can have, this is as many silent strangers as may be pending.
const STRANGERS: usize = 63;
const LONGEST_SILENCE_MILLIS: u64 = 3;

struct Call<'a> {
    rank: usize,
    says: Heard,
    speaks_at: Instant,
    clock: &'a Cell<Instant>,
}

impl Caller for Call<'_> {
    fn hear(&mut self) -> Heard {
        if self.clock.get() >= self.speaks_at { self.says } else { Heard::Nothing }
    }
}

struct Queue<T>(VecDeque<T>);

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Fifo<T> for Queue<T> {
    fn push(&mut self, item: T) -> Result<(), T> {
        self.0.push_back(item);
        Ok(())
    }

    fn pop(&mut self) -> Option<T> {
        self.0.pop_front()
    }

    fn get(&self, index: usize) -> Option<&T> {
        self.0.get(index)
    }

    fn count(&self) -> usize {
        self.0.len()
    }
}

/// Returns the time at which all have joined.
pub fn join(rng: &mut Rng, ranks: usize, start: Instant) -> Instant {
    let secret_of = |rank: usize| {
        let listen_handle = ListenHandle {
            secret: Secret(rng.u128(..).to_le_bytes()),
            local: Some(3),
            remote: [None; 3],
            encrypts: false,
        };
        let gathered = MemberInfo { rank, ranks, contact: Some(Contact { id: 0, listen_handle }) }.encode();
        MemberInfo::decode(&gathered, rank, ranks).unwrap().contact.unwrap().listen_handle.secret
    };
    let labels: Vec<Label> = (0..ranks).map(secret_of).map(|secret| Label(secret.0)).collect();
    let mut rosters: Vec<_> =
        (0..ranks).map(|rank| Roster::new(rank, vec![RosterEntry::default(); ranks])).collect();
    let clock = &Cell::new(start);
    let mut queues: Vec<PendingCallers<Call, Queue<Call>>> =
        (0..ranks).map(|_| PendingCallers::default()).collect();
    for (rank, pending) in queues.iter_mut().enumerate() {
        pending.expect(ranks);
        let members = rosters[rank].others().map(|caller| (caller, Heard::Request(labels[rank])));
        let guess = Heard::Request(labels[(rank + 1) % ranks]);
        let strangers = [Heard::Nothing, Heard::Junk, guess].into_iter().cycle().take(STRANGERS);
        let mut callers: Vec<_> = members.chain(strangers.map(|says| (usize::MAX, says))).collect();
        rng.shuffle(&mut callers);
        for (rank, says) in callers {
            let speaks_at = start + Duration::from_millis(rng.u64(1..=LONGEST_SILENCE_MILLIS));
            pending
                .enter(Call { rank, says, speaks_at, clock }, &mut |_, _| panic!("none has spoken yet"))
                .unwrap();
        }
    }
    for _ in 0..LONGEST_SILENCE_MILLIS {
        assert_eq!(rosters[0].outcome(clock.get()), JoinOutcome::Pending);
        clock.set(clock.get() + Duration::from_millis(1));
        for (rank, pending) in queues.iter_mut().enumerate() {
            let admit = &mut |label, call: Call| {
                if label == labels[rank] {
                    let caller = rosters[rank].called_by(call.rank as u64).unwrap();
                    rosters[caller].reached(rank);
                }
            };
            pending.listen(admit).unwrap();
        }
    }
    assert!(rosters.iter().all(|roster| roster.outcome(clock.get()) == JoinOutcome::Joined));
    clock.get()
}

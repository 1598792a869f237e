//! How the ranks of a communicator agree, in each call, whether our kernels run it.
//!
//! Each rank has a row of slots in memory that all ranks of its machine share, and is the only one to write there. A
//! rank that cannot take part, as with host buffers, abstains with one store and waits for nobody. One that can says so
//! and waits for the others. Until it has seen that all are ready it may still withdraw, so no rank depends on another's
//! coming. After that it commits, and the call is taken once all have.
//!
//! A rank may go on to its next vote before the others have seen how this one ended, so it also shows the latest call that
//! it has taken. It must not free its slot until they have.

use heapless::Vec;

use crate::base::codec::digest;
use crate::base::sync::AtomicU64;
use crate::base::sync::Ordering::{Acquire, Relaxed, Release};
use crate::collective::MAX_RANKS;

/// What a rank says of its latest call. The call's number is in the bits above.
const OUT: u64 = 0;
const READY: u64 = 1;
const COMMITTED: u64 = 2;
const STANCES: u64 = 4;

/// Stands for a communicator on all its ranks, and for no other that any of them ever has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CommId(u64);

impl CommId {
    pub const WORLD: Self = Self(2);
    pub const SELF: Self = Self(3);
    /// In a slot that is free, and in one that is being opened.
    const NONE: u64 = 0;
    const OPENING: u64 = 1;

    /// That of the communicator which is made from this one after so many others of the same `kind`. The ranks must count
    /// those alike. Communicators that share no rank may get the same.
    pub fn child(self, kind: u64, elders: u64) -> Self {
        Self(digest(self.0, [kind, elders].map(u64::to_le_bytes).as_flattened()) | Self::WORLD.0)
    }
}

/// What one rank says on one communicator. It starts as zeroes.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Slot {
    comm: AtomicU64,
    said: AtomicU64,
    /// Stands for the call that it is ready for.
    terms: AtomicU64,
    taken: AtomicU64,
}

impl Slot {
    /// Says that this rank takes no part in its next call.
    #[inline(always)]
    pub fn abstain(&self) {
        self.said.store(self.next_call() + OUT, Release);
    }

    #[inline(always)]
    fn next_call(&self) -> u64 {
        (self.said.load(Relaxed) / STANCES + 1) * STANCES
    }

    /// What it says on a communicator, or `None` if it does not serve that.
    fn read(&self, id: CommId) -> Option<[u64; 3]> {
        let read = [&self.said, &self.terms, &self.taken].map(|word| word.load(Acquire));
        (self.comm.load(Acquire) == id.0).then_some(read)
    }
}

/// One rank's side of the votes on a communicator. Dropping it frees its slot.
pub struct Ballot<'a> {
    id: CommId,
    own: &'a Slot,
    /// Each peer's row, and its slot once that has been found.
    peers: Vec<(&'a [Slot], Option<&'a Slot>), MAX_RANKS>,
    /// The latest call for which we have given up waiting.
    given_up: u64,
}

impl<'a> Ballot<'a> {
    /// Takes a slot of our own row, and returns its index too. `None` if there is none, or there are too many peers.
    pub fn open(
        id: CommId,
        row: &'a [Slot],
        peers: impl Iterator<Item = &'a [Slot]>,
    ) -> Option<(usize, Self)> {
        let mut rows = Vec::new();
        peers.map(|row| (row, None)).try_for_each(|peer| rows.push(peer)).ok()?;
        let takes =
            |slot: &Slot| slot.comm.compare_exchange(CommId::NONE, CommId::OPENING, Acquire, Relaxed).is_ok();
        let index = row.iter().position(takes)?;
        row[index].said.store(0, Release);
        row[index].taken.store(0, Release);
        row[index].comm.store(id.0, Release);
        Some((index, Self { id, own: &row[index], peers: rows, given_up: 0 }))
    }

    pub fn abstain(&self) {
        self.own.abstain();
    }

    /// Says that this rank is ready for its next call. [`Self::poll`] must follow until it decides.
    pub fn offer(&self, terms: u64) {
        self.own.terms.store(terms, Release);
        self.own.said.store(self.own.next_call() + READY, Release);
    }

    /// Whether the call is taken, once that is certain. All ranks get the same answer.
    ///
    /// If `is_late`, this rank withdraws unless all have come.
    pub fn poll(&mut self, is_late: bool) -> Option<bool> {
        let (own, id) = (self.own.said.load(Relaxed), self.id);
        let (call, terms) = (own - own % STANCES, self.own.terms.load(Relaxed));
        let mut least = COMMITTED;
        for (row, found) in &mut self.peers {
            *found = found.or_else(|| row.iter().find(|slot| slot.comm.load(Acquire) == id.0));
            let stance = match found.map_or(Some([0; 3]), |slot| slot.read(id)) {
                Some([.., taken]) if taken == call => Some(COMMITTED),
                // One that has not even reached the call that we gave up on may never come. Its calls may pass us by.
                Some([said, ..]) if said < call => (said >= self.given_up).then_some(OUT),
                Some([said, theirs, _]) => {
                    Some(said - call).filter(|stance| [READY, COMMITTED].contains(stance) && theirs == terms)
                }
                None => None,
            };
            let Some(stance) = stance else { return self.withdraw(call) };
            least = least.min(stance);
        }
        match least {
            OUT if is_late => {
                self.given_up = call;
                self.withdraw(call)
            }
            OUT => None,
            _ => {
                self.own.said.store(call + COMMITTED, Release);
                (least == COMMITTED).then_some(true).inspect(|_| self.own.taken.store(call, Release))
            }
        }
    }

    fn withdraw(&self, call: u64) -> Option<bool> {
        self.own.said.store(call + OUT, Release);
        Some(false)
    }
}

impl Drop for Ballot<'_> {
    fn drop(&mut self) {
        self.own.comm.store(CommId::NONE, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(ranks: usize) -> std::vec::Vec<[Slot; 2]> {
        (0..ranks).map(|_| Default::default()).collect()
    }

    fn open(rows: &[[Slot; 2]], rank: usize, id: CommId) -> Option<Ballot<'_>> {
        let peers = rows.iter().enumerate().filter(|&(peer, _)| peer != rank).map(|(_, row)| &row[..]);
        Ballot::open(id, &rows[rank], peers).map(|(_, ballot)| ballot)
    }

    /// Ranks step in a seeded order, open their slots late, abstain, differ and lose patience.
    #[test]
    fn all_ranks_decide_alike_and_take_every_call_that_all_wait_for() {
        const CALLS: usize = 30;
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (ranks, is_patient) = (random.usize(2..=4), seed % 2 == 0);
            let (rows, mut draw) = (rows(ranks), |_| [0, 2].get(random.usize(..20)).copied().unwrap_or(1));
            // 0 abstains, and any other number is the terms.
            let terms = std::vec::Vec::from_iter((0..CALLS * ranks).map(&mut draw));
            let mut ballots = std::vec::Vec::from_iter((0..ranks).map(|_| (None, false)));
            let mut decided = vec![std::vec::Vec::new(); ranks];
            while decided.iter().any(|calls| calls.len() < CALLS) {
                let rank = random.usize(..ranks);
                let (call, (ballot, is_waiting)) = (decided[rank].len(), &mut ballots[rank]);
                if call == CALLS {
                    continue;
                }
                let ballot = ballot.get_or_insert_with(|| open(&rows, rank, CommId::WORLD).unwrap());
                let decision = match terms[call * ranks + rank] {
                    _ if *is_waiting => ballot.poll(!is_patient && random.u8(..) < 30),
                    0 => Some(()).map(|()| ballot.abstain()).map(|()| false),
                    terms => Some(()).map(|()| ballot.offer(terms)).and(None),
                };
                *is_waiting = decision.is_none();
                decided[rank].extend(decision);
            }
            assert!(decided.iter().all(|calls| *calls == decided[0]), "seed {seed}");
            for (terms, &is_taken) in terms.chunks(ranks).zip(&decided[0]) {
                let is_wanted = terms.iter().all(|&other| other == terms[0] && other != 0);
                assert!(is_taken == is_wanted || !is_patient && !is_taken, "seed {seed}");
            }
        }
    }

    #[test]
    fn a_rank_whose_calls_pass_us_by_is_waited_for_once() {
        let rows = rows(2);
        let mut ballot = open(&rows, 0, CommId::WORLD).unwrap();
        ballot.offer(1);
        assert_eq!([ballot.poll(false), ballot.poll(true)], [None, Some(false)]);
        ballot.offer(1);
        assert_eq!(ballot.poll(false), Some(false));
        let late = open(&rows, 1, CommId::WORLD).unwrap();
        (0..2).for_each(|_| late.abstain());
        ballot.offer(1);
        assert_eq!(ballot.poll(false), None);
    }

    #[test]
    fn a_slot_that_serves_another_communicator_now_says_nothing_of_ours() {
        let (rows, [first, second]) = (rows(2), [0, 1].map(|elders| CommId::WORLD.child(0, elders)));
        let (mut ours, theirs) = (open(&rows, 0, first).unwrap(), open(&rows, 1, first));
        ours.offer(1);
        assert_eq!(ours.poll(false), None);
        drop(theirs);
        let others = [second, CommId::WORLD].map(|id| open(&rows, 1, id).unwrap());
        others[0].offer(1);
        assert_eq!(ours.poll(false), Some(false));
        assert!(open(&rows, 1, first).is_none(), "the row is full");
    }
}

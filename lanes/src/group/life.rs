//! Joining a group, and leaving it.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::Duration;

use putlane_core::control::Invitation;
use putlane_core::group::{MAX_RANKS, MemberInfo};
use putlane_platform::os::poller::Poller;
use putlane_platform::os::random;
use putlane_platform::{Error, ErrorKind, Result};

use super::doorbell::Doorbell;
use super::member::{Group, RankInfo};
use super::peer::Peer;
use super::state::State;
use crate::join::{Joining, Pair};
use crate::lane::LOCAL;
use crate::runtime::Runtime;
use crate::wait::Waiter;

/// How long a member that leaves waits for its last puts, and then for members that do not read its farewell.
const LEAVING_LIMIT: Duration = Duration::from_secs(1);

/// What a member needs before it can tell the others about itself.
struct Started {
    id: u64,
    poller: Poller,
    joining: Joining,
    runtime: Arc<Runtime>,
}

impl Started {
    fn new(runtime: Arc<Runtime>, rank: usize, ranks: usize) -> Result<Self> {
        let mut joining = Joining::new(&runtime, rank)?;
        joining.expect(ranks);
        Ok(Self { id: u64::from_ne_bytes(random()?), poller: Poller::new()?, joining, runtime })
    }
}

impl Group {
    /// Joins the other members. `allgather` is called once, with this member's bytes and room for everyone's, even
    /// if this member cannot start, so that all fail together.
    pub fn join(
        runtime: Result<Arc<Runtime>>,
        rank: usize,
        ranks: usize,
        timeout: Duration,
        allgather: impl FnOnce(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<Arc<Self>> {
        if rank >= ranks || ranks > MAX_RANKS {
            return Err(Error::argument(format_args!(
                "there is no rank {rank} of {ranks}; a group has 1 to {MAX_RANKS}"
            )));
        }
        let started = runtime.and_then(|runtime| Started::new(runtime, rank, ranks));
        let mut ours = MemberInfo { rank: rank as u64, ranks: ranks as u64, id: 0, invitation: None };
        if let Ok(started) = &started {
            (ours.id, ours.invitation) = (started.id, Some(started.joining.invitation()));
        }
        let mut all = vec![0; ranks * MemberInfo::BYTES];
        allgather(&ours.encode(), &mut all)?;
        let Started { poller, joining, runtime, .. } = started?;
        let (ids, invitations) = read_members(&all, ranks)?;
        let pairs = connect(joining, &invitations, timeout)?;
        let group = Arc::new(Self::new(runtime, rank, &ids, pairs, poller, timeout)?);
        // Without the barrier, a member that left at once would look dead to one that is still connecting.
        if let Err(error) = group.start_thread().and_then(|()| group.barrier()) {
            let error = group.fail(error);
            group.stop_thread();
            return Err(error);
        }
        Ok(group)
    }

    fn new(
        runtime: Arc<Runtime>,
        rank: usize,
        ids: &[u64],
        pairs: Vec<Pair>,
        poller: Poller,
        timeout: Duration,
    ) -> Result<Self> {
        let own_doorbell = Doorbell::Own(Arc::default());
        let mut ranks: Vec<_> =
            ids.iter().map(|&id| RankInfo { id, control: LOCAL.0, doorbell: None }).collect();
        ranks[rank].doorbell = Some(own_doorbell.clone());
        let mut peers: Vec<Option<Peer>> = ids.iter().map(|_| None).collect();
        let (fabrics, mut doorbells) = (Pair::fabrics(&pairs), vec![own_doorbell.clone()]);
        for pair in pairs {
            let other = pair.rank;
            ranks[other].control = pair.sending.0.lane();
            ranks[other].doorbell = pair.sending.0.shared_segment().map(Doorbell::Shared);
            doorbells.extend(pair.receiving.0.shared_segment().map(Doorbell::Shared));
            peers[other] = Some(Peer::new(pair, &poller)?);
        }
        Ok(Self {
            rank,
            ranks,
            timeout,
            state: Mutex::new(State::new(rank, peers, own_doorbell)),
            moved: Condvar::new(),
            has_failed: AtomicBool::new(false),
            poller,
            doorbells,
            fabrics,
            gpu: OnceLock::new(),
            collective: Mutex::new(0),
            jobs: Mutex::default(),
            thread: Mutex::new(None),
            stops: AtomicBool::new(false),
            runtime,
        })
    }

    /// Leaves the group without the others' help. They carry on, unless our last puts cannot land.
    pub fn leave(&self) {
        if matches!(self.flush(LEAVING_LIMIT), Ok(true)) {
            self.stop_thread();
            self.say_farewell();
        }
        self.desert();
    }

    /// Leaves the group and ends it for the others.
    pub fn desert(&self) {
        self.fail(Error::new(
            ErrorKind::Usage,
            format_args!("rank {} destroyed the group while it was in use", self.rank),
        ));
        self.stop_thread();
        self.settle_gpu();
    }

    /// Waits until each farewell has left, along with all that is queued before it. Closing would drop them, and the
    /// others would take us for dead.
    fn say_farewell(&self) {
        let State { protocol, links, .. } = &mut *self.state();
        let (mut waiter, mut fewest) = (Waiter::new(LEAVING_LIMIT), usize::MAX);
        if protocol.say_farewell(links).is_err() {
            return;
        }
        // Nothing more may land, since the farewell has counted it. So the lock is kept and no progress is made.
        while let waiting @ 1.. =
            links.peers.iter().flatten().map(|peer| peer.pair.receiving.0.send_queued()).sum()
        {
            if waiting < fewest {
                (waiter, fewest) = (Waiter::new(LEAVING_LIMIT), waiting);
            }
            if !waiter.pause() {
                break;
            }
        }
    }
}

/// Each member's id and invitation, by rank.
fn read_members(all: &[u8], ranks: usize) -> Result<(Vec<u64>, Vec<Invitation>)> {
    let read = |(rank, bytes)| {
        let unreadable = |error| Error::new(ErrorKind::Usage, format_args!("rank {rank}: {error}"));
        let info = MemberInfo::decode(bytes, rank, ranks).map_err(unreadable)?;
        let unable = || Error::new(ErrorKind::Remote, format_args!("rank {rank} could not start"));
        Ok((info.id, info.invitation.ok_or_else(unable)?))
    };
    all.chunks(MemberInfo::BYTES).enumerate().map(read).collect()
}

fn connect(mut joining: Joining, invitations: &[Invitation], timeout: Duration) -> Result<Vec<Pair>> {
    let mut waiter = Waiter::new(timeout);
    joining.dial(invitations)?;
    loop {
        if let Some(pairs) = joining.poll()? {
            return Ok(pairs);
        }
        if !waiter.pause() {
            return Err(Error::new(
                ErrorKind::Remote,
                format_args!("not every rank connected within {timeout:?}"),
            ));
        }
    }
}

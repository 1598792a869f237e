//! Joining a group, and leaving it.

use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::Duration;

use putlane_core::base::lanes::LaneId;
use putlane_core::group::{Contact, MAX_RANKS, MemberInfo};
use putlane_platform::os::poller::Poller;
use putlane_platform::os::random;
use putlane_platform::{Error, ErrorKind, Result, cuda};

use super::doorbell::Doorbell;
use super::member::{Group, Mode, RankInfo};
use super::peer::Peer;
use super::state::State;
use crate::connection::Runtime;
use crate::connection::{Connector, Listener};
use crate::join::{Joining, Pair};
use crate::runtime::stats::Tally;
use putlane_platform::os::wait::Waiter;

/// How long a member that leaves waits for its last puts, and then for members that do not read its farewell.
pub(super) const LEAVING_LIMIT: Duration = Duration::from_secs(1);

/// One that is about to become a member. It can be reached, but need not know its rank yet.
pub struct Candidate {
    id: u64,
    poller: Poller,
    joining: Joining,
    runtime: Arc<Runtime>,
}

impl Candidate {
    /// Starts to listen for the members of a group of any size.
    pub fn new(runtime: Arc<Runtime>) -> Result<Self> {
        Self::among(runtime, MAX_RANKS)
    }

    fn among(runtime: Arc<Runtime>, ranks: usize) -> Result<Self> {
        let mut joining = Joining::new(&runtime, 0)?;
        joining.expect(ranks);
        Ok(Self { id: u64::from_ne_bytes(random()?), poller: Poller::new()?, joining, runtime })
    }

    /// What the others need to know of it.
    pub fn contact(&self) -> Contact {
        Contact { id: self.id, invitation: self.joining.invitation() }
    }

    /// Connects to all others, whose contacts are in the order of their ranks. It gives up once `is_cancelled`.
    pub(super) fn join(
        self,
        (rank, contacts): (usize, &[Contact]),
        mode: Mode,
        timeout: Duration,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<Arc<Group>> {
        let Self { poller, mut joining, runtime, .. } = self;
        joining.set_rank(rank);
        joining.dial(&Vec::from_iter(contacts.iter().map(|contact| contact.invitation)))?;
        let mut pairs = connect(timeout, || {
            if is_cancelled() {
                Err(Error::new(ErrorKind::Remote, "joining was aborted"))
            } else {
                joining.poll()
            }
        })?;
        drop(joining);
        if mode == Mode::Queues {
            pairs.push(connect_to_self(&runtime, rank, timeout)?);
        }
        let group = Arc::new(Group::new(runtime, (rank, contacts), mode, pairs, poller, timeout)?);
        // Without the barrier, a member that left at once would look dead to one that is still connecting.
        if let Err(error) = group.start_thread().and_then(|()| group.barrier()) {
            let error = group.fail(error);
            group.stop_thread();
            return Err(error);
        }
        Ok(group)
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
        check_rank(rank, ranks)?;
        let candidate = runtime.and_then(|runtime| Candidate::among(runtime, ranks));
        let mut ours = MemberInfo { rank: rank as u64, ranks: ranks as u64, id: 0, invitation: None };
        if let Ok(Contact { id, invitation }) = candidate.as_ref().map(Candidate::contact) {
            (ours.id, ours.invitation) = (id, Some(invitation));
        }
        let mut all = vec![0; ranks * MemberInfo::BYTES];
        allgather(&ours.encode(), &mut all)?;
        candidate?.join((rank, &read_members(&all, ranks)?), Mode::Calls, timeout, || false)
    }

    fn new(
        runtime: Arc<Runtime>,
        (rank, contacts): (usize, &[Contact]),
        mode: Mode,
        pairs: Vec<Pair>,
        poller: Poller,
        timeout: Duration,
    ) -> Result<Self> {
        let own_doorbell = Doorbell::Own(Arc::default());
        let mut ranks: Vec<_> = contacts
            .iter()
            .map(|&Contact { id, .. }| RankInfo { id, control: LaneId::Shm, doorbell: None })
            .collect();
        let mut peers: Vec<Option<Peer>> = contacts.iter().map(|_| None).collect();
        let (fabrics, mut doorbells) = (Pair::fabrics(&pairs), vec![own_doorbell.clone()]);
        for pair in pairs {
            let other = pair.rank;
            ranks[other].control = pair.sending.0.lane();
            ranks[other].doorbell = pair.sending.0.shared_segment().map(Doorbell::Shared);
            doorbells.extend(pair.receiving.0.shared_segment().map(Doorbell::Shared));
            peers[other] = Some(Peer::new(pair, &poller)?);
        }
        ranks[rank].doorbell = Some(own_doorbell.clone());
        let queued_ranks = if mode == Mode::Queues { ranks.len() } else { 0 };
        let tallies = (0..queued_ranks).map(|other| Tally::between(&runtime.stats, rank, other)).collect();
        Ok(Self {
            rank,
            ranks,
            mode,
            timeout,
            state: Mutex::new(State::new(rank, peers, own_doorbell, tallies)),
            contenders: AtomicUsize::new(0),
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

    /// Makes sure that we can relay to ourselves. The first call is slow.
    pub(super) fn link_to_self(&self) -> Result<()> {
        if self.state().links.peers[self.rank].is_some() {
            return Ok(());
        }
        let pair = connect_to_self(&self.runtime, self.rank, self.timeout)?;
        let mut state = self.state();
        state.failure()?;
        if state.links.peers[self.rank].is_none() {
            state.links.peers[self.rank] = Some(Peer::new(pair, &self.poller)?);
        }
        Ok(())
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
        cuda::finish_unmaps();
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

pub(super) fn check_rank(rank: usize, ranks: usize) -> Result<()> {
    if rank < ranks && ranks <= MAX_RANKS {
        return Ok(());
    }
    Err(Error::argument(format_args!("there is no rank {rank} of {ranks}; a group has 1 to {MAX_RANKS}")))
}

fn read_members(all: &[u8], ranks: usize) -> Result<Vec<Contact>> {
    let read = |(rank, bytes)| {
        let unreadable = |error| Error::new(ErrorKind::Usage, format_args!("rank {rank}: {error}"));
        let info = MemberInfo::decode(bytes, rank, ranks).map_err(unreadable)?;
        let unable = || Error::new(ErrorKind::Remote, format_args!("rank {rank} could not start"));
        Ok(Contact { id: info.id, invitation: info.invitation.ok_or_else(unable)? })
    };
    all.chunks(MemberInfo::BYTES).enumerate().map(read).collect()
}

/// Polls until the connections have been made.
fn connect<T>(timeout: Duration, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let mut waiter = Waiter::new(timeout);
    loop {
        if let Some(connections) = poll()? {
            return Ok(connections);
        }
        if !waiter.pause() {
            return Err(Error::new(
                ErrorKind::Remote,
                format_args!("not every rank connected within {timeout:?}"),
            ));
        }
    }
}

/// One connection, whose two ends serve as a pair.
fn connect_to_self(runtime: &Arc<Runtime>, rank: usize, timeout: Duration) -> Result<Pair> {
    let mut listener = Listener::on_best_device(runtime)?;
    let mut connector = Connector::new(runtime, runtime.best_device, listener.invitation())?;
    let (mut sending, mut receiving) = (None, None);
    let (sending, receiving) = connect(timeout, || {
        if sending.is_none() {
            sending = connector.poll()?;
        }
        if receiving.is_none() {
            receiving = listener.accept()?;
        }
        Ok(if sending.is_some() && receiving.is_some() { sending.take().zip(receiving.take()) } else { None })
    })?;
    sending.name_ranks(rank, Some(rank));
    Ok(Pair { rank, sending, receiving })
}

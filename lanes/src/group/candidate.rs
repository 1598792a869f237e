//! The connections that a member makes before it starts.

use std::sync::Arc;
use std::time::Duration;

use putlane_core::group::{Contact, MAX_RANKS};
use putlane_platform::os::poller::Poller;
use putlane_platform::os::random;
use putlane_platform::os::wait::Waiter;
use putlane_platform::{Error, ErrorKind, Result};

use super::doorbell::Doorbell;
use crate::connection::{Connector, Listener, Runtime};
use crate::join::{Joining, Pair};

/// A process that is about to become a member. It can be reached, but need not know its rank yet.
pub struct Candidate {
    id: u64,
    poller: Poller,
    joining: Joining,
    runtime: Arc<Runtime>,
}

/// A candidate that has reached all the others.
pub struct Joined {
    pub rank: usize,
    /// By rank: what each member's exported handles call it.
    pub ids: Vec<u64>,
    pub pairs: Vec<Pair>,
    /// For signals that this process stores in its own memory.
    pub doorbell: Doorbell,
    pub timeout: Duration,
    pub poller: Poller,
    pub runtime: Arc<Runtime>,
}

impl Candidate {
    /// Starts to listen for the members of a group that has at most so many.
    pub fn new(runtime: Arc<Runtime>, ranks: usize) -> Result<Self> {
        let joining = Joining::new(&runtime, ranks)?;
        Ok(Self { id: u64::from_ne_bytes(random()?), poller: Poller::new()?, joining, runtime })
    }

    /// What the others need to know of it.
    pub fn contact(&self) -> Contact {
        Contact { id: self.id, listen_handle: self.joining.listen_handle() }
    }

    /// Connects to all others, whose contacts are in the order of their ranks. It gives up once `is_cancelled`.
    pub(super) fn join(
        self,
        rank: usize,
        contacts: &[Contact],
        timeout: Duration,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<Joined> {
        let Self { poller, mut joining, runtime, .. } = self;
        joining.dial(rank, &Vec::from_iter(contacts.iter().map(|contact| contact.listen_handle)))?;
        let aborted = || Error::new(ErrorKind::Remote, "joining was aborted");
        let pairs = connect(timeout, || if is_cancelled() { Err(aborted()) } else { joining.poll() })?;
        let ids = contacts.iter().map(|contact| contact.id).collect();
        Ok(Joined { rank, ids, pairs, doorbell: Doorbell::Own(Arc::default()), timeout, poller, runtime })
    }
}

/// It is an error if no group has this rank and this size.
pub fn check_rank(rank: usize, ranks: usize) -> Result<()> {
    if rank < ranks && ranks <= MAX_RANKS {
        return Ok(());
    }
    Err(Error::argument(format_args!("there is no rank {rank} of {ranks}; a group has 1 to {MAX_RANKS}")))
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

/// Makes a connection on which a member relays to itself. Its two ends serve as a pair.
pub fn connect_to_self(runtime: &Arc<Runtime>, rank: usize, timeout: Duration) -> Result<Pair> {
    let mut listener = Listener::on_best_device(runtime)?;
    let mut connector = Connector::new(runtime, runtime.best_device, listener.listen_handle())?;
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

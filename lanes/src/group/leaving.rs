//! The end of one member: its last puts, its farewell, and the closing of its links.

use std::time::Duration;

use putlane_platform::os::wait::Waiter;
use putlane_platform::{Error, ErrorKind, Result};

use super::member::Member;
use super::peer::{Links, PeerConnections};
use super::relay::Relay;
use super::state::Front;

/// How long a member that leaves waits for others that do not read.
pub const LEAVING_LIMIT: Duration = Duration::from_secs(1);
/// How long it waits for a network that loses its bytes, unless the group's own limit is shorter.
const NETWORK_LIMIT: Duration = Duration::from_secs(60);

/// Tells whether a wait of [`LEAVING_LIMIT`] is worth repeating.
struct NetworkWait {
    whole: Waiter,
    was_in_flight: bool,
}

impl NetworkWait {
    /// One more wait follows the network's recovery, for the others' answers.
    fn goes_on(&mut self, links: &Links) -> bool {
        let is_in_flight = links.peers.iter().flatten().any(|PeerConnections { pair, .. }| {
            pair.sending.has_bytes_in_flight() || pair.receiving.has_bytes_in_flight()
        });
        (std::mem::replace(&mut self.was_in_flight, is_in_flight) || is_in_flight)
            && !self.whole.left().is_zero()
    }
}

impl<F: Front> Member<F> {
    /// Tells the others that we leave in good order, so that they carry on, if the front can `flush` in time.
    pub(super) fn say_farewell_after(&self, flush: impl Fn(&mut Waiter) -> Result<bool>) {
        let mut network =
            NetworkWait { whole: Waiter::new(self.timeout.min(NETWORK_LIMIT)), was_in_flight: false };
        loop {
            match flush(&mut Waiter::new(LEAVING_LIMIT)) {
                Ok(true) => return self.say_farewell(&mut network),
                Ok(false) if network.goes_on(&self.state().relay.links) => {}
                _ => return,
            }
        }
    }

    /// Closes the links and ends the thread. That ends the group for the members that have had no farewell.
    pub(super) fn close(&self) {
        let reason = format_args!("rank {} destroyed the group while it was in use", self.rank);
        self.fail(Error::new(ErrorKind::Usage, reason));
        self.stop_thread();
    }

    /// It waits until each farewell has reached its member's machine. Closing before that could drop it, or overtake it on
    /// the other connection, and the member would take us for dead.
    fn say_farewell(&self, network: &mut NetworkWait) {
        self.stop_thread();
        let Relay { protocol, links, .. } = &mut self.state().relay;
        let (mut waiter, mut last_backlog) = (Waiter::new(LEAVING_LIMIT), u64::MAX);
        if protocol.say_farewell(links).is_err() {
            return;
        }
        // Nothing more may land, since the farewell has counted it. So the lock is kept and no progress is made.
        while let backlog @ 1.. = links.peers.iter().flatten().map(farewell_backlog).sum() {
            if backlog == last_backlog && waiter.pause() {
                continue;
            }
            if backlog == last_backlog && !network.goes_on(links) {
                break;
            }
            (waiter, last_backlog) = (Waiter::new(LEAVING_LIMIT), backlog);
        }
    }
}

/// The bytes that a member which is still there lacks of our farewell.
fn farewell_backlog(PeerConnections { pair, .. }: &PeerConnections) -> u64 {
    let backlog = pair.receiving.send_queued();
    // It may be leaving too, and its farewell is acknowledged at once only if it is read.
    while backlog > 0 && pair.sending.next_message().is_some() {}
    if pair.sending.is_over() { 0 } else { backlog }
}

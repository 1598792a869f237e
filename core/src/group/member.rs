//! What a group keeps for each member, and what it needs from the connections to it.

use heapless::Deque;

use super::message::GroupMessage;
use super::rma::{Need, RelayRx, RelayTx};
use super::vote::Vote;
use crate::Error;
use crate::memory::region::RegionKey;

/// No member can be more than one step of a collective call ahead of another.
const VOTES_AHEAD: usize = 2;

/// Whether a link needs attention although nothing new will be announced on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settling {
    Settled,
    /// Messages have not reached the peer's machine yet.
    Sending,
    /// The peer seems to be gone, and its last data may still come.
    InGrace,
}

/// The connections to one other member.
pub trait MemberLink<E>: RelayRx<Error = E> + RelayTx<Error = E> {
    /// Sends a message, now or when there is room. A failure shows in [`Self::settle`].
    fn tell(&mut self, message: GroupMessage);
    /// The next message, if one has come.
    fn next_message(&mut self) -> Result<Option<GroupMessage>, E>;
    /// Sends the messages that wait. It is an error if the peer is lost for good.
    fn settle(&mut self) -> Result<Settling, E>;
    /// Exports one of our regions to the peer, if that region still exists.
    fn export(&mut self, region: RegionKey) -> Result<(), E>;
}

/// The links to all other members.
pub trait GroupNetwork {
    /// The links' errors, and the protocol's.
    type Error: From<Error>;
    type Link<'a>: MemberLink<Self::Error>
    where
        Self: 'a;

    /// The link to a member that has not left.
    fn link(&mut self, rank: usize) -> Result<Self::Link<'_>, Self::Error>;
    /// Closes the link to a member that has left.
    fn close(&mut self, rank: usize);
}

/// The state for one rank. `R` owns its [`PeerRelay`](super::rma::PeerRelay), which is touched only once puts are
/// relayed.
pub struct PeerState<R> {
    pub(super) relay: R,
    pub(super) has_relayed: bool,
    pub(super) need: Need,
    pub(super) settling: Settling,
    /// Whether messages from it may be waiting.
    pub(super) is_readable: bool,
    pub(super) has_left: bool,
    /// Its votes, which stay when it leaves.
    pub(super) votes: Deque<Vote, VOTES_AHEAD>,
    /// Our requests for imports and for draining, and its replies.
    pub(super) requests: u64,
    pub(super) replies: u64,
    /// The members that need attention form a list.
    pub(super) is_listed: bool,
    pub(super) next_listed: Option<u16>,
}

impl<R> PeerState<R> {
    pub fn new(relay: R) -> Self {
        Self {
            relay,
            has_relayed: false,
            need: Need::Never,
            settling: Settling::Settled,
            is_readable: false,
            has_left: false,
            votes: Deque::new(),
            requests: 0,
            replies: 0,
            is_listed: false,
            next_listed: None,
        }
    }
}

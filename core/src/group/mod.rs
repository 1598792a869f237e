//! The protocol of a group whose members put into each other's memory.
//!
//! Members first learn each other's [`MemberInfo`] and connect. From then on each runs a [`GroupProtocol`], which
//! exchanges [`GroupMessage`]s with the others: it votes on collective calls, answers imports, drives the relays that
//! are in use, and says farewell. Its work grows with the members that have something to say, not with the size of the
//! group.

pub mod join;
mod member;
mod message;
mod relaying;
pub mod rma;
mod state;
mod vote;

pub use member::{GroupNetwork, MemberLink, PeerState, Settling};
pub use message::{CONTACT, Contact, GroupMessage, MEMBER_INFO, MESSAGE, MemberInfo};
pub use state::{GroupProgress, GroupProtocol, LinkFault, MAX_RANKS};
pub use vote::{CollectiveOp, Disagreement, Vote, WindowPart, agree};

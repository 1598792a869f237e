//! Groups whose members put into each other's memory.
//!
//! Where the origin can map the target's memory, a put is a copy. Otherwise the put is relayed over the group's
//! connections, and the target's progress thread lands it, unless one of the target's own calls is waiting and does
//! that sooner. The first failure ends the group, for the other members too.
//!
//! The files of this folder are what every member has: it joins, votes, registers windows and relays. Two fronts are
//! built on that. [`blocking`] is the engine of `putlane-api`, and [`queued`] that of NCCL's RMA plugin.

pub mod blocking;
mod bounce;
mod candidate;
mod doorbell;
mod leaving;
mod local;
mod member;
mod member_memory;
mod peer;
mod progress;
pub mod queued;
mod relay;
mod state;
mod windows;

pub use candidate::Candidate;

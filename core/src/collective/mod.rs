//! Collectives as kernels: what a call is, how it is run, and where its packets lie.
//!
//! Every choice here is a function of what all ranks share, so that their kernels match. The protocol between those is
//! in [`putlane_kernels::collective`].

mod call;
mod layout;
mod plan;

pub use call::{Call, Collective, element_numbered, operation_numbered};
pub use layout::{Layout, MailboxSet};
pub use plan::{Launch, MAX_BLOCKS, Team, max_blocks};
pub use putlane_kernels::collective::{Element, MAX_RANKS, Operation, Reduction, Seat};

//! putlane's protocols, formats and decisions, free of allocation and system calls.
//!
//! Everything here is a state machine or a parser that is handed its storage, the time and its view of the world.
//! Each module imports only from those before it:
//!
//! - [`base`] has what all others are made of: tables, the time, the envelope of every format, and the lanes' names.
//! - [`compress`] shrinks floating-point numbers without loss.
//! - [`memory`] names registered memory, here and in a peer.
//! - [`link`] admits a peer, seals its sockets, says what the two tell each other outside the data path, and decides when it is lost.
//! - [`put`] has the two protocols that move a message: on rings, and on byte streams.
//! - [`group`] makes one-sided puts, gets and signals of those messages, among many members.
//! - [`gpu`] orders and tracks the work of a GPU.
//! - [`collective`] plans the kernels that run collectives over a group's window.
//! - [`nccl`], [`ucc`] and [`ompi`] are the decisions that each host's shim needs.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

pub mod base;
pub mod collective;
pub mod compress;
pub mod gpu;
pub mod group;
pub mod link;
pub mod memory;
pub mod nccl;
pub mod ompi;
pub mod put;
pub mod ucc;

pub use base::error::Error;

//! putlane's data protocols, formats and decisions, free of allocation and system calls.
//!
//! Everything here is a state machine or a parser that is handed its storage and its view of the world.
//! From the bottom up:
//!
//! - [`codec`] is the envelope and the fields of every format.
//! - [`table`], [`region`], [`handle`] and [`import_cache`] name memory, here and in a peer.
//! - [`channel`] carries small records through memory that the peer writes.
//! - [`put`] is the ready, put, acknowledge protocol on top of a channel.
//! - [`batch`] packs its records and staged pieces into messages between machines.
//! - [`exchange`] places the blocks of an all-to-all or an allgather.
//! - [`window`] makes one-sided puts and signals of that protocol's messages.
//! - [`events`] tracks asynchronous copies on CUDA streams.
//! - [`strided`] merges the small copies of a strided buffer.
//! - [`greeting`] holds what peers say to each other outside the data path.
//! - [`counted`], [`lane`], [`values`], [`nccl`], [`ucc`] and [`ompi`] are the decisions that the shims need.
//! - [`sync`] has the atomics, which loom replaces in its tests.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

pub mod batch;
pub mod channel;
pub mod codec;
pub mod counted;
mod error;
pub mod events;
pub mod exchange;
pub mod greeting;
pub mod handle;
pub mod import_cache;
pub mod lane;
pub mod nccl;
pub mod ompi;
pub mod put;
pub mod region;
pub mod strided;
pub mod sync;
pub mod table;
pub mod ucc;
pub mod values;
pub mod window;

pub use error::Error;

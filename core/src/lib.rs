//! putlane's data protocols, formats and decisions, free of allocation and system calls.
//!
//! Everything here is a state machine or a parser that is handed its storage, the time and its view of the world.
//! From the bottom up:
//!
//! - [`time`], [`table`], [`fifo`] and [`sync`] are the clock, the storage and the atomics that it is handed.
//! - [`codec`] is the envelope and the fields of every format.
//! - [`region`], [`export`] and [`import_cache`] name memory, here and in a peer.
//! - [`control`] holds what peers say outside the data path. `admission`, `liveness` and `silence` let a peer in and
//!   lose it.
//! - [`channel`] carries small records through memory that the peer writes.
//! - [`put`] is the ready, put, acknowledge protocol on top of a channel.
//! - [`packet`] packs its records and staged pieces into messages between machines.
//! - `rdma` stripes its puts over fused adapters, and reads a site's settings for them.
//! - `stream` is its form for TCP, where no side can write the other's memory.
//! - [`lanes`] names the lanes, `route` chooses among them, and `interfaces` among the networks.
//! - `join` connects every pair of a group.
//! - [`exchange`] places the blocks of an all-to-all or an allgather, and [`schedule`] orders them.
//! - [`rma`] makes one-sided puts, gets and signals of the put protocol's messages.
//! - [`group`] is the protocol of the members that make such puts, and `backoff` says how they wait.
//! - [`events`] tracks asynchronous copies on CUDA streams, and [`runs`] merges those of a strided buffer.
//! - `copy_orders` feeds the copy kernel, `gpu_pair` says which GPU may write which, and `ring_budget` bounds pinned memory.
//! - `sums` adds to words in GPU memory where no kernel of ours can run.
//! - [`counted`], [`values`], [`nccl`], [`ucc`] and [`ompi`] are the decisions that the shims need.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

pub mod admission;
pub mod backoff;
pub mod channel;
pub mod codec;
pub mod control;
pub mod copy_orders;
pub mod counted;
mod error;
pub mod events;
pub mod exchange;
pub mod export;
pub mod fifo;
pub mod gpu_pair;
pub mod group;
pub mod import_cache;
pub mod interfaces;
pub mod join;
pub mod lanes;
mod limits;
pub mod liveness;
pub mod nccl;
pub mod ompi;
pub mod packet;
pub mod put;
pub mod rdma;
pub mod region;
pub mod ring_budget;
pub mod rma;
pub mod route;
pub mod runs;
pub mod schedule;
pub mod silence;
pub mod stream;
pub mod sums;
pub mod sync;
pub mod table;
pub mod time;
pub mod ucc;
pub mod values;

pub use error::Error;

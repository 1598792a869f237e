//! NCCL's windows, its one-sided host calls and its device API, over a
//! [`QueuedGroup`](putlane_lanes::group::queued::QueuedGroup).
//!
//! What NCCL calls a coll is one such group. `device` says whether NCCL gets any, `setup` makes them and their windows,
//! and `operations` has the data path. `adapters` fits those to each version's signatures.

mod adapters;
mod device;
mod early_query;
mod objects;
mod operations;
mod setup;
mod tables;

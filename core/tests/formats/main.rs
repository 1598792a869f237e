//! Every format that leaves a process.

mod envelopes;
mod group;
mod pinned;

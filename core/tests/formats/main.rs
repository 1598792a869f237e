//! Every format that leaves a process.

mod envelopes;
mod pinned;

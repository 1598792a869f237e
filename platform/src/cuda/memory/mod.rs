//! GPU memory: what lies at an address, our own allocations, and sharing them between processes.

pub(super) mod allocation;
pub(super) mod buffer;
pub(super) mod location;
pub(super) mod unmapping;

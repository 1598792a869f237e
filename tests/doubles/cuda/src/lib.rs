//! Runs putlane's kernels on the CPU, from the same source as their PTX. The fake driver in the folder above links it.
//!
//! It takes the liberties that a GPU may take, so that a kernel which relies on more goes wrong:
//!
//! - Blocks run out of step, and a block's threads in either order, as the launch's number decides.
//! - A plain store lands only at a fence that covers it, or when its block ends.
//! - The two words of a packet land in different turns, in either order.
//! - An access that is misaligned, or outside the context's memory, is a fault. So is a barrier that only some
//!   threads reach, a fence too narrow for its stores, and an atomic write over a link that carries none.
//!
//! It has no stale caches, and does not show a thread its own stores before they land.

#[cfg(not(test))]
mod entries;
mod half;
mod launch;
mod memory;
#[cfg(test)]
mod tests;
mod thread;
mod warp;

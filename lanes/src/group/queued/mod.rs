//! The front for a caller that can neither wait nor try again, and whose kernels wait for our copies.
//!
//! Each operation is taken at once, and has a request to test. Our own CUDA context makes the copies, and the target
//! makes every addition. The parts of a window may differ in size and kind. Windows and requests are keys, so that
//! stale ones are refused.
//!
//! The context is made when the caller announces operations, or else at the first one that this member makes or lands.

mod executor;
mod group;
mod operation;
mod streams;
mod window;

pub use group::QueuedGroup;
pub use operation::{OperationKind, QueuedOperation, WindowOffset};

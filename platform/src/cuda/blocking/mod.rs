//! Blocking copies in the application's own contexts, for a host whose calls return only when the data has moved.
//!
//! Nothing here initialises CUDA or makes a context until it is shown GPU memory. Copies go on a stream that
//! waits for the context's default stream, so they see what the application queued there.

mod copier;
mod counts;
mod host;
mod pool;
mod strided;
mod transfer;

pub use copier::BlockingCopier;
pub use pool::{HostBlock, HostPool};
pub use transfer::Transfer;

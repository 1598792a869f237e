//! What both ends of the protocol share.

use crate::Error;
use crate::memory::region::{MemoryKind, Span};
use crate::put::ring::channel::Wire;

/// Staged pieces start on multiples of this, in the ring and in their message.
pub const PIECE_ALIGN: u32 = 64;

/// What both ends of a connection agree on before they start.
#[derive(Clone, Copy, Debug)]
pub struct RingTerms {
    /// The size of the staging ring: a power of two, from `4 * PIECE_ALIGN` to 1 GiB.
    pub staging_bytes: u32,
    /// Where every wrapping counter starts, rounded down to [`PIECE_ALIGN`] for the staging ring.
    pub first_id: u32,
}

/// One buffer of a receive, as the sender learns it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PostedBuffer {
    /// Picks this buffer within its group.
    pub tag: i32,
    /// Its addresses in the receiver's process.
    pub span: Span,
    /// Where it lives.
    pub kind: MemoryKind,
    /// The key of the exported region around it, or 0 if the sender must stage.
    pub region: u64,
}

/// What both ends need from a lane.
pub trait Transport: Wire {
    /// The lane's own errors, and the protocol's.
    type Error: From<Error>;
    /// Names a copy in progress.
    type Ticket;

    /// Pushes out records that were held back for batching. True once no record waits on this side.
    fn flush(&mut self) -> Result<bool, Self::Error>;
}

//! Where a put goes, and how its end is tested.

use std::fmt::Display;

use putlane_core::memory::region::RegionKey;
use putlane_core::put::ring::rdma::MAX_RAILS;
use putlane_platform::host::HostCopy;

use crate::memory::copies::{LocalCopy, QueueIndex};

/// A buffer in the peer, ready for a direct put.
#[derive(Clone, Copy, Debug)]
pub struct RemoteBuffer {
    pub region: RegionKey,
    /// As whoever makes the copy sees it.
    pub address: u64,
    /// `None` unless a GPU copier makes it.
    pub queue: Option<QueueIndex>,
}

/// Whether a direct put can be made.
pub enum Resolution<'a> {
    Ready(RemoteBuffer),
    /// The import is under way.
    Pending,
    Refused(&'a dyn Display),
}

/// For each rail, how many operations had been started on it.
pub type RailMarks = [u32; MAX_RAILS];

/// A piece on its way to the peer, or from the staging ring into its buffer.
pub enum PieceTicket {
    /// One copy that this process makes.
    Local(LocalCopy),
    /// What is left of a long host copy, of which each poll makes a step.
    Stepwise(HostCopy),
    /// A copy into our own staging ring, to be sent on from there.
    Bounced { copy: LocalCopy, staged_at: u32, len: u64 },
    /// A put through the bounce buffer, by its number there.
    Numbered(usize),
    /// A put that is done once each rail has come this far.
    OnRails(RailMarks),
    /// A flush of what an adapter has written into GPU memory.
    Flush(u32),
}

impl PieceTicket {
    /// The copy that must be waited for if the piece is abandoned.
    pub fn local_copy(self) -> Option<LocalCopy> {
        match self {
            Self::Local(copy) | Self::Bounced { copy, .. } => Some(copy),
            Self::Stepwise(_) | Self::Numbered(_) | Self::OnRails(_) | Self::Flush(_) => None,
        }
    }
}

//! Released names that have moved or been replaced. Nothing in putlane uses them.
#![allow(deprecated)]

#[deprecated(note = "use `control`")]
pub mod greeting;
#[deprecated(note = "use `export`")]
pub mod handle;
#[deprecated(note = "use `lanes`, whose `LaneId` may gain variants")]
pub mod lane;
#[deprecated(note = "use `rma` and `group`")]
pub mod window;

/// Moved to [`packet`](crate::packet).
#[deprecated(note = "use `packet`")]
pub mod batch {
    pub use crate::packet::*;
}

/// Moved to [`runs`](crate::runs).
#[deprecated(note = "use `runs`")]
pub mod strided {
    pub use crate::runs::{RunList as Batch, *};
}

use crate::exchange::Layout;
use crate::region::Span;

impl Layout {
    /// The block that goes to `rank`.
    #[deprecated(note = "use `source_for`")]
    pub fn to(&self, rank: usize) -> Span {
        self.source_for(rank)
    }

    /// Where the block from `rank` goes.
    #[deprecated(note = "use `target_for`")]
    pub fn from(&self, rank: usize) -> Span {
        self.target_for(rank)
    }
}

//! Takes the blocks of a strided buffer one by one, and moves them in lists.

use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::gpu::runs::Block;
use putlane_core::memory::region::Span;

use super::BlockingCopier;
use super::strided::{STAGING_BYTES, Sides, StridedCopier};
use crate::cuda::Location;
use crate::{Error, log};

/// From this length a block is worth a copy of its own, which saves it the staging.
const LARGE_BLOCK: u64 = STAGING_BYTES as u64 / 4;

/// Copies that may be made in any order, and are all made by the time [`Self::finish`] returns.
///
/// What cannot go in a list, or was in one that failed, is handed to `one_by_one`. So no block is ever lost,
/// and it is the host that decides what a failed copy means.
pub struct Transfer<'a, F> {
    copier: &'a BlockingCopier,
    host: Span,
    one_by_one: F,
    open: Option<(StridedCopier, Sides)>,
    blocks: u64,
    failed: bool,
}

impl<'a, F: FnMut(Block)> Transfer<'a, F> {
    /// Nothing to copy yet. Host memory is batched only within `host`, a range that is either all host memory or
    /// none: the driver cannot say how far host memory reaches.
    pub fn new(copier: &'a BlockingCopier, host: Span, one_by_one: F) -> Self {
        Self { copier, host, one_by_one, open: None, blocks: 0, failed: false }
    }

    /// Makes the copy now or later.
    ///
    /// # Safety
    /// Both ranges must stay valid until the transfer is finished.
    #[inline]
    pub unsafe fn add(&mut self, block: Block) {
        if !self.try_push(block) {
            self.add_to_next_batch(block);
        }
    }

    /// Makes the copies that are left.
    pub fn finish(&mut self) {
        let Some((mut strided_copier, sides)) = self.open.take() else { return };
        let blocks = std::mem::take(&mut self.blocks);
        // SAFETY: `add` was promised that the ranges are valid, and `try_push` kept them within the sides.
        match unsafe { strided_copier.move_list(sides, &self.copier.counts) } {
            Ok(()) => _ = self.copier.counts.blocks.fetch_add(blocks, Relaxed),
            Err(error) => {
                self.give_up(&error);
                strided_copier.list.blocks().for_each(&mut self.one_by_one);
            }
        }
        strided_copier.list.clear();
        self.copier.put_back(strided_copier);
    }

    /// A datatype may reach from one allocation into another, or into the host, where a kernel would fault.
    #[inline]
    fn try_push(&mut self, block: Block) -> bool {
        let Some((strided_copier, sides)) = &mut self.open else { return false };
        let holds = |side: &Option<Location>, base| {
            side.as_ref().map_or(self.host, |place| place.span).contains(Span { base, len: block.len })
        };
        let pushed = block.len < LARGE_BLOCK
            && holds(&sides.to, block.to)
            && holds(&sides.from, block.from)
            && strided_copier.list.push(block);
        self.blocks += u64::from(pushed);
        pushed
    }

    #[cold]
    fn add_to_next_batch(&mut self, block: Block) {
        if block.len < LARGE_BLOCK && !self.failed {
            self.finish();
            let sides = Sides { to: self.copier.place(block.to), from: self.copier.place(block.from) };
            match sides.from.or(sides.to).map(|place| self.copier.take_strided(&place)) {
                Some(Ok(strided_copier)) => self.open = Some((strided_copier, sides)),
                Some(Err(error)) => self.give_up(&error),
                None => {}
            }
        }
        if !self.try_push(block) {
            (self.one_by_one)(block);
        }
    }

    fn give_up(&mut self, error: &Error) {
        static SAID: Once = Once::new();
        SAID.call_once(|| log::warn(format_args!("strided GPU data is copied block by block: {error}")));
        self.failed = true;
    }
}

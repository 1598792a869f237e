//! Pinned memory through which short puts pass between GPU memory and a batch. One serves all of a member's links.

use std::ptr;
use std::sync::Arc;

use putlane_core::group::rma::MAX_CARRIED;
use putlane_core::memory::region::Span;
use putlane_platform::Result;
use putlane_platform::cuda::Direction;
use putlane_platform::host::Segment;

use crate::memory::GpuAccess;
use crate::memory::copies::{Copies, LocalCopy};
use crate::runtime::resources::Resources;

/// As many copies as keep a GPU busy.
const SLOTS: usize = 64;

/// A slot's copy, and the member for whose link it is made.
#[derive(Clone, Copy)]
struct Use {
    copy: LocalCopy,
    rank: usize,
}

/// It takes its memory at the first copy. A slot is free again as soon as the GPU has made that, whatever the peers do.
pub struct BounceSlots {
    copies: Copies,
    slots: Box<[Option<Use>]>,
}

impl BounceSlots {
    pub fn new(resources: Arc<Resources>) -> Self {
        let bytes = Segment::staging_within_limit(SLOTS as u32 * MAX_CARRIED as u32);
        let slots = vec![None; bytes as usize / MAX_CARRIED as usize].into();
        Self { copies: Copies::new(resources, None, bytes), slots }
    }

    /// Starts to copy up to [`MAX_CARRIED`] bytes of GPU memory into a slot, or these bytes from a slot into GPU memory.
    /// Returns the slot. `None` means "not yet".
    ///
    /// # Safety
    /// The GPU memory must stay valid until the slot has been finished or drained. Any bytes must be as long as it.
    pub unsafe fn start(
        &mut self,
        rank: usize,
        (span, gpu): (Span, &GpuAccess),
        inward: Option<&[u8]>,
    ) -> Result<Option<u32>> {
        let Some(slot) = self.slots.iter().position(Option::is_none) else { return Ok(None) };
        let (buffer, at) = (self.copies.resolve(span, Some(gpu))?, offset_of(slot as u32));
        let direction = if inward.is_some() { Direction::In } else { Direction::Out };
        // SAFETY: the slot is free, so nothing else touches it, and the caller keeps the GPU memory.
        let copy = unsafe {
            if let Some(bytes) = inward {
                let to = self.copies.staged_address(at, bytes.len() as u32)?;
                ptr::copy_nonoverlapping(bytes.as_ptr(), to as *mut u8, bytes.len());
            }
            self.copies.stage(direction, &buffer, 0, at, span.len)
        }?;
        self.slots[slot] = copy.map(|copy| Use { copy, rank });
        Ok(copy.map(|_| slot as u32))
    }

    /// The ticket of a slot's copy among its copier's updates, if all later ones wait for it.
    pub fn ticket_among_updates(&self, slot: u32) -> Option<u32> {
        self.copies.ticket_among_updates(self.slots[slot as usize]?.copy)
    }

    /// Whether a slot's copy is done. Then its first bytes are copied to `outward`, and it is free.
    pub fn finish(&mut self, slot: u32, outward: &mut [u8]) -> Result<bool> {
        let Use { copy, .. } = self.slots[slot as usize].ok_or(putlane_core::Error::Stale("GPU copy"))?;
        if !self.copies.is_done(copy)? {
            return Ok(false);
        }
        let from = self.copies.staged_address(offset_of(slot), outward.len() as u32)?;
        // SAFETY: the range lies in the segment, and the GPU is done with it.
        unsafe { ptr::copy_nonoverlapping(from as *const u8, outward.as_mut_ptr(), outward.len()) };
        self.slots[slot as usize] = None;
        Ok(true)
    }

    /// Waits for every copy. Each slot must still be finished.
    pub fn drain(&mut self) {
        self.copies.drain(self.slots.iter().flatten().map(|used| used.copy));
    }

    /// Waits for the copies of a link that has ended, and frees their slots.
    pub fn abandon(&mut self, rank: usize) {
        let ended = self.slots.iter_mut().filter_map(|slot| slot.take_if(|used| used.rank == rank));
        self.copies.drain(ended.map(|used| used.copy));
    }
}

fn offset_of(slot: u32) -> u32 {
    slot * MAX_CARRIED as u32
}

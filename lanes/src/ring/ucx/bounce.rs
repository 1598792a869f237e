//! Puts from GPU memory that the adapter cannot read.
//!
//! Each piece is copied into a slot of the sender's own staging ring and put from there, while the next ones are
//! being copied.

use std::collections::VecDeque;

use putlane_core::memory::region::Span;
use putlane_core::put::ring::PutState;
use putlane_platform::Result;
use putlane_platform::cuda::Direction;

use super::rails::RailEndpoints;
use super::registrations::Registration;
use crate::memory::copies::{Copies, LocalBuffer, LocalCopy};
use crate::ring::ticket::{RailMarks, RemoteBuffer};

const SLOTS: u32 = 8;
/// As many as a sender can have in flight.
const PUTS: usize = 64;

/// What is left to copy of one put.
struct Waiting {
    source: LocalBuffer,
    offset: u64,
    len: u64,
    to: RemoteBuffer,
}

enum Step {
    Copying(LocalCopy),
    /// The adapter has no room yet.
    Copied,
    Putting(RailMarks),
}

struct BouncedPiece {
    step: Step,
    slot: Span,
    to: RemoteBuffer,
    ends_put: bool,
}

/// Puts end in order.
pub struct BounceBuffer {
    ring: Span,
    registration: Registration,
    waiting: VecDeque<Waiting>,
    /// Each has a slot.
    pieces: VecDeque<BouncedPiece>,
    next_slot: u32,
    begun: usize,
    ended: usize,
}

impl BounceBuffer {
    pub fn new(ring: Span, registration: Registration) -> Self {
        Self {
            ring,
            registration,
            waiting: VecDeque::with_capacity(PUTS),
            pieces: VecDeque::with_capacity(SLOTS as usize),
            next_slot: 0,
            begun: 0,
            ended: 0,
        }
    }

    /// Takes a put of `len` bytes from `offset` in the source, and returns its number. `None` means "not yet".
    ///
    /// # Safety
    /// The source must stay valid, and the place's import open, until the put is done or [`Self::open_copies`] have
    /// ended.
    pub unsafe fn begin(
        &mut self,
        source: &LocalBuffer,
        offset: u64,
        len: u64,
        to: RemoteBuffer,
    ) -> Option<usize> {
        (self.waiting.len() < PUTS).then(|| {
            self.waiting.push_back(Waiting { source: *source, offset, len, to });
            self.begun += 1;
            self.begun
        })
    }

    pub fn is_done(&self, number: usize) -> bool {
        self.ended >= number
    }

    pub fn advance(&mut self, rails: &mut RailEndpoints, copies: &mut Copies) -> Result<()> {
        while let Some(&BouncedPiece { step: Step::Putting(marks), ends_put, .. }) = self.pieces.front()
            && rails.state(marks) == PutState::Done
        {
            self.pieces.pop_front();
            self.ended += usize::from(ends_put);
        }
        while self.pieces.len() < SLOTS as usize && self.copy_next(copies)? {}
        for piece in &mut self.pieces {
            if let Step::Copying(copy) = piece.step {
                if !copies.is_done(copy)? {
                    break;
                }
                piece.step = Step::Copied;
            }
            if matches!(piece.step, Step::Copied) {
                // SAFETY: the slot lies in the registered ring and is kept until the put is done. The caller of
                // `begin` keeps the place's import open.
                let Some(marks) = unsafe { rails.put(piece.slot, Some(&self.registration), piece.to) }?
                else {
                    break;
                };
                piece.step = Step::Putting(marks);
            }
        }
        Ok(())
    }

    /// The copies that may still be reading a source.
    pub fn open_copies(&self) -> impl Iterator<Item = LocalCopy> {
        self.pieces
            .iter()
            .filter_map(|piece| if let Step::Copying(copy) = piece.step { Some(copy) } else { None })
    }

    /// True if it has started a copy.
    fn copy_next(&mut self, copies: &mut Copies) -> Result<bool> {
        let Some(put) = self.waiting.front_mut() else { return Ok(false) };
        let slot_bytes = self.ring.len as u32 / SLOTS;
        let (at, len) = (self.next_slot * slot_bytes, put.len.min(slot_bytes.into()));
        // SAFETY: the caller of `begin` keeps the source valid until this copy has ended.
        let Some(copy) = unsafe { copies.stage(Direction::Out, &put.source, put.offset, at, len) }? else {
            return Ok(false);
        };
        let (slot, ends_put) = (Span { base: self.ring.base + u64::from(at), len }, len == put.len);
        self.pieces.push_back(BouncedPiece { step: Step::Copying(copy), slot, to: put.to, ends_put });
        self.next_slot = (self.next_slot + 1) % SLOTS;
        put.offset += len;
        put.to.address += len;
        put.len -= len;
        if ends_put {
            self.waiting.pop_front();
        }
        Ok(true)
    }
}

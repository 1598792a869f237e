//! The copies behind [`putlane_core::gpu::sums`].

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::gpu::sums::{Scratch, Sums, WordCopier};
use putlane_core::group::rma::Update;

use super::driver_copy::enqueue;
use crate::cuda::{Context, Direction, GpuCopy, OwnStream, Pinned};
use crate::{Error, Result};

/// Updates words in GPU memory without a kernel, in a context of our own.
pub struct Updater {
    sums: Sums,
    scratch: Pinned<Scratch>,
    copies: WordCopies,
    /// A failure loses the updates of every group, so each must hear of it.
    failure: Option<Error>,
}

struct WordCopies {
    stream: OwnStream,
    context: Arc<Context>,
}

impl Updater {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let copies = WordCopies { stream: OwnStream::new(context)?, context: context.clone() };
        // SAFETY: zeroes are valid words, and a context of our own lives as long as it is held.
        let scratch = unsafe { Pinned::zeroed(context) }?;
        Ok(Self { sums: Sums::default(), scratch, copies, failure: None })
    }

    /// Returns the update's ticket. `None` means "not yet".
    ///
    /// # Safety
    /// The word must stay valid until the update is done.
    pub unsafe fn update(&mut self, update: Update) -> Result<Option<u32>> {
        match self.sums.push(update) {
            None => self.progress().map(|()| None),
            ticket => Ok(ticket),
        }
    }

    pub fn is_done(&mut self, ticket: u32) -> Result<bool> {
        if !self.sums.is_done(ticket) {
            self.progress()?;
        }
        Ok(self.sums.is_done(ticket))
    }

    fn progress(&mut self) -> Result<()> {
        if self.failure.is_none() {
            self.failure = self.sums.progress(&self.scratch, &mut self.copies).err();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }
}

impl WordCopies {
    fn copy(&self, to: u64, from: u64, direction: Direction, waits_its_turn: bool) -> Result<()> {
        let (driver, _entered) = (self.context.driver, self.context.enter()?);
        // SAFETY: one end is the updater's pinned memory, and the other was promised to `Updater::update`.
        let queued = unsafe {
            enqueue(driver, self.stream.raw(), GpuCopy { to, from, len: 8, direction }, waits_its_turn)
        };
        queued.or_else(|code| driver.check("the copy of a signal", code))
    }
}

impl WordCopier for WordCopies {
    type Error = Error;

    fn read(&mut self, word: u64, into: &AtomicU64) -> Result<()> {
        self.copy(into.as_ptr() as u64, word, Direction::Out, false)
    }

    fn write(&mut self, word: u64, from: &AtomicU64) -> Result<()> {
        self.copy(word, from.as_ptr() as u64, Direction::In, false)
    }

    fn write_whole(&mut self, word: u64, from: &AtomicU64) -> Result<()> {
        let (driver, _entered) = (self.context.driver, self.context.enter()?);
        // SAFETY: the stream is ours, and the word was promised to `Updater::update`.
        if unsafe { (driver.cuStreamWriteValue64_v2)(self.stream.raw(), word, from.load(Relaxed), 0) } == 0 {
            return Ok(());
        }
        // A GPU without 64-bit stream writes gets the word as a copy of one row.
        self.copy(word, from.as_ptr() as u64, Direction::In, true)
    }

    fn is_idle(&mut self) -> Result<bool> {
        self.stream.is_idle()
    }
}

//! The copies behind [`putlane_core::sums`].

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use putlane_core::sums::{Scratch, Sums, WordCopier};

use super::driver_copy::enqueue;
use super::{Context, Direction, GpuCopy, OwnStream};
use crate::{Error, Result, cu};

/// Adds to words in GPU memory without a kernel. Its pinned memory ends with its context, which must be our own.
pub struct Adder {
    sums: Sums,
    scratch: &'static Scratch,
    copies: WordCopies,
    /// A failure loses the additions of every group, so each must hear of it.
    failure: Option<Error>,
}

struct WordCopies {
    stream: OwnStream,
    context: Arc<Context>,
}

impl Adder {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (stream, mut pinned, _entered) = (OwnStream::new(context)?, ptr::null_mut(), context.enter()?);
        // SAFETY: the output is a live local. Zeroes are valid words, and we hold the context that frees them.
        let scratch = unsafe {
            cu!(context.driver, cuMemHostAlloc(&mut pinned, size_of::<Scratch>(), 0))?;
            ptr::write_bytes(pinned.cast::<Scratch>(), 0, 1);
            &*pinned.cast::<Scratch>()
        };
        let copies = WordCopies { stream, context: context.clone() };
        Ok(Self { sums: Sums::default(), scratch, copies, failure: None })
    }

    /// Returns the addition's ticket. `None` means "not yet".
    ///
    /// # Safety
    /// The word must stay valid until the addition is done.
    pub unsafe fn add(&mut self, word: u64, value: u64) -> Result<Option<u32>> {
        let ticket = self.sums.push(word, value);
        self.progress().map(|()| ticket)
    }

    pub fn is_done(&mut self, ticket: u32) -> Result<bool> {
        if !self.sums.is_done(ticket) {
            self.progress()?;
        }
        Ok(self.sums.is_done(ticket))
    }

    fn progress(&mut self) -> Result<()> {
        if self.failure.is_none() {
            self.failure = self.sums.progress(self.scratch, &mut self.copies).err();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }
}

impl WordCopies {
    fn copy(&self, to: u64, from: u64, direction: Direction) -> Result<()> {
        let (driver, _entered) = (self.context.driver, self.context.enter()?);
        // SAFETY: one end is the adder's pinned memory, and the other was promised to `Adder::add`.
        let queued =
            unsafe { enqueue(driver, self.stream.raw(), GpuCopy { to, from, len: 8, direction }, false) };
        queued.or_else(|code| driver.check("the copy of a signal", code))
    }
}

impl WordCopier for WordCopies {
    type Error = Error;

    fn read(&mut self, word: u64, into: &AtomicU64) -> Result<()> {
        self.copy(into.as_ptr() as u64, word, Direction::Out)
    }

    fn write(&mut self, word: u64, from: &AtomicU64) -> Result<()> {
        self.copy(word, from.as_ptr() as u64, Direction::In)
    }

    fn is_idle(&mut self) -> Result<bool> {
        self.stream.is_idle()
    }
}

//! A kernel that spins until it is told to stop, as NCCL's do while they wait for data.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use putlane_kernels::ptx;
use putlane_kernels::window::WaitSignal;
use putlane_platform::cuda::{Context, Module, OwnStream, Pinned};

struct SpinnerWords {
    has_started: AtomicU64,
    may_stop: AtomicU64,
}

pub struct Spinner {
    context: Arc<Context>,
    module: Module,
    stream: OwnStream,
    words: Pinned<SpinnerWords>,
}

/// Dropping it stops the kernel.
pub struct Spinning<'a>(&'a Spinner);

impl Spinner {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: zeroes are valid words, and the benchmark never resets its context.
        let words = unsafe { Pinned::zeroed(context) }?;
        let (module, stream) = (Module::load(context, ptx::WINDOW)?, OwnStream::new(context)?);
        Ok(Self { context: context.clone(), module, stream, words })
    }

    /// Returns once the kernel is running.
    pub fn start(&self) -> Result<Spinning<'_>> {
        let (SpinnerWords { has_started, may_stop }, _entered) = (&*self.words, self.context.enter()?);
        let [announce, word] = [has_started, may_stop].map(|word| {
            word.store(0, SeqCst);
            word.as_ptr() as u64
        });
        let wait = WaitSignal { announce, word, value: 1, has_ended: word, spoiled: self.module.state()? };
        // SAFETY: the context is current, and the guard ends the kernel while the module and the words are still there.
        unsafe { self.module.function()?.launch(self.stream.raw(), wait) }?;
        let (spinning, deadline) = (Spinning(self), Instant::now() + Duration::from_secs(10));
        while has_started.load(SeqCst) == 0 {
            ensure!(Instant::now() < deadline, "the spinning kernel did not start");
        }
        Ok(spinning)
    }
}

impl Drop for Spinning<'_> {
    fn drop(&mut self) {
        self.0.words.may_stop.store(1, SeqCst);
        let _ = self.0.stream.synchronize();
    }
}

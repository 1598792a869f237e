//! A stream in the application's context whose kernels run only if they find room on the GPU.
//!
//! The application's own kernels may fill the GPU until the call that we are in has returned. Copies to and from the host
//! go on beside those, and beside a launch of ours that has been turned back. [`putlane_kernels::gate`] has the protocol.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use putlane_core::gpu::attempts::PATIENCE;
use putlane_kernels::gate::{Gate, GateWords};

use super::driver::sys::CUstream;
use super::event::Event;
use super::{Context, OwnStream, Pinned};
use crate::Result;
use crate::os::wait::Waiter;

struct Handles {
    /// The default stream does not wait for it, and so is not held up by a launch that lingers.
    kernels: OwnStream,
    /// It has no work, and only lends `ready` its place behind the default stream.
    behind_default: OwnStream,
    ready: Event,
}

/// It may be used only while its context lives.
pub struct GatedStream {
    handles: ManuallyDrop<Handles>,
    /// Freeing them waits for every kernel.
    words: Pinned<GateWords>,
    relay: u64,
    launches: u64,
    may_linger: bool,
    context: Arc<Context>,
}

/// Turns a launch back if its caller unwinds.
struct Verdict<'a> {
    words: &'a GateWords,
    launch: u64,
    admits: bool,
}

impl Drop for Verdict<'_> {
    fn drop(&mut self) {
        self.words.decide(self.launch, self.admits);
    }
}

impl GatedStream {
    /// `relay` is the address of a word of GPU memory that is zero, and serves no other. The launches vouch for it.
    pub fn new(context: &Arc<Context>, relay: u64) -> Result<Self> {
        // SAFETY: the words are atomic, and are used only while the context lives.
        let words = unsafe { Pinned::zeroed(context) }?;
        let handles = ManuallyDrop::new(Handles {
            kernels: OwnStream::urgent(context)?,
            behind_default: OwnStream::behind_default(context)?,
            ready: Event::new(context)?,
        });
        Ok(Self { handles, words, relay, launches: 0, may_linger: false, context: context.clone() })
    }

    /// Where an admitted kernel runs. It must be idle before the next is started.
    pub fn stream(&self) -> &OwnStream {
        &self.handles.kernels
    }

    /// Whether no launch that was turned back is still waiting for room.
    pub fn is_clear(&mut self) -> Result<bool> {
        self.may_linger = self.may_linger && !self.stream().is_idle()?;
        Ok(!self.may_linger)
    }

    /// Waits for the work that the default stream had at the latest launch, as a copy would, and then a moment for that launch
    /// to leave.
    pub fn let_clear(&mut self, mut meanwhile: impl FnMut() -> Result<()>) -> Result<()> {
        while !self.handles.ready.has_happened()? {
            meanwhile()?;
        }
        let mut waiter = Waiter::new(PATIENCE);
        while !self.is_clear()? && waiter.pause() {
            meanwhile()?;
        }
        Ok(())
    }

    /// Starts a kernel behind the default stream, and says whether it was admitted. If not, or on an error, it touches nothing.
    ///
    /// `launch` queues it with the context current, and returns the number of blocks that must run at once. `admits` is
    /// told whether they do. It must not call the driver, which another thread may have locked until that kernel ends.
    pub fn start(
        &mut self,
        launch: impl FnOnce(CUstream, Gate) -> Result<u32>,
        admits: impl FnOnce(bool) -> bool,
    ) -> Result<bool> {
        self.launches += 1;
        let (Handles { kernels, behind_default, ready }, words) = (&*self.handles, &*self.words);
        let mut verdict = Verdict { words, launch: self.launches, admits: false };
        let queued = self.context.enter().and_then(|_entered| {
            // SAFETY: both streams are ours, and live.
            unsafe { ready.record(behind_default.raw()).and_then(|()| ready.hold(kernels.raw())) }?;
            launch(
                kernels.raw(),
                Gate { words: self.words.address(), relay: self.relay, launch: self.launches },
            )
        });
        let has_arrived = |&blocks: &u32| {
            let mut waiter = Waiter::new(PATIENCE);
            while !words.have_arrived(self.launches, blocks) && waiter.pause() {}
            words.have_arrived(self.launches, blocks)
        };
        verdict.admits = admits(queued.as_ref().is_ok_and(has_arrived));
        self.may_linger = !verdict.admits;
        queued.map(|_| verdict.admits)
    }
}

impl Drop for GatedStream {
    fn drop(&mut self) {
        // The handles go with their context.
        if self.words.is_alive() {
            // SAFETY: this is their only drop, and nothing uses them afterwards.
            unsafe { ManuallyDrop::drop(&mut self.handles) };
        }
    }
}

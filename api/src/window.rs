//! Symmetric windows.

use std::fmt;
use std::time::Duration;

use putlane_core::group::rma::Signal;
use putlane_core::memory::region::Span;
use putlane_lanes::group::blocking as engine;
use putlane_platform::cuda::ordered::Stream;

use crate::buffer::{Buffer, owned};
use crate::error::{Result, in_time};
use crate::group::Group;
use crate::process::ProcessBound;
use crate::target::Target;

/// Memory of the same size on every rank of a group, addressed by rank and offset.
///
/// Dropping it ends this rank's part at once, and a relayed put that arrives later ends the group. So
/// [`deregister`](Self::deregister) it, or pass a barrier first.
pub struct Window {
    // The fields are dropped in this order.
    window: ProcessBound<engine::Window>,
    buffer: Option<Buffer>,
    group: Group,
}

impl Window {
    /// Makes `buffer` this rank's part of a new window. Collective.
    ///
    /// If the sizes or the kinds of memory differ, it fails on every rank and the group goes on. Peers may put as soon
    /// as every rank has entered the call, so give the signals their first values before.
    pub fn register(group: &Group, buffer: Buffer) -> Result<Self> {
        buffer.part(0..0)?;
        // SAFETY: the window keeps the buffer until its own part has been dropped.
        let mut window = unsafe { Self::register_raw(group, buffer.as_ptr(), buffer.size()) }?;
        window.buffer = Some(buffer);
        Ok(window)
    }

    /// Makes host or GPU memory that the caller keeps, at a multiple of 8, this rank's part of a new window.
    /// Collective. [`Self::register`] has the rules.
    ///
    /// # Safety
    /// The memory must stay allocated until the window has been dropped, and no reference into it may be alive while
    /// a peer may write there.
    pub unsafe fn register_raw(group: &Group, memory: *mut u8, len: usize) -> Result<Self> {
        // SAFETY: the caller keeps the memory allocated until the window has been dropped.
        let window = unsafe {
            engine::Window::register(group.engine()?, Span { base: memory as u64, len: len as u64 })
        }?;
        Ok(Self { window: ProcessBound::new(window), buffer: None, group: group.clone() })
    }

    /// Ends the window, once every rank has called this and all their puts have landed. Collective.
    ///
    /// If that takes more than `limit`, the group ends.
    pub fn deregister(self, limit: Duration) -> Result<()> {
        self.deregister_shared(limit)
    }

    /// Deregisters the window, for a caller that cannot prove that it has the only reference.
    #[doc(hidden)]
    pub fn deregister_shared(&self, limit: Duration) -> Result<()> {
        Ok(self.engine()?.deregister(limit)?)
    }

    /// The group that it belongs to.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// One rank's part, to put into.
    #[inline]
    pub fn target(&self, rank: usize) -> Result<Target<'_>> {
        let window = self.engine()?;
        Ok(Target { group: window.group(), target: window.target(rank)? })
    }

    /// Fills `bytes` from `offset` in this rank's part.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        owned(self.buffer.as_ref())?.read(offset, bytes)
    }

    /// Copies `bytes` to `offset` in this rank's part.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        owned(self.buffer.as_ref())?.write_shared(offset, bytes)
    }

    /// Waits until a signal in this rank's part holds at least its value. With a limit of zero it only looks.
    ///
    /// A signal that has come is reported even if the group has since ended.
    pub fn wait(&self, signal: Signal, limit: Duration) -> Result<()> {
        in_time(self.engine()?.wait(signal, limit))
    }

    /// Watches a signal for a microsecond, if that is all it takes to see it come. False decides nothing.
    #[doc(hidden)]
    #[inline]
    pub fn glance(&self, signal: Signal) -> bool {
        self.engine().is_ok_and(|window| window.glance(signal))
    }

    /// Holds a stream's later work until a signal in this rank's part of a GPU window holds at least its value, or the
    /// group ends. The call does not wait.
    ///
    /// # Safety
    /// The stream must be a live one of the context of the window's memory, or NULL, and must pass the wait before the
    /// window ends.
    pub unsafe fn wait_on_stream(&self, signal: Signal, stream: Stream) -> Result<()> {
        // SAFETY: the caller's stream is live, and passes the wait before the window ends.
        Ok(unsafe { self.engine()?.wait_on_stream(signal, stream) }?)
    }

    #[inline]
    fn engine(&self) -> Result<&engine::Window> {
        Ok(self.window.get("window")?)
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window")
            .field("group", &self.group)
            .field("buffer", &self.buffer)
            .finish_non_exhaustive()
    }
}

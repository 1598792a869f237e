//! The core's receiver over a link.

use putlane_core::Error as CoreError;
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_core::put::ring::{ReceiveLane, Transport};
use putlane_platform::cuda::{Direction, GpuCopy};
use putlane_platform::host::{HostCopy, Stores};
use putlane_platform::{Error, ErrorKind, Result, log};

use super::link::RingLink;
use crate::memory::copies::{LocalBuffer, LocalCopy};
use crate::runtime::resources::CopyContext;

/// The most that is pulled at once. It takes about a millisecond even into fresh pages.
const PULLED_PART: u64 = 2 << 20;

/// The last step of a piece or a message.
#[derive(Clone, Copy)]
pub enum Landing {
    Copy(LocalCopy),
    Flush(u32),
}

impl Landing {
    pub fn local_copy(self) -> Option<LocalCopy> {
        if let Self::Copy(copy) = self { Some(copy) } else { None }
    }
}

impl Transport for RingLink {
    type Error = Error;
    type Ticket = Landing;

    #[inline]
    fn flush(&mut self) -> Result<bool> {
        Ok(RingLink::flush(self))
    }
}

impl ReceiveLane for RingLink {
    type Sink = LocalBuffer;

    fn start(
        &mut self,
        staged_at: u32,
        len: u32,
        sink: &LocalBuffer,
        offset: u64,
    ) -> Result<Option<Landing>> {
        // SAFETY: the receiver keeps pieces inside their buffer, and revoking its region waits for copies.
        Ok(unsafe { self.link.copies.stage(Direction::In, sink, offset, staged_at, len.into()) }?
            .map(Landing::Copy))
    }

    fn poll(&mut self, landing: &mut Landing) -> Result<bool> {
        match *landing {
            Landing::Copy(copy) => self.link.copies.is_done(copy),
            Landing::Flush(flush) => self.lane.is_gpu_flushed(flush),
        }
    }

    #[inline]
    fn needs_flush(sink: &LocalBuffer) -> bool {
        sink.is_flushed
    }

    fn start_flush(&mut self, sink: &LocalBuffer) -> Result<Option<Landing>> {
        let flush = self.lane.start_gpu_flush(Span { base: sink.base, len: sink.len })?;
        Ok(Some(flush.map_or(Landing::Copy(LocalCopy::Finished), Landing::Flush)))
    }

    fn pull_part(&mut self, sink: &LocalBuffer, address: u64, done: u64, len: u64) -> Result<u64> {
        if sink.kind == MemoryKind::Gpu {
            return Err(CoreError::Protocol("a message to pull into GPU memory").into());
        }
        // A sender that has died may have passed its process id on.
        self.link.control.require_peer()?;
        let part = (len - done).min(PULLED_PART);
        // SAFETY: the receiver has checked that the message fits, and the receive is still open.
        if let Err(cause) = unsafe { self.lane.pull(sink.address + done, address.wrapping_add(done), part) } {
            // If the sender has died or failed instead, its socket says so while we wait for the staged pieces.
            log::info(format_args!("{} will stage its messages: {cause}", self.link.control.peer));
            return Ok(0);
        }
        Ok(part)
    }

    #[inline]
    fn fill(&mut self, sink: &LocalBuffer, message: &[u8]) -> Result<()> {
        if sink.kind == MemoryKind::Gpu && !message.is_empty() {
            return self.fill_on_gpu(sink, message);
        }
        let (to, from, len) = (sink.address as *mut u8, message.as_ptr(), message.len());
        // SAFETY: the receiver has checked that the message fits, and the receive is still open.
        unsafe { HostCopy { to, from, len, stores: Stores::WholeWords }.run() };
        Ok(())
    }
}

impl RingLink {
    fn fill_on_gpu(&mut self, sink: &LocalBuffer, message: &[u8]) -> Result<()> {
        let queue = sink.queue.filter(|_| self.link.resources.profile.context == CopyContext::Primary);
        let queue = queue.ok_or(CoreError::Protocol("an inline message for a GPU buffer"))?;
        let copy = GpuCopy {
            to: sink.address,
            from: message.as_ptr() as u64,
            len: message.len() as u64,
            direction: Direction::In,
        };
        // SAFETY: as in `fill`. The driver has read pageable memory by the time it returns, and we wait besides.
        let started = unsafe { self.link.copies.start_on_gpu(queue, copy) }?;
        self.link.copies.drain(started);
        match started {
            Some(copy) if self.link.copies.is_done(copy)? => Ok(()),
            _ => Err(Error::new(ErrorKind::Cuda, "the GPU did not take a short message")),
        }
    }
}

//! The core's receiver over a link.

use putlane_core::Error as CoreError;
use putlane_core::put::{ReceiveLane, Transport};
use putlane_platform::cuda::{Direction, GpuCopy};
use putlane_platform::host::{HostCopy, Stores};
use putlane_platform::{Error, ErrorKind, Result};

use super::link::RingLink;
use crate::connection::control::Until;
use crate::copies::{LocalBuffer, LocalCopy, QueueIndex};
use crate::resources::CopyContext;

/// The most that is pulled at once. It takes about a millisecond even into fresh pages.
const PULLED_PART: u64 = 2 << 20;

impl Transport for RingLink {
    type Error = Error;
    type Ticket = LocalCopy;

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
    ) -> Result<Option<LocalCopy>> {
        // SAFETY: the receiver keeps pieces inside their buffer, and revoking its region waits for copies.
        unsafe { self.link.copies.stage(Direction::In, sink, offset, staged_at, len.into()) }
    }

    fn poll(&mut self, copy: &mut LocalCopy) -> Result<bool> {
        self.link.copies.is_done(*copy)
    }

    fn pull_part(&mut self, sink: &LocalBuffer, address: u64, done: u64, len: u64) -> Result<u64> {
        if sink.queue.is_some() {
            return Err(CoreError::Protocol("a message to pull into GPU memory").into());
        }
        // A sender that has died may have passed its process id on.
        self.link.control.require_peer()?;
        let part = (len - done).min(PULLED_PART);
        // SAFETY: the receiver has checked that the message fits, and the receive is still open.
        if let Err(cause) = unsafe { self.lane.pull(sink.address + done, address.wrapping_add(done), part) } {
            self.link.control.lose(cause);
            // A sender that has failed has said why.
            self.link.control.read(Until::Drained, |_, _| Ok(None));
            self.link.control.require_peer()?;
        }
        Ok(part)
    }

    #[inline]
    fn fill(&mut self, sink: &LocalBuffer, message: &[u8]) -> Result<()> {
        if let Some(queue) = sink.queue.filter(|_| !message.is_empty()) {
            return self.fill_on_gpu(queue, sink.address, message);
        }
        let (to, from, len) = (sink.address as *mut u8, message.as_ptr(), message.len());
        // SAFETY: the receiver has checked that the message fits, and the receive is still open.
        unsafe { HostCopy { to, from, len, stores: Stores::WholeWords }.run() };
        Ok(())
    }
}

impl RingLink {
    fn fill_on_gpu(&mut self, queue: QueueIndex, to: u64, message: &[u8]) -> Result<()> {
        if self.link.runtime.resources.profile.context != CopyContext::Primary {
            return Err(CoreError::Protocol("an inline message for a GPU buffer").into());
        }
        let copy = GpuCopy {
            to,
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

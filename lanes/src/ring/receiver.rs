//! The receiving path on rings: posts buffers, and copies into them what the sender has not written itself.

use std::time::Duration;

use putlane_core::Error as CoreError;
use putlane_core::base::lanes::LaneId;
use putlane_core::link::control::ControlMessage;
use putlane_core::memory::region::{MemoryKind, RegionKey, Span};
use putlane_core::put::Sizes;
use putlane_core::put::ring::{ReceiveLane, Receiver, Transport};
use putlane_platform::cuda::{Direction, GpuCopy};
use putlane_platform::host::{HostCopy, Puller, Stores};
use putlane_platform::{Error, ErrorKind, Result, log};

use super::end::{Lane, PIECES, RingEnd};
use super::shm::ShmLane;
use super::ticket::PieceTicket;
use crate::link::Link;
use crate::link::control::Until;
use crate::link::path::{Described, Path, ReceivePath};
use crate::memory::copies::{LocalBuffer, LocalCopy};
use crate::runtime::resources::CopyContext;

/// One handover to a copy thread receives all that has come, up to this many rounds.
const ROUNDS_AHEAD: usize = 4;

pub struct RingReceiver {
    protocol: Receiver<RingEnd, PIECES>,
    pub end: RingEnd,
    /// Whether a receive was posted since the staging ring was last trimmed.
    is_used: bool,
    has_gpu_sinks: bool,
}

impl RingReceiver {
    pub fn new(end: RingEnd) -> Self {
        Self { protocol: Receiver::new(end.terms()), end, is_used: false, has_gpu_sinks: false }
    }

    /// Stands in for the next receive if its message comes inline within so many looks, and returns its length.
    pub fn take_inline(&mut self, sink: &LocalBuffer, tag: i32, looks: u32) -> Result<Option<u64>> {
        for _ in 0..looks {
            if let Some(len) = self.protocol.take_inline(&mut self.end, sink, sink.len, tag)? {
                return Ok(Some(len));
            }
        }
        Ok(None)
    }

    /// Whether a flush of GPU memory that [`RingEnd::start_gpu_flush`] has begun is over.
    pub fn is_gpu_flushed(&mut self, flush: u32) -> Result<bool> {
        self.end.pump(1);
        self.end.poll(&mut PieceTicket::Flush(flush))
    }

    /// Whether [`Self::read_ahead`] is work that a copy thread can take over.
    pub fn gains_from_offload(&self) -> bool {
        matches!(&self.end.lane, Lane::Ucx(ucx) if ucx.is_one_socket())
    }

    /// Has the lane receive what has come so far.
    pub fn read_ahead(&mut self) -> Result<()> {
        self.end.flush().map(|_| self.end.pump(ROUNDS_AHEAD))
    }

    /// Advances all receives by what the lane has already received, and ends this one if it is done.
    pub fn collect(&mut self, id: u32) -> Result<Option<Sizes>> {
        let is_busy = self.protocol.progress(&mut self.end)?;
        let sizes = self.protocol.take(id)?;
        if sizes.is_none() && !is_busy {
            self.end.note_waiting()?;
        }
        // What reaches a GPU on this machine without our copying it has come straight from the sender.
        let lane = &mut self.end.link.control.data_lane;
        if self.has_gpu_sinks && *lane == LaneId::Shm && sizes.iter().flatten().any(|&size| size > 0) {
            *lane = LaneId::Cuda;
        }
        Ok(sizes)
    }

    /// Whether no receive is open.
    pub fn is_idle(&self) -> bool {
        self.protocol.is_idle()
    }
}

impl Path for RingReceiver {
    fn link(&mut self) -> &mut Link {
        &mut self.end.link
    }

    fn begin_call(&mut self) {
        if self.end.begin_call() {
            self.read_control(Until::Drained);
        }
    }

    fn read_control(&mut self, until: Until) {
        let RingEnd { link: Link { control, exports, copies, .. }, lane, .. } = &mut self.end;
        let (mut refusal, mut staging) = (None, None);
        control.read(until, |message, _| {
            match (message, &mut *lane) {
                (ControlMessage::Imported(region), _) => exports.note_imported(region),
                (ControlMessage::StagingWanted, Lane::Ucx(ucx)) if staging.is_none() => {
                    staging = Some(ucx.export_staging(copies))
                }
                (ControlMessage::Pulls(probe), Lane::Shm(shm)) => match Puller::new(probe) {
                    Ok(puller) => {
                        shm.puller = Some(puller);
                        return Ok(Some(ControlMessage::Pulls(probe)));
                    }
                    Err(error) => refusal = Some(error),
                },
                _ => {}
            }
            Ok(None)
        });
        if let Some(error) = refusal {
            log::info(format_args!("{} will stage its messages: {error}", control.peer));
        }
        match staging {
            Some(Ok((address, keys))) => control.tell(ControlMessage::Staging(address, &keys), None),
            Some(Err(error)) => _ = self.fail(error.during("registering the staging ring")),
            None => {}
        }
    }

    fn sever(&mut self) {
        self.end.link.copies.drain(self.protocol.abandon().filter_map(PieceTicket::local_copy));
        self.end.sever();
    }

    fn tend(&mut self) -> Option<Duration> {
        self.end.pump(1);
        if self.is_used && self.is_idle() && self.end.link.is_idle() {
            self.is_used = false;
            if !self.end.link.control.is_watched {
                self.read_control(Until::Drained);
            }
            self.end.link.copies.trim();
        }
        self.end.next_visit()
    }
}

impl ReceivePath for RingReceiver {
    fn post(&mut self, buffers: &[Described], is_silent: bool) -> Result<Option<u32>> {
        self.is_used = true;
        self.has_gpu_sinks = buffers.iter().any(|(sink, _)| sink.kind == MemoryKind::Gpu);
        let id = self.protocol.post(&mut self.end, buffers, is_silent)?;
        if id.is_none() {
            self.end.wait_for_peer()?;
        }
        Ok(id)
    }

    fn test(&mut self, id: u32) -> Result<Option<Sizes>> {
        // Ready records go out before anything else: the sender may be waiting for them.
        self.end.flush()?;
        self.end.pump(1);
        self.collect(id)
    }

    fn uses(&self, region: RegionKey) -> bool {
        self.protocol.open_sinks().any(|buffer| buffer.region == region)
    }
}

impl ReceiveLane for RingEnd {
    type Sink = LocalBuffer;

    fn start(
        &mut self,
        staged_at: u32,
        len: u32,
        sink: &LocalBuffer,
        offset: u64,
    ) -> Result<Option<PieceTicket>> {
        if sink.kind == MemoryKind::Gpu && self.link.control.lane.is_local() {
            self.link.control.data_lane = LaneId::CudaStaged;
        }
        // SAFETY: the core's receiver keeps pieces inside their buffer, and revoking its region waits for copies.
        let copy = unsafe { self.link.copies.stage(Direction::In, sink, offset, staged_at, len.into()) }?;
        Ok(copy.map(PieceTicket::Local))
    }

    fn poll(&mut self, ticket: &mut PieceTicket) -> Result<bool> {
        match (ticket, &mut self.lane) {
            (PieceTicket::Local(copy), _) => self.link.copies.is_done(*copy),
            (PieceTicket::Flush(flush), Lane::Ucx(ucx)) => ucx.is_gpu_flushed(*flush),
            _ => Err(CoreError::Stale("ticket").into()),
        }
    }

    #[inline]
    fn needs_flush(sink: &LocalBuffer) -> bool {
        sink.is_flushed
    }

    fn start_flush(&mut self, sink: &LocalBuffer) -> Result<Option<PieceTicket>> {
        let flush = self.start_gpu_flush(Span { base: sink.base, len: sink.len })?;
        Ok(Some(flush.map_or(PieceTicket::Local(LocalCopy::Finished), PieceTicket::Flush)))
    }

    fn pull(&mut self, sink: &LocalBuffer, address: u64, done: u64, len: u64) -> Result<u64> {
        if sink.kind == MemoryKind::Gpu {
            return Err(CoreError::Protocol("a message to pull into GPU memory").into());
        }
        // A sender that has died may have passed its process id on.
        self.link.control.require_peer()?;
        let Lane::Shm(ShmLane { puller: Some(puller), .. }) = &mut self.lane else { return Ok(0) };
        let (pool, to, from) = (&self.link.resources.pool, sink.address + done, address.wrapping_add(done));
        // SAFETY: the core's receiver has checked that the message fits the sink, and the receive is still open.
        Ok(unsafe { puller.pull(&self.segment, pool, to, from, len - done) }.unwrap_or_else(|cause| {
            // If the sender has died or failed instead, its socket says so while we wait for the staged pieces.
            log::info(format_args!("{} will stage its messages: {cause}", self.link.control.peer));
            0
        }))
    }

    #[inline]
    fn fill(&mut self, sink: &LocalBuffer, message: &[u8]) -> Result<()> {
        if sink.kind == MemoryKind::Gpu && !message.is_empty() {
            return self.fill_on_gpu(sink, message);
        }
        let (to, from, len) = (sink.address as *mut u8, message.as_ptr(), message.len());
        // SAFETY: the core's receiver has checked that the message fits, and the receive is still open.
        unsafe { HostCopy { to, from, len, stores: Stores::WholeWords }.run() };
        Ok(())
    }
}

impl RingEnd {
    /// Starts to make what an adapter has written into a GPU buffer visible to kernels. `None` means that there is
    /// nothing to wait for.
    pub fn start_gpu_flush(&mut self, buffer: Span) -> Result<Option<u32>> {
        if let Lane::Ucx(ucx) = &mut self.lane { ucx.start_gpu_flush(buffer) } else { Ok(None) }
    }

    fn fill_on_gpu(&mut self, sink: &LocalBuffer, message: &[u8]) -> Result<()> {
        let queue = sink.queue.filter(|_| self.link.resources.profile.context == CopyContext::Primary);
        let queue = queue.ok_or(CoreError::Protocol("an inline message for a GPU buffer"))?;
        let copy = GpuCopy {
            to: sink.address,
            from: message.as_ptr() as u64,
            len: message.len() as u64,
            direction: Direction::In,
        };
        // SAFETY: the core's receiver has checked that the message fits. The driver has read pageable memory by the
        // time it returns, and we wait besides.
        let started = unsafe { self.link.copies.start_on_gpu(queue, copy) }?;
        self.link.copies.drain(started);
        match started {
            Some(copy) if self.link.copies.is_done(copy)? => Ok(()),
            _ => Err(Error::new(ErrorKind::Cuda, "the GPU did not take a short message")),
        }
    }
}

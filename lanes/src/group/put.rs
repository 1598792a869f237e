//! One put: a copy where the target is mapped, and otherwise an order to relay. And the waits for puts to land.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{ptr, slice};

use putlane_core::Error as CoreError;
use putlane_core::region::{MemoryKind, Span};
use putlane_core::rma::{MAX_COPIED, Need, Put};
use putlane_platform::cuda::Allocation;
use putlane_platform::host::{HostCopy, Stores, copy_in_bulk};
use putlane_platform::memory::{Hint, classify};
use putlane_platform::{Error, Result, boundary};

use super::gpu::{Gpu, GpuPut, Stream};
use super::member::Group;
use super::peer::Source;
use super::state::{Order, State};
use super::target::Target;
use super::ticket::Ticket;
use crate::wait::Waiter;

/// When a put starts, and how its end is learnt.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Manner {
    /// As soon as there is room. Only a flush tells its end.
    Waiting,
    /// If there is room within this time. Its ticket tells its end.
    Ticketed(Duration),
    /// When the stream comes to it.
    OnStream(Stream),
}

impl Target {
    /// Whether such a put is a copy by the CPU that is over in a moment.
    #[inline]
    pub fn takes_at_once(&self, put: &Put) -> bool {
        self.kind == MemoryKind::Host && self.address.is_some() && put.len <= MAX_COPIED
    }

    /// Whether such a put has read its source by the time that its call returns.
    #[inline]
    pub fn reads_at_once(&self, put: &Put) -> bool {
        put.len == 0 || (self.kind == MemoryKind::Host && (self.address.is_some() || put.len <= MAX_COPIED))
    }
}

impl Group {
    /// Starts a put, at once or when `stream` comes to it. False if no room for it was made in the group's time.
    ///
    /// # Safety
    /// The target must be this group's, and the stream live. The source must be readable until the put has landed or
    /// the group has failed and its GPU has settled, and by the CPU if the target is host memory.
    #[inline]
    pub unsafe fn put(&self, target: &Target, put: Put, source: u64, stream: Option<Stream>) -> Result<bool> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.start(target, put, source, stream.map_or(Manner::Waiting, Manner::OnStream)) }?
            .is_some())
    }

    /// Starts a put that can be waited for alone. `None` if no room for it was made within `limit`, which may be zero.
    ///
    /// # Safety
    /// As [`Self::put`].
    #[inline]
    pub unsafe fn put_with_ticket(
        &self,
        target: &Target,
        put: Put,
        source: u64,
        limit: Duration,
    ) -> Result<Option<Ticket>> {
        // SAFETY: the caller's promise.
        unsafe { self.start(target, put, source, Manner::Ticketed(limit)) }
    }

    /// Waits until one put has landed. Its source is then free.
    pub fn wait_for(&self, ticket: Ticket, limit: Duration) -> Result<bool> {
        self.status()?;
        match ticket {
            Ticket::Landed => Ok(true),
            Ticket::OnGpu(number) if self.gpu.get().is_some_and(|gpu| gpu.has_given(number)) => {
                self.await_gpu(&mut Waiter::new(limit), |gpu| gpu.has_passed(number))
            }
            Ticket::OnGpu(_) => Err(CoreError::Stale("ticket").into()),
            Ticket::Relayed { rank, mark } => {
                let check = |state: &mut State| Ok(state.protocol.has_landed(rank, mark)?.then_some(()));
                Ok(self.wait(&mut Waiter::new(limit), check)?.is_some())
            }
        }
    }

    /// Waits until every put that was started before has landed. Puts on a stream count once it has passed them.
    pub fn flush(&self, limit: Duration) -> Result<bool> {
        let (mut waiter, mut state) = (Waiter::new(limit), self.state());
        for rank in 0..self.ranks() {
            state.protocol.mark(rank);
        }
        drop(state);
        // Marking again as each member's turn comes saves a list of marks, and asks nothing new.
        let (mut rank, mut mark) = (0, None);
        let relayed = self.wait(&mut waiter, |state| {
            state.failure()?;
            while rank < self.ranks() {
                let wanted = *mark.get_or_insert_with(|| state.protocol.mark(rank));
                if !state.protocol.has_landed(rank, wanted)? {
                    return Ok(None);
                }
                (rank, mark) = (rank + 1, None);
            }
            Ok(Some(()))
        })?;
        Ok(self.await_gpu(&mut waiter, Gpu::is_idle)? && relayed.is_some())
    }

    /// The ticket means nothing unless the manner is [`Manner::Ticketed`].
    ///
    /// # Safety
    /// As [`Self::put`].
    #[inline]
    unsafe fn start(&self, target: &Target, put: Put, source: u64, manner: Manner) -> Result<Option<Ticket>> {
        self.status()?;
        put.check(target.size)?;
        if put.signal.is_some() && !target.is_aligned {
            return Err(Error::argument("a signal needs a target whose address is a multiple of 8"));
        }
        if target.is_revoked.load(Relaxed) {
            return Err(CoreError::Stale("target's memory").into());
        }
        if source == 0 && put.len > 0 {
            return Err(boundary::null("source"));
        }
        // SAFETY: the caller's promise, and the put has been checked against its target.
        unsafe {
            match (target.kind, target.address, manner) {
                (MemoryKind::Host, Some(base), Manner::Waiting | Manner::Ticketed(_)) => {
                    self.copy_on_host(target, base, put, source);
                    Ok(Some(Ticket::Landed))
                }
                _ => {
                    let source = Span { base: source, len: put.len };
                    self.start_indirectly(target, put, source, manner)
                        .map_err(|error| self.fail_on_gpu(error))
                }
            }
        }
    }

    /// # Safety
    /// As [`Self::put`], with `put` inside the target, which is mapped at `base`.
    #[inline]
    unsafe fn copy_on_host(&self, target: &Target, base: u64, put: Put, source: u64) {
        let (to, from, len) = ((base + put.offset) as *mut u8, source as *const u8, put.len as usize);
        // SAFETY: the caller's promise. Only our own memory can overlap the source.
        unsafe {
            match len {
                0 => {}
                8 => to.cast::<u64>().write_unaligned(from.cast::<u64>().read_unaligned()),
                _ if put.len > MAX_COPIED && target.rank != self.rank => {
                    self.copy_long(HostCopy { to, from, len, stores: Stores::Plain });
                }
                _ => ptr::copy(from, to, len),
            }
            // A mapped target is on this machine, and so has a doorbell. `start` has checked the word's alignment.
            if let (Some(signal), Some(doorbell)) = (put.signal, &target.doorbell) {
                doorbell.signal(AtomicU64::from_ptr((base + signal.offset) as *mut u64), signal.value);
            }
        }
        target.count(put.len);
    }

    /// # Safety
    /// As [`HostCopy::run`].
    unsafe fn copy_long(&self, copy: HostCopy) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.jobs.try_lock() {
                Ok(mut jobs) => copy_in_bulk(&self.runtime.resources.pool, &mut jobs, copy),
                // Another thread has the pool.
                Err(_) => copy.run(),
            }
        }
    }

    /// # Safety
    /// As [`Self::put`], with `put` inside the target.
    unsafe fn start_indirectly(
        &self,
        target: &Target,
        put: Put,
        source: Span,
        manner: Manner,
    ) -> Result<Option<Ticket>> {
        let is_to_gpu = target.kind == MemoryKind::Gpu;
        let gpu = self.gpu.get().filter(|_| is_to_gpu);
        let allocation = if is_to_gpu { classify(source, Hint::GpuIfKnown)? } else { None };
        let stream = if let Manner::OnStream(stream) = manner { Some(stream) } else { None };
        if stream.is_some() && (gpu.is_none() || (allocation.is_none() && put.len > 0)) {
            return Err(Error::argument("a put on a stream needs a GPU window, and a source in GPU memory"));
        }
        let Some((base, gpu)) = target.address.zip(gpu) else {
            // SAFETY: the caller's promise.
            return unsafe { self.relay(target, put, (source, allocation), manner) };
        };
        if allocation.is_some_and(|allocation| !allocation.is_readable_from(&gpu.context)) {
            return Err(Error::argument(
                "the source lies on another GPU, which has not granted the group's GPU access to it",
            ));
        }
        // Our kernel can read only its own GPU, while the driver's copy reads any source.
        let is_from_gpu = allocation.is_some_and(|allocation| allocation.device == gpu.context.device);
        let to = base + put.offset;
        let signal = put.signal.map(|signal| (base + signal.offset, signal.value));
        // SAFETY: the caller's promise, and a target is dropped only once the GPU has settled.
        unsafe { gpu.put(stream, GpuPut { to, from: source.base, len: put.len, is_from_gpu, signal }) }?;
        target.count(put.len);
        Ok(Some(if matches!(manner, Manner::Ticketed(_)) {
            Ticket::OnGpu(gpu.give_ticket()?)
        } else {
            Ticket::Landed
        }))
    }

    /// # Safety
    /// As [`Self::put`], with a source that lies in this allocation, or else in host memory.
    unsafe fn relay(
        &self,
        target: &Target,
        put: Put,
        (span, allocation): (Span, Option<Allocation>),
        manner: Manner,
    ) -> Result<Option<Ticket>> {
        let mut order =
            Order { rank: target.rank, region: target.region, kind: target.kind, put, source: None };
        let on_stream = match (manner, self.gpu.get()) {
            (Manner::OnStream(stream), Some(gpu)) => Some((gpu, stream)),
            _ => None,
        };
        if let Some((gpu, stream)) = on_stream {
            // SAFETY: the caller's promise.
            unsafe { gpu.refuse_capture(stream) }?;
        }
        let mut copied: &[u8] = &[];
        if !target.reads_at_once(&put) {
            let gpu = allocation.map(|allocation| self.runtime.gpu_source(allocation)).transpose()?;
            let key = self.state().links.local.sources.insert(Source { span, gpu, gate: None });
            order.source = Some(key.map_err(|_| CoreError::Full("table of sources"))?);
        } else if put.len > 0 {
            // SAFETY: the caller's promise, and the target is host memory.
            copied = unsafe { slice::from_raw_parts(span.base as *const u8, put.len as usize) };
        }
        let queued = match on_stream {
            // SAFETY: the caller's promise.
            Some((gpu, stream)) => unsafe { self.queue_at_gate(order, gpu, stream) },
            None => self.queue(&order, copied, manner),
        };
        if let Some(key) = order.source.filter(|_| !matches!(queued, Ok(Some(_)))) {
            self.state().links.local.sources.remove(key);
        }
        queued
    }

    fn queue(&self, order: &Order, copied: &[u8], manner: Manner) -> Result<Option<Ticket>> {
        let attempt = |state: &mut State| {
            let mut ticket = state.queue(order, copied)?.then_some(Ticket::Landed);
            if ticket.is_some() && matches!(manner, Manner::Ticketed(_)) {
                ticket = Some(Ticket::Relayed { rank: order.rank, mark: state.protocol.mark(order.rank) });
            }
            self.drive_with(state, order.rank);
            Ok(ticket)
        };
        let at_once = attempt(&mut self.state())?;
        if at_once.is_some() {
            return Ok(at_once);
        }
        let limit = if let Manner::Ticketed(limit) = manner { limit } else { self.timeout };
        self.wait(&mut Waiter::new(limit), attempt)
    }

    /// # Safety
    /// The stream must be live.
    unsafe fn queue_at_gate(&self, order: Order, gpu: &Gpu, stream: Stream) -> Result<Option<Ticket>> {
        let gate = self.wait(&mut Waiter::new(self.timeout), |state| {
            state.failure()?;
            state.protocol.require(order.rank)?;
            state.need = Need::Now;
            self.rouse(state);
            Ok(state.gates.as_mut().and_then(|gates| gates.add(order)))
        })?;
        let Some(gate) = gate else { return Ok(None) };
        let [reached, opened] =
            [&gpu.words.reached, &gpu.words.opened].map(|words| words[gate.index].as_ptr() as u64);
        // SAFETY: the caller's promise, and the words stay until the context has been drained.
        let launched = unsafe { gpu.wait(stream, Some(reached), opened, gate.turn) };
        if launched.is_err()
            && let Some(gates) = &mut self.state().gates
        {
            gates.cancel(gate);
        }
        launched.map(|()| Some(Ticket::Landed))
    }
}

//! One put: a copy where the target is mapped, and otherwise an order to relay.

use std::sync::atomic::AtomicU64;
use std::time::Duration;
use std::{ptr, slice};

use putlane_core::group::rma::{Effect, MAX_COPIED, Need, Put, Signal};
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_platform::cuda::Allocation;
use putlane_platform::host::{End, HostCopy, Stores, copy_in_bulk};
use putlane_platform::memory::{Hint, classify};
use putlane_platform::{Error, ErrorKind, Result, boundary};

use super::local::Loan;
use super::member::Group;
use super::protocol::Order;
use super::state::State;
use super::target::Target;
use super::ticket::Ticket;
use putlane_platform::cuda::ordered::{Gpu, GpuPut, Stream};
use putlane_platform::os::wait::Waiter;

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
    pub unsafe fn put(
        &self,
        target: &Target,
        put: (Put, Effect),
        source: u64,
        stream: Option<Stream>,
    ) -> Result<bool> {
        let manner = stream.map_or(Manner::Waiting, Manner::OnStream);
        // SAFETY: the caller's promise.
        Ok(unsafe { self.start(target, put, source, manner) }?.is_some())
    }

    /// Starts a put that can be waited for alone. `None` if no room for it was made within `limit`, which may be zero.
    ///
    /// # Safety
    /// As [`Self::put`].
    #[inline]
    pub unsafe fn put_with_ticket(
        &self,
        target: &Target,
        put: (Put, Effect),
        source: u64,
        limit: Duration,
    ) -> Result<Option<Ticket>> {
        // SAFETY: the caller's promise.
        unsafe { self.start(target, put, source, Manner::Ticketed(limit)) }
    }

    /// The ticket means nothing unless the manner is [`Manner::Ticketed`].
    ///
    /// # Safety
    /// As [`Self::put`].
    #[inline]
    unsafe fn start(
        &self,
        target: &Target,
        (put, effect): (Put, Effect),
        source: u64,
        manner: Manner,
    ) -> Result<Option<Ticket>> {
        self.status()?;
        target.check(&put)?;
        if source == 0 && put.len > 0 {
            return Err(boundary::null("source"));
        }
        // SAFETY: the caller's promise, and the put has been checked against its target.
        unsafe {
            match (target.kind, target.address, manner) {
                (MemoryKind::Host, Some(base), Manner::Waiting | Manner::Ticketed(_)) => {
                    self.copy_on_host(target, base, (put, effect), source);
                    Ok(Some(Ticket::Landed))
                }
                _ => {
                    let source = Span { base: source, len: put.len };
                    self.start_indirectly(target, (put, effect), source, manner)
                        .map_err(|error| self.fail_on_gpu(error))
                }
            }
        }
    }

    /// # Safety
    /// As [`Self::put`], with `put` inside the target, which is mapped at `base`.
    #[inline]
    unsafe fn copy_on_host(&self, target: &Target, base: u64, (put, effect): (Put, Effect), source: u64) {
        let (to, from, len) = ((base + put.offset) as *mut u8, source as *const u8, put.len as usize);
        // SAFETY: the caller's promise.
        unsafe {
            self.copy_mapped(HostCopy { to, from, len, stores: Stores::Racing(End::Destination) });
            // A mapped target is on this machine, and so has a doorbell. `start` has checked the word's alignment.
            if let (Some(signal), Some(doorbell)) = (put.signal, &target.doorbell) {
                let word = AtomicU64::from_ptr((base + signal.offset) as *mut u64);
                if effect == Effect::Add {
                    doorbell.add(word, signal.value)
                } else {
                    doorbell.signal(word, signal.value)
                }
            }
        }
        target.count(put.len);
    }

    /// Copies to or from a target in host memory.
    ///
    /// # Safety
    /// As [`HostCopy::run`]. The ranges may overlap if nothing else touches them meanwhile.
    #[inline]
    pub(super) unsafe fn copy_mapped(&self, copy: HostCopy) {
        // SAFETY: the caller's promise.
        unsafe {
            if copy.to.addr().abs_diff(copy.from.addr()) < copy.len {
                ptr::copy(copy.from, copy.to, copy.len);
            } else if copy.len as u64 > MAX_COPIED {
                self.copy_long(copy);
            } else {
                copy.run();
            }
        }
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
        (mut put, effect): (Put, Effect),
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
            return unsafe { self.relay(target, (put, effect), (source, allocation), manner) };
        };
        gpu.check_reach(allocation, "source")?;
        let owners_addition = put.signal.take_if(|_| effect == Effect::Add && !target.adds_directly);
        if let Some(stream) = stream.filter(|_| owners_addition.is_some()) {
            // SAFETY: the caller's promise.
            unsafe { gpu.refuse_capture(stream) }?;
        }
        // Our kernel can read only its own GPU, while the driver's copy reads any source.
        let is_from_gpu = allocation.is_some_and(|allocation| allocation.device == gpu.context.device);
        let to = base + put.offset;
        let signal = put.signal.map(|signal| (base + signal.offset, signal.value, effect));
        // SAFETY: the caller's promise, and a target is dropped only once the GPU has settled.
        unsafe { gpu.put(stream, GpuPut { to, from: source.base, len: put.len, is_from_gpu, signal }) }?;
        target.count(put.len);
        if let Some(signal) = owners_addition {
            // SAFETY: the caller's promise.
            return unsafe { self.relay_addition(target, signal, manner) }.map(Some);
        }
        Ok(Some(if matches!(manner, Manner::Ticketed(_)) {
            Ticket::OnGpu(gpu.give_ticket()?)
        } else {
            Ticket::Landed
        }))
    }

    /// Has the owner of mapped GPU memory add to it, behind the copies that we have queued. Those cannot be taken back, so
    /// it ends the group if it fails.
    ///
    /// # Safety
    /// As [`Self::put`].
    unsafe fn relay_addition(&self, target: &Target, signal: Signal, manner: Manner) -> Result<Ticket> {
        let relay = || {
            // A stream's own order takes the place of this wait.
            if !matches!(manner, Manner::OnStream(_))
                && !self.await_gpu(&mut Waiter::new(self.timeout), Gpu::is_idle)?
            {
                return Ok(None);
            }
            let put = Put { offset: 0, len: 0, signal: Some(signal) };
            // SAFETY: the caller's promise, and there is no source.
            unsafe { self.relay(target, (put, Effect::Add), (Span { base: 0, len: 0 }, None), manner) }
        };
        let late =
            || Error::new(ErrorKind::Remote, "an addition could not follow its data in the group's time");
        relay().and_then(|ticket| ticket.ok_or_else(late)).map_err(|error| self.fail(error))
    }

    /// # Safety
    /// As [`Self::put`], with a source that lies in this allocation, or else in host memory.
    unsafe fn relay(
        &self,
        target: &Target,
        (put, effect): (Put, Effect),
        (span, allocation): (Span, Option<Allocation>),
        manner: Manner,
    ) -> Result<Option<Ticket>> {
        let mut order =
            Order { rank: target.rank, region: target.region, kind: target.kind, put, effect, source: None };
        if target.rank == self.rank {
            self.link_to_self()?;
        }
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
            order.source = Some(self.state().links.local.lend(Loan::new(target.rank, span, gpu))?);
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
            self.state().links.local.end_loan(key);
        }
        queued
    }

    fn queue(&self, order: &Order, copied: &[u8], manner: Manner) -> Result<Option<Ticket>> {
        let attempt = |state: &mut State| {
            let mut ticket = state.queue(order, copied)?.then_some(Ticket::Landed);
            if ticket.is_some() && matches!(manner, Manner::Ticketed(_)) {
                ticket = Some(Ticket::of(order.rank, state.protocol.mark(order.rank)));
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
            [&gpu.words.reached, &gpu.words.opened].map(|words| gpu.words.for_kernels(&words[gate.index]));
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

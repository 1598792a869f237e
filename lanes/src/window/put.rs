//! One put: a copy where the target is mapped, and otherwise an order to relay.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::{ptr, slice};

use putlane_core::Error as CoreError;
use putlane_core::region::{MemoryKind, Span};
use putlane_core::window::{MAX_COPIED, Put};

use super::gpu::{Gpu, GpuPut, Stream};
use super::local::gpu_allocation;
use super::member::Order;
use super::pace::Pace;
use super::wires::Source;
use super::{Group, Target, invalid};
use crate::cuda::Location;
use crate::cuda::driver;
use crate::host::{HostCopy, Stores, copy_in_bulk};
use crate::{Result, boundary};

impl Target {
    /// Whether such a put is a copy by the CPU that is over in a moment.
    #[inline]
    pub fn takes_at_once(&self, put: &Put) -> bool {
        self.kind == MemoryKind::Host && self.address.is_some() && put.len <= MAX_COPIED
    }
}

impl Group {
    /// Starts a put, at once or when `stream` comes to it. False if no room for it was made in the group's time.
    ///
    /// # Safety
    /// The target must be this group's, and the stream live. The source must be readable until the put has landed,
    /// and by the CPU if the target is host memory.
    #[inline]
    pub unsafe fn put(&self, target: &Target, put: Put, source: u64, stream: Option<Stream>) -> Result<bool> {
        self.status()?;
        put.check(target.size)?;
        if put.signal.is_some() && !target.is_aligned {
            return Err(invalid("a signal needs a target whose address is a multiple of 8"));
        }
        if target.is_gone.load(Relaxed) {
            return Err(CoreError::Stale("target's memory").into());
        }
        if source == 0 && put.len > 0 {
            return Err(boundary::null("source"));
        }
        // SAFETY: the caller's promise, and the put has been checked against its target.
        unsafe {
            match (target.kind, target.address, stream) {
                (MemoryKind::Host, Some(base), None) => self.copy_on_host(target, base, put, source),
                _ => {
                    return self
                        .put_indirectly(target, put, Span { base: source, len: put.len }, stream)
                        .map_err(|error| self.fail_on_gpu(error));
                }
            }
        }
        target.tally.iter().for_each(|tally| tally.count(put.len));
        Ok(true)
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
                _ if put.len > MAX_COPIED
                    && target.rank != self.rank
                    && self.copy_long(HostCopy { to, from, len, stores: Stores::Plain }) => {}
                _ => ptr::copy(from, to, len),
            }
            if let Some(signal) = put.signal {
                // Pairs with the waiter's acquire, and publishes the data. `put` has checked its alignment.
                AtomicU64::from_ptr((base + signal.offset) as *mut u64).store(signal.value, Release);
            }
        }
    }

    /// False if another thread has the pool.
    ///
    /// # Safety
    /// As [`HostCopy::run`].
    unsafe fn copy_long(&self, copy: HostCopy) -> bool {
        // SAFETY: the caller's promise.
        self.jobs
            .try_lock()
            .map(|mut jobs| unsafe { copy_in_bulk(self.runtime.copy_pool(), &mut jobs, copy) })
            .is_ok()
    }

    /// # Safety
    /// As [`Self::put`], with `put` inside the target.
    unsafe fn put_indirectly(
        &self,
        target: &Target,
        put: Put,
        source: Span,
        stream: Option<Stream>,
    ) -> Result<bool> {
        let gpu = self.gpu.get().filter(|_| target.kind == MemoryKind::Gpu);
        let kind = if target.kind == MemoryKind::Gpu { kind_of(source)? } else { MemoryKind::Host };
        if stream.is_some() && (gpu.is_none() || (kind == MemoryKind::Host && put.len > 0)) {
            return Err(invalid("a put on a stream needs a GPU window, and a source in GPU memory"));
        }
        let Some((base, gpu)) = target.address.zip(gpu) else {
            // SAFETY: the caller's promise.
            return unsafe { self.relay(target, put, (source, kind), gpu.zip(stream)) };
        };
        let (to, is_from_gpu) = (base + put.offset, kind == MemoryKind::Gpu);
        let signal = put.signal.map(|signal| (base + signal.offset, signal.value));
        // SAFETY: the caller's promise, and a target is dropped only once the GPU has settled.
        unsafe { gpu.put(stream, GpuPut { to, from: source.base, len: put.len, is_from_gpu, signal }) }?;
        target.tally.iter().for_each(|tally| tally.count(put.len));
        Ok(true)
    }

    /// # Safety
    /// As [`Self::put`], with a source of this kind.
    unsafe fn relay(
        &self,
        target: &Target,
        put: Put,
        (source, kind): (Span, MemoryKind),
        on_stream: Option<(&Gpu, Stream)>,
    ) -> Result<bool> {
        let Target { rank, region, .. } = *target;
        let (mut order, mut copied) = (Order { rank, region, kind: target.kind, put, source: None }, &[][..]);
        // SAFETY: the caller's promise.
        let queued = unsafe {
            on_stream.map(|(gpu, stream)| gpu.refuse_capture(stream)).transpose()?;
            match put.len {
                0 => {}
                1..=MAX_COPIED if target.kind == MemoryKind::Host => {
                    copied = slice::from_raw_parts(source.base as *const u8, put.len as usize);
                }
                _ => order.source = Some(self.lend(rank, source, kind)?),
            }
            match on_stream {
                Some((gpu, stream)) => self.queue_behind_gate(order, gpu, stream),
                None => self.queue(&order, copied),
            }
        };
        if let Some(source) = order.source.filter(|source| source.is_temporary && !matches!(queued, Ok(true)))
        {
            let _ = self.state().member(rank).map(|member| member.wires.sending.deregister(source.region));
        }
        queued
    }

    /// Makes a source known to the connection to `rank`: for good if it lies in one of our regions.
    ///
    /// # Safety
    /// The memory must be of this kind, and readable until the put has landed.
    unsafe fn lend(&self, rank: usize, span: Span, kind: MemoryKind) -> Result<Source> {
        let around = self.state().locals.find(|local| local.kind == kind && local.span.contains(span));
        let region = match around {
            Some(region) => self.introduce(rank, region, false)?,
            None => {
                let wires = self.state().member(rank)?.wires.clone();
                // SAFETY: the caller's promise.
                unsafe { wires.sending.register(span, kind) }?
            }
        };
        Ok(Source { span, region, is_temporary: around.is_none(), gate: None })
    }

    fn queue(&self, order: &Order, copied: &[u8]) -> Result<bool> {
        let attempt = |state: &mut super::state::State| {
            let is_queued = state.member(order.rank)?.queue(order, copied);
            self.drive(state, Some(order.rank), false);
            Ok(is_queued.then_some(()))
        };
        let at_once = attempt(&mut self.state())?;
        Ok(at_once.is_some() || self.wait(&mut Pace::new(self.timeout), false, attempt)?.is_some())
    }

    /// # Safety
    /// The stream must be live.
    unsafe fn queue_behind_gate(&self, order: Order, gpu: &Gpu, stream: Stream) -> Result<bool> {
        let words = gpu.words();
        let gate = self.wait(&mut Pace::new(self.timeout), false, |state| {
            state.member(order.rank)?;
            let gate = state.gates.add(words, order);
            self.rouse(state);
            Ok(gate)
        })?;
        let Some(gate) = gate else { return Ok(false) };
        let [reached, opened] = [&words.reached, &words.opened].map(|word| word[gate.index].as_ptr() as u64);
        // SAFETY: the caller's promise, and the words stay until the context has been drained.
        let launched = unsafe { gpu.wait(stream, Some(reached), opened, gate.ticket) };
        launched.map(|()| true).inspect_err(|_| self.state().gates.cancel(words, gate))
    }
}

/// Where the source of a put into GPU memory lives. One on the GPU is checked against its allocation.
fn kind_of(source: Span) -> Result<MemoryKind> {
    let is_on_gpu = |driver| Location::of(driver, source.base).is_some();
    if source.len == 0 || !driver::get().is_ok_and(is_on_gpu) {
        return Ok(MemoryKind::Host);
    }
    gpu_allocation(source).map(|_| MemoryKind::Gpu)
}

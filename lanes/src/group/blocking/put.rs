//! One put: a copy where the target is mapped, and otherwise a job for the relay.

use std::ptr;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use putlane_core::base::lanes::LaneId;
use putlane_core::group::rma::{Addition, Effect, MAX_CARRIED, MAX_COPIED, Need, Put, RelayedPut, Signal};
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_platform::cuda::Allocation;
use putlane_platform::cuda::ordered::{Gpu, GpuPut, Stream};
use putlane_platform::host::{CopyRange, HostCopy, Stores, copy_in_bulk};
use putlane_platform::memory::{Hint, classify};
use putlane_platform::os::wait::Waiter;
use putlane_platform::{Error, ErrorKind, Result, boundary};

use super::gates::GatedPut;
use super::group::BlockingGroup;
use super::target::Target;
use super::ticket::Ticket;
use crate::group::local::BufferRef;
use crate::group::member_memory::MemberMemory;
use crate::group::state::MemberState;

/// When a put starts, and how its end is learnt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    /// If there is room within the group's time. Only a flush tells its end.
    Waiting,
    /// If there is room within the group's time. The call returns once the source has been read, and ends the group if that
    /// takes the group's time too. The target must be host memory.
    UntilRead,
    /// If there is room within this time, which may be zero. Its ticket tells its end.
    Ticketed(Duration),
    /// When the stream comes to it.
    OnStream(Stream),
}

impl BlockingGroup {
    /// Starts a put. `None` if no room for it was made in time. The ticket means nothing unless the manner asks for
    /// one.
    ///
    /// # Safety
    /// The target must be this group's, and a stream live. The source must be readable until the put has landed or
    /// the group has failed and its GPU has settled, and by the CPU if the target is host memory.
    #[inline]
    pub unsafe fn put(
        &self,
        target: &Target,
        (put, effect): (Put, Effect),
        source: u64,
        manner: Manner,
    ) -> Result<Option<Ticket>> {
        self.member.status()?;
        target.memory.check(&put)?;
        if source == 0 && put.len > 0 {
            return Err(boundary::null("source"));
        }
        // SAFETY: the put has been checked against its target, and the caller answers for the source and the stream.
        unsafe {
            match (target.memory.kind, target.memory.address, manner) {
                (MemoryKind::Host, Some(base), Manner::Waiting | Manner::UntilRead | Manner::Ticketed(_)) => {
                    self.copy_on_host(target, base, (put, effect), source);
                    Ok(Some(Ticket::Landed))
                }
                _ => {
                    let source = Span { base: source, len: put.len };
                    self.put_indirectly(target, (put, effect), source, manner)
                        .map_err(|error| self.fail_on_gpu(error))
                }
            }
        }
    }

    /// # Safety
    /// The CPU must be able to read the source, and the put must have been checked against the target, which is host
    /// memory that is mapped at `base`.
    #[inline]
    unsafe fn copy_on_host(&self, target: &Target, base: u64, (put, effect): (Put, Effect), source: u64) {
        let (to, from, len) = ((base + put.offset) as *mut u8, source as *const u8, put.len as usize);
        // SAFETY: the source is readable. The check has put the data and the aligned word inside the target's mapping.
        unsafe {
            self.copy_mapped(HostCopy { to, from, len, stores: Stores::Racing(CopyRange::Destination) });
            // A mapped target is on this machine, and so has a doorbell.
            if let (Some(signal), Some(doorbell)) = (put.signal, &target.doorbell) {
                doorbell.signal(
                    AtomicU64::from_ptr((base + signal.offset) as *mut u64),
                    signal.value,
                    effect,
                );
            }
        }
        target.count(put.len);
    }

    /// Copies to or from a target in host memory.
    ///
    /// # Safety
    /// Both ranges must be valid. They may overlap if nothing else touches them meanwhile.
    #[inline]
    pub(super) unsafe fn copy_mapped(&self, copy: HostCopy) {
        // SAFETY: both ranges are valid, and only `ptr::copy` is given two that overlap.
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
    /// Both ranges must be valid, and must not overlap.
    unsafe fn copy_long(&self, copy: HostCopy) {
        // SAFETY: the ranges are valid and apart, and either call has ended its copy when it returns.
        unsafe {
            match self.jobs.try_lock() {
                Ok(mut jobs) => copy_in_bulk(&self.member.runtime.resources.pool, &mut jobs, copy),
                // Another thread has the pool.
                Err(_) => copy.run(),
            }
        }
    }

    /// Leaves a put to the GPU or to the relay.
    ///
    /// # Safety
    /// The source and a stream must be as [`Self::put`] asks, and the put must have been checked against the target.
    unsafe fn put_indirectly(
        &self,
        target: &Target,
        (mut put, effect): (Put, Effect),
        source: Span,
        manner: Manner,
    ) -> Result<Option<Ticket>> {
        let (memory, is_to_gpu) = (&target.memory, target.memory.kind == MemoryKind::Gpu);
        let gpu = self.gpu.get().filter(|_| is_to_gpu);
        let allocation = if is_to_gpu { classify(source, Hint::GpuIfKnown)? } else { None };
        let stream = if let Manner::OnStream(stream) = manner { Some(stream) } else { None };
        if stream.is_some() && (gpu.is_none() || (allocation.is_none() && put.len > 0)) {
            return Err(Error::argument("a put on a stream needs a GPU window, and a source in GPU memory"));
        }
        let Some((base, gpu)) = memory.address.zip(gpu) else {
            // SAFETY: the caller answers for the source and the stream, and the source has just been classified.
            return unsafe { self.relay(memory, (put, effect), (source, allocation), manner) };
        };
        gpu.check_reach(allocation, "source")?;
        let owners_addition = put.signal.take_if(|_| effect == Effect::Add && !memory.adds_directly);
        if let Some(stream) = stream.filter(|_| owners_addition.is_some()) {
            // SAFETY: the caller's stream is live.
            unsafe { gpu.refuse_capture(stream) }?;
        }
        // Our kernel can read only its own GPU, while the driver's copy reads any source.
        let is_from_gpu = allocation.is_some_and(|allocation| allocation.device == gpu.context.device);
        let to = base + put.offset;
        let signal = put.signal.map(|signal| (base + signal.offset, signal.value, effect));
        // SAFETY: the caller keeps the source and the stream, and a target is dropped only once the GPU has settled.
        unsafe { gpu.put(stream, GpuPut { to, from: source.base, len: put.len, is_from_gpu, signal }) }?;
        target.count(put.len);
        match (owners_addition, manner) {
            // SAFETY: the caller's stream is live.
            (Some(signal), _) => unsafe { self.relay_addition(memory, signal, manner) }.map(Some),
            (None, Manner::Ticketed(_)) => Ok(Some(Ticket::OnGpu(gpu.give_ticket()?))),
            (None, _) => Ok(Some(Ticket::Landed)),
        }
    }

    /// Has the owner of mapped GPU memory add to it, behind the copies that we have queued. Those cannot be taken back,
    /// so it ends the group if it fails.
    ///
    /// # Safety
    /// A stream must be live.
    unsafe fn relay_addition(&self, memory: &MemberMemory, signal: Signal, manner: Manner) -> Result<Ticket> {
        let relay = || {
            // A stream's own order takes the place of this wait.
            if !matches!(manner, Manner::OnStream(_))
                && !self.await_gpu(&mut Waiter::new(self.member.timeout), Gpu::is_idle)?
            {
                return Ok(None);
            }
            let put = Put { offset: 0, len: 0, signal: Some(signal) };
            // SAFETY: the caller's stream is live, and there is no source.
            unsafe { self.relay(memory, (put, Effect::Add), (Span::default(), None), manner) }
        };
        let late =
            || Error::new(ErrorKind::Remote, "an addition could not follow its data in the group's time");
        relay().and_then(|ticket| ticket.ok_or_else(late)).map_err(|error| self.member.fail(error))
    }

    /// # Safety
    /// The source and a stream must be as [`Self::put`] asks. The source must lie in this allocation, or else in host
    /// memory.
    unsafe fn relay(
        &self,
        &MemberMemory { rank, region, kind, lane, .. }: &MemberMemory,
        (mut put, effect): (Put, Effect),
        (span, allocation): (Span, Option<Allocation>),
        manner: Manner,
    ) -> Result<Option<Ticket>> {
        let member = &self.member;
        let addition =
            put.signal.take_if(|_| effect == Effect::Add).map(|signal| Addition { region, signal });
        let put = RelayedPut { region, kind, put, addition };
        if rank == member.rank {
            self.link_to_self()?;
        }
        if let (Manner::OnStream(stream), Some(gpu)) = (manner, self.gpu.get()) {
            // SAFETY: the caller's stream is live, and the caller keeps the source until the stream has passed the put.
            unsafe {
                gpu.refuse_capture(stream)?;
                return self.relay_at_gate(put, self.buffer_ref(rank, span, allocation)?, gpu, stream);
            }
        }
        let source = self.buffer_ref(rank, span, allocation)?;
        // Nothing tells its target of it, and sharing a batch would save it two system calls.
        let is_silent = put.put.signal.is_none() && addition.is_none() && manner == Manner::Waiting;
        let may_wait = is_silent && lane == LaneId::Tcp && span.len <= MAX_CARRIED;
        let attempt = |state: &mut MemberState<_>| {
            state.failure()?;
            // SAFETY: the caller keeps the source readable until the put has landed or the group has failed.
            let receipt = unsafe { state.relay.put_from(&put, &source) }?.map(|sent| match manner {
                Manner::Ticketed(_) => state.relay.protocol.mark(rank),
                _ => sent,
            });
            if may_wait && receipt.is_some() {
                member.drive_unless_in_run(state, rank);
            } else {
                member.drive_with(state, rank);
            }
            Ok(receipt)
        };
        let mut receipt = attempt(&mut member.state())?;
        if receipt.is_none() {
            let limit = if let Manner::Ticketed(limit) = manner { limit } else { member.timeout };
            receipt = member.wait(&mut Waiter::new(limit), attempt)?;
        }
        if let (Some(sent), Manner::UntilRead) = (receipt, manner) {
            self.end_in_time(self.wait_for_receipt(rank, sent, member.timeout))?;
        }
        Ok(receipt.map(|receipt| Ticket::of(rank, receipt)))
    }

    /// The caller's memory as the link to `rank` uses it. It lies in this GPU allocation, or else in host memory.
    pub(super) fn buffer_ref(
        &self,
        rank: usize,
        span: Span,
        allocation: Option<Allocation>,
    ) -> Result<BufferRef> {
        let gpu = allocation.filter(|_| span.len > 0).map(|on_gpu| self.member.runtime.gpu_source(on_gpu));
        Ok(BufferRef::new(rank, span, gpu.transpose()?))
    }

    /// # Safety
    /// The stream must be live, and the source must stay until the stream has passed the put.
    unsafe fn relay_at_gate(
        &self,
        put: RelayedPut,
        source: BufferRef,
        gpu: &Gpu,
        stream: Stream,
    ) -> Result<Option<Ticket>> {
        let (member, rank) = (&self.member, source.rank);
        // It is in the table from now on, so that a deregistration of its memory is noticed.
        let source =
            (source.span.len > 0).then(|| member.state().relay.links.local.add_buffer(source)).transpose()?;
        let gate = member.wait(&mut Waiter::new(member.timeout), |state| {
            state.failure()?;
            state.relay.protocol.require(rank)?;
            state.relay.need = Need::Now;
            member.rouse(state);
            Ok(state.front.as_mut().and_then(|gates| gates.add(GatedPut { rank, put, source })))
        });
        let launched = gate.and_then(|gate| {
            let Some(gate) = gate else { return Ok(None) };
            let [reached, opened] = [&gpu.words.reached, &gpu.words.opened]
                .map(|words| gpu.words.for_kernels(&words[gate.index]));
            // SAFETY: the caller's stream is live, and the words stay until the context has been drained.
            let launched = unsafe { gpu.wait(stream, Some(reached), opened, gate.turn) };
            if launched.is_err()
                && let Some(gates) = &mut member.state().front
            {
                gates.cancel(&gate);
            }
            launched.map(|()| Some(Ticket::Landed))
        });
        if let Some(key) = source.filter(|_| !matches!(launched, Ok(Some(_)))) {
            member.state().relay.links.local.release(key);
        }
        launched
    }
}

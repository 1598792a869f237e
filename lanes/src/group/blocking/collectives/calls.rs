//! Queues a member's collectives, and waits for them.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use putlane_core::collective::{Call, Layout, Team};
use putlane_core::put::ring::route::mapped_lane;
use putlane_platform::cuda::ordered::{Addresses, ExchangeKernel, KernelControl, Sequence, Stream};
use putlane_platform::cuda::{Context, Gate, GatedStream, GpuBuffer, OwnStream};
use putlane_platform::os::wait::Waiter;
use putlane_platform::{Error, ErrorKind, Result, cu, lock, log};

use super::window::MappedWindow;
use crate::group::blocking::group::BlockingGroup;
use crate::runtime::stats::Tally;

/// What a member has in its own context.
pub(super) struct OnGpu {
    pub(super) kernel: ExchangeKernel,
    pub(super) control: Arc<KernelControl>,
    /// The kernels' state, and then room for the proof.
    pub(super) memory: GpuBuffer,
    /// The handles in it go with the context.
    pub(super) sequence: ManuallyDrop<Mutex<Sequence>>,
    pub(super) context: Arc<Context>,
}

/// One member's collectives. Dropping them waits for those that are queued, and ends the group if that takes too long.
pub struct Collectives {
    pub(super) team: Team,
    pub(super) gpu: OnGpu,
    /// A lone member has none.
    pub(super) window: Option<MappedWindow>,
    pub(super) tally: Option<Tally>,
    pub(super) group: Arc<BlockingGroup>,
}

impl Drop for OnGpu {
    fn drop(&mut self) {
        if self.control.check_context().is_ok() {
            // SAFETY: this is its only drop, and nothing uses it afterwards.
            unsafe { ManuallyDrop::drop(&mut self.sequence) };
        }
    }
}

impl Collectives {
    pub fn team(&self) -> Team {
        self.team
    }

    pub fn group(&self) -> &Arc<BlockingGroup> {
        &self.group
    }

    /// The ordinal of their GPU.
    pub fn device(&self) -> i32 {
        self.gpu.context.device
    }

    pub fn control(&self) -> &KernelControl {
        &self.gpu.control
    }

    /// A stream of their context.
    pub fn new_stream(&self) -> Result<OwnStream> {
        self.control().check_context()?;
        OwnStream::new(&self.gpu.context)
    }

    /// The stream for [`Self::start_gated`], of which they may have one.
    pub fn new_gated_stream(&self) -> Result<GatedStream> {
        GatedStream::new(&self.gpu.context, self.gpu.memory.address() + Layout(self.team.seat).gate_relay())
    }

    /// Queues a call that has been [checked](Call::check).
    ///
    /// # Safety
    /// The stream must be a live one of their context, and the buffers valid until it has passed the call.
    pub unsafe fn enqueue(&self, call: Call, stream: Stream) -> Result<()> {
        self.control().check_context()?;
        let (_entered, mut sequence) = (self.gpu.context.enter()?, lock(&self.gpu.sequence));
        // SAFETY: the caller has promised the stream and the buffers, and the sequence keeps launches apart.
        unsafe {
            sequence.begin(stream, [].into_iter(), false)?;
            self.launch(call, stream)?;
            sequence.end(stream, [].into_iter(), stream)
        }
    }

    /// Starts a checked call that has data, and says whether it was admitted. `agree` is told whether it has found room on
    /// this rank's GPU, and must say whether it has on all. [`GatedStream::start`] has the rest.
    ///
    /// # Safety
    /// The stream must be their own. It must pass an admitted call before the buffers end, before another call is
    /// queued, and before this is dropped.
    pub unsafe fn start_gated(
        &self,
        call: Call,
        gated: &mut GatedStream,
        agree: impl FnOnce(bool) -> bool,
    ) -> Result<bool> {
        let mut launches = self.team.launches(call);
        let Some(first) = launches.next() else { return Ok(true) };
        // SAFETY: the caller has promised the stream and the buffers, and keeps launches apart. One that is turned back
        // touches only its gate.
        let launch =
            |stream, launch, gate| unsafe { self.gpu.kernel.launch(stream, launch, self.addresses(gate)) };
        let started =
            gated.start(|stream, gate| launch(stream, first, gate).map(|()| first.work.grid.blocks), agree);
        // The others have heard that this rank has no room, and so an error must leave it where they are.
        if !started
            .inspect_err(|error| log::info(format_args!("a collective could not start: {error}")))
            .unwrap_or(false)
        {
            return Ok(false);
        }
        self.count(call);
        launches.try_for_each(|later| {
            let _entered = self.gpu.context.enter()?;
            launch(gated.stream().raw(), later, Gate::OPEN)
        })?;
        Ok(true)
    }

    /// Begins a turn in which the caller may queue other work on these streams, and which [`Self::end_turn`] ends.
    /// [`Sequence::begin`] has the rest.
    ///
    /// # Safety
    /// The streams must be live ones of their context. No other turn or call may begin before this one's end.
    pub unsafe fn begin_turn(
        &self,
        first: Stream,
        others: impl Iterator<Item = Stream>,
        runs_beside: bool,
    ) -> Result<Stream> {
        let _entered = self.gpu.context.enter()?;
        // SAFETY: the caller has promised the streams.
        unsafe { lock(&self.gpu.sequence).begin(first, others, runs_beside) }
    }

    /// Queues checked calls on the stream that [`Self::begin_turn`] returned, and ends the turn.
    ///
    /// # Safety
    /// The streams must be those of the turn, and the buffers valid until they have passed it.
    pub unsafe fn end_turn(
        &self,
        first: Stream,
        others: impl Iterator<Item = Stream>,
        launch_on: Stream,
        mut calls: impl Iterator<Item = Call>,
    ) -> Result<()> {
        let _entered = self.gpu.context.enter()?;
        // SAFETY: the caller has promised the streams and the buffers, and the turn keeps launches apart.
        unsafe {
            let launched = calls.try_for_each(|call| self.launch(call, launch_on));
            launched.and(lock(&self.gpu.sequence).end(first, others, launch_on))
        }
    }

    /// Waits until every call that has been queued has ended, or is stuck. False if the time ran out.
    pub fn settle(&self, limit: Duration) -> Result<bool> {
        let mut waiter = Waiter::new(limit);
        self.control().check_context()?;
        while !lock(&self.gpu.sequence).is_idle()? && !self.control().is_stuck() {
            if !waiter.pause() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Ends the group unless every call that has been queued ends in time.
    pub fn finish(&self, limit: Duration) -> Result<()> {
        let late = || Error::new(ErrorKind::Remote, "a collective did not end in the time allowed");
        let settled = self.settle(limit).and_then(|is_settled| is_settled.then_some(()).ok_or_else(late));
        settled.map_err(|error| self.group.member.fail(error)).and_then(|()| self.group.member.status())
    }

    /// Waits until no kernel can touch a buffer, without a limit. They end at once if they have been released.
    pub fn drain(&self) {
        if self.control().check_context().is_ok() {
            lock(&self.gpu.sequence).drain();
        }
    }

    /// # Safety
    /// The context must be current, the stream and the buffers valid, and no other launch able to run beside it.
    unsafe fn launch(&self, call: Call, stream: Stream) -> Result<()> {
        let OnGpu { kernel, context, .. } = &self.gpu;
        self.count(call);
        // SAFETY: the caller has promised the stream and the buffers, and dropping us drains the launches.
        unsafe {
            if self.window.is_none() {
                let moves = call.len > 0 && call.input != call.output;
                let copy =
                    || cu!(context.driver, cuMemcpyAsync(call.output, call.input, call.len as usize, stream));
                return if moves { copy() } else { Ok(()) };
            }
            self.team
                .launches(call)
                .try_for_each(|launch| kernel.launch(stream, launch, self.addresses(Gate::OPEN)))
        }
    }

    fn addresses(&self, gate: Gate) -> Addresses<'_> {
        let (OnGpu { control, memory, .. }, parts) =
            (&self.gpu, self.window.as_ref().map_or(&[][..], MappedWindow::parts));
        Addresses { layout: Layout(self.team.seat), parts, state: memory.address(), control, gate }
    }

    fn count(&self, call: Call) {
        if let Some(tally) = &self.tally {
            tally.count_put(mapped_lane(self.team.medium), call.size(self.team.seat.ranks));
        }
    }
}

impl Drop for Collectives {
    fn drop(&mut self) {
        let member = &self.group.member;
        if self.control().check_context().is_ok() {
            let _ = self.finish(member.timeout);
            self.control().release();
            self.drain();
        }
        member.state().kernels.retain(|control| !Arc::ptr_eq(control, &self.gpu.control));
    }
}

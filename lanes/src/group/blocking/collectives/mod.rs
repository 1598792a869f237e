//! Collectives that run as kernels over a window which every member has mapped.

mod proof;
mod window;

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use putlane_core::collective::{Call, Layout, MAX_RANKS, Seat, Team, max_blocks};
use putlane_core::group::CollectiveOp;
use putlane_core::memory::region::MemoryKind;
use putlane_core::put::ring::route::mapped_lane;
use putlane_platform::cuda::ordered::{
    Addresses, ExchangeKernel, KernelControl, OnFailure, Sequence, Stream,
};
use putlane_platform::cuda::{Context, GpuBuffer, OwnStream};
use putlane_platform::os::wait::Waiter;
use putlane_platform::{Error, ErrorKind, Result, cu, lock, log};

use self::window::{MappedWindow, together};
use super::group::BlockingGroup;
use crate::runtime::stats::Tally;

/// What a member asks of its collectives.
#[derive(Clone, Copy, Debug)]
pub struct Wishes {
    /// GPU memory is used only if every member wishes that, and may map all the others'.
    pub medium: MemoryKind,
    /// The least of the members' limits counts.
    pub max_blocks: u32,
    /// Whether a graph's replay is ordered with other calls.
    pub orders_graphs: bool,
    pub on_failure: OnFailure,
}

/// What a member has in its own context.
struct OnGpu {
    kernel: ExchangeKernel,
    control: Arc<KernelControl>,
    /// The kernels' state, and then room for the proof.
    memory: GpuBuffer,
    /// The handles in it go with the context.
    sequence: ManuallyDrop<Mutex<Sequence>>,
    context: Arc<Context>,
}

/// One member's collectives. Dropping them waits for those that are queued, and ends the group if that takes too long.
pub struct Collectives {
    team: Team,
    gpu: OnGpu,
    /// A lone member has none.
    window: Option<MappedWindow>,
    tally: Option<Tally>,
    group: Arc<BlockingGroup>,
}

impl OnGpu {
    fn new(context: Arc<Context>, layout: Layout, wishes: Wishes) -> Result<Self> {
        Ok(Self {
            kernel: ExchangeKernel::load(&context, layout.0.ranks)?,
            control: Arc::new(KernelControl::new(&context, wishes.on_failure)?),
            memory: GpuBuffer::zeroed(&context, layout.state_len() as usize + proof::LONGEST)?,
            sequence: ManuallyDrop::new(Mutex::new(Sequence::new(&context, wishes.orders_graphs)?)),
            context,
        })
    }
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
    /// Makes them together with all other members, and proves them with verified data. If a member cannot start, all
    /// fail and the group goes on.
    pub fn new(group: &Arc<BlockingGroup>, context: Result<Arc<Context>>, wishes: Wishes) -> Result<Self> {
        let member = &group.member;
        let (_alone, ranks) = (member.begin_collective()?, member.ranks());
        if ranks > MAX_RANKS {
            return Err(Error::argument(format_args!(
                "collectives take at most {MAX_RANKS} ranks, not {ranks}"
            )));
        }
        let seat = Seat { rank: member.rank as u32, ranks: ranks as u32 };
        let gpu = together(member, context.and_then(|context| OnGpu::new(context, Layout(seat), wishes)))?;
        let least = |ours: u32| -> Result<u32> {
            let votes =
                member.vote(&mut Waiter::new(member.timeout), CollectiveOp::Routed, |_| ours.into())?;
            Ok(votes.iter().fold(ours, |least, vote| least.min(vote.detail as u32)))
        };
        let (driver, device) = (gpu.context.driver, gpu.context.device);
        let multiprocessors = driver.runs_under_mps(device).then(|| driver.multiprocessors(device));
        let max_blocks = least(max_blocks(wishes.max_blocks, multiprocessors, seat.ranks))?;
        let open = |medium| MappedWindow::open(group, &gpu.context, medium, Layout(seat).window_len(medium));
        let window = match least((wishes.medium == MemoryKind::Gpu).into())? {
            _ if ranks == 1 => None,
            0 => Some(open(MemoryKind::Host)?),
            _ => Some(open(MemoryKind::Gpu).or_else(|refusal| {
                log::info(format_args!("collectives use host memory, not the GPUs': {refusal}"));
                open(MemoryKind::Host)
            })?),
        };
        let team =
            Team { seat, medium: window.as_ref().map_or(wishes.medium, MappedWindow::medium), max_blocks };
        let mut state = member.state();
        state.failure()?;
        state.kernels.push(gpu.control.clone());
        drop(state);
        let mut collectives = Self { team, gpu, window, tally: None, group: group.clone() };
        together(member, proof::run(&collectives))?;
        let stats = &member.runtime.stats;
        collectives.tally = stats.is_wanted().then(|| Tally::new(stats)).inspect(|tally| {
            tally.name_peer("collectives");
            tally.name_ranks(member.rank, None);
        });
        Ok(collectives)
    }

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
    /// The context must be current, the stream and the buffers valid, and a turn begun.
    unsafe fn launch(&self, call: Call, stream: Stream) -> Result<()> {
        let (OnGpu { kernel, control, memory, context, .. }, seat) = (&self.gpu, self.team.seat);
        if let Some(tally) = &self.tally {
            tally.count_put(mapped_lane(self.team.medium), call.size(seat.ranks));
        }
        // SAFETY: the caller has promised the stream and the buffers, and dropping us drains the launches.
        unsafe {
            let Some(window) = &self.window else {
                let moves = call.len > 0 && call.input != call.output;
                let copy =
                    || cu!(context.driver, cuMemcpyAsync(call.output, call.input, call.len as usize, stream));
                return if moves { copy() } else { Ok(()) };
            };
            let addresses =
                Addresses { layout: Layout(seat), parts: window.parts(), state: memory.address(), control };
            self.team.launches(call).try_for_each(|launch| kernel.launch(stream, launch, addresses))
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

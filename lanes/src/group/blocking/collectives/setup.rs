//! The members ready their collectives together.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use putlane_core::collective::{Layout, MAX_RANKS, Seat, Team, max_blocks};
use putlane_core::group::CollectiveOp;
use putlane_core::memory::region::MemoryKind;
use putlane_platform::cuda::ordered::{ExchangeKernel, KernelControl, OnFailure, Sequence};
use putlane_platform::cuda::{Context, GpuBuffer};
use putlane_platform::os::wait::Waiter;
use putlane_platform::{Error, Result, log};

use super::calls::{Collectives, OnGpu};
use super::proof;
use super::window::{MappedWindow, together};
use crate::group::blocking::group::BlockingGroup;
use crate::runtime::stats::{Sent, Tally};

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
            tally.name_peer(Sent::COLLECTIVES);
            tally.name_ranks(member.rank, None);
        });
        Ok(collectives)
    }
}

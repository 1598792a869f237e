//! The built plugin, driven through NCCL's ABI as NCCL's progress thread drives it.

use std::sync::Arc;

use anyhow::Result;
use nccl_sys::host::Plugin;
use nccl_sys::net::{HANDLE_BYTES, PTR_CUDA, PTR_HOST};
use putlane_core::memory::region::MemoryKind;
use putlane_platform::cuda::Context;

use super::clock::timed;
use super::comms::{Comms, IN_FLIGHT, MessageFlow, checked};
use super::data::BenchData;
use super::gpu::{describe_gpu, gpu_of};
use super::idle;
use super::rank::{Introduce, Rank};
use super::spinner::Spinner;
use crate::bench::messages::{Batch, BenchOperation, IdleCost, Start, Timing};

/// How the messages of a batch follow each other.
#[derive(Clone, Copy, PartialEq)]
enum Pattern {
    /// Each waits for rank 1's answer to the one before.
    Echo,
    /// Rank 1 never answers, and this many are open at a time.
    OneWay { window: usize },
}

impl Pattern {
    fn window(self) -> usize {
        match self {
            Self::Echo => 1,
            Self::OneWay { window } => window,
        }
    }

    /// How many places in the sink the messages fill in turn.
    fn slots(self) -> usize {
        match self {
            Self::Echo => 2,
            Self::OneWay { window } => window,
        }
    }
}

struct Gpu {
    context: Arc<Context>,
    spinner: Spinner,
}

pub struct PluginRank {
    rank: usize,
    plugin: Plugin,
    comms: Comms,
    data: BenchData,
    gpu: Option<Gpu>,
}

impl PluginRank {
    pub fn join(start: &Start, memory: MemoryKind, introduce: Introduce) -> Result<Self> {
        // SAFETY: it is our own library.
        let mut plugin = unsafe { Plugin::load(&crate::tree::plugin()?, 12) }?;
        checked(plugin.init(None))?;
        let (context, kind) = match memory {
            MemoryKind::Host => (None, PTR_HOST),
            MemoryKind::Gpu => (Some(gpu_of(start.rank)?), PTR_CUDA),
        };
        let mut data = BenchData::new(start.payload, start.rank, start.largest, IN_FLIGHT, context.as_ref())?;
        let swap = |handle: [u8; HANDLE_BYTES]| Ok(introduce(&handle)?[1 - start.rank][..].try_into()?);
        let comms = Comms::open(&plugin, &mut data, kind, swap)?;
        let gpu = match context {
            Some(context) => Some(Gpu { spinner: Spinner::new(&context)?, context }),
            None => None,
        };
        Ok(Self { rank: start.rank, plugin, comms, data, gpu })
    }

    /// Rank 0 sends `count` messages of `len` bytes.
    fn exchange(&self, count: usize, len: usize, pattern: Pattern) -> Result<()> {
        let Self { plugin, comms, rank, .. } = self;
        let (window, slots) = (pattern.window(), pattern.slots());
        let echo = pattern == Pattern::Echo;
        let (mut sends, mut receives) = (MessageFlow::new(window), MessageFlow::new(window.max(2)));
        let to_send = if echo || *rank == 0 { count } else { 0 };
        let to_receive = if echo || *rank == 1 { count } else { 0 };
        let mut fruitless = 0_u32;
        while sends.finished < to_send || receives.finished < to_receive {
            // An echo's next receive is posted ahead, as NCCL posts them.
            let ahead = if echo { to_receive } else { to_receive.min(receives.finished + window) };
            let moved = receives.advance(plugin, ahead, |turn| comms.receive(plugin, turn % slots, len))?;
            let due = if echo { to_send.min(receives.finished + 1 - rank) } else { to_send };
            if sends.advance(plugin, due, |turn| comms.send(plugin, turn, len))? | moved {
                fruitless = 0;
            }
            // The two processes may share a core.
            fruitless += 1;
            if fruitless > 64 {
                std::thread::yield_now();
            }
        }
        Ok(())
    }
}

impl Rank for PluginRank {
    fn describe(&self) -> String {
        match &self.gpu {
            Some(Gpu { context, .. }) => describe_gpu(context.driver, context.device),
            None => "host memory".into(),
        }
    }

    fn time(&mut self, batch: Batch) -> Result<Timing> {
        let pattern = match batch.operation {
            BenchOperation::PingPong => Pattern::Echo,
            BenchOperation::Stream => Pattern::OneWay { window: IN_FLIGHT },
            _ => Pattern::OneWay { window: 1 },
        };
        self.data.clear(batch, pattern.slots())?;
        let spinning = match &self.gpu {
            Some(gpu) if batch.operation == BenchOperation::IntoBusyGpu && self.rank == 1 => {
                Some(gpu.spinner.start()?)
            }
            _ => None,
        };
        // Empty messages line the ranks up.
        self.exchange(2, 0, Pattern::Echo)?;
        let timing = timed(|| self.exchange(batch.iterations, batch.bytes, pattern))?;
        drop(spinning);
        if pattern == Pattern::Echo || self.rank == 1 {
            self.data.check_from(1 - self.rank, batch, pattern.slots())?;
        }
        Ok(if pattern == Pattern::Echo { timing.shared_by(2) } else { timing })
    }

    fn idle(&mut self) -> Result<IdleCost> {
        let connections = if self.rank == 0 { Some(idle::connection_cost(&self.plugin)?) } else { None };
        Ok(IdleCost { cores: idle::cores()?, connections })
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.comms.close(&self.plugin)?;
        checked(self.plugin.finalize())
    }
}

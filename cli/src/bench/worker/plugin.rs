//! The built plugin, driven through NCCL's ABI as NCCL's progress thread drives it.

use std::sync::Arc;

use anyhow::Result;
use nccl_sys::host::Plugin;
use nccl_sys::net::{HANDLE_BYTES, PTR_CUDA, PTR_HOST};
use putlane_platform::cuda::Context;

use super::clock::timed;
use super::comms::{Comms, Flow, IN_FLIGHT, checked};
use super::data::{Data, word};
use super::gpu::{describe_gpu, gpu_of};
use super::idle;
use super::rank::{Introduce, Rank};
use super::spinner::Spinner;
use crate::bench::messages::{Batch, IdleCost, Operation, Start, Timing};

pub struct PluginRank {
    rank: usize,
    plugin: Plugin,
    comms: Comms,
    data: Data,
    gpu: Option<(Arc<Context>, Spinner)>,
}

impl PluginRank {
    pub fn join(start: &Start, gpu: bool, introduce: Introduce) -> Result<Self> {
        // SAFETY: it is our own library.
        let mut plugin = unsafe { Plugin::load(&crate::tree::plugin()?, 12) }?;
        checked(plugin.init(None))?;
        let context = gpu.then(|| gpu_of(start.rank)).transpose()?;
        let mut data = Data::new(start.rank, start.largest, IN_FLIGHT, context.as_ref())?;
        let swap = |handle: [u8; HANDLE_BYTES]| Ok(introduce(&handle)?[1 - start.rank][..].try_into()?);
        let comms = Comms::open(&plugin, &mut data, if gpu { PTR_CUDA } else { PTR_HOST }, swap)?;
        let gpu =
            context.map(|context| Spinner::new(&context).map(|spinner| (context, spinner))).transpose()?;
        Ok(Self { rank: start.rank, plugin, comms, data, gpu })
    }

    /// Rank 0 sends `count` messages. With `echo`, each waits for rank 1's answer to the one before.
    fn exchange(&self, count: usize, len: usize, window: usize, echo: bool) -> Result<()> {
        let Self { plugin, comms, rank, .. } = self;
        let (mut sends, mut receives) = (Flow::new(window), Flow::new(window.max(2)));
        let (to_send, to_receive) = [(count, 0), (0, count), (count, count)][if echo { 2 } else { *rank }];
        let mut fruitless = 0_u32;
        while sends.finished < to_send || receives.finished < to_receive {
            // An echo's next receive is posted ahead, as NCCL posts them.
            let ahead = if echo { to_receive } else { to_receive.min(receives.finished + window) };
            let slots = if echo { 2 } else { window };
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
        self.gpu
            .as_ref()
            .map_or("host memory".into(), |(context, _)| describe_gpu(context.driver, context.device))
    }

    fn time(&mut self, batch: Batch) -> Result<Timing> {
        let echo = batch.operation == Operation::PingPong;
        let window = if batch.operation == Operation::Stream { IN_FLIGHT } else { 1 };
        let slots = if echo { 2 } else { window };
        self.data.clear(batch, slots)?;
        let spins = batch.operation == Operation::IntoBusyGpu && self.rank == 1;
        let spinning = self.gpu.as_ref().filter(|_| spins).map(|(_, spinner)| spinner.start()).transpose()?;
        // Empty messages line the ranks up.
        self.exchange(2, 0, 1, true)?;
        let timing = timed(|| self.exchange(batch.iterations, batch.bytes, window, echo))?;
        drop(spinning);
        if echo || self.rank == 1 {
            self.data.check(batch, slots, |index| word(1 - self.rank, index))?;
        }
        Ok(timing.shared_by(1 + usize::from(echo)))
    }

    fn idle(&mut self) -> Result<IdleCost> {
        let connections = (self.rank == 0).then(|| idle::connection_cost(&self.plugin)).transpose()?;
        Ok(IdleCost { cores: idle::cores()?, connections })
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.comms.close(&self.plugin)?;
        checked(self.plugin.finalize())
    }
}

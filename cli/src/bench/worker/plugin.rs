//! The built plugin, driven through NCCL's ABI as NCCL's progress thread drives it.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use nccl_sys::host::{Outcome, Part, Plugin};
use nccl_sys::net::{HANDLE_BYTES, Opaque, PTR_CUDA, PTR_HOST};
use putlane_platform::cuda::Context;

use super::data::{Data, shift, word};
use super::spinner::Spinner;
use super::{Introduce, Rank, idle, timed};
use crate::bench::messages::{Batch, IdleCost, Operation, Start, Timing};

/// NCCL keeps this many messages open on a connection.
pub const IN_FLIGHT: usize = 8;

/// The plugin has logged the cause.
fn checked<T>(outcome: Outcome<T>) -> Result<T> {
    outcome.map_err(|status| anyhow!("the plugin returned NCCL's error {status}"))
}

/// A sending and a receiving comm, with the source and the sink registered.
pub struct Comms {
    sender: Opaque,
    receiver: Opaque,
    source: Part,
    sink: Part,
}

impl Comms {
    /// Listens, and connects to the handle that `swap` gives for ours. `data` must outlive the comms.
    pub fn open(
        plugin: &Plugin,
        data: &mut Data,
        kind: c_int,
        swap: impl FnOnce([u8; HANDLE_BYTES]) -> Result<[u8; HANDLE_BYTES]>,
    ) -> Result<Self> {
        let mut handle = [0; HANDLE_BYTES];
        let listener = checked(plugin.listen(0, &mut handle))?;
        let (mut handle, mut ends) = (swap(handle)?, (None, None));
        // SAFETY: the listener and the comms are open, and the buffers have these lengths.
        unsafe {
            let (sender, receiver) = loop {
                match ends {
                    (Some(sender), Some(receiver)) => break (sender, receiver),
                    (sender, receiver) => {
                        ends.0 =
                            if sender.is_some() { sender } else { checked(plugin.connect(0, &mut handle))? };
                        ends.1 =
                            if receiver.is_some() { receiver } else { checked(plugin.accept(listener))? };
                    }
                }
            };
            checked(plugin.close_listen(listener))?;
            let register = |comm: Opaque, data: *mut u8, len: usize| {
                let memory = checked(plugin.register(comm, data.cast(), len, kind));
                memory.map(|memory| Part { data: data.cast(), len, tag: 0, memory })
            };
            let source = register(sender, data.source.at(0), data.source_len)?;
            Ok(Self { sender, receiver, source, sink: register(receiver, data.sink.at(0), data.sink_len)? })
        }
    }

    /// Tries to start one repetition's send.
    pub fn send(&self, plugin: &Plugin, iteration: usize, len: usize) -> Result<Option<Opaque>> {
        let part = Part { data: self.source.data.wrapping_byte_add(shift(iteration)), len, ..self.source };
        // SAFETY: the comm is open, and the plugin checks the part against its registration.
        checked(unsafe { plugin.send(self.sender, part) })
    }

    /// Tries to post a receive into one slot of the sink.
    pub fn receive(&self, plugin: &Plugin, slot: usize, len: usize) -> Result<Option<Opaque>> {
        let part = Part { data: self.sink.data.wrapping_byte_add(slot * len), len, ..self.sink };
        // SAFETY: as in `send`.
        checked(unsafe { plugin.receive(self.receiver, &[part], false) })
    }

    pub fn close(self, plugin: &Plugin) -> Result<()> {
        // SAFETY: the comms are open until they are closed here.
        unsafe {
            checked(plugin.deregister(self.sender, self.source.memory))?;
            checked(plugin.deregister(self.receiver, self.sink.memory))?;
            checked(plugin.close_send(self.sender).and(plugin.close_receive(self.receiver)))
        }
    }
}

/// Messages one way, with some open at a time.
pub struct Flow {
    requests: [Opaque; IN_FLIGHT],
    window: usize,
    started: usize,
    pub finished: usize,
}

impl Flow {
    pub fn new(window: usize) -> Self {
        Self { requests: [null_mut(); IN_FLIGHT], window, started: 0, finished: 0 }
    }

    /// Starts the next message if it comes before `limit`, and tests the oldest. True if either moved.
    pub fn advance(
        &mut self,
        plugin: &Plugin,
        limit: usize,
        start: impl FnOnce(usize) -> Result<Option<Opaque>>,
    ) -> Result<bool> {
        let before = self.started + self.finished;
        if self.started < limit.min(self.finished + self.window)
            && let Some(request) = start(self.started)?
        {
            self.requests[self.started % IN_FLIGHT] = request;
            self.started += 1;
        }
        if self.finished < self.started {
            // SAFETY: the request is open.
            let sizes = checked(unsafe { plugin.test(self.requests[self.finished % IN_FLIGHT]) })?;
            self.finished += usize::from(sizes.is_some());
        }
        Ok(self.started + self.finished > before)
    }
}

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
        let context = gpu.then(|| super::nccl::gpu_of(start.rank)).transpose()?;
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
            .map_or("host memory".into(), |(context, _)| super::describe_gpu(context.driver, context.device))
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

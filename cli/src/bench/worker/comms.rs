//! Connections through the plugin's ABI, and the messages that are open on them.

use std::ffi::c_int;
use std::ptr::null_mut;

use anyhow::{Result, anyhow};
use nccl_sys::host::{Outcome, Part, Plugin};
use nccl_sys::net::{HANDLE_BYTES, Opaque};

use super::data::{BenchData, shift};

/// NCCL keeps this many messages open on a connection.
pub const IN_FLIGHT: usize = 8;

/// Turns NCCL's code into an error. The plugin has logged the cause.
pub fn checked<T>(outcome: Outcome<T>) -> Result<T> {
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
        data: &mut BenchData,
        kind: c_int,
        swap: impl FnOnce([u8; HANDLE_BYTES]) -> Result<[u8; HANDLE_BYTES]>,
    ) -> Result<Self> {
        let mut handle = [0; HANDLE_BYTES];
        let listener = checked(plugin.listen(0, &mut handle))?;
        let mut handle = swap(handle)?;
        let (mut sender, mut receiver) = (None, None);
        // SAFETY: the listener and the comms are open, and the buffers have these lengths.
        unsafe {
            let (sender, receiver) = loop {
                if sender.is_none() {
                    sender = checked(plugin.connect(0, &mut handle))?;
                }
                if receiver.is_none() {
                    receiver = checked(plugin.accept(listener))?;
                }
                if let (Some(sender), Some(receiver)) = (sender, receiver) {
                    break (sender, receiver);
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
        // SAFETY: the comm is open, and the plugin checks the part against its registration.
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
pub struct MessageFlow {
    requests: [Opaque; IN_FLIGHT],
    window: usize,
    started: usize,
    pub finished: usize,
}

impl MessageFlow {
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

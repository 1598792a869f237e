//! The built plugin, driven through NCCL's ABI.

use std::ffi::c_int;
use std::io::{Read, Write};

use libloading::Library;
use nccl_sys::Logger;
use nccl_sys::host::{Outcome, Part, Plugin};
use nccl_sys::net::{HANDLE_BYTES, Opaque};

use crate::conformance::{CASES, End, Slice};
use crate::eventually;
use crate::paths::{built, plugin_path};
use crate::process::Side;
pub use crate::storage::Memory;
use crate::storage::Storage;

/// One table of the plugin, not yet initialised.
pub fn load(version: u32) -> Plugin {
    // SAFETY: the library is our own plugin, whose tables have NCCL's layouts.
    unsafe { Plugin::load(&plugin_path(), version) }.unwrap()
}

/// The newest table, initialised. With no logger, warnings go to standard error.
pub fn start() -> Plugin {
    let mut plugin = load(12);
    plugin.init(None).unwrap();
    plugin
}

/// The logger of a double that stands for NCCL. The plugin finds NCCL's release through it.
pub fn logger() -> Logger {
    symbol_of_double("nccl_identity", "fake_nccl_logger")
}

/// A function of one of the libraries in tests/doubles.
pub fn symbol_of_double<T: Copy>(double: &str, name: &str) -> T {
    // SAFETY: it is our own double, which stays loaded, and each caller names the right type.
    unsafe {
        *Box::leak(Box::new(Library::new(built(&format!("doubles/{double}.so"))).unwrap())).get(name).unwrap()
    }
}

/// One table, initialised as NCCL does it.
pub fn communicator(table: u32) -> Plugin {
    let mut plugin = load(table);
    plugin.init(logger()).unwrap();
    plugin
}

/// Calls a function of the fake CUDA driver that takes no argument, such as one of its counters.
pub fn ask_the_fake_driver<T>(function: &str) -> T {
    // SAFETY: it is our own double, and each caller names the right type.
    unsafe {
        libloading::Library::new("libcuda.so.1").unwrap().get::<extern "C" fn() -> T>(function).unwrap()()
    }
}

/// One end of a connection, with its buffers. Dropping it tears down in NCCL's order.
pub struct Comm<'a> {
    pub plugin: &'a Plugin,
    pub raw: Opaque,
    pub memory: Memory,
    sends: bool,
    side: Option<&'a Side>,
    buffers: Vec<Option<(Storage, Opaque)>>,
}

impl<'a> Comm<'a> {
    pub fn new(plugin: &'a Plugin, raw: Opaque, sends: bool, side: Option<&'a Side>) -> Self {
        Self { plugin, raw, memory: Memory::Host, sends, side, buffers: Vec::new() }
    }

    /// This side's end of a new connection to the other process.
    pub fn open(plugin: &'a Plugin, side: &'a Side, memory: Memory) -> Self {
        Self::open_on(plugin, 0, side, memory)
    }

    /// This side's end of a new connection to the other process, on any of the plugin's devices.
    pub fn open_on(plugin: &'a Plugin, device: c_int, side: &'a Side, memory: Memory) -> Self {
        // NCCL promises neither zeroed contents nor alignment.
        let mut storage = [0xAB; HANDLE_BYTES + 1];
        let handle: &mut [u8; HANDLE_BYTES] = (&mut storage[1..]).try_into().unwrap();
        let raw = if side.sends {
            (&side.socket).read_exact(handle).unwrap();
            eventually(|| plugin.connect(device, handle).unwrap())
        } else {
            let listener = plugin.listen(device, handle).unwrap();
            (&side.socket).write_all(handle).unwrap();
            accept_and_close(plugin, listener, || ())
        };
        let mut comm = Self::new(plugin, raw, side.sends, Some(side));
        comm.memory = memory;
        comm
    }

    /// Both ends of a new connection within this process: the sender's, then the receiver's.
    pub fn pair(plugin: &'a Plugin) -> (Self, Self) {
        let mut handle = [0; HANDLE_BYTES];
        let listener = plugin.listen(0, &mut handle).unwrap();
        Self::pair_through(plugin, listener, handle)
    }

    pub fn pair_through(
        plugin: &'a Plugin,
        listener: Opaque,
        mut handle: [u8; HANDLE_BYTES],
    ) -> (Self, Self) {
        let mut sender = None;
        let receiver = accept_and_close(plugin, listener, || {
            sender = sender.or_else(|| plugin.connect(0, &mut handle).unwrap())
        });
        (Self::new(plugin, sender.unwrap(), true, None), Self::new(plugin, receiver, false, None))
    }

    pub fn part(&self, slice: Slice) -> Part {
        let (storage, memory) = self.buffers[slice.buffer].as_ref().unwrap();
        Part {
            data: (storage.address() + slice.offset) as Opaque,
            len: slice.len,
            tag: slice.tag,
            memory: *memory,
        }
    }

    /// Deregisters a buffer but keeps its memory.
    pub fn deregister(&mut self, buffer: Slice) {
        let (_, memory) = self.buffers[buffer.buffer].as_mut().unwrap();
        // SAFETY: the comm is open.
        unsafe { self.plugin.deregister(self.raw, std::mem::take(memory)) }.unwrap();
    }

    fn storage(&mut self, slice: Slice) -> &mut Storage {
        &mut self.buffers[slice.buffer].as_mut().unwrap().0
    }
}

fn accept_and_close(plugin: &Plugin, listener: Opaque, mut meanwhile: impl FnMut()) -> Opaque {
    // SAFETY: the listener is open until it is closed here.
    unsafe {
        let comm = eventually(|| {
            meanwhile();
            plugin.accept(listener).unwrap()
        });
        plugin.close_listen(listener).unwrap();
        comm
    }
}

/// Moves one verified message between two ends in this process.
pub fn transfer(sender: &mut Comm, from: Slice, receiver: &mut Comm, to: Slice, seed: usize) {
    sender.write(from, &crate::pattern(seed as u64, from.len));
    let (receive, mut send, mut sent, mut received) = (receiver.receive(&[to]), None, None, None);
    eventually(|| {
        received = received.take().or_else(|| receiver.test(receive).unwrap());
        send = send.or_else(|| sender.try_send(from).unwrap());
        sent = sent.take().or_else(|| sender.test(send?).unwrap());
        sent.as_ref().and(received.as_ref()).map(drop)
    });
    assert_eq!((sent, received), (Some(vec![from.len]), Some(vec![from.len])));
    receiver.expect_pattern(to.part(0, from.len), seed);
}

/// Runs every case for each pairing of the sender's and the receiver's memory.
pub fn conform(side: &Side, pairings: &[(Memory, Memory)]) {
    let plugin = start();
    // Keeps the plugin's counters in one report.
    let first = Comm::open(&plugin, side, Memory::Host);
    for &(from, to) in pairings {
        for (name, case) in CASES {
            eprintln!("case: {name}, {from:?} to {to:?}");
            case(&mut Comm::open(&plugin, side, if side.sends { from } else { to }), side.sends);
        }
    }
    drop(first);
    plugin.finalize().unwrap();
}

impl End for Comm<'_> {
    fn buffer(&mut self, len: usize) -> Slice {
        let storage = Storage::new(self.memory, len);
        // SAFETY: the storage is kept until it has been deregistered.
        let memory =
            unsafe { self.plugin.register(self.raw, storage.address() as Opaque, len, storage.kind()) }
                .unwrap();
        self.buffers.push(Some((storage, memory)));
        Slice { buffer: self.buffers.len() - 1, offset: 0, len, tag: 0 }
    }

    fn release(&mut self, buffer: Slice) {
        self.deregister(buffer);
        self.buffers[buffer.buffer] = None;
    }

    fn write(&mut self, slice: Slice, bytes: &[u8]) {
        self.storage(slice).write(slice.offset, bytes);
    }

    fn read(&mut self, slice: Slice) -> Vec<u8> {
        self.storage(slice).read(slice.offset, slice.len)
    }

    fn try_send(&mut self, slice: Slice) -> Outcome<Option<usize>> {
        // SAFETY: the comm is open and the buffer registered.
        Ok(unsafe { self.plugin.send(self.raw, self.part(slice)) }?.map(|request| request as usize))
    }

    fn try_receive(&mut self, slices: &[Slice], completion_optional: bool) -> Outcome<Option<usize>> {
        let parts: Vec<Part> = slices.iter().map(|&slice| self.part(slice)).collect();
        // SAFETY: the comm is open and the buffers registered.
        Ok(unsafe { self.plugin.receive(self.raw, &parts, completion_optional) }?
            .map(|request| request as usize))
    }

    fn test(&mut self, request: usize) -> Outcome<Option<Vec<usize>>> {
        let written = |sizes: [c_int; 16]| sizes.into_iter().map_while(|size| size.try_into().ok()).collect();
        // SAFETY: the request is this comm's.
        Ok(unsafe { self.plugin.test(request as Opaque) }?.map(written))
    }

    fn meet(&mut self) {
        self.side.unwrap().meet();
    }
}

impl Drop for Comm<'_> {
    fn drop(&mut self) {
        // SAFETY: the comm is open until it is closed here, and each handle is its own or NULL.
        unsafe {
            for (_storage, memory) in self.buffers.drain(..).flatten() {
                self.plugin.deregister(self.raw, memory).unwrap();
            }
            if self.sends { self.plugin.close_send(self.raw) } else { self.plugin.close_receive(self.raw) }
                .unwrap();
        }
    }
}

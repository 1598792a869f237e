//! The two connections to one other member, as the core's outbox and inbox use them.

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{ptr, slice};

use putlane_core::region::{MemoryKind, Span};
use putlane_core::table::Key;
use putlane_core::window::{BATCH_BYTES, Courier, Parcel, Porter, SIGNAL_BYTES, Signal};

use super::gates::Gate;
use super::gpu::Words;
use super::local::{Local, Locals};
use crate::{Error, ErrorKind, Message, ReceiveConnection, Result, SendConnection};

/// Batches 0 and 1 leave, and this one arrives.
const ARRIVING: usize = 2;

/// Three batches, known only by address because the connections read and write them on their own.
struct Batches(u64);

impl Batches {
    const BYTES: usize = 3 * BATCH_BYTES;

    fn new() -> Self {
        Self(Box::into_raw(vec![0u8; Self::BYTES].into_boxed_slice()).cast::<u8>() as u64)
    }

    fn part(&self, index: usize, part: Range<usize>) -> Span {
        Span { base: self.0 + (index * BATCH_BYTES + part.start) as u64, len: part.len() as u64 }
    }
}

impl Drop for Batches {
    fn drop(&mut self) {
        // SAFETY: it is the box that `new` leaked, and the connections are gone.
        drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(self.0 as *mut u8, Self::BYTES)) });
    }
}

/// Shared, so that a registration, which may wait for the caller's CUDA context, needs no lock of the group's.
pub struct Wires {
    pub sending: SendConnection,
    pub receiving: ReceiveConnection,
    /// Whether the member is on this machine.
    pub is_near: bool,
    leaving: Key,
    arriving: Key,
    /// Dropped after the connections.
    batches: Batches,
}

impl Wires {
    pub fn new((sending, receiving): (SendConnection, ReceiveConnection)) -> Result<Self> {
        let (batches, is_near) = (Batches::new(), receiving.takes_inline());
        // SAFETY: the batches outlive every use of the connections.
        let (leaving, arriving) = unsafe {
            (
                sending.register(batches.part(0, 0..2 * BATCH_BYTES), MemoryKind::Host)?,
                receiving.register(batches.part(ARRIVING, 0..BATCH_BYTES), MemoryKind::Host)?,
            )
        };
        Ok(Self { sending, receiving, is_near, leaving, arriving, batches })
    }

    pub fn tell(&self, parcel: Parcel, descriptor: Option<OwnedFd>) -> Result<()> {
        self.sending.send_parcel(parcel.encode(&mut [0; Parcel::BYTES])?, descriptor);
        Ok(())
    }

    /// Nothing is read from the caller's memory afterwards, and nothing lands in it.
    pub fn abort(&self, error: &Error) {
        self.sending.abort(error);
        self.receiving.abort(error);
    }
}

/// Memory of the caller's, registered with the sending connection.
#[derive(Clone, Copy)]
pub struct Source {
    pub span: Span,
    pub region: Key,
    /// Whether the registration ends with this put.
    pub is_temporary: bool,
    pub gate: Option<Gate>,
}

pub struct Outward<'a> {
    pub wires: &'a Wires,
    pub words: Option<&'a Words>,
}

impl Courier for Outward<'_> {
    type Error = Error;
    type Source = Source;

    fn batch(&mut self, index: usize) -> &mut [u8] {
        // SAFETY: the outbox asks only for the batch that is not being sent, and only under the group's lock.
        unsafe {
            slice::from_raw_parts_mut(self.wires.batches.part(index, 0..0).base as *mut u8, BATCH_BYTES)
        }
    }

    fn send_part(&mut self, index: usize, part: Range<usize>) -> Result<Option<u32>> {
        let span = self.wires.batches.part(index, part);
        self.wires.sending.send_in_order(&Message { span, region: self.wires.leaving, tag: 0 })
    }

    fn send(&mut self, source: &Source) -> Result<Option<u32>> {
        self.wires.sending.send_in_order(&Message { span: source.span, region: source.region, tag: 0 })
    }

    fn is_sent(&mut self, id: u32) -> Result<bool> {
        self.wires.sending.test(id)
    }

    fn release(&mut self, source: Source) -> Result<()> {
        if source.is_temporary {
            self.wires.sending.deregister(source.region)?;
        }
        source.gate.zip(self.words).into_iter().for_each(|(gate, words)| gate.open(words));
        Ok(())
    }
}

pub struct Inward<'a> {
    pub wires: &'a Wires,
    pub locals: &'a Locals,
    /// The receiving connection's key for each region that it knows.
    pub sinks: &'a mut HashMap<Key, Key>,
}

impl Inward<'_> {
    fn local(&self, region: u64) -> Result<&Local> {
        let unmapped = || Error::new(ErrorKind::Usage, "it put into memory that has been unmapped");
        self.locals.get(Key::from_bits(region)).ok_or_else(unmapped)
    }

    fn in_host(&self, region: u64, offsets: Span) -> Result<*mut u8> {
        let local = self.local(region)?;
        if local.kind != MemoryKind::Host {
            return Err(putlane_core::Error::Protocol("it took GPU memory for host memory").into());
        }
        Ok(local.place(offsets)?.base as *mut u8)
    }
}

impl Porter for Inward<'_> {
    type Error = Error;

    fn receive_batch(&mut self) -> Result<Option<u32>> {
        let span = self.wires.batches.part(ARRIVING, 0..BATCH_BYTES);
        self.wires.receiving.receive(&[Message { span, region: self.wires.arriving, tag: 0 }], false)
    }

    fn batch(&self) -> &[u8] {
        // SAFETY: the inbox reads it only while no receive is open in it.
        unsafe {
            slice::from_raw_parts(self.wires.batches.part(ARRIVING, 0..0).base as *const u8, BATCH_BYTES)
        }
    }

    fn receive(&mut self, region: u64, place: Span) -> Result<Option<u32>> {
        let (local, name) = (self.local(region)?, Key::from_bits(region));
        let span = local.place(place)?;
        let region = match self.sinks.get(&name) {
            Some(&key) => key,
            None => {
                // SAFETY: promised when it was mapped. Unmapping ends this registration.
                let key = unsafe { self.wires.receiving.register(local.span, local.kind) }?;
                *self.sinks.entry(name).or_insert(key)
            }
        };
        self.wires.receiving.receive(&[Message { span, region, tag: 0 }], false)
    }

    fn received(&mut self, id: u32) -> Result<Option<u64>> {
        Ok(self.wires.receiving.test(id)?.map(|sizes| sizes[0]))
    }

    fn write(&self, region: u64, offset: u64, bytes: &[u8]) -> Result<()> {
        let to = self.in_host(region, Span { base: offset, len: bytes.len() as u64 })?;
        // SAFETY: the range lies in a region that is registered, and stays so while we hold the group's lock.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
        Ok(())
    }

    fn signal(&self, region: u64, signal: Signal) -> Result<()> {
        let word = self.in_host(region, Span { base: signal.offset, len: SIGNAL_BYTES })?.cast::<u64>();
        if !word.is_aligned() {
            return Err(putlane_core::Error::Protocol("a signal that is not aligned").into());
        }
        // SAFETY: as in `write`. The release pairs with the waiter's acquire, and publishes the data.
        unsafe { AtomicU64::from_ptr(word) }.store(signal.value, Ordering::Release);
        Ok(())
    }
}

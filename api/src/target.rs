//! Puts into one rank's memory, and gets from it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use putlane_core::base::lanes::LaneId;
use putlane_core::group::rma::{Effect, Put, Signal};
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_lanes::group::blocking::{self as engine, BlockingGroup, Manner, Ticket};
use putlane_platform::Error as Cause;
use putlane_platform::cuda::ordered::Stream;

use crate::buffer::Buffer;
use crate::error::{Error, Result};
use crate::process::ProcessBound;

/// One rank's part of a window, or an imported map.
///
/// Puts land in any order. A signal is never visible before its data, nor before that of earlier puts to this target.
/// It is a `u64` at a multiple of 8, outside the data. A get sees the puts that are known to have landed.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub(crate) group: &'a Arc<BlockingGroup>,
    pub(crate) target: &'a engine::Target,
}

/// A put from memory that the caller keeps.
#[derive(Clone, Copy, Debug)]
pub struct RawPut {
    /// Where the data goes in the target.
    pub offset: usize,
    /// Host memory, or for a target in GPU memory either kind.
    pub source: *const u8,
    /// The length of the data, which may be 0.
    pub len: usize,
    /// What follows the data.
    pub signal: Option<Signal>,
}

impl RawPut {
    #[inline]
    fn describe(&self) -> Put {
        Put { offset: self.offset as u64, len: self.len as u64, signal: self.signal }
    }
}

impl Target<'_> {
    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.target.memory.size as usize
    }

    /// The lane that puts take.
    pub fn lane(&self) -> LaneId {
        self.target.memory.lane
    }

    /// Its start as this process maps it, which kernels may use if it is GPU memory. `None` where puts are relayed.
    pub fn as_ptr(&self) -> Option<*mut u8> {
        self.target.memory.address.map(|address| address as *mut u8)
    }

    /// Copies `source` to `offset`, and returns once it has been read.
    ///
    /// That is at once for host memory that this process maps, and for up to 4096 bytes into any host memory, or 48 KiB on
    /// `tcp`. Any other put waits, and ends the group if that takes the group's time. Only its signal, a
    /// [flush](crate::Group::flush) or a barrier shows that it has landed.
    pub fn put(&self, offset: usize, source: &[u8], signal: Option<Signal>) -> Result<()> {
        self.put_borrowed(offset, source, signal, Effect::Store)
    }

    /// Makes a [`put`](Self::put) whose signal adds its value to the word. Any number of ranks may add to one word, and
    /// the sum wraps. In GPU memory, nothing else may write the word while an addition is on its way.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use putlane_api::{Buffer, Group, Signal, Window};
    /// # let group = Group::join(0, 1, Duration::from_secs(10), |ours, all| Ok(all.copy_from_slice(ours)))?;
    /// # let window = Window::register(&group, Buffer::host(64)?)?;
    /// let target = window.target(0)?;
    /// target.put_add(8, b"one ", Signal { offset: 0, value: 1 })?;
    /// target.put_add(12, b"two", Signal { offset: 0, value: 1 })?;
    /// window.wait(Signal { offset: 0, value: 2 }, Duration::from_secs(10))?;
    ///
    /// let mut both = [0; 7];
    /// target.get(8, &mut both)?;
    /// assert_eq!(&both, b"one two");
    /// # Ok::<(), putlane_api::Error>(())
    /// ```
    pub fn put_add(&self, offset: usize, source: &[u8], signal: Signal) -> Result<()> {
        self.put_borrowed(offset, source, Some(signal), Effect::Add)
    }

    fn put_borrowed(
        &self,
        offset: usize,
        source: &[u8],
        signal: Option<Signal>,
        effect: Effect,
    ) -> Result<()> {
        let put = RawPut { offset, source: source.as_ptr(), len: source.len(), signal };
        // SAFETY: the source is borrowed until it has been read, or until `finish` has made sure that it will not be.
        unsafe {
            if self.target.reads_at_once(&put.describe()) {
                return self.start(put, effect, Manner::Waiting).map(drop);
            }
            if self.target.memory.kind == MemoryKind::Host {
                return self.start(put, effect, Manner::UntilRead).map(drop);
            }
            let ticket = self.start(put, effect, Manner::Ticketed(self.group.member.timeout));
            finish(self.group, ticket.inspect_err(|_| settle(self.group))?)
        }
    }

    /// Fills `destination` from `offset`. If the data does not come in the group's time, the group ends.
    pub fn get(&self, offset: usize, destination: &mut [u8]) -> Result<()> {
        // SAFETY: the destination is borrowed for the whole call.
        unsafe { self.get_raw(offset, destination.as_mut_ptr(), destination.len()) }
    }

    /// Copies `len` bytes from `offset` into host memory, or from a target in GPU memory into either kind. If they do
    /// not come in the group's time, the group ends. Whatever the result, the destination is not written afterwards.
    ///
    /// # Safety
    /// The destination must be writable, and by the CPU if the target is host memory.
    pub unsafe fn get_raw(&self, offset: usize, destination: *mut u8, len: usize) -> Result<()> {
        // SAFETY: the caller's destination is writable during the call, and `finish` returns only once nothing more is
        // written.
        finish(self.group, unsafe { self.start_get(offset, destination, len, self.group.member.timeout) }?)
    }

    /// Starts a [`get_raw`](Self::get_raw), without waiting for any peer. [`Error::TimedOut`] means that there is no
    /// room for the get yet. [`Group::wait_for`](crate::Group::wait_for) takes the ticket.
    ///
    /// # Safety
    /// The destination must be writable, and by the CPU if the target is host memory. It must stay so until the ticket
    /// has been waited for, a flush has ended, or the group has been left.
    pub unsafe fn try_get_raw(&self, offset: usize, destination: *mut u8, len: usize) -> Result<Ticket> {
        // SAFETY: the caller keeps the destination writable until the get has ended or the group has been left.
        unsafe { self.start_get(offset, destination, len, Duration::ZERO) }
    }

    /// # Safety
    /// The destination must be as [`Self::try_get_raw`] asks.
    unsafe fn start_get(&self, offset: usize, to: *mut u8, len: usize, limit: Duration) -> Result<Ticket> {
        let destination = Span { base: to as u64, len: len as u64 };
        // SAFETY: the target is that group's, and the caller keeps the destination until the get has ended.
        let ticket = unsafe { self.group.get(self.target, offset as u64, destination, limit) };
        ticket.inspect_err(|_| settle(self.group))?.ok_or(Error::TimedOut)
    }

    /// Starts to copy a part of `source` to `offset`, without waiting for any peer. [`Error::TimedOut`] means that
    /// there is no room for the put yet. The source must be host memory if the target is.
    ///
    /// ```
    /// # use std::{sync::Arc, time::Duration};
    /// # use putlane_api::{Buffer, Group, Window};
    /// # let group = Group::join(0, 1, Duration::from_secs(10), |ours, all| Ok(all.copy_from_slice(ours)))?;
    /// # let window = Window::register(&group, Buffer::host(1 << 20)?)?;
    /// let mut source = Arc::new(Buffer::host(1 << 20)?);
    /// let pending = window.target(0)?.try_put(0, &source, 0..1 << 20, None)?;
    /// assert!(Arc::get_mut(&mut source).is_none());
    /// pending.wait()?;
    /// assert!(Arc::get_mut(&mut source).is_some());
    /// # Ok::<(), putlane_api::Error>(())
    /// ```
    pub fn try_put(
        &self,
        offset: usize,
        source: &Arc<Buffer>,
        part: Range<usize>,
        signal: Option<Signal>,
    ) -> Result<PendingPut> {
        let span = source.part(part)?;
        if (source.kind(), self.target.memory.kind) == (MemoryKind::Gpu, MemoryKind::Host) {
            return Err(Cause::argument("a put into host memory needs a source in host memory").into());
        }
        let put = RawPut { offset, source: span.base as *const u8, len: span.len as usize, signal };
        // SAFETY: the result keeps the source, shared and so unchanged, until it will no longer be read.
        let ticket = unsafe { self.try_put_raw(put) }.inspect_err(|_| settle(self.group))?;
        Ok(PendingPut { group: ProcessBound::new(self.group.clone()), ticket, source: Some(source.clone()) })
    }

    /// Starts a put, and waits only while the queue to the target is full. After [`Error::TimedOut`] nothing was put.
    ///
    /// # Safety
    /// The source must stay readable and unchanged until a flush has ended or the target has answered, or else until
    /// the group has been left. Only up to 4096 bytes for host memory are sure to have been read on return. The CPU
    /// must be able to read it if the target is host memory.
    #[inline]
    pub unsafe fn put_raw(&self, put: RawPut) -> Result<()> {
        // SAFETY: the caller keeps the source readable until the put has landed or the group has been left.
        unsafe { self.start(put, Effect::Store, Manner::Waiting) }.map(drop)
    }

    /// Starts a put whose signal adds, as that of [`Self::put_add`] does. It waits only while the queue to the target
    /// is full.
    ///
    /// # Safety
    /// The source must be as [`Self::put_raw`] asks.
    #[inline]
    pub unsafe fn put_add_raw(&self, put: RawPut) -> Result<()> {
        // SAFETY: the caller keeps the source readable until the put has landed or the group has been left.
        unsafe { self.start(put, Effect::Add, Manner::Waiting) }.map(drop)
    }

    /// Starts a put without waiting for any peer. [`Group::wait_for`](crate::Group::wait_for) takes the ticket.
    ///
    /// # Safety
    /// The source must be as [`Self::put_raw`] asks. It is also free once the ticket has been waited for.
    pub unsafe fn try_put_raw(&self, put: RawPut) -> Result<Ticket> {
        // SAFETY: the caller keeps the source readable until the put has landed or the group has been left.
        unsafe { self.start(put, Effect::Store, Manner::Ticketed(Duration::ZERO)) }
    }

    /// A put from GPU memory into GPU memory, in the order of a CUDA stream. The source is read after the stream's
    /// earlier work, and is free for its later work. A graph can capture it only on the `cuda` lane.
    ///
    /// # Safety
    /// The stream must be a live one of the context of the window's memory, or NULL. The source and the target must
    /// stay until it has passed the put.
    pub unsafe fn put_on_stream(&self, put: RawPut, stream: Stream) -> Result<()> {
        // SAFETY: the caller's stream is live, and the source and the target stay until it has passed the put.
        unsafe { self.start(put, Effect::Store, Manner::OnStream(stream)) }.map(drop)
    }

    /// A put in the order of a CUDA stream, whose signal adds as that of [`Self::put_add`] does. A graph can capture it
    /// only in a window whose parts all lie on one GPU or are joined by NVLink.
    ///
    /// # Safety
    /// The stream, the source and the target must be as [`Self::put_on_stream`] asks.
    pub unsafe fn put_add_on_stream(&self, put: RawPut, stream: Stream) -> Result<()> {
        // SAFETY: the caller's stream is live, and the source and the target stay until it has passed the put.
        unsafe { self.start(put, Effect::Add, Manner::OnStream(stream)) }.map(drop)
    }

    /// # Safety
    /// The source must be as [`Self::put_raw`] asks, and a stream as [`Self::put_on_stream`] does.
    #[inline]
    unsafe fn start(&self, put: RawPut, effect: Effect, manner: Manner) -> Result<Ticket> {
        // SAFETY: the target is that group's, and the caller answers for the source and the stream.
        let ticket =
            unsafe { self.group.put(self.target, (put.describe(), effect), put.source as u64, manner) };
        ticket?.ok_or(Error::TimedOut)
    }

    /// Whether such a put is a copy by the CPU that is over in a moment.
    #[doc(hidden)]
    #[inline]
    pub fn takes_at_once(&self, put: &RawPut) -> bool {
        self.target.takes_at_once(&put.describe())
    }
}

impl fmt::Debug for Target<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Target");
        fields
            .field("rank", &self.target.memory.rank)
            .field("size", &self.size())
            .field("lane", &self.lane())
            .finish()
    }
}

/// A put that may not have landed yet. It keeps its source, and dropping it waits as [`Self::wait`] does.
#[must_use = "dropping it waits for the put"]
pub struct PendingPut {
    group: ProcessBound<Arc<BlockingGroup>>,
    ticket: Ticket,
    /// `None` once it has been waited for.
    source: Option<Arc<Buffer>>,
}

impl PendingPut {
    /// Whether this put has landed. It does not wait.
    pub fn is_done(&self) -> Result<bool> {
        Ok(self.group.get("put")?.wait_for(self.ticket, Duration::ZERO)?)
    }

    /// Waits until it has landed. If that does not happen in the group's time, the group ends.
    pub fn wait(mut self) -> Result<()> {
        self.end()
    }

    fn end(&mut self) -> Result<()> {
        let Some(_source) = self.source.take() else { return Ok(()) };
        finish(self.group.get("put")?, self.ticket)
    }
}

impl Drop for PendingPut {
    fn drop(&mut self) {
        // A failure stays with the group, whose next call returns it.
        let _ = self.end();
    }
}

impl fmt::Debug for PendingPut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingPut").field("ticket", &self.ticket).finish_non_exhaustive()
    }
}

/// Waits for a put or a get. Whatever the result, the caller's memory is not used afterwards.
fn finish(group: &BlockingGroup, ticket: Ticket) -> Result<()> {
    Ok(group.end_in_time(group.wait_for(ticket, group.member.timeout)).inspect_err(|_| settle(group))?)
}

/// After a failure the GPU may still be using the caller's memory.
fn settle(group: &BlockingGroup) {
    if group.member.status().is_err() {
        group.settle_gpu();
    }
}

//! An established connection: its sends, receives and their requests.

use std::ffi::c_int;
use std::fmt::Display;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU32, AtomicUsize, fence};
use std::sync::{Mutex, Once};
use std::{ptr, slice};

use nccl_sys::Status;
use nccl_sys::net::{OPTIONAL_RECV_COMPLETION, Opaque};
use putlane_core::Error as CoreError;
use putlane_core::memory::region::{MemoryKind, RegistrationKey, Span};
use putlane_core::put::ring::MAX_GROUP;
use putlane_lanes::{Message, ReceiveConnection, SendConnection};
use putlane_platform::boundary::{null, required};
use putlane_platform::{Error, Result, lock};

use crate::guard::Guard;
use crate::{cleared, entry, to_key};

/// NCCL may have 32 requests open for each buffer of a group.
const MAX_REQUESTS: usize = 32 * MAX_GROUP;

/// A message size as some version passes it: `int` up to version 8, then `size_t`.
pub trait Size: Copy + Display + TryInto<c_int> {}
impl Size for c_int {}
impl Size for usize {}

pub enum CommEnd {
    Send(SendConnection),
    Receive(ReceiveConnection),
}

impl CommEnd {
    /// # Safety
    /// The memory must be of this kind, and stay valid until it is deregistered or the connection is dropped.
    pub unsafe fn register(&self, span: Span, kind: MemoryKind) -> Result<RegistrationKey> {
        // SAFETY: the caller's promise is the one that both ask for.
        unsafe {
            match self {
                Self::Send(connection) => connection.register(span, kind),
                Self::Receive(connection) => connection.register(span, kind),
            }
        }
    }

    pub fn deregister(&self, region: RegistrationKey) -> Result<()> {
        match self {
            Self::Send(connection) => connection.deregister(region),
            Self::Receive(connection) => connection.deregister(region),
        }
    }

    pub fn keep_warm(&self) {
        match self {
            Self::Send(connection) => connection.keep_warm(),
            Self::Receive(connection) => connection.keep_warm(),
        }
    }

    /// Fails the connection, so that the peer learns the reason too.
    pub fn abort(&self, error: &Error) {
        match self {
            Self::Send(connection) => connection.abort(error),
            Self::Receive(connection) => connection.abort(error),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Send(c_int),
    Receive,
    Flush,
}

/// What a request pointer points to.
#[derive(Default)]
struct Request {
    /// The comm that issued it, or NULL while this slot is free.
    comm: AtomicPtr<Comm>,
    id: AtomicU32,
    send_size: AtomicI32,
    is_flush: AtomicBool,
}

/// What a comm pointer points to.
pub struct Comm {
    pub end: CommEnd,
    pub guard: Guard,
    /// The regions that NCCL was given no handle for, and which are found by their addresses.
    pub unnamed: Mutex<Vec<(Span, RegistrationKey)>>,
    requests: [Request; MAX_REQUESTS],
    next_request: AtomicUsize,
    has_sent: Once,
}

impl Comm {
    pub fn hand_out(end: CommEnd, guard: Guard) -> Opaque {
        let requests = std::array::from_fn(|_| Request::default());
        Box::into_raw(Box::new(Self {
            end,
            guard,
            unnamed: Mutex::default(),
            requests,
            next_request: AtomicUsize::new(0),
            has_sent: Once::new(),
        }))
        .cast()
    }

    /// # Safety
    /// `pointer` must be NULL, or from `hand_out` and not yet closed.
    pub unsafe fn from<'a>(pointer: Opaque) -> Result<&'a Self> {
        // SAFETY: the caller has promised NULL or an open comm.
        unsafe { pointer.cast::<Self>().as_ref() }.ok_or_else(|| null("comm"))
    }

    /// Runs `start` with a request slot in hand. The result is NULL if either has to wait.
    fn issue(&self, purpose: Purpose, start: impl FnOnce() -> Result<Option<u32>>) -> Result<Opaque> {
        let us = ptr::from_ref(self).cast_mut();
        let mut candidates =
            (0..MAX_REQUESTS).map(|_| &self.requests[self.next_request.fetch_add(1, Relaxed) % MAX_REQUESTS]);
        let claim =
            |request: &&Request| request.comm.compare_exchange(ptr::null_mut(), us, Acquire, Relaxed).is_ok();
        let Some(request) = candidates.find(claim) else { return Ok(ptr::null_mut()) };
        match start() {
            Ok(Some(id)) => {
                request.id.store(id, Relaxed);
                if let Purpose::Send(size) = purpose {
                    request.send_size.store(size, Relaxed);
                }
                request.is_flush.store(purpose == Purpose::Flush, Relaxed);
                Ok(ptr::from_ref(request).cast_mut().cast())
            }
            other => {
                request.comm.store(ptr::null_mut(), Release);
                other.map(|_| ptr::null_mut())
            }
        }
    }

    /// `test` reports sizes as `int` in every version, so no message can be longer.
    fn message<S: Size>(&self, data: Opaque, size: S, tag: c_int, memory: Opaque) -> Result<Message> {
        let len = size.try_into().ok().and_then(|len: c_int| u64::try_from(len).ok());
        let len = len.ok_or_else(|| {
            Error::argument(format_args!("a message holds 0 to {} bytes, not {size}", c_int::MAX))
        })?;
        let (span, mut region) = (Span { base: data as u64, len }, to_key(memory));
        if memory.is_null()
            && let Some(&(_, unnamed)) = lock(&self.unnamed).iter().find(|(around, _)| around.contains(span))
        {
            region = unnamed;
        }
        Ok(Message { span, region, tag })
    }
}

pub unsafe extern "C" fn isend<S: Size>(
    comm: Opaque,
    data: Opaque,
    size: S,
    tag: c_int,
    memory: Opaque,
    _profiler: Opaque,
    request: *mut Opaque,
) -> Status {
    entry("isend", || {
        // SAFETY: NCCL passes a writable output and an open comm, or NULL.
        let (out, comm) = unsafe { (cleared(request, "request")?, Comm::from(comm)?) };
        let CommEnd::Send(connection) = &comm.end else {
            return Err(Error::argument("this comm only receives"));
        };
        let message = comm.message(data, size, tag, memory)?;
        // NCCL has read the GPU's flag with no barrier, so on aarch64 our reads of the data could come before that.
        fence(Acquire);
        // NCCL's tag is the sender's rank, which it tells a plugin in no other way.
        comm.has_sent.call_once(|| connection.name_ranks(tag.unsigned_abs() as usize, None));
        *out = comm.issue(Purpose::Send(message.span.len as c_int), || connection.send(&message))?;
        Ok(())
    })
}

pub unsafe extern "C" fn irecv<S: Size>(
    comm: Opaque,
    count: c_int,
    data: *mut Opaque,
    sizes: *mut S,
    tags: *mut c_int,
    memory: *mut Opaque,
    _profiler: Opaque,
    request: *mut Opaque,
) -> Status {
    // SAFETY: NCCL's contract: the comm is ours, and each array has `count` entries.
    entry("irecv", || unsafe {
        let completion_optional = *required(request, "request")? as usize == OPTIONAL_RECV_COMPLETION;
        let (out, comm) = (cleared(request, "request")?, Comm::from(comm)?);
        let CommEnd::Receive(connection) = &comm.end else {
            return Err(Error::argument("this comm only sends"));
        };
        let count = usize::try_from(count).unwrap_or(0);
        if !(1..=MAX_GROUP).contains(&count) {
            return Err(CoreError::GroupSize(count).into());
        }
        let (data, sizes) = (array(data, count, "data")?, array(sizes, count, "sizes")?);
        let (tags, memory) = (array(tags, count, "tags")?, array(memory, count, "mhandles")?);
        let each =
            (0..count).map(|index| comm.message(data[index], sizes[index], tags[index], memory[index]));
        let messages = each.collect::<Result<heapless::Vec<_, MAX_GROUP>>>()?;
        comm.guard
            .admit_receive(&messages, completion_optional)
            .inspect_err(|error| comm.end.abort(error))?;
        *out = comm.issue(Purpose::Receive, || connection.receive(&messages, completion_optional))?;
        Ok(())
    })
}

/// # Safety
/// `first` must be NULL or point to `count` entries.
unsafe fn array<'a, T>(first: *mut T, count: usize, name: &str) -> Result<&'a [T]> {
    // SAFETY: the caller has promised `count` entries.
    if first.is_null() { Err(null(name)) } else { Ok(unsafe { slice::from_raw_parts(first, count) }) }
}

/// A receive is done only once our own copies have completed, so only an adapter's writes need this.
pub unsafe extern "C" fn iflush(
    comm: Opaque,
    count: c_int,
    data: *mut Opaque,
    sizes: *mut c_int,
    memory: *mut Opaque,
    request: *mut Opaque,
) -> Status {
    // SAFETY: NCCL's contract: the comm is ours, and each array has `count` entries.
    entry("iflush", || unsafe {
        let (out, comm) = (cleared(request, "request")?, Comm::from(comm)?);
        let CommEnd::Receive(connection) = &comm.end else {
            return Err(Error::argument("this comm only sends"));
        };
        let count = usize::try_from(count).unwrap_or(0);
        let (data, sizes) = (array(data, count, "data")?, array(sizes, count, "sizes")?);
        let memory = array(memory, count, "mhandles")?;
        // One flush covers all that the adapter has written to the GPU.
        for index in (0..count).rev().filter(|&index| sizes[index] != 0) {
            if let Some(id) =
                connection.flush(&comm.message(data[index], sizes[index], 0, memory[index])?)?
            {
                *out = comm.issue(Purpose::Flush, || Ok(Some(id)))?;
                // NCCL would take NULL for "done".
                return if out.is_null() { Err(CoreError::Full("table of requests").into()) } else { Ok(()) };
            }
        }
        Ok(())
    })
}

pub unsafe extern "C" fn test(request: Opaque, done: *mut c_int, sizes: *mut c_int) -> Status {
    // SAFETY: NCCL's contract: the request's comm is open, and `sizes` is NULL or has an entry for each buffer.
    entry("test", || unsafe {
        let done = required(done, "done")?;
        *done = 0;
        let request = request.cast::<Request>().as_ref().ok_or_else(|| null("request"))?;
        let comm = request.comm.load(Relaxed).as_ref().ok_or(CoreError::Stale("request"))?;
        let report = |index: usize, size: c_int| {
            if !sizes.is_null() {
                sizes.add(index).write(size);
            }
        };
        match (&comm.end, request.id.load(Relaxed)) {
            (CommEnd::Send(connection), id) if connection.test(id)? => {
                report(0, request.send_size.load(Relaxed))
            }
            (CommEnd::Send(_), _) => return Ok(()),
            (CommEnd::Receive(connection), id) if request.is_flush.load(Relaxed) => {
                if !connection.is_flushed(id)? {
                    return Ok(());
                }
            }
            (CommEnd::Receive(connection), id) => {
                let Some(received) = connection.test(id)? else { return Ok(()) };
                for (index, &size) in received.iter().enumerate() {
                    report(index, size as c_int);
                }
            }
        }
        request.comm.store(ptr::null_mut(), Release);
        *done = 1;
        Ok(())
    })
}

pub unsafe extern "C" fn close(comm: Opaque) -> Status {
    entry("close", || {
        if !comm.is_null() {
            // SAFETY: NCCL's contract: it came from `hand_out`, and neither it nor its requests are used again.
            drop(unsafe { Box::from_raw(comm.cast::<Comm>()) });
        }
        Ok(())
    })
}

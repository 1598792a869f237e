//! From `init` to a registered window.
//!
//! NCCL's releases pass `listen` and `connect` the wrong context, or none, so a context of `init` stands for nothing.
//!
//! Only operations need our CUDA context. GIN announces them by a registration, in the application's own call of
//! `ncclDevCommCreate`. The host calls are set up at the first window whether or not they are ever made, and no call
//! reaches us between that and their first operation. So they start there, unless `PUTLANE_RMA=on` has announced them.
//! The same goes for GIN in the releases that set it up unasked.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use nccl_sys::net::{HANDLE_BYTES, Opaque, PTR_HOST};
use nccl_sys::rma::MR_STRICT_ORDER;
use nccl_sys::{Logger, SUCCESS, Status};
use putlane_core::group::{Contact, MAX_RANKS};
use putlane_core::memory::region::Span;
use putlane_core::nccl::rma::LAST_TO_SET_UP_GIN_UNASKED;
use putlane_lanes::group::Candidate;
use putlane_lanes::group::queued::QueuedGroup;
use putlane_platform::boundary::{null, required};
use putlane_platform::{Error, ErrorKind, Result};

use super::device::QUEUE_DEPTH;
use super::objects::{self, QueueSet, entry_on};
use crate::{cleared, context, entry, environment, logger, to_key, to_pointer};

/// How long a rank waits for the others to connect or to register a window. It is PyTorch's limit for NCCL.
const TIMEOUT: Duration = Duration::from_secs(600);

const _: () = assert!(Contact::BYTES == HANDLE_BYTES);

pub unsafe extern "C" fn init(context: *mut Opaque, _id: u64, logger: Logger) -> Status {
    entry("init", || {
        logger::install(logger);
        // SAFETY: NCCL passes NULL or a writable output.
        *unsafe { required(context, "ctx") }? = std::ptr::dangling_mut();
        Ok(())
    })
}

pub unsafe extern "C" fn finalize(_context: Opaque) -> Status {
    SUCCESS
}

pub unsafe extern "C" fn listen(
    _context: Opaque,
    _device: c_int,
    handle: Opaque,
    listener: *mut Opaque,
) -> Status {
    entry("listen", || {
        // SAFETY: NCCL passes a writable output and room for a whole handle, or NULL.
        let (out, handle) = unsafe { (cleared(listener, "listenComm")?, required(handle.cast(), "handle")?) };
        let candidate = Candidate::new(context::any_runtime()?, MAX_RANKS)?;
        *handle = candidate.contact().encode();
        *out = objects::add_listener(candidate)?;
        Ok(())
    })
}

pub unsafe extern "C" fn close_listen(listener: Opaque) -> Status {
    entry("closeListen", || objects::close_listener(listener))
}

/// Blocks until all ranks have come, or until NCCL sets the word at `abort`.
///
/// # Safety
/// Each pointer must be NULL or valid, and so must the `ranks` handles.
pub unsafe fn connect(
    (handles, ranks, rank): (*mut Opaque, c_int, c_int),
    queues: usize,
    listener: Opaque,
    coll: *mut Opaque,
    abort: *mut u32,
) -> Status {
    entry("connect", || {
        // SAFETY: the caller has promised the output and the handles.
        let (out, contacts) = unsafe { (cleared(coll, "collComm")?, read_contacts(handles, ranks)?) };
        // SAFETY: the caller keeps the flag through the call, and NCCL stores the flag atomically.
        let is_aborted = || !abort.is_null() && unsafe { AtomicU32::from_ptr(abort) }.load(Relaxed) != 0;
        let group = QueuedGroup::join(
            objects::take_candidate(listener)?,
            rank as usize,
            &contacts,
            TIMEOUT,
            is_aborted,
        )?;
        group.reserve(queues.saturating_mul(QUEUE_DEPTH))?;
        if context::any_runtime()?.settings.rma == Some(true) {
            group.expect_operations();
        }
        *out = objects::add_coll(group)?;
        Ok(())
    })
}

/// # Safety
/// `handles` must be NULL or hold `ranks` pointers, each of them NULL or a handle.
unsafe fn read_contacts(handles: *mut Opaque, ranks: c_int) -> Result<Vec<Contact>> {
    if !(1..=MAX_RANKS).contains(&(ranks as usize)) {
        let reason = format_args!("windows take 1 to {MAX_RANKS} ranks, not {ranks}; set PUTLANE_RMA=off");
        return Err(Error::new(ErrorKind::Usage, reason));
    }
    if handles.is_null() {
        return Err(null("handles"));
    }
    let read = |rank: usize| {
        // SAFETY: the caller has promised a handle or NULL for each rank.
        let handle = unsafe { required((*handles.add(rank)).cast::<[u8; HANDLE_BYTES]>(), "a handle") }?;
        Contact::decode(handle)
            .map_err(|error| Error::new(ErrorKind::Usage, format_args!("rank {rank}: {error}")))
    };
    (0..ranks as usize).map(read).collect()
}

pub unsafe extern "C" fn close_coll(coll: Opaque) -> Status {
    entry("closeColl", || objects::close_coll(coll))
}

/// # Safety
/// Each pointer must be NULL or valid.
pub unsafe fn create_context<C>(
    coll: Opaque,
    config: *mut C,
    count: fn(&C) -> c_int,
    context: *mut Opaque,
) -> Status {
    entry_on("createContext", coll, |QueueSet { coll, .. }| {
        // SAFETY: the caller has promised that both pointers are NULL or valid.
        let (out, count) = unsafe { (cleared(context, "ctx")?, count(required(config, "config")?)) };
        let queues =
            usize::try_from(count).map_err(|_| Error::argument(format_args!("nContexts is {count}")))?;
        coll.group.reserve(queues.saturating_mul(QUEUE_DEPTH))?;
        *out = objects::add_context(QueueSet { coll: coll.clone(), queues })?;
        Ok(())
    })
}

pub unsafe extern "C" fn destroy_context(context: Opaque) -> Status {
    entry("destroyContext", || objects::close_context(context))
}

/// Blocks until all ranks have come. The driver tells the memory's kind, and every signal is ordered whatever the flags.
pub unsafe extern "C" fn reg_mr_sym(
    coll: Opaque,
    data: Opaque,
    size: usize,
    kind: c_int,
    flags: u64,
    memory: *mut Opaque,
) -> Status {
    entry_on("regMrSym", coll, |context| {
        // SAFETY: NCCL passes a writable output, and keeps the memory while operations use it.
        unsafe {
            let out = cleared(memory, "mhandle")?;
            *out = to_pointer(context.coll.group.register(Span { base: data as u64, len: size as u64 })?);
        }
        // Each GIN context registers the sources of its `putValue` so, even one that has no signals. Windows come as GPU
        // memory, and the host calls ask for strict order on all that they register for themselves.
        let is_unasked = |release| release <= LAST_TO_SET_UP_GIN_UNASKED;
        if kind == PTR_HOST
            && flags & MR_STRICT_ORDER == 0
            && !environment::stated_release(logger::installed()).is_some_and(is_unasked)
        {
            context.coll.group.expect_operations();
        }
        Ok(())
    })
}

pub unsafe extern "C" fn dereg_mr_sym(coll: Opaque, memory: Opaque) -> Status {
    entry_on("deregMrSym", coll, |context| context.coll.group.deregister(to_key(memory)))
}

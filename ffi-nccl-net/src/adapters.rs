//! The older signatures. Each passes its caller's promises on to the newest.
#![allow(unsafe_op_in_unsafe_fn)]

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use nccl_sys::net::Opaque;
use nccl_sys::{Logger, Status};
use putlane_platform::{Error, ErrorKind};

use crate::context::{ContextOwner, NetContext};
use crate::{comm, entry, environment, logger, registration, setup, to_pointer};

// These are numbered as `ncclGetVersion` gives them. NCCL takes the newest table that it knows.
const LAST_RELEASE_BEFORE_V11: u32 = 22799;
const LAST_RELEASE_BEFORE_V12: u32 = 22999;

/// Before version 11 there is one context for the process, and it is never finalised.
static CONTEXT: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(null_mut());

fn context() -> Opaque {
    CONTEXT.load(Ordering::Acquire)
}

pub unsafe extern "C" fn init_v6(logger: Logger) -> Status {
    entry("init", || {
        logger::install(logger);
        environment::note_table_of(LAST_RELEASE_BEFORE_V11);
        let key = NetContext::open(ContextOwner::Process(logger))?;
        match CONTEXT.compare_exchange(null_mut(), to_pointer(key), Ordering::Release, Ordering::Relaxed) {
            Ok(_) => Ok(()),
            Err(_) => NetContext::close(key),
        }
    })
}

pub unsafe extern "C" fn init_v10(logger: Logger, _profiler: Opaque) -> Status {
    init_v6(logger)
}

pub unsafe extern "C" fn init_v11(
    context: *mut Opaque,
    id: u64,
    config: Opaque,
    logger: Logger,
    profiler: Opaque,
) -> Status {
    environment::note_table_of(LAST_RELEASE_BEFORE_V12);
    setup::init(context, id, config, logger, profiler)
}

pub unsafe extern "C" fn listen_v6(device: c_int, handle: Opaque, listener: *mut Opaque) -> Status {
    setup::listen(context(), device, handle, listener)
}

pub unsafe extern "C" fn connect_v6(device: c_int, handle: Opaque, comm: *mut Opaque) -> Status {
    setup::connect(context(), device, handle, comm, null_mut())
}

pub unsafe extern "C" fn connect_v7(device: c_int, handle: Opaque, comm: *mut Opaque, _: Opaque) -> Status {
    connect_v6(device, handle, comm)
}

pub unsafe extern "C" fn connect_v10(
    device: c_int,
    config: Opaque,
    handle: Opaque,
    comm: *mut Opaque,
    _: Opaque,
) -> Status {
    setup::connect_in_class(context(), device, handle, comm, setup::traffic_class(config))
}

pub unsafe extern "C" fn accept_v6(listener: Opaque, comm: *mut Opaque) -> Status {
    setup::accept(listener, comm, null_mut())
}

pub unsafe extern "C" fn reg_mr_v6(
    comm: Opaque,
    data: Opaque,
    size: c_int,
    kind: c_int,
    memory: *mut Opaque,
) -> Status {
    match usize::try_from(size) {
        Ok(size) => registration::reg_mr(comm, data, size, kind, memory),
        Err(_) => entry("regMr", || {
            Err(Error::new(ErrorKind::Argument, format_args!("the size {size} is negative")))
        }),
    }
}

pub unsafe extern "C" fn isend_v6<Size: comm::Size>(
    comm: Opaque,
    data: Opaque,
    size: Size,
    tag: c_int,
    memory: Opaque,
    request: *mut Opaque,
) -> Status {
    comm::isend(comm, data, size, tag, memory, null_mut(), request)
}

pub unsafe extern "C" fn irecv_v6<Size: comm::Size>(
    comm: Opaque,
    count: c_int,
    data: *mut Opaque,
    sizes: *mut Size,
    tags: *mut c_int,
    memory: *mut Opaque,
    request: *mut Opaque,
) -> Status {
    comm::irecv(comm, count, data, sizes, tags, memory, null_mut(), request)
}

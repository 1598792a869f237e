//! The calls that complete one-sided operations, and those that would lend Open MPI GPU memory for good.
//!
//! # Safety of the handlers
//! Each must be given the program's arguments to the call that it serves.

use std::ffi::c_int;

use putlane_core::ompi::requests::{SUCCESS, Synchronisation};
use putlane_platform::Error;

use super::calls::{may_be_on_gpu, place_beyond_cpu};
use super::interpose::{Invocation, Served, interpose};
use super::library::HandlerOwner;
use super::stager::{Stager, is_busy};

interpose! {
    MPI_Win_fence(assertion, window) if is_busy() => fence;
    MPI_Win_complete(window) if is_busy() => synchronise_all;
    MPI_Win_unlock_all(window) if is_busy() => synchronise_all;
    MPI_Win_flush_all(window) if is_busy() => synchronise_all;
    MPI_Win_flush_local_all(window) if is_busy() => synchronise_all;
    MPI_Win_unlock(target, window) if is_busy() => synchronise_one;
    MPI_Win_flush(target, window) if is_busy() => synchronise_one;
    MPI_Win_flush_local(target, window) if is_busy() => synchronise_one;
    MPI_Win_create(base, size, unit, info, comm, window) if may_be_on_gpu(base) => create;
    MPI_Win_attach(window, base, size) if may_be_on_gpu(base) => attach;
    MPI_Buffer_attach(base, size) if may_be_on_gpu(base) => attach_buffer;
}

unsafe fn fence(stager: &Stager, invocation: &mut Invocation) -> Served {
    // SAFETY: a handler is given the program's arguments.
    unsafe { synchronise(stager, invocation.words[1], None, invocation) }
}

unsafe fn synchronise_all(stager: &Stager, invocation: &mut Invocation) -> Served {
    // SAFETY: a handler is given the program's arguments.
    unsafe { synchronise(stager, invocation.words[0], None, invocation) }
}

unsafe fn synchronise_one(stager: &Stager, invocation: &mut Invocation) -> Served {
    let [target, window, ..] = invocation.words;
    // SAFETY: a handler is given the program's arguments.
    unsafe { synchronise(stager, window, Some(target as c_int), invocation) }
}

unsafe fn synchronise(
    stager: &Stager,
    window: usize,
    target: Option<c_int>,
    invocation: &mut Invocation,
) -> Served {
    let synchronisation = Synchronisation { window, target, issued: stager.accesses_issued() };
    invocation.owner = HandlerOwner::Window(window);
    // SAFETY: the arguments are the program's.
    unsafe {
        invocation.run_then(|code| if code == SUCCESS { stager.synchronise(synchronisation) } else { Ok(()) })
    }
}

/// Whether Open MPI must not have this memory as a window.
fn is_refused(stager: &Stager, base: usize) -> bool {
    stager.support().is_some_and(|support| !support.windows)
        && place_beyond_cpu(stager.context.copier, base as u64).is_some()
}

fn refusal() -> Error {
    Error::argument(
        "a window cannot lie in GPU memory, which this Open MPI's one-sided calls would reach with the CPU; \
         use host or managed memory, or `-mca osc ucx` on a UCX with CUDA",
    )
}

/// The other ranks may have host memory, and then know nothing of the refusal. So that they do not wait for ever, this
/// rank takes part with an empty window before it fails.
unsafe fn create(stager: &Stager, invocation: &mut Invocation) -> Served {
    let [base, size, _, _, comm, ..] = invocation.words;
    if (size as isize) < 0 || !invocation.guard(|_| Ok(is_refused(stager, base)))? {
        return Ok(None);
    }
    invocation.words[..2].fill(0);
    invocation.owner = HandlerOwner::Comm(comm);
    // SAFETY: a handler is given the program's arguments, and any rank may have an empty window.
    unsafe { invocation.run_then(|code| if code == SUCCESS && size > 0 { Err(refusal()) } else { Ok(()) }) }
}

unsafe fn attach(stager: &Stager, invocation: &mut Invocation) -> Served {
    let [window, base, size, ..] = invocation.words;
    invocation.owner = HandlerOwner::Window(window);
    invocation.guard(|_| if size > 0 && is_refused(stager, base) { Err(refusal()) } else { Ok(None) })
}

unsafe fn attach_buffer(stager: &Stager, invocation: &mut Invocation) -> Served {
    invocation.guard(|invocation| match place_beyond_cpu(stager.context.copier, invocation.words[0] as u64) {
        Some(_) => Err(Error::argument(
            "the buffer for buffered sends must be host memory, since the CPU manages it",
        )),
        None => Ok(None),
    })
}

//! The calls that complete one-sided operations, and those that would lend Open MPI GPU memory for good.
//!
//! # Safety of the handlers
//! Each must be given the program's arguments to the call that it serves.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::ompi::CudaMode;
use putlane_core::ompi::requests::{SUCCESS, Synchronisation};
use putlane_core::ompi::support::WindowSupport;
use putlane_platform::cuda::Location;
use putlane_platform::{Error, Result, devices};

use super::interpose::{Invocation, Served, interpose};
use super::search::{may_be_on_gpu, place_beyond_cpu};
use super::stager::{Stager, is_busy};
use crate::library::{self, HandlerOwner};
use crate::session::{CONCEALED, Session};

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

/// The memory of a window, unless it is the host's or any component is trusted with it.
fn doubtful_place(stager: &Stager, base: usize) -> Option<Location> {
    stager.support().filter(|support| !support.windows).and_then(|_| stager.context.copier.place(base as u64))
}

/// It is an error if the component that a window got cannot reach GPU memory. With `was_chosen_for_it`, the components
/// knew of that memory as they were chosen.
///
/// # Safety
/// The window must be live.
unsafe fn check_component(session: &Session, window: usize, was_chosen_for_it: bool) -> Result<()> {
    let support = WindowSupport {
        pt2pt: session.engine_knows_gpu.load(Relaxed) && session.mode == Some(CudaMode::Table),
        // UCX may have started only for this window.
        ucx: library::ucx_takes_gpu_memory(),
        rdma: was_chosen_for_it || devices::rdma::has_adapters(),
    };
    // SAFETY: the caller keeps the window live.
    let name = unsafe { library::window_name(window) }?;
    if support.admits(&name) {
        return Ok(());
    }
    Err(Error::argument(format_args!(
        "a window cannot lie in GPU memory, which Open MPI would reach with the CPU in its {name}; use host or managed \
         memory or `-mca osc ucx` on a UCX with CUDA, or set PUTLANE_OMPI_GPU_WINDOWS=on if you know that it works"
    )))
}

/// The window is made even where it is then refused, since the other ranks may know nothing of that and would wait.
unsafe fn create(stager: &Stager, invocation: &mut Invocation) -> Served {
    let ([base, size, _, _, comm, window, ..], session) = (invocation.words, stager.session);
    let Some(place) = invocation.guard(|_| Ok(doubtful_place(stager, base)))? else { return Ok(None) };
    // With CUDA support, `rdma` declines managed memory, and GPU memory that it cannot reach. Each rank chooses alone,
    // and ranks that choose differently hang. So that support has a say only where it would without us.
    let conceals = session.is_cuda_unasked.load(Relaxed);
    let is_known = !conceals && session.engine_knows_gpu.load(Relaxed);
    CONCEALED.set(if conceals { base } else { 0 });
    invocation.owner = HandlerOwner::Comm(comm);
    // SAFETY: a handler is given the program's arguments, and a call that succeeds has stored the window.
    unsafe {
        invocation.run_then(|code| {
            CONCEALED.set(0);
            match code == SUCCESS && size > 0 && !place.managed {
                true => check_component(session, (window as *const usize).read(), is_known),
                false => Ok(()),
            }
        })
    }
}

unsafe fn attach(stager: &Stager, invocation: &mut Invocation) -> Served {
    let [window, base, size, ..] = invocation.words;
    invocation.owner = HandlerOwner::Window(window);
    invocation.guard(|_| match doubtful_place(stager, base).filter(|place| size > 0 && !place.managed) {
        // SAFETY: a handler is given the program's arguments.
        Some(_) => unsafe { check_component(stager.session, window, false) }.map(|()| None),
        None => Ok(None),
    })
}

unsafe fn attach_buffer(stager: &Stager, invocation: &mut Invocation) -> Served {
    invocation.guard(|invocation| match place_beyond_cpu(stager.context.copier, invocation.words[0] as u64) {
        Some(_) => Err(Error::argument(
            "the buffer for buffered sends must be host memory, since the CPU manages it",
        )),
        None => Ok(None),
    })
}

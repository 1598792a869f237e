//! The calls that complete one-sided operations, and those that would lend Open MPI GPU memory for good.
//!
//! # Safety of the handlers
//! Each must be given the program's arguments to the call that it serves.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::ompi::CudaMode;
use putlane_core::ompi::requests::{SUCCESS, Synchronisation};
use putlane_core::ompi::support::WindowSupport;
use putlane_platform::{Error, Result, devices};

use super::interpose::{Invocation, Served, interpose};
use super::search::{may_be_on_gpu, place_beyond_cpu};
use super::stager::{Stager, is_busy};
use crate::library::{self, HandlerOwner};
use crate::session::CONCEALED;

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

/// The components that could serve a window in this memory, unless any can.
fn support_for(stager: &Stager, base: usize) -> Option<WindowSupport> {
    let support = stager.support().filter(|support| !support.windows)?;
    place_beyond_cpu(stager.context.copier, base as u64)?;
    Some(WindowSupport {
        pt2pt: support.engine && stager.session.mode == Some(CudaMode::Table),
        ucx: library::ucx_takes_gpu_memory(),
        rdma: devices::rdma::has_adapters(),
    })
}

/// It is an error if the component that a window got cannot reach GPU memory.
///
/// # Safety
/// The window must be live.
unsafe fn check_component(support: WindowSupport, window: usize) -> Result<()> {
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

/// The other ranks may have host memory, and then know nothing of a refusal. So that they do not wait for ever, this
/// rank takes part before it fails. Where no component could serve it, it does so with an empty window.
unsafe fn create(stager: &Stager, invocation: &mut Invocation) -> Served {
    let [base, size, _, _, comm, window, ..] = invocation.words;
    let (Stager { session, context, .. }, is_trusted) =
        (stager, || stager.support().is_none_or(|it| it.windows));
    let found = invocation.guard(|_| {
        let is_ours = size as isize >= 0 && !is_trusted() && context.copier.place(base as u64).is_some();
        Ok(is_ours.then(|| support_for(stager, base)))
    })?;
    let Some(mut support) = found else { return Ok(None) };
    // With CUDA support, `rdma` declines managed memory, and GPU memory that it cannot reach. Each rank chooses alone,
    // and ranks that choose differently hang. So that support has a say only where it would without us.
    if session.is_cuda_unasked.load(Relaxed) {
        CONCEALED.set(base);
    } else if let Some(support) = &mut support {
        support.rdma |= session.engine_knows_gpu.load(Relaxed);
    }
    if support.is_some_and(|support| !support.has_any()) {
        invocation.words[..2].fill(0);
    }
    invocation.owner = HandlerOwner::Comm(comm);
    // SAFETY: a handler is given the program's arguments, any rank may have an empty window, and a call that succeeds
    // has stored the window.
    unsafe {
        invocation.run_then(|code| {
            CONCEALED.set(0);
            let support = support.filter(|_| code == SUCCESS && size > 0);
            support.map_or(Ok(()), |support| check_component(support, (window as *const usize).read()))
        })
    }
}

unsafe fn attach(stager: &Stager, invocation: &mut Invocation) -> Served {
    let [window, base, size, ..] = invocation.words;
    invocation.owner = HandlerOwner::Window(window);
    invocation.guard(|_| match support_for(stager, base).filter(|_| size > 0) {
        // SAFETY: a handler is given the program's arguments.
        Some(support) => unsafe { check_component(support, window) }.map(|()| None),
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

//! The accelerator of 5.x: CUDA's is to be selected, and spared the host buffers that we can tell without it.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::{mem, ptr};

use putlane_core::ompi::CudaMode;

use crate::session;
use crate::symbols::{self, functions};
use crate::{OPAL_SUCCESS, entry};

/// Returns 0 for host memory, and more for GPU memory.
type CheckAddress =
    unsafe extern "C" fn(address: *const c_void, device: *mut c_int, flags: *mut u64) -> c_int;

functions! {
    SELECT: unsafe extern "C" fn() -> c_int = c"opal_accelerator_base_select";
}

/// The cuda accelerator's own test, where ours stands in front of it. Each MPI session loads the component anew.
static STOCK: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());

/// Selects the accelerator of 5.x, with CUDA support turned on.
///
/// # Safety
/// Only Open MPI may call it, as it starts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opal_accelerator_base_select() -> c_int {
    // SAFETY: the call is passed on as it came. The variable is a bool, and Open MPI has no other thread that
    // reads it or the accelerator yet.
    entry("opal_accelerator_base_select", || unsafe {
        let Some(session) = session::get().filter(|session| session.mode == Some(CudaMode::Accelerator))
        else {
            return Ok(SELECT.get()?());
        };
        if let Some(support) = symbols::variable::<bool>(c"opal_cuda_support") {
            session.is_cuda_unasked.store(!support.replace(true), Relaxed);
        }
        let code = SELECT.get()?();
        // Where the user has excluded it, or it fails to load, every GPU buffer is staged.
        let selected = symbols::component_name(c"opal_accelerator_base_selected_component");
        if code == OPAL_SUCCESS && selected == Some(c"cuda") {
            session.engine_knows_gpu.store(true, Relaxed);
            if session.knows_accelerator {
                answer_first();
            }
        }
        Ok(code)
    })
}

/// # Safety
/// The release must be 5.0, whose accelerator begins with this function, and no other thread may be using it.
unsafe fn answer_first() {
    let Some(slot) = symbols::variable::<CheckAddress>(c"opal_accelerator") else { return };
    // SAFETY: the caller has promised that the slot is the accelerator's, and that no other thread uses it.
    unsafe {
        STOCK.store(slot.read() as *mut (), Relaxed);
        slot.write(check_address);
    }
}

unsafe extern "C" fn check_address(address: *const c_void, device: *mut c_int, flags: *mut u64) -> c_int {
    const NO_DEVICE: c_int = -1;
    // The accelerator's own test calls NULL an error, and callers take any answer but 0 for GPU memory. That would
    // fail an empty window in a program that has no GPU code at all.
    let is_host = address.is_null()
        || session::current().is_some_and(|session| session.copier.is_known_host(address as u64))
        || session::CONCEALED.get() == address.addr();
    // SAFETY: `answer_first` stored the stock function before it installed this one. Open MPI passes live outputs,
    // and any other call is passed on as it came.
    unsafe {
        if device.is_null() || flags.is_null() || !is_host {
            return mem::transmute::<*mut (), CheckAddress>(STOCK.load(Relaxed))(address, device, flags);
        }
        (*device, *flags) = (NO_DEVICE, 0);
    }
    0
}

//! Set-up and teardown: ours follows the PML's, and Open MPI's components keep their own.

use std::convert::Infallible;
use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::yield_now;

use putlane_core::base::counted::Counted;
use putlane_core::ompi::CudaMode;

use crate::session::{self, Session};
use crate::symbols::{self, functions};
use crate::{OPAL_SUCCESS, collectives, entry, staging, table, weak};

type Cleanup = extern "C" fn();

functions! {
    INIT_UTILITIES: unsafe extern "C" fn(*mut c_int, *mut *mut *mut c_char) -> c_int = c"opal_init_util";
    FINALIZE: unsafe extern "C" fn() -> c_int = c"opal_finalize";
    SELECT_PML: unsafe extern "C" fn(bool, bool) -> c_int = c"mca_pml_base_select";
    FINALIZE_PML: unsafe extern "C" fn() -> c_int = c"mca_pml_base_finalize";
    APPEND_CLEANUP: unsafe extern "C" fn(Cleanup, *const c_char, *mut c_void) = c"opal_finalize_append_cleanup";
    STAGE_ONE: unsafe extern "C" fn() -> c_int = c"mca_common_cuda_stage_one_init";
    FINI: unsafe extern "C" fn() = c"mca_common_cuda_fini";
}

/// What stage one returns when CUDA is not to be had.
const NO_CUDA: c_int = 1;

/// The users of our help: the PML, and Open MPI's components together.
static USERS: Counted<()> = Counted::new();
/// The callers of stage one. They are counted apart from the PML because a BTL that was opened but never
/// initialised calls `mca_common_cuda_fini` all the same, which must not end the PML's use.
static COMPONENTS: Counted<()> = Counted::new();

/// Adds a user. The first offers Open MPI our table, where it takes one.
fn acquire(session: &Session) {
    let set_up = || {
        if session.mode == Some(CudaMode::Table) {
            table::register();
            // SAFETY: the variable is a bool, which Open MPI has finished setting.
            let is_asked = symbols::variable(c"opal_cuda_support").is_some_and(|flag| unsafe { flag.read() });
            session.is_cuda_unasked.store(!is_asked, Relaxed);
            session.engine_knows_gpu.store(true, Relaxed);
        }
        Ok::<_, Infallible>(())
    };
    let Ok(()) = USERS.acquire(yield_now, set_up);
}

/// Removes a user. The last frees what we hold on the GPUs.
fn release(session: &Session) {
    let _ = USERS.release(|()| session.copier.release());
}

/// Starts Open MPI's lowest layer. This and the next are called from another library than their own, so they reach
/// us even from a libmpi that binds its calls to itself, as Ubuntu links it.
///
/// # Safety
/// Only Open MPI may call it, as it starts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opal_init_util(count: *mut c_int, arguments: *mut *mut *mut c_char) -> c_int {
    static WITHDRAWN: Once = Once::new();
    entry("opal_init_util", || {
        WITHDRAWN.call_once(weak::withdraw_absent_calls);
        // SAFETY: the call is passed on as it came.
        Ok(unsafe { INIT_UTILITIES.get()?(count, arguments) })
    })
}

/// Prints the statistics, frees the host copies, and ends Open MPI's lowest layer.
///
/// # Safety
/// Only Open MPI may call it, as it ends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opal_finalize() -> c_int {
    entry("opal_finalize", || {
        if let Some(session) = session::current() {
            session.report();
            staging::end(session);
            collectives::end();
            session.copier.release();
        }
        // SAFETY: the call is passed on as it came.
        Ok(unsafe { FINALIZE.get()?() })
    })
}

/// Selects the PML, and then sets up CUDA support for it.
///
/// # Safety
/// Only Open MPI may call it, as it starts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mca_pml_base_select(progress_threads: bool, mpi_threads: bool) -> c_int {
    entry("mca_pml_base_select", || {
        // SAFETY: the call is passed on as it came.
        let code = unsafe { SELECT_PML.get()?(progress_threads, mpi_threads) };
        let session = session::get();
        if code == OPAL_SUCCESS
            && let Some(session) = session
        {
            acquire(session);
            // From 5.0 the PML's finalize function is private, and runs from this list.
            if let Ok(append) = APPEND_CLEANUP.get() {
                // SAFETY: the function and its name live as long as the process.
                unsafe { append(end_with_pml, c"putlane".as_ptr(), ptr::null_mut()) };
            }
        }
        Ok(code)
    })
}

/// Finalizes the PML of 4.x, and ends its use of CUDA.
///
/// # Safety
/// Only Open MPI may call it, as it ends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mca_pml_base_finalize() -> c_int {
    // SAFETY: the call is passed on as it came.
    let code = entry("mca_pml_base_finalize", || Ok(unsafe { FINALIZE_PML.get()?() }));
    end_with_pml();
    code
}

extern "C" fn end_with_pml() {
    entry("the PML's teardown", || {
        if let Some(session) = session::current() {
            release(session);
        }
        Ok(OPAL_SUCCESS)
    });
}

/// Adds a user of CUDA. The first also runs Open MPI's own stage one, whose private state smcuda and openib use.
/// Returns 0, or 1 if the first call finds that GPU buffers will not work.
///
/// # Safety
/// Open MPI, if it is in the process, must have read its parameters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mca_common_cuda_stage_one_init() -> c_int {
    entry("mca_common_cuda_stage_one_init", || {
        // SAFETY: the call is passed on as it came.
        let forward = || STAGE_ONE.get().map_or(NO_CUDA, |stage_one| unsafe { stage_one() });
        let Some(session) = session::get() else { return Ok(forward()) };
        let set_up = || {
            // Whatever becomes of it, our table serves GPU buffers.
            forward();
            acquire(session);
            Ok::<_, Infallible>(())
        };
        let Ok(()) = COMPONENTS.acquire(yield_now, set_up);
        Ok(OPAL_SUCCESS)
    })
}

/// Removes a user of CUDA. The last also runs Open MPI's own teardown; a call too many does nothing.
///
/// # Safety
/// The caller must be done with Open MPI's CUDA functions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mca_common_cuda_fini() {
    entry("mca_common_cuda_fini", || {
        let forward = || {
            if let Ok(fini) = FINI.get() {
                // SAFETY: the call is passed on as it came.
                unsafe { fini() };
            }
        };
        match session::get() {
            None => forward(),
            Some(session) => {
                let _ = COMPONENTS.release(|()| {
                    release(session);
                    forward();
                });
            }
        }
        Ok(OPAL_SUCCESS)
    });
}

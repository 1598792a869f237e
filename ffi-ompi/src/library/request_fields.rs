//! The fields that all of Open MPI's requests have, which tell what MPI's own calls do not.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicUsize};

use putlane_core::ompi::requests::{CallOutcome, MpiStatus};
use putlane_platform::{Error, ErrorKind, Result};

use crate::layout::Class;

/// Open MPI calls it with a request that has its status and is about to be marked complete. It must return 0.
type OnCompletion = unsafe extern "C" fn(request: usize) -> c_int;

/// What `ompi_request_t` adds to the list item that it begins with. It is the same in 4.x and 5.x.
#[repr(C)]
struct Fields {
    kind: [c_int; 2],
    status: MpiStatus,
    completion: AtomicUsize,
    state: AtomicI32,
    is_persistent: bool,
    fortran_handle: c_int,
    start_free_cancel: [usize; 3],
    on_completion: AtomicPtr<c_void>,
    callback_data: usize,
    owner: usize,
}

/// Where the fields are in this build's requests. A debug build has a longer list item.
pub struct RequestFields {
    offset: usize,
}

impl RequestFields {
    /// Fails if this build's requests have other fields.
    pub fn find(variable: fn(&CStr) -> Result<usize>) -> Result<Self> {
        // SAFETY: the variables are classes in every build, and their libraries stay loaded.
        let size = |class| variable(class).map(|class| unsafe { (*(class as *const Class)).instance_size });
        let offset = size(c"opal_free_list_item_t_class")?;
        if size(c"ompi_request_t_class")? != offset + size_of::<Fields>() {
            return Err(Error::new(ErrorKind::Usage, "its requests are unlike any that we know"));
        }
        Ok(Self { offset })
    }

    fn of(&self, request: usize) -> *const Fields {
        (request + self.offset) as *const Fields
    }

    /// Whether a request is complete. Unlike MPI's tests it makes no progress, so it may be asked under a lock.
    ///
    /// # Safety
    /// The request must be live.
    pub unsafe fn is_complete(&self, request: usize) -> bool {
        const COMPLETED: usize = 1;
        // SAFETY: the request is live, and Open MPI stores this word whole, after the status and the data.
        unsafe { (*self.of(request)).completion.load(Acquire) == COMPLETED }
    }

    /// Whether a persistent request is between two starts.
    ///
    /// # Safety
    /// The request must be live.
    pub unsafe fn is_inactive(&self, request: usize) -> bool {
        const INACTIVE: c_int = 1;
        // SAFETY: the request is live, and Open MPI stores this word whole.
        unsafe { (*self.of(request)).state.load(Relaxed) == INACTIVE }
    }

    /// How a request has ended.
    ///
    /// # Safety
    /// The request must be live, and be complete or in its [`OnCompletion`].
    pub unsafe fn outcome(&self, request: usize) -> CallOutcome {
        // SAFETY: the request is live, and nobody writes its status any more.
        let status = unsafe { (*self.of(request)).status };
        CallOutcome::of(status.error, status)
    }

    /// Has Open MPI call a function as it completes a request, unless a part of Open MPI has asked for that itself.
    ///
    /// # Safety
    /// The request must be live, and [`Self::forget_callback`] must come before it is freed.
    pub unsafe fn call_on_completion(&self, request: usize, function: OnCompletion) {
        // SAFETY: the request is live, and Open MPI reads and stores this word whole.
        let slot = unsafe { &(*self.of(request)).on_completion };
        let _ = slot.compare_exchange(ptr::null_mut(), function as *mut c_void, SeqCst, Relaxed);
    }

    /// Takes back a function that came too late to be called, and would run for the request's next user.
    ///
    /// # Safety
    /// The request must be live and complete.
    pub unsafe fn forget_callback(&self, request: usize, function: OnCompletion) {
        // SAFETY: the request is live, and Open MPI is done with this word.
        let slot = unsafe { &(*self.of(request)).on_completion };
        let _ = slot.compare_exchange(function as *mut c_void, ptr::null_mut(), Relaxed, Relaxed);
    }
}

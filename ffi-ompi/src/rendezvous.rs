//! Keeps the ob1 PML of 5.0 from reading a long message into GPU memory with the CPU.
//!
//! A sender with host memory offers its buffer for the receiver to get. ob1 has a function that asks whether the BTL
//! can get into GPU memory, but calls it only for strided data, so `self` and `sm` are handed GPU addresses. We show
//! the buffer as strided until that function is reached, and the message then comes in fragments where it must.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use putlane_core::ompi::CudaMode;

use crate::layout::{CONTIGUOUS, Convertor, NO_GAPS, ON_GPU};
use crate::symbols::{self, functions};
use crate::{OPAL_SUCCESS, entry, session};

functions! {
    ANSWER_OFFER: unsafe extern "C" fn(*mut c_void, *mut c_void, *const c_void, usize) =
        c"mca_pml_ob1_recv_request_progress_rget";
    NEEDS_FRAGMENTS: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int =
        c"mca_pml_ob1_accelerator_need_buffers";
}

thread_local! {
    /// The convertor that this thread has disguised, and its true flags.
    static DISGUISED: Cell<(*mut Convertor, u32)> = const { Cell::new((ptr::null_mut(), 0)) };
}

/// Answers a sender's offer.
///
/// # Safety
/// Only Open MPI may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mca_pml_ob1_recv_request_progress_rget(
    request: *mut c_void,
    btl: *mut c_void,
    segments: *const c_void,
    count: usize,
) {
    // SAFETY: the call is passed on as it came. The request is matched, so no other thread uses its convertor.
    entry("mca_pml_ob1_recv_request_progress_rget", || unsafe {
        let stock = ANSWER_OFFER.get()?;
        if let Some(convertor) = convertor_of(request).filter(|&convertor| (*convertor).flags & ON_GPU != 0) {
            DISGUISED.set((convertor, (*convertor).flags));
            (*convertor).flags &= !(CONTIGUOUS | NO_GAPS);
        }
        stock(request, btl, segments, count);
        Ok(OPAL_SUCCESS)
    });
}

/// Returns whether a message must come in fragments.
///
/// # Safety
/// Only Open MPI may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mca_pml_ob1_accelerator_need_buffers(
    request: *mut c_void,
    btl: *mut c_void,
) -> c_int {
    // SAFETY: the call is passed on as it came. A disguised convertor is that of the function above, which calls this.
    entry("mca_pml_ob1_accelerator_need_buffers", || unsafe {
        let (convertor, flags) = DISGUISED.replace((ptr::null_mut(), 0));
        if let Some(convertor) = convertor.as_mut() {
            convertor.flags = flags;
        }
        Ok(NEEDS_FRAGMENTS.get()?(request, btl))
    })
}

/// A request's convertor, if this is a 5.0 whose layout we know.
///
/// # Safety
/// The request must be one of ob1's.
unsafe fn convertor_of(request: *mut c_void) -> Option<*mut Convertor> {
    /// Every such request is longer, and has its convertor before that.
    const WORDS: usize = 48;
    static OFFSET: OnceLock<Option<usize>> = OnceLock::new();
    session::current().filter(|session| session.mode == Some(CudaMode::Accelerator))?.local_convertor?;
    let words = request.cast::<*mut c_void>();
    // What comes before it depends on how Open MPI was configured, but a convertor begins with its class.
    let find = || {
        let class = symbols::variable(c"opal_convertor_t_class")?.as_ptr();
        // SAFETY: the caller has promised one of ob1's requests, which has that many words.
        (0..WORDS).find(|&index| unsafe { words.add(index).read() } == class)
    };
    OFFSET.get_or_init(find).map(|index| words.wrapping_add(index).cast())
}

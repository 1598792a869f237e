//! The four functions through which the datatype engine of 4.x reaches GPU memory.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use putlane_core::gpu::runs::Block;
use putlane_platform::{Result, boundary};

use crate::layout::{Convertor, FillTable, MANAGED, Table};
use crate::session::{self, REGISTER_TABLE, Session};
use crate::{OPAL_ERROR, OPAL_SUCCESS, entry};

/// Open MPI's own table, where its stage one has run with CUDA support on.
static STOCK: OnceLock<Table> = OnceLock::new();

/// Offers our table. Open MPI takes it at the first message.
pub fn register() {
    if let Ok(register) = REGISTER_TABLE.get() {
        // SAFETY: it only stores the function, which lives as long as the process.
        unsafe { register(Some(fill)) };
    }
}

/// Takes note of the table that Open MPI's stage one offers, and keeps ours in its place.
///
/// # Safety
/// `theirs` must be callable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn opal_cuda_add_initialization_function(theirs: FillTable) {
    entry("opal_cuda_add_initialization_function", || {
        if session::get().is_none() {
            // SAFETY: the call is passed on as it came.
            unsafe { REGISTER_TABLE.get()?(theirs) };
            return Ok(OPAL_SUCCESS);
        }
        let mut table = Table { is_gpu_buffer: None, start_copy: None, copy: None, copy_overlapping: None };
        // SAFETY: the caller's promise; Open MPI's does nothing but fill the table.
        if theirs.is_some_and(|fill| unsafe { fill(&mut table) } == OPAL_SUCCESS) {
            let _ = STOCK.set(table);
        }
        register();
        Ok(OPAL_SUCCESS)
    });
}

unsafe extern "C" fn fill(table: *mut Table) -> c_int {
    entry("filling the table of CUDA functions", || {
        // SAFETY: Open MPI passes its own table.
        *unsafe { boundary::required(table, "the table") }? = Table {
            is_gpu_buffer: Some(is_gpu_buffer),
            start_copy: Some(start_copy),
            copy: Some(copy),
            copy_overlapping: Some(copy),
        };
        Ok(OPAL_SUCCESS)
    })
}

unsafe extern "C" fn is_gpu_buffer(address: *const c_void, convertor: *mut Convertor) -> c_int {
    match session::current() {
        // SAFETY: the arguments are Open MPI's.
        Some(session) if !address.is_null() && !session.copier.is_surely_host(address as u64) => unsafe {
            ask_driver(session, address, convertor)
        },
        _ => 0,
    }
}

/// It stands apart so that the answer for a heap buffer needs no frame.
#[inline(never)]
unsafe fn ask_driver(session: &Session, address: *const c_void, convertor: *mut Convertor) -> c_int {
    let Some(place) =
        session.copier.place(address as u64).filter(|_| session::CONCEALED.get() != address.addr())
    else {
        return 0;
    };
    // SAFETY: the convertor is NULL or live, and is touched only if we know its layout.
    unsafe {
        // The first GPU pointer that Open MPI's own test sees makes the streams and events of smcuda and openib.
        if let Some(theirs) = STOCK.get().and_then(|table| table.is_gpu_buffer) {
            theirs(address, convertor);
        }
        if place.managed && session.local_convertor.is_some() && !convertor.is_null() {
            (*convertor).flags |= MANAGED;
        }
    }
    1
}

unsafe extern "C" fn copy(to: *mut c_void, from: *const c_void, len: usize) -> c_int {
    // SAFETY: Open MPI passes valid ranges.
    copy_with(to, from, len, |session, block| unsafe { session.copier.copy(block) })
}

unsafe extern "C" fn start_copy(
    to: *mut c_void,
    from: *const c_void,
    len: usize,
    convertor: *mut Convertor,
) -> c_int {
    // SAFETY: Open MPI passes valid ranges, and a convertor with a stream that it waits for. Where the stream
    // cannot be found, a finished copy serves as well as a started one.
    copy_with(to, from, len, |session, block| unsafe {
        if session.local_convertor.is_some() && !convertor.is_null() {
            session.copier.start_copy(block, (*convertor).stream.cast())
        } else {
            session.copier.copy(block)
        }
    })
}

fn copy_with(
    to: *mut c_void,
    from: *const c_void,
    len: usize,
    body: impl FnOnce(&Session, Block) -> Result<()>,
) -> c_int {
    entry("a GPU copy", || match session::current() {
        _ if len == 0 => Ok(OPAL_SUCCESS),
        _ if to.is_null() || from.is_null() => Err(boundary::null("a buffer")),
        Some(session) => {
            body(session, Block { to: to as u64, from: from as u64, len: len as u64 }).map(|()| OPAL_SUCCESS)
        }
        None => Ok(OPAL_ERROR),
    })
}

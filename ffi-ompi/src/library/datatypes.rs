//! Reads, keeps and walks Open MPI's datatypes, in a way that holds for builds with and without CUDA or debugging.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering::Relaxed};
use std::{ptr, slice};

use putlane_core::gpu::runs::Bounds;
use putlane_core::memory::region::Span;
use putlane_core::ompi::operands::{Datatype, Piece};
use putlane_platform::{Error, ErrorKind, Result};

use crate::layout::{CONTIGUOUS, Class, Fragment, NO_GAPS};
use crate::symbols::functions;

type Extent = unsafe extern "C" fn(usize, *mut i64, *mut i64) -> c_int;

functions! {
    SIZE: unsafe extern "C" fn(usize, *mut u64) -> c_int = c"PMPI_Type_size_x";
    EXTENT: Extent = c"PMPI_Type_get_extent";
    TRUE_EXTENT: Extent = c"PMPI_Type_get_true_extent";
    FREE: unsafe extern "C" fn(*mut usize) -> c_int = c"PMPI_Type_free";
    CLONE: unsafe extern "C" fn(*const c_void, *mut c_void, c_int) -> c_int = c"opal_convertor_clone";
    PREPARE: unsafe extern "C" fn(*mut c_void, usize, usize, *const c_void) -> c_int =
        c"opal_convertor_prepare_for_send";
    NEXT_BLOCKS: unsafe extern "C" fn(*mut c_void, *mut Fragment, *mut u32, *mut usize) -> c_int =
        c"opal_convertor_raw";
}

/// In a datatype's flags: MPI refuses to free it. OPAL's flag of this name, 0x2, is set only on the elementary types,
/// and not on the pairs of `MPI_MAXLOC` or on Fortran's kinds.
const PREDEFINED: u16 = 0x200;
/// In a datatype's flags: it may be used in a call.
const COMMITTED: u16 = 0x4;
const IN_ONE_BLOCK: u16 = (CONTIGUOUS | NO_GAPS) as u16;

/// Room for the convertor of any build.
type ConvertorStorage = [u64; 64];

pub struct Datatypes {
    pub byte: usize,
    pub(super) packed: usize,
    pub(super) null: usize,
    /// The size of what every object begins with. A debug build's has a magic number before the class, and more behind.
    object_size: usize,
    convertor_class: usize,
    local_convertor: &'static AtomicPtr<c_void>,
}

impl Datatypes {
    /// `variable` gives the address of one of Open MPI's.
    pub fn find(variable: fn(&CStr) -> Result<usize>) -> Result<Self> {
        let convertor_class = variable(c"opal_convertor_t_class")?;
        // SAFETY: the variables have these types in every build, and their libraries stay loaded.
        unsafe {
            if (*(convertor_class as *const Class)).instance_size > size_of::<ConvertorStorage>() {
                return Err(Error::new(ErrorKind::Usage, "its convertor is larger than any that we know"));
            }
            Ok(Self {
                byte: variable(c"ompi_mpi_byte")?,
                packed: variable(c"ompi_mpi_packed")?,
                null: variable(c"ompi_mpi_datatype_null")?,
                object_size: (*(variable(c"opal_object_t_class")? as *const Class)).instance_size,
                convertor_class,
                local_convertor: &*(variable(c"ompi_mpi_local_convertor")? as *const AtomicPtr<c_void>),
            })
        }
    }

    /// `None` if no call would accept it.
    ///
    /// # Safety
    /// The handle must be NULL or a datatype's.
    pub unsafe fn describe(&self, handle: usize) -> Option<Datatype> {
        if handle == 0 || handle == self.null {
            return None;
        }
        // SAFETY: the caller has promised a datatype's handle, and the flags are a datatype's first field of its own.
        let flags = unsafe { ((handle + self.object_size) as *const u16).read() };
        if flags & COMMITTED == 0 {
            return None;
        }
        let (mut size, mut first, mut len, mut lower_bound, mut extent) = (0, 0, 0, 0, 0);
        // SAFETY: the datatype is valid, and the outputs are live locals.
        unsafe {
            SIZE.get().ok()?(handle, &mut size);
            TRUE_EXTENT.get().ok()?(handle, &mut first, &mut len);
            EXTENT.get().ok()?(handle, &mut lower_bound, &mut extent);
        }
        let is_dense = first == 0 && lower_bound == 0 && extent == len && len as u64 == size;
        Some(Datatype {
            handle,
            size,
            bounds: Bounds { first, len: len as u64, extent },
            is_contiguous: is_dense && flags & IN_ONE_BLOCK == IN_ONE_BLOCK,
            is_predefined: flags & PREDEFINED != 0,
            is_packed: handle == self.packed,
        })
    }

    /// Keeps a datatype that the program may free while an operation is in flight. A duplicate would show, by running
    /// the program's callbacks for attributes.
    ///
    /// # Safety
    /// The datatype must be live.
    pub unsafe fn retain(&self, datatype: Datatype) {
        const PLAIN_OBJECT_SIZE: usize = 16;
        if !datatype.is_predefined {
            let offset = if self.object_size == PLAIN_OBJECT_SIZE { 8 } else { 16 };
            // SAFETY: the caller keeps the datatype live. Its count of references follows its class, and is changed
            // atomically wherever threads may do so at once.
            unsafe { (*((datatype.handle + offset) as *const AtomicI32)).fetch_add(1, Relaxed) };
        }
    }

    /// # Safety
    /// It must undo one [`Self::retain`], while MPI is running.
    pub unsafe fn release(&self, mut datatype: Datatype) {
        if !datatype.is_predefined
            && let Ok(free) = FREE.get()
        {
            // SAFETY: the caller gives up a reference that it holds, while MPI is running.
            unsafe { free(&mut datatype.handle) };
        }
    }

    /// Shows each block of a piece to `visit`, in the order of its data, until that breaks off.
    ///
    /// # Safety
    /// The piece's datatype must be live.
    pub unsafe fn walk(&self, piece: &Piece, mut visit: impl FnMut(Span) -> ControlFlow<()>) -> Result<()> {
        const BATCH: usize = 128;
        if piece.datatype.is_contiguous {
            let _ = visit(piece.span());
            return Ok(());
        }
        let (clone, prepare, next_blocks) = (CLONE.get()?, PREPARE.get()?, NEXT_BLOCKS.get()?);
        let mut storage: ConvertorStorage = [0; 64];
        let mut batch = [const { MaybeUninit::<Fragment>::uninit() }; BATCH];
        let convertor: *mut c_void = storage.as_mut_ptr().cast();
        // SAFETY: the caller keeps the datatype live. The storage is large enough, and is made and ended as Open MPI
        // does with a convertor on its stack. Nothing is read through the NULL buffer, from which the blocks come as
        // offsets.
        unsafe {
            let class = &*(self.convertor_class as *const Class);
            class.construct.inspect(|construct| construct(convertor));
            clone(self.local_convertor.load(Relaxed), convertor, 0);
            let mut code = prepare(convertor, piece.datatype.handle, piece.count as usize, ptr::null());
            while code == 0 {
                let mut count = BATCH as u32;
                code = next_blocks(convertor, batch.as_mut_ptr().cast(), &mut count, &mut 0);
                let blocks = slice::from_raw_parts(batch.as_ptr().cast::<Fragment>(), count as usize);
                let span = |block: &Fragment| Span {
                    base: piece.address.wrapping_add(block.base as u64),
                    len: block.len as u64,
                };
                if code < 0 || blocks.iter().map(span).try_for_each(&mut visit).is_break() {
                    break;
                }
            }
            class.destruct.inspect(|destruct| destruct(convertor));
            match code {
                ..0 => Err(Error::new(
                    ErrorKind::Internal,
                    format_args!("walking a datatype failed with {code}"),
                )),
                _ => Ok(()),
            }
        }
    }
}

//! Open MPI's internal types on 64-bit Linux, as 4.1 and 5.0 have them when built with CUDA and without debugging.

use std::ffi::{c_int, c_void};

use putlane_core::gpu::runs::Bounds;

/// In a convertor's flags, and in a datatype's: its items follow each other with nothing between them.
pub(crate) const NO_GAPS: u32 = 0x20;
/// In the same two: the bytes of one item have nothing between them.
pub(crate) const CONTIGUOUS: u32 = 0x10;
/// The peer has our representation, so bytes are copied as they are.
pub(crate) const HOMOGENEOUS: u32 = 0x8_0000;
/// The data is one contiguous block.
pub(crate) const NO_OP: u32 = 0x10_0000;
pub(crate) const ON_GPU: u32 = 0x40_0000;
pub(crate) const MANAGED: u32 = 0x1000_0000;
pub(crate) const BUILT_IN_FRAMES: u32 = 5;

/// `opal_convertor_t`: a buffer, its datatype and a position in it.
#[repr(C)]
pub struct Convertor {
    pub object: [usize; 2],
    pub remote_architecture: u32,
    pub flags: u32,
    pub packed_size: usize,
    pub description: [usize; 4],
    pub frame_count: u32,
    pub base: *mut c_void,
    pub frames: *mut c_void,
    pub advance: *const c_void,
    pub master: *const c_void,
    pub progress: [usize; 5],
    pub built_in_frames: [usize; 15],
    /// Called for each block, as `memcpy` is.
    pub copy: unsafe extern "C" fn(*mut c_void, *const c_void, usize, *mut Convertor) -> *mut c_void,
    pub stream: *mut c_void,
}

/// The start of `opal_datatype_t`.
#[repr(C)]
pub struct Datatype {
    pub object: [usize; 2],
    pub flags: u16,
    pub id: u16,
    pub basic_types: u32,
    pub size: usize,
    pub true_lower_bound: isize,
    pub true_upper_bound: isize,
    pub lower_bound: isize,
    pub upper_bound: isize,
}

impl Datatype {
    /// The size of an item, if the items fill a buffer from its address on.
    pub(crate) fn dense_size(&self) -> Option<usize> {
        let Bounds { first, len, extent } = self.bounds();
        let is_dense = first == 0 && len == self.size as u64 && extent == self.size as i64;
        (is_dense && u32::from(self.flags) & NO_GAPS != 0).then_some(self.size)
    }

    pub(crate) fn bounds(&self) -> Bounds {
        Bounds {
            first: self.true_lower_bound as i64,
            len: self.true_upper_bound.abs_diff(self.true_lower_bound) as u64,
            extent: self.upper_bound.wrapping_sub(self.lower_bound) as i64,
        }
    }
}

/// `opal_class_t`, which is the same in every build.
#[repr(C)]
pub(crate) struct Class {
    lineage: [usize; 2],
    pub construct: Option<unsafe extern "C" fn(object: *mut c_void)>,
    pub destruct: Option<unsafe extern "C" fn(object: *mut c_void)>,
    hierarchy: [usize; 3],
    pub instance_size: usize,
}

/// `struct iovec`.
#[repr(C)]
pub struct Fragment {
    pub base: *mut c_void,
    pub len: usize,
}

/// `opal_common_cuda_function_table_t`, which is the same in every 4.x.
#[repr(C)]
pub struct Table {
    pub is_gpu_buffer: Option<unsafe extern "C" fn(*const c_void, *mut Convertor) -> c_int>,
    pub start_copy: Option<unsafe extern "C" fn(*mut c_void, *const c_void, usize, *mut Convertor) -> c_int>,
    pub copy: Option<unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> c_int>,
    pub copy_overlapping: Option<unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> c_int>,
}

/// Fills a table, and returns 0 if it did.
pub type FillTable = Option<unsafe extern "C" fn(table: *mut Table) -> c_int>;

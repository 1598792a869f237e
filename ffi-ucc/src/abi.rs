//! UCC's layouts and constants, as far as we read them.

use std::ffi::{c_uint, c_void};

use putlane_core::ucc::call::{CollectiveBuffer, CollectiveCall};
pub use putlane_core::ucc::status::*;
pub use putlane_lanes::ucc::{Address, Callback};

pub const EXPORT: c_uint = 0;
pub const IMPORT: c_uint = 1;
pub const EXPORT_OFFLOAD: c_uint = 2;
pub const IMPORT_OFFLOAD: c_uint = 3;

pub const HOST: c_uint = 0;
pub const CUDA: c_uint = 1;
pub const CUDA_MANAGED: c_uint = 2;
pub const UNKNOWN_MEMORY: c_uint = 5;

pub const CUDA_STREAM: c_uint = 0;
pub const CPU_THREAD: c_uint = 1;
pub const ROCM_STREAM: c_uint = 2;

const COLLECTIVE_POST: c_uint = 1 << 0;
pub const COMPUTE_COMPLETE: c_uint = 1 << 2;

pub const UINT8: u64 = 5 << 3;

/// `ucc_mem_map_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct MemMapSegment {
    pub address: Address,
    pub len: usize,
}

/// `ucc_mem_map_params_t`.
#[repr(C)]
pub struct MapParams {
    pub segments: *const MemMapSegment,
    pub count: u64,
}

/// `ucc_coll_buffer_info_t`, in its union.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct BufferInfo {
    pub address: Address,
    pub count: u64,
    pub datatype: u64,
    pub memory: c_uint,
    rest: u64,
}

impl BufferInfo {
    pub fn host_bytes(bytes: &mut [u8]) -> Self {
        let (address, count) = (bytes.as_mut_ptr() as Address, bytes.len() as u64);
        Self { address, count, datatype: UINT8, memory: HOST, rest: 0 }
    }
}

/// `ucc_coll_args_t` from UCC 1.5 on. Before that it ends where the handles begin.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct CollectiveArgs {
    pub mask: u64,
    pub kind: c_uint,
    /// Indexed by [`CollectiveBuffer`].
    pub buffers: [BufferInfo; 2],
    op: c_uint,
    pub flags: u64,
    root_to_work_buffer: [u64; 3],
    pub callback: Callback,
    pub timeout: f64,
    active_set: [u64; 3],
    /// Indexed by [`CollectiveBuffer`].
    pub handles: [Address; 2],
}

const _: () = assert!(size_of::<CollectiveArgs>() == 200);

impl CollectiveArgs {
    pub fn new(call: CollectiveCall, buffers: [BufferInfo; 2]) -> Self {
        Self { mask: call.mask, kind: call.kind, flags: call.flags, buffers, ..Self::default() }
    }

    pub fn buffer(&self, buffer: CollectiveBuffer) -> &BufferInfo {
        &self.buffers[buffer as usize]
    }
}

/// The start of `ucc_team_params_t`.
#[repr(C)]
pub struct TeamParams {
    mask: u64,
    flags: u64,
    ordering: c_uint,
}

impl TeamParams {
    /// Whether ranks may make or post the team's collectives in different orders.
    pub fn is_unordered(&self) -> bool {
        const FIELD_ORDERING: u64 = 1;
        self.mask & FIELD_ORDERING != 0 && self.ordering % 2 == 1
    }
}

/// `ucc_team_attr_t`.
#[repr(C)]
#[derive(Default)]
pub struct TeamAttributes {
    mask: u64,
    ordering_and_outstanding: [u64; 2],
    pub rank: u64,
    range_to_segments: [u64; 3],
    pub size: u32,
    ranks: Address,
}

impl TeamAttributes {
    pub fn rank_and_size() -> Self {
        Self { mask: 1 << 2 | 1 << 6, ..Self::default() }
    }
}

/// `ucc_ev_t`.
#[repr(C)]
pub struct Event {
    pub kind: c_uint,
    context: *mut c_void,
    context_size: usize,
    pub request: Address,
}

impl Event {
    /// What an execution engine tells the application once it has taken a request.
    pub fn posted(request: Address) -> Self {
        Self { kind: COLLECTIVE_POST, context: std::ptr::null_mut(), context_size: 0, request }
    }
}

/// `ucc_ee_params_t`.
#[repr(C)]
pub struct EngineParams {
    pub kind: c_uint,
    pub context: Address,
    pub context_size: usize,
}

/// `ucc_ee_executor_params_t`.
#[repr(C)]
pub struct ExecutorParams {
    mask: u64,
    kind: c_uint,
    task_types: u64,
}

impl ExecutorParams {
    pub fn without_tasks(kind: c_uint) -> Self {
        const FIELD_TYPE: u64 = 1 << 0;
        const FIELD_TASK_TYPES: u64 = 1 << 1;
        Self { mask: FIELD_TYPE | FIELD_TASK_TYPES, kind, task_types: 0 }
    }
}

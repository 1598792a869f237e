//! The tables behind NCCL's windows: GIN versions 11 to 13, and RMA versions 14 and 17, which NCCL builds GIN on.
//!
//! A transfer's arguments are the source's offset and handle, the size, the destination's offset and handle, and the
//! rank. A signal's are its offset and handle, a value, and an operation.

use std::ffi::c_int;

use crate::net::{Absent, Close, DeregMr, Devices, ListenV11, Name, Opaque, PropertiesV11, PropertiesV12};
use crate::{Logger, Status};

pub const PTR_DMABUF: c_int = 4;
/// The kind of device whose kernels leave their operations to a thread of NCCL's.
pub const DEVICE_GIN_PROXY: c_int = 2;
/// A flag of `regMrSym`: writes to the memory must land in order.
pub const MR_STRICT_ORDER: u64 = 1;
pub const SIGNAL_INCREMENT: u32 = 1;
pub const SIGNAL_ADD: u32 = 2;

#[repr(C)]
pub struct ConfigV13 {
    pub signals: c_int,
    pub counters: c_int,
    pub contexts: c_int,
    pub queue_depth: c_int,
    pub traffic_class: c_int,
}

#[repr(C)]
pub struct ConfigV14 {
    pub contexts: c_int,
    pub traffic_class: c_int,
    pub rank_stride: c_int,
}

#[repr(C)]
pub struct ConfigV17 {
    pub contexts: c_int,
    pub traffic_class: c_int,
    pub peers: *const c_int,
    pub peer_count: c_int,
}

#[repr(C)]
pub struct RmaProperties {
    pub flushes_all_puts_on_any_signal: bool,
}

pub type RmaInit = unsafe extern "C" fn(*mut Opaque, u64, Logger) -> Status;
pub type JoinV11 = unsafe extern "C" fn(Opaque, *mut Opaque, c_int, c_int, Opaque, *mut Opaque) -> Status;
pub type JoinV12 =
    unsafe extern "C" fn(Opaque, *mut Opaque, c_int, c_int, c_int, c_int, Opaque, *mut Opaque) -> Status;
pub type JoinV17 =
    unsafe extern "C" fn(Opaque, *mut Opaque, c_int, c_int, Opaque, *mut Opaque, *mut u32) -> Status;
pub type CreateContextV13 = unsafe extern "C" fn(Opaque, *mut ConfigV13, *mut Opaque, *mut Opaque) -> Status;
pub type CreateContextV14 = unsafe extern "C" fn(Opaque, *mut ConfigV14, *mut Opaque) -> Status;
pub type CreateContextV17 = unsafe extern "C" fn(Opaque, *mut ConfigV17, *mut Opaque) -> Status;
pub type RegMrSymV11 =
    unsafe extern "C" fn(Opaque, Opaque, usize, c_int, u64, *mut Opaque, *mut Opaque) -> Status;
pub type RegMrSymV14 = unsafe extern "C" fn(Opaque, Opaque, usize, c_int, u64, *mut Opaque) -> Status;
pub type RegMrSymDmaBufV11 =
    unsafe extern "C" fn(Opaque, Opaque, usize, c_int, u64, c_int, u64, *mut Opaque, *mut Opaque) -> Status;
pub type RegMrSymDmaBufV14 =
    unsafe extern "C" fn(Opaque, Opaque, usize, c_int, u64, c_int, u64, *mut Opaque) -> Status;
pub type TransferV11 =
    unsafe extern "C" fn(Opaque, u64, Opaque, usize, u64, Opaque, u32, *mut Opaque) -> Status;
pub type TransferV12 =
    unsafe extern "C" fn(Opaque, u64, Opaque, usize, u64, Opaque, u32, c_int, *mut Opaque) -> Status;
pub type TransferV13 =
    unsafe extern "C" fn(Opaque, c_int, u64, Opaque, usize, u64, Opaque, u32, *mut Opaque) -> Status;
pub type TransferV17 =
    unsafe extern "C" fn(Opaque, c_int, u64, Opaque, usize, u64, Opaque, u32, u32, *mut Opaque) -> Status;
pub type PutSignalV11 = unsafe extern "C" fn(
    Opaque,
    u64,
    Opaque,
    usize,
    u64,
    Opaque,
    u32,
    u64,
    Opaque,
    u64,
    u32,
    *mut Opaque,
) -> Status;
pub type PutSignalV12 = unsafe extern "C" fn(
    Opaque,
    u64,
    Opaque,
    usize,
    u64,
    Opaque,
    u32,
    u64,
    Opaque,
    u64,
    u32,
    c_int,
    *mut Opaque,
) -> Status;
pub type PutSignalV13 = unsafe extern "C" fn(
    Opaque,
    c_int,
    u64,
    Opaque,
    usize,
    u64,
    Opaque,
    u32,
    u64,
    Opaque,
    u64,
    u32,
    *mut Opaque,
) -> Status;
pub type PutSignalV14 = unsafe extern "C" fn(
    Opaque,
    c_int,
    u64,
    Opaque,
    usize,
    u64,
    Opaque,
    u32,
    u64,
    Opaque,
    u64,
    u32,
    bool,
    *mut Opaque,
) -> Status;
pub type PutSignalV17 = unsafe extern "C" fn(
    Opaque,
    c_int,
    u64,
    Opaque,
    usize,
    u64,
    Opaque,
    u32,
    u64,
    Opaque,
    u64,
    u32,
    bool,
    u32,
    *mut Opaque,
) -> Status;
pub type RmaFlush = unsafe extern "C" fn(Opaque, c_int, Opaque, u32, *mut Opaque) -> Status;
pub type RmaTest = unsafe extern "C" fn(Opaque, Opaque, *mut c_int) -> Status;
pub type Progress = unsafe extern "C" fn(Opaque) -> Status;
pub type QueryLastError = unsafe extern "C" fn(Opaque, *mut bool) -> Status;

/// NCCL keeps the contexts of versions 11 and 12 to itself.
#[repr(C)]
pub struct GinV11 {
    pub name: Name,
    pub init: RmaInit,
    pub devices: Devices,
    pub get_properties: unsafe extern "C" fn(c_int, *mut PropertiesV11) -> Status,
    pub listen: ListenV11,
    pub connect: JoinV11,
    pub create_context: Absent,
    pub reg_mr_sym: RegMrSymV11,
    pub reg_mr_sym_dma_buf: RegMrSymDmaBufV11,
    pub dereg_mr_sym: DeregMr,
    pub destroy_context: Absent,
    pub close_coll: Close,
    pub close_listen: Close,
    pub iput: TransferV11,
    pub iput_signal: PutSignalV11,
    pub test: RmaTest,
    pub progress: Progress,
    pub query_last_error: QueryLastError,
    pub finalize: Close,
}

/// It adds several queues to each peer.
#[repr(C)]
pub struct GinV12 {
    pub name: Name,
    pub init: RmaInit,
    pub devices: Devices,
    pub get_properties: unsafe extern "C" fn(c_int, *mut PropertiesV11) -> Status,
    pub listen: ListenV11,
    pub connect: JoinV12,
    pub create_context: Absent,
    pub reg_mr_sym: RegMrSymV11,
    pub reg_mr_sym_dma_buf: RegMrSymDmaBufV11,
    pub dereg_mr_sym: DeregMr,
    pub destroy_context: Absent,
    pub close_coll: Close,
    pub close_listen: Close,
    pub iput: TransferV12,
    pub iput_signal: PutSignalV12,
    pub test: RmaTest,
    pub progress: Progress,
    pub query_last_error: QueryLastError,
    pub finalize: Close,
}

/// It adds contexts and gets.
#[repr(C)]
pub struct GinV13 {
    pub name: Name,
    pub init: RmaInit,
    pub devices: Devices,
    pub get_properties: unsafe extern "C" fn(c_int, *mut PropertiesV12) -> Status,
    pub listen: ListenV11,
    pub connect: JoinV11,
    pub create_context: CreateContextV13,
    pub reg_mr_sym: RegMrSymV11,
    pub reg_mr_sym_dma_buf: RegMrSymDmaBufV11,
    pub dereg_mr_sym: DeregMr,
    pub destroy_context: Close,
    pub close_coll: Close,
    pub close_listen: Close,
    pub iput: TransferV13,
    pub iput_signal: PutSignalV13,
    pub iget: TransferV13,
    pub iflush: RmaFlush,
    pub test: RmaTest,
    pub progress: Progress,
    pub query_last_error: QueryLastError,
    pub finalize: Close,
}

/// It adds weak signals, which need only follow their own data.
#[repr(C)]
pub struct RmaV14 {
    pub name: Name,
    pub init: RmaInit,
    pub devices: Devices,
    pub get_properties: unsafe extern "C" fn(c_int, *mut PropertiesV12) -> Status,
    pub listen: ListenV11,
    pub connect: JoinV11,
    pub create_context: CreateContextV14,
    pub reg_mr_sym: RegMrSymV14,
    pub reg_mr_sym_dma_buf: RegMrSymDmaBufV14,
    pub dereg_mr_sym: DeregMr,
    pub destroy_context: Close,
    pub close_coll: Close,
    pub close_listen: Close,
    pub iput: TransferV13,
    pub iput_signal: PutSignalV14,
    pub iget: TransferV13,
    pub iflush: RmaFlush,
    pub test: RmaTest,
    pub progress: Progress,
    pub query_last_error: QueryLastError,
    pub finalize: Close,
}

/// It adds hints, and a flag that aborts `connect`.
#[repr(C)]
pub struct RmaV17 {
    pub name: Name,
    pub init: RmaInit,
    pub devices: Devices,
    pub get_rma_properties: unsafe extern "C" fn(Opaque, *mut RmaProperties) -> Status,
    pub get_properties: unsafe extern "C" fn(c_int, *mut PropertiesV12) -> Status,
    pub listen: ListenV11,
    pub connect: JoinV17,
    pub create_context: CreateContextV17,
    pub reg_mr_sym: RegMrSymV14,
    pub reg_mr_sym_dma_buf: RegMrSymDmaBufV14,
    pub dereg_mr_sym: DeregMr,
    pub destroy_context: Close,
    pub close_coll: Close,
    pub close_listen: Close,
    pub iput: TransferV17,
    pub iput_signal: PutSignalV17,
    pub iget: TransferV17,
    pub iflush: RmaFlush,
    pub test: RmaTest,
    pub progress: Progress,
    pub query_last_error: QueryLastError,
    pub finalize: Close,
}

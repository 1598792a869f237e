//! The tuner plugin's tables, versions 3 to 5. NCCL 2.32 still takes version 5.

use std::ffi::c_int;

use crate::net::{Close, Name, Opaque};
use crate::{Logger, Status};

/// The collectives that have a root, as `ncclFunc_t` numbers them.
pub const BROADCAST: c_int = 0;
pub const REDUCE: c_int = 1;

/// Ranks, nodes, the logger, and the context to fill in.
pub type TunerInitV3 = unsafe extern "C" fn(usize, usize, Logger, *mut Opaque) -> Status;
/// The context to fill in, the communicator's id, ranks, nodes, the logger, and two structures that we leave alone.
pub type TunerInitV5 = unsafe extern "C" fn(*mut Opaque, u64, usize, usize, Logger, Opaque, Opaque) -> Status;
/// Context, collective, bytes, operations in the group, the cost table with its two sizes, and channels to use.
pub type GetCollInfoV3 =
    unsafe extern "C" fn(Opaque, c_int, usize, c_int, *mut f32, c_int, c_int, *mut c_int) -> Status;
/// As version 3, with whether the buffers are registered before the channels.
pub type GetCollInfoV4 =
    unsafe extern "C" fn(Opaque, c_int, usize, c_int, *mut f32, c_int, c_int, c_int, *mut c_int) -> Status;

#[repr(C)]
pub struct TunerV3 {
    pub name: Name,
    pub init: TunerInitV3,
    pub get_coll_info: GetCollInfoV3,
    pub destroy: Close,
}

#[repr(C)]
pub struct TunerV4 {
    pub name: Name,
    pub init: TunerInitV3,
    pub get_coll_info: GetCollInfoV4,
    pub destroy: Close,
}

#[repr(C)]
pub struct TunerV5 {
    pub name: Name,
    pub init: TunerInitV5,
    pub get_coll_info: GetCollInfoV4,
    pub finalize: Close,
}

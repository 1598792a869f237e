//! NCCL's plugin ABI, for the plugin that implements it and for the programs that drive it as NCCL would.
//!
//! The layouts are NCCL's. `tests/tests/abi.rs` holds the sizes and offsets that its headers give.

pub mod host;
pub mod net;
pub mod rma;
pub mod tuner;

use std::ffi::{c_char, c_int, c_ulong};

/// `ncclResult_t`.
pub type Status = c_int;
/// `ncclSuccess`.
pub const SUCCESS: Status = 0;
/// `ncclUnhandledCudaError`.
pub const CUDA_ERROR: Status = 1;
/// `ncclSystemError`.
pub const SYSTEM_ERROR: Status = 2;
/// `ncclInternalError`, which is also what NCCL's own transports return for a bad argument.
pub const INTERNAL_ERROR: Status = 3;
/// `ncclInvalidUsage`.
pub const INVALID_USAGE: Status = 5;
/// `ncclRemoteError`.
pub const REMOTE_ERROR: Status = 6;
/// `ncclInProgress`.
pub const IN_PROGRESS: Status = 7;

/// `ncclDebugLogger_t`: level, subsystems, file, line, and a `printf` format.
pub type Logger = Option<unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...)>;
/// `NCCL_LOG_WARN`.
pub const LOG_WARN: c_int = 2;
/// `NCCL_LOG_INFO`.
pub const LOG_INFO: c_int = 3;
/// `NCCL_ALL`.
pub const LOG_ALL: c_ulong = c_ulong::MAX;
/// `NCCL_INIT | NCCL_NET`.
pub const LOG_INIT_AND_NET: c_ulong = 0x11;

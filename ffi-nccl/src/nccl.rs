//! The NCCL that we have adopted, and the few of its types that we read.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;

use nccl_functions::{Adopted, Function};
use nccl_sys::{CUDA_ERROR, INTERNAL_ERROR, REMOTE_ERROR, SYSTEM_ERROR, Status};
use putlane_platform::{ErrorKind, Result, boundary};

/// `ncclComm_t`.
pub type Comm = *mut c_void;
/// An argument that we only pass on. Every one of NCCL's is an integer or a pointer.
pub type Word = usize;

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// The first of a known release that the program calls or asks for.
pub static ADOPTED: OnceLock<Adopted> = OnceLock::new();

/// The address of a function of the adopted NCCL, or 0.
pub fn address(function: Function) -> usize {
    ADOPTED.get().map_or(0, |nccl| nccl.theirs[function as usize])
}

/// Calls the adopted NCCL, with arguments of its prototype's types. It needs an `unsafe` block, and a function that this
/// release has. A call is routed to an entry only if that is so for its namesake.
macro_rules! real {
    ($name:ident($($argument:expr),* $(,)?)) => {{
        let address = $crate::nccl::address(nccl_functions::Function::$name);
        std::mem::transmute::<usize, unsafe extern "C" fn($($crate::nccl::real!(@type $argument)),*) -> nccl_sys::Status>(
            address,
        )($($argument),*)
    }};
    (@type $argument:expr) => { _ };
}
pub(crate) use real;

/// Runs our part of an entry. An error or a panic becomes one line and NCCL's code for it.
pub fn guard(call: &str, body: impl FnOnce() -> Result<Status>) -> Status {
    boundary::guard(call, body).unwrap_or_else(|kind| match kind {
        ErrorKind::Cuda => CUDA_ERROR,
        ErrorKind::Remote => REMOTE_ERROR,
        ErrorKind::System => SYSTEM_ERROR,
        _ => INTERNAL_ERROR,
    })
}

/// The attributes of an `ncclConfig_t` that bind us too. Each is `None` where the program has left it undefined.
#[derive(Clone, Copy, Default)]
pub struct Config {
    pub max_ctas: Option<c_int>,
    pub graph_usage_mode: Option<c_int>,
    pub launch_order_implicit: Option<c_int>,
}

impl Config {
    /// `None` for NULL.
    ///
    /// # Safety
    /// It must be NULL, or as long as it says.
    pub unsafe fn read(config: *const u8) -> Option<Self> {
        const MAGIC: (usize, c_uint) = (8, 0xcafe_beef);
        const VERSION: usize = 12;
        // SAFETY: every release begins it with its size, its magic and its version, and only fields within that size are read.
        unsafe {
            let size = config.cast::<usize>().as_ref().copied()?;
            let number = |offset: usize| {
                (offset + 4 <= size).then(|| config.add(offset).cast::<c_int>().read_unaligned())
            };
            let release = number(VERSION).filter(|_| number(MAGIC.0) == Some(MAGIC.1 as c_int)).unwrap_or(0);
            // In an earlier release, the same place may be padding.
            let field =
                |offset, since| number(offset).filter(|&value| value != c_int::MIN && release >= since);
            Some(Self {
                max_ctas: field(28, 21700),
                graph_usage_mode: field(80, 22900),
                launch_order_implicit: field(96, 23100),
            })
        }
    }
}

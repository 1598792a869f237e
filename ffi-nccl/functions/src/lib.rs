//! The calls of NCCL that we stand in for, and how the front hands them to the engine.
#![no_std]

use core::ffi::{CStr, c_void};

macro_rules! functions {
    ($($name:ident)*) => {
        /// The functions that we stand in for, or ask.
        #[derive(Clone, Copy)]
        #[allow(non_camel_case_types, clippy::enum_variant_names)]
        pub enum Function { $($name,)* }

        impl Function {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            #[inline]
            pub fn name(self) -> &'static CStr {
                let name = match self { $(Self::$name => concat!(stringify!($name), "\0"),)* };
                CStr::from_bytes_until_nul(name.as_bytes()).unwrap_or_default()
            }
        }
    };
}

/// Calls a macro with the names of the functions that we stand in for, after any `others`.
#[macro_export]
macro_rules! with_exported {
    ($then:ident $($others:ident)*) => {
        $then! {
            $($others)*
            ncclCommInitRank ncclCommInitRankConfig ncclCommInitRankScalable ncclCommSplit ncclCommShrink
            ncclCommFinalize ncclCommRevoke ncclCommDestroy ncclCommAbort ncclCommGetAsyncError
            ncclGroupStart ncclGroupEnd ncclGroupSimulateEnd
            ncclAllReduce ncclReduceScatter ncclAllGather ncclBroadcast ncclBcast
            ncclAllReduceConfig ncclReduceScatterConfig ncclAllGatherConfig ncclBroadcastConfig
            ncclReduce ncclAlltoAll ncclGather ncclScatter ncclSend ncclRecv ncclPutSignal ncclSignal ncclWaitSignal
            ncclReduceConfig ncclAlltoAllConfig ncclGatherConfig ncclScatterConfig
        }
    };
}

with_exported!(functions ncclGetVersion ncclCommCount ncclCommUserRank ncclCommCuDevice);

/// One address for each [`Function`]. It is 0 where there is no such function.
pub type Addresses = [usize; Function::ALL.len()];

/// The NCCL that the engine serves.
#[repr(C)]
pub struct Adopted {
    /// Its own functions.
    pub theirs: Addresses,
    /// The entries that stand in for them.
    pub ours: Addresses,
    pub release: u32,
    pub largest_taken: extern "C" fn(comm: *mut c_void) -> u64,
}

/// The engine's one export. It is offered an NCCL, and returns the one that it serves, which may be an earlier one.
pub type Adopt = unsafe extern "C" fn(offered: &Addresses) -> Option<&'static Adopted>;

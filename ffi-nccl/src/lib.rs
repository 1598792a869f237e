//! `libputlane-collectives.so`: the engine, which runs a communicator's collectives as our kernels where that is faster,
//! and forwards the rest.
//!
//! The front, in `../front`, opens it and offers it an NCCL. Only calls to the one that it adopts come to `entries`.
//!
//! # Safety of the entry points
//! Each has the contract of its namesake in `nccl.h`. A bad argument is forwarded, for NCCL to refuse.
#![allow(non_snake_case)]

mod communicator;
mod entries;
mod making;
mod nccl;
mod team;
mod turns;

use std::ffi::c_int;
use std::sync::Once;

use nccl_functions::{Addresses, Adopt, Adopted, Function, with_exported};
use nccl_sys::Status;
use putlane_core::base::values;
use putlane_core::nccl::collectives::KNOWN_RELEASES;
use putlane_platform::{log, settings};

use nccl::{ADOPTED, Comm};

const _: Adopt = putlane_collectives_adopt;

/// # Safety
/// Each address must be 0, or that of its namesake in an NCCL that stays loaded.
#[unsafe(no_mangle)]
unsafe extern "C" fn putlane_collectives_adopt(offered: &Addresses) -> Option<&'static Adopted> {
    static SAID: Once = Once::new();
    if values::switch(&settings::variable("PUTLANE_COLLECTIVES")) == Some(false) || settings::is_disabled() {
        return None;
    }
    let (version, mut release) = (offered[Function::ncclGetVersion as usize], 0);
    if version != 0 {
        // SAFETY: this is its prototype in nccl.h, and the output is a live local.
        unsafe {
            std::mem::transmute::<usize, unsafe extern "C" fn(*mut c_int) -> Status>(version)(&mut release)
        };
    }
    if !KNOWN_RELEASES.contains(&(release as u32)) {
        SAID.call_once(|| {
            log::to_stderr(format_args!(
                "NCCL runs all collectives, because we do not know its release {release}"
            ))
        });
        return None;
    }
    let mut ours = [0; Function::ALL.len()];
    macro_rules! list_entries {
        ($($name:ident)*) => { $(ours[Function::$name as usize] = entries::$name as *const () as usize;)* };
    }
    with_exported!(list_entries);
    Some(ADOPTED.get_or_init(|| Adopted { theirs: *offered, ours, release: release as u32, largest_taken }))
}

extern "C" fn largest_taken(comm: Comm) -> u64 {
    communicator::find(comm).and_then(|communicator| Some(communicator.open_team()?.largest)).unwrap_or(0)
}

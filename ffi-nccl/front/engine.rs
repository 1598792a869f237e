//! Opens the engine, and offers it the NCCLs that the program turns out to use.

use core::ffi::CStr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr};

use nccl_functions::{Addresses, Adopt, Adopted, Function};

use crate::loader;

const FILE: &CStr = c"libputlane-collectives.so";

static ADOPTED: AtomicPtr<Adopted> = AtomicPtr::new(core::ptr::null_mut());

pub fn adopted() -> Option<&'static Adopted> {
    // SAFETY: it is NULL or came from a static reference.
    unsafe { ADOPTED.load(Acquire).as_ref() }
}

/// The engine adopts this NCCL, if it is the first that suits.
pub fn offer(functions: &Addresses) {
    static IS_MISSING: AtomicBool = AtomicBool::new(false);
    if IS_MISSING.load(Relaxed) {
        return;
    }
    // It is never closed, and so needs no `-z nodelete`, with which an old glibc crashes after a load that has failed.
    let engine = loader::scope_of(offer as *const () as usize).and_then(|us| loader::open_beside(us, FILE));
    let adopt = engine.map_or(0, |engine| loader::lookup(engine, c"putlane_collectives_adopt"));
    // SAFETY: that is the export's type.
    let Some(adopt) = (unsafe { core::mem::transmute::<usize, Option<Adopt>>(adopt) }) else {
        let cause = loader::take_error().unwrap_or(FILE);
        if !IS_MISSING.swap(true, Relaxed) {
            loader::say(c"NCCL runs all collectives, because this program cannot load ours: ", cause);
        }
        return;
    };
    // SAFETY: each address is 0, or that of its namesake in a loaded NCCL.
    if let Some(nccl) = unsafe { adopt(functions) } {
        // Its functions must outlast a `dlclose`.
        loader::scope_of(nccl.theirs[Function::ncclGetVersion as usize]);
        ADOPTED.store(core::ptr::from_ref(nccl).cast_mut(), Release);
    }
}

/// Whether an address lies in the front or in the engine.
pub fn is_ours(address: usize) -> bool {
    loader::is_same_file(address, offer as *const () as usize)
        || adopted().is_some_and(|nccl| loader::is_same_file(address, nccl.largest_taken as usize))
}

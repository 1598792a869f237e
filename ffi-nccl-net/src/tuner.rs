//! The tuner that NCCL finds in this library when it has no other.

use std::ffi::c_int;
use std::slice;
use std::sync::Once;

use nccl_sys::net::Opaque;
use nccl_sys::tuner::{BROADCAST, REDUCE, TunerV3, TunerV4, TunerV5};
use nccl_sys::{Logger, Status};
use putlane_core::nccl::tuning::{self, Call, OnlyLl128, Steering, Tuner};
use putlane_platform::log::{self, Level};

use crate::guard::refuse_ll128;
use crate::{NAME, cleared, context, entry, environment};

/// The tuner, as NCCL 2.22 and 2.23 know it.
#[unsafe(no_mangle)]
pub static ncclTunerPlugin_v3: TunerV3 =
    TunerV3 { name: NAME, init: init_v3, get_coll_info: steer_v3, destroy: finalize };

/// The tuner, as NCCL 2.24 to 2.27 know it.
#[unsafe(no_mangle)]
pub static ncclTunerPlugin_v4: TunerV4 =
    TunerV4 { name: NAME, init: init_v3, get_coll_info: steer, destroy: finalize };

/// The tuner, as NCCL 2.28 and later know it.
#[unsafe(no_mangle)]
pub static ncclTunerPlugin_v5: TunerV5 = TunerV5 { name: NAME, init, get_coll_info: steer, finalize };

unsafe extern "C" fn init(
    context: *mut Opaque,
    id: u64,
    ranks: usize,
    nodes: usize,
    logger: Logger,
    _domains: Opaque,
    _constants: Opaque,
) -> Status {
    // SAFETY: NCCL passes NULL or a writable output.
    unsafe { start(context, Some(id), ranks, nodes, logger) }
}

unsafe extern "C" fn init_v3(ranks: usize, nodes: usize, logger: Logger, context: *mut Opaque) -> Status {
    // SAFETY: NCCL passes NULL or a writable output.
    unsafe { start(context, None, ranks, nodes, logger) }
}

/// Makes the context a boxed [`Tuner`], or NULL to leave a communicator alone that sends nothing over our lanes.
///
/// # Safety
/// `context` must be NULL or writable.
unsafe fn start(context: *mut Opaque, id: Option<u64>, ranks: usize, nodes: usize, logger: Logger) -> Status {
    entry("tuner init", || {
        // SAFETY: the caller has promised NULL or a writable output.
        let context = unsafe { cleared(context, "context") }?;
        let uses_network = nodes > 1 || (ranks > 1 && environment::has_only_the_network());
        if uses_network && context::is_ours(id) {
            let steering = environment::our_steering(environment::release(logger))?;
            if steering == Steering::UnknownRelease {
                say_stepping_aside();
            }
            *context = Box::into_raw(Box::new(Tuner::new(steering, ranks as u64, nodes as u64))).cast();
        }
        Ok(())
    })
}

/// NCCL's logger would show a warning only on request, and would keep it as the cause of the next error.
fn say_stepping_aside() {
    static SAID: Once = Once::new();
    let line = "this NCCL is newer than any that putlane was run with, or hides its release, so it chooses \
                protocols and channels by itself";
    SAID.call_once(|| log::warnings_to_stderr(Level::Warn, line));
}

unsafe extern "C" fn steer(
    context: Opaque,
    collective: c_int,
    bytes: usize,
    operations: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    _registered: c_int,
    channels: *mut c_int,
) -> Status {
    // SAFETY: NCCL passes the same arguments in both versions, but for one that we ignore.
    unsafe { steer_v3(context, collective, bytes, operations, costs, algorithms, protocols, channels) }
}

unsafe extern "C" fn steer_v3(
    context: Opaque,
    collective: c_int,
    bytes: usize,
    _operations: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    channels: *mut c_int,
) -> Status {
    entry("getCollInfo", || {
        if context.is_null() || costs.is_null() || algorithms < 0 || protocols != tuning::PROTOCOLS as c_int {
            return Ok(());
        }
        // SAFETY: the context is from `start`, and NCCL uses a communicator from one thread at a time. The table is
        // declared as `float**`, but is a flat array with a row for each algorithm.
        let (tuner, costs, channels) = unsafe {
            let costs = slice::from_raw_parts_mut(costs.cast(), algorithms as usize);
            (&mut *context.cast::<Tuner>(), costs, channels.as_mut())
        };
        let limit = tuner
            .choose(costs, Call { is_chain: matches!(collective, BROADCAST | REDUCE), bytes: bytes as u64 })
            .map_err(|OnlyLl128| refuse_ll128("NCCL_PROTO leaves this collective no protocol but LL128"))?;
        if let (Some(channels), Some(limit)) = (channels, limit) {
            *channels = limit.into();
        }
        Ok(())
    })
}

unsafe extern "C" fn finalize(context: Opaque) -> Status {
    entry("tuner finalize", || {
        if !context.is_null() {
            // SAFETY: NCCL's contract: it came from `start`, and is not used again.
            drop(unsafe { Box::from_raw(context.cast::<Tuner>()) });
        }
        Ok(())
    })
}

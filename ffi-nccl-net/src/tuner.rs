//! The tuner that NCCL finds in this library when it has no other.

use std::ffi::c_int;
use std::slice;

use nccl_sys::net::Opaque;
use nccl_sys::tuner::{TunerV3, TunerV4, TunerV5};
use nccl_sys::{Logger, SUCCESS, Status};
use putlane_core::nccl::tuning;
use putlane_lanes::settings::{Settings, variable};

use crate::{NAME, cleared, entry};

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

/// Set in a context when ranks share machines. Their channels serve NVLink too, and are left to NCCL.
const SHARED_MACHINES: usize = 1 << (usize::BITS - 1);

/// The context is the number of ranks, or NULL to leave this communicator alone. All ranks must choose alike,
/// so nothing goes into that but the communicator's shape and the environment.
unsafe extern "C" fn init(
    context: *mut Opaque,
    _id: u64,
    ranks: usize,
    nodes: usize,
    _logger: Logger,
    _domains: Opaque,
    _constants: Opaque,
) -> Status {
    entry("tuner init", || {
        // SAFETY: NCCL's contract.
        let context = unsafe { cleared(context, "context") }?;
        let network = variable("NCCL_NET");
        let is_our_network = network.is_empty() || network.eq_ignore_ascii_case("putlane");
        if nodes > 1 && is_our_network && Settings::from_env().is_ok_and(|settings| settings.tuner) {
            *context = (ranks | if ranks > nodes { SHARED_MACHINES } else { 0 }) as Opaque;
        }
        Ok(())
    })
}

unsafe extern "C" fn init_v3(ranks: usize, nodes: usize, logger: Logger, context: *mut Opaque) -> Status {
    // SAFETY: NCCL's contract.
    unsafe { init(context, 0, ranks, nodes, logger, std::ptr::null_mut(), std::ptr::null_mut()) }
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
    // SAFETY: NCCL's contract.
    unsafe { steer_v3(context, collective, bytes, operations, costs, algorithms, protocols, channels) }
}

unsafe extern "C" fn steer_v3(
    context: Opaque,
    _collective: c_int,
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
        // SAFETY: the table is declared as `float**` but is a flat array with a row for each algorithm.
        let (costs, channels) =
            unsafe { (slice::from_raw_parts_mut(costs.cast(), algorithms as usize), channels.as_mut()) };
        tuning::steer(costs, bytes as u64, (context.addr() & !SHARED_MACHINES) as u64);
        if let Some(channels) = channels.filter(|_| context.addr() & SHARED_MACHINES == 0) {
            *channels = tuning::channels(bytes as u64).into();
        }
        Ok(())
    })
}

unsafe extern "C" fn finalize(_context: Opaque) -> Status {
    SUCCESS
}

//! What can be learnt about the NCCL that calls us: its release, its tuner and its settings.
//!
//! NCCL copies nccl.conf into the environment before it loads a plugin, so the variables are all there is to read.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use libloading::os::unix::Library;
use nccl_sys::Logger;
use putlane_core::base::values::{is_on_for_nccl, nccl_number};
use putlane_core::nccl::buffers::{self, BufferSizes};
use putlane_core::nccl::protocols::{self, Ll128};
use putlane_core::nccl::terms::Terms;
use putlane_core::nccl::tuning::Steering;
use putlane_platform::log::{self, Topic};
use putlane_platform::settings::{Settings, variable};
use putlane_platform::{Result, os};

use crate::nccl_file::NcclFile;

/// NCCL reads these once for the process, too.
pub static BUFFER_SIZES: LazyLock<BufferSizes> = LazyLock::new(|| BufferSizes::read(variable));

static MACHINE: LazyLock<u64> = LazyLock::new(os::machine_number);

/// The last release that would have chosen the table in use, or 0 for the newest table.
static RELEASE_AT_MOST: AtomicU32 = AtomicU32::new(0);

/// The settings under which one communicator was made. NCCL reads `NCCL_PROTO` anew for each.
#[derive(Clone, Copy)]
pub struct Environment {
    pub terms: Terms,
    pub release: Option<u32>,
    /// Whether `NCCL_PROTO` turns LL128 on with no tuner of ours to keep it off.
    pub lets_ll128_through: bool,
}

impl Environment {
    /// Tells the user what a new connection shows about the listener with these encoded terms.
    pub fn notice_peer(&self, theirs: &[u8], missed_local_lane: bool) {
        let Ok(theirs) = Terms::decode(theirs) else { return };
        if missed_local_lane && theirs.machine != 0 && theirs.machine == self.terms.machine {
            let line = "a peer on this machine is reached through the network, which is slower, because it shares no \
                        directory with us; mount one in both, and name it in PUTLANE_DIR";
            log::notice(Topic::Trouble("directory"), line);
        }
        if theirs.send_chunk != self.terms.send_chunk {
            let line = "two ranks disagree on NCCL_P2P_NET_CHUNKSIZE, which `putlane run` and its `--gpu` set, so long sends \
                        will fail or hang; it must be the same on all";
            log::notice(Topic::Trouble("chunk"), line);
        }
    }

    /// Returns `None` without a logger. NCCL always passes one, so such a caller has no protocols and no tuner.
    pub fn read(logger: Logger) -> Result<Option<Self>> {
        if logger.is_none() {
            return Ok(None);
        }
        let (release, nccl_proto) = (release(logger), variable("NCCL_PROTO"));
        let steering = if has_other_tuner() { Steering::OtherTuner } else { our_steering(release)? };
        let terms = Terms {
            steering,
            protocols: protocols::carried(&nccl_proto),
            ll_buffer: BUFFER_SIZES.ll,
            simple_buffer: BUFFER_SIZES.simple,
            send_chunk: nccl_number(&variable("NCCL_P2P_NET_CHUNKSIZE"))
                .unwrap_or(buffers::DEFAULT_SEND_CHUNK),
            machine: *MACHINE,
        };
        let lets_ll128_through =
            steering == Steering::OtherTuner && protocols::ll128(&nccl_proto) == Ll128::Forced;
        Ok(Some(Self { terms, release, lets_ll128_through }))
    }
}

pub fn our_steering(release: Option<u32>) -> Result<Steering> {
    Ok(Steering::of_our_tuner(Settings::from_env()?.tuner, release))
}

/// Notes that NCCL has chosen a table which no release after `last` would.
pub fn note_table_of(last: u32) {
    RELEASE_AT_MOST.fetch_max(last, Ordering::Relaxed);
}

/// The release of the NCCL that owns this logger. One that is linked statically hides it, and then only an older
/// table tells us anything.
pub fn release(logger: Logger) -> Option<u32> {
    let bound = RELEASE_AT_MOST.load(Ordering::Relaxed);
    stated_release(logger).or((bound > 0).then_some(bound))
}

/// NCCL's release, if NCCL states it.
pub fn stated_release(logger: Logger) -> Option<u32> {
    NcclFile::of(logger)?.release()
}

/// NCCL may connect before it loads a tuner, so we cannot wait to see whether ours is called. We try the files that
/// it will try before ours.
fn has_other_tuner() -> bool {
    // SAFETY: NCCL is about to load the same file.
    let loads = |file: &str| unsafe { Library::new(file) }.is_ok();
    let is_linked = |name: &str| name.eq_ignore_ascii_case("STATIC_PLUGIN");
    match variable("NCCL_TUNER_PLUGIN").as_str() {
        name if is_linked(name) || name.ends_with("libnccl-net-putlane.so") => false,
        // NCCL looks for a tuner in the net plugin's file only if it has opened that by name.
        _ if is_linked(&variable("NCCL_NET_PLUGIN")) => true,
        "" => loads("libnccl-tuner.so"),
        name if name.eq_ignore_ascii_case("none") => true,
        name => loads(name) || loads(&format!("libnccl-tuner-{name}.so")),
    }
}

/// Whether ranks on one machine have no way to each other but the network.
pub fn has_only_the_network() -> bool {
    let is_set = |name| is_on_for_nccl(&variable(name));
    is_set("NCCL_P2P_DISABLE") && is_set("NCCL_SHM_DISABLE")
}

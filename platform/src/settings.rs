//! Every setting, declared once. docs/settings.md is generated from this file.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Once;
use std::time::Duration;

use putlane_core::base::lanes::LaneSet;
use putlane_core::base::values::{self, BufferPlace};
use putlane_core::put::stream::MAX_DATA_SOCKETS;

use crate::{Error, ErrorKind, Result, log};

/// One setting, as the reference page shows it.
pub struct Declaration {
    /// The environment variable.
    pub name: &'static str,
    /// The value that stands in when it is unset or empty.
    pub default: &'static str,
    /// What it takes.
    pub takes: &'static str,
    /// What it does.
    pub meaning: &'static str,
}

macro_rules! settings {
    ($($(#[doc = $doc:literal])+ $field:ident: $type:ty = $name:literal, $default:literal, $takes:expr, $parse:expr;)*) => {
        /// The settings in force.
        #[derive(Clone, Debug)]
        pub struct Settings {
            $($(#[doc = $doc])+ pub $field: $type,)*
        }

        impl Settings {
            /// Reads the environment. A bad value is an error that names the variable and what it takes.
            pub fn from_env() -> Result<Self> {
                static WARNED: Once = Once::new();
                WARNED.call_once(|| misspellings().into_iter().for_each(log::to_stderr));
                Ok(Self { $($field: read($name, $default, $takes, $parse)?,)* })
            }
        }

        /// Every setting.
        pub const DECLARATIONS: &[Declaration] =
            &[$(Declaration { name: $name, default: $default, takes: $takes, meaning: concat!($($doc),+) },)*];
    };
}

const SWITCH: &str = "on or off";
const AUTO_OR_SWITCH: &str = "auto, on or off";
const NCCL_NUMBER: &str = "a number; as in NCCL, anything else means the default";

settings! {
    /// The lanes that may be used. Without `cuda` and `cuda-staged`, NCCL is offered no GPU pointers. A pair
    /// of buffers that no listed lane can carry is staged all the same. Only without `cuda-staged` is `cuda`
    /// used where it waits for a time slice. Where both `ucx` and `tcp` are listed, `ucx` is
    /// used only on RDMA.
    lanes: LaneSet = "PUTLANE_LANES", "cuda,cuda-staged,shm,ucx,tcp",
        "a list of cuda, cuda-staged, shm, ucx and tcp", values::lanes;
    /// The directory that peers on one machine share. It holds sockets and a small file while peers meet, and a socket for
    /// each UCC context that has exported memory.
    directory: PathBuf = "PUTLANE_DIR", "/dev/shm", "a directory", |text| Some(text.trim().into());
    /// The staging ring of each connection, as the receiver sets it. Its pages are taken only while it is busy,
    /// once GPU buffers have been staged through it, or if it serves NCCL's collectives. It is made smaller where `ulimit -f` leaves no room for it,
    /// and beyond a process's first 24 connections for NCCL's GPU buffers.
    staging_bytes: u32 = "PUTLANE_STAGING", "4M", "a power of two from 256K to 1G",
        |text| values::size(text).and_then(|bytes| u32::try_from(bytes).ok()).filter(|&b| is_staging_size(b));
    /// Threads that share the work of large host messages, and sleep otherwise. `auto` takes one for every four
    /// cores that the process may use, at most 2.
    copy_threads: Option<usize> = "PUTLANE_COPY_THREADS", "auto", "auto, or 0 to 64", thread_count;
    /// In a UCC collective or a put on one machine, a block of at least this size is read from the sender's private memory by
    /// cross-memory attach, where the system permits that, instead of being staged. NCCL's messages never are, nor
    /// those of 512 KiB to 4 MiB where every rank has cores for its copy threads.
    pull_from: Option<u64> = "PUTLANE_PULL_FROM", "12K", "a size, or off",
        |text| if values::switch(text) == Some(false) { Some(None) } else { values::size(text).map(Some) };
    /// How long another machine may [stay silent](networks.md#outages) before a peer there counts as lost. No shorter
    /// outage loses a peer, and one that is only slow or stopped is never lost. `auto` waits as long as a plain socket
    /// does, which is 15 minutes unless the kernel's settings were changed.
    link_timeout: Option<Duration> = "PUTLANE_LINK_TIMEOUT", "auto", "auto, or a time from 2s to 24h", link_timeout;
    /// How often a connect [calls again](networks.md#connecting), as for NCCL's own sockets. `auto` is 34 times, or until
    /// `PUTLANE_LINK_TIMEOUT` if that is set.
    retry_count: Option<u64> = "NCCL_SOCKET_RETRY_CNT", "auto", NCCL_NUMBER, |text| Some(values::nccl_number(text));
    /// The milliseconds before it first does. Each further pause is longer by as much.
    retry_pause: u64 = "NCCL_SOCKET_RETRY_SLEEP_MSEC", "100", NCCL_NUMBER,
        |text| values::nccl_number(text).or(Some(100));
    /// The speed reported to NCCL, in Mb/s, from which it chooses its number of channels. `auto` is the speed
    /// that Socket reports, or 400000 for a lone interface whose speed no card states or that is to serve
    /// GPU buffers.
    speed: Option<u32> = "PUTLANE_SPEED", "auto", "auto, or 1 to 100000000",
        |text| auto_or(text, |speed| (1..=100_000_000).contains(&speed).then_some(speed as u32));
    /// Lets the plugin's tuner steer NCCL's protocol and channels by message size. `off` still keeps LL128
    /// off our lanes. Ranks that disagree on it get an error.
    tuner: bool = "PUTLANE_TUNER", "on", SWITCH, values::switch;
    /// Prints the messages and bytes sent to each peer, by lane, when the last connection closes or the process exits.
    stats: bool = "PUTLANE_STATS", "off", SWITCH, values::switch;
    /// Prints the lane chosen for each peer, and why a better one was refused.
    verbose: bool = "PUTLANE_VERBOSE", "off", SWITCH, values::switch;
    /// `off` makes the Open MPI shim forward every call unchanged.
    ompi: bool = "PUTLANE_OMPI", "on", SWITCH, values::switch;
    /// `on` acknowledges a put on `ucx` only once it has arrived. `off` sends the acknowledgement right behind
    /// the put, where one TCP socket keeps the two in order; on any other transport it always waits.
    ack_delay: bool = "NCCL_UCX_PUT_ACK_DELAY", "off", SWITCH, values::switch;
    /// Skips the acknowledgement of a receive whose completion NCCL marks as optional. It is honoured on the
    /// `cuda` lane, the only one where such data lands with no work by the receiver.
    ack_skip: bool = "NCCL_UCX_PUT_ACK_SKIP", "off", SWITCH, values::switch;
    /// The ports on which we listen for other machines, for a firewall to open. A process takes one for each
    /// library and interface that it uses, and as many for each UCC context that has exported memory.
    ports: Option<RangeInclusive<u16>> = "PUTLANE_PORT_RANGE", "any", "any, or a range such as 50000-50099",
        |text| if text.trim().eq_ignore_ascii_case("any") { Some(None) } else { values::ports(text).map(Some) };
    /// The further sockets among which a busy connection on `tcp` divides its long messages. `auto` takes 4, or one
    /// for each card that it spreads over. The lower of the two sides' numbers counts.
    tcp_streams: Option<usize> = "PUTLANE_TCP_STREAMS", "auto", "auto, or 0 to 8",
        |text| auto_or(text, |count| (count <= MAX_DATA_SOCKETS as u64).then_some(count as usize));
    /// Threads that read and write those sockets beside the program's own, and sleep otherwise. `auto` takes one for
    /// every four cores that the process may use: at most 3 for host buffers, and 4 for GPU buffers. While
    /// they compress or encrypt, it takes one for every two cores, up to 8.
    tcp_threads: Option<usize> = "PUTLANE_TCP_THREADS", "auto", "auto, or 0 to 64", thread_count;
    /// Turns every library of putlane off, whatever the other settings say. `putlane run` and `enable()` set nothing,
    /// the NCCL plugin has no device, the NCCL, UCC and Open MPI shims forward every call, and the C and Rust APIs make no group.
    is_disabled: bool = "PUTLANE_DISABLE", "off", SWITCH, values::switch;
    /// The buffers that NCCL is offered. `auto` is host buffers, except for GPUDirect on an RDMA card. NCCL takes
    /// [GPU buffers](nccl.md#gpu-buffers) only if `NCCL_NET_GDR_LEVEL` lets it, which `putlane run` sees to.
    buffers: BufferPlace = "PUTLANE_BUFFERS", "auto", "auto, gpu or host", values::buffer_place;
    /// Whether the plugin serves NCCL's windows, `ncclPutSignal` and GIN. `auto` does
    /// [where that harms no job](nccl-windows.md#when-nccl-gets-the-device), which needs a setting of `putlane run`.
    rma: Option<bool> = "PUTLANE_RMA", "auto", AUTO_OR_SWITCH, auto_or_switch;
    /// [Compresses](networks.md#compression) long messages on `tcp`, without loss. `auto` does while the wire is the limit, and
    /// `on` always. `off` on either side of a connection counts for both.
    compress: Option<bool> = "PUTLANE_COMPRESS", "auto", AUTO_OR_SWITCH, auto_or_switch;
    /// [Encrypts and authenticates](security.md#encryption) all that putlane sends between machines, which then takes `tcp`.
    /// `auto` does where NCCL may be encrypting its own sockets. If either side of a connection asks, both do it.
    encrypt: Option<bool> = "PUTLANE_ENCRYPT", "auto", AUTO_OR_SWITCH, auto_or_switch;
    /// Whether `libputlane-nccl.so` runs NCCL's collectives as [our own kernels](collectives.md). `auto` does where they are
    /// faster. `on` also does where NCCL has P2P or NVLink or CUDA has one queue, and has `putlane run` load it beside another network.
    /// It does the same for [Open MPI's collectives](openmpi.md#collectives-on-the-gpus), where `on` takes every size.
    collectives: Option<bool> = "PUTLANE_COLLECTIVES", "auto", AUTO_OR_SWITCH, auto_or_switch;
    /// Lets an RDMA adapter [read and write GPU memory](rdma.md#gpudirect), where UCX can register that with it.
    gpudirect: bool = "PUTLANE_GPUDIRECT", "on", SWITCH, values::switch;
    /// Lets Open MPI have [windows in GPU memory](openmpi.md#windows), also where the shim would refuse them. Use it where you
    /// know that your one-sided component handles every call that the program makes on them.
    gpu_windows: bool = "PUTLANE_OMPI_GPU_WINDOWS", "off", SWITCH, values::switch;
    /// Silences the NCCL plugin's line that names a lane at its first transfer, the one on which collectives are taken, the Open MPI shim's on why it takes none, and that of `putlane run` about RDMA. Fall-backs and errors still show.
    quiet: bool = "PUTLANE_QUIET", "off", SWITCH, values::switch;
    /// Each process keeps its statistics there for `putlane report`, in a JSON file that it replaces every second and when it ends.
    stats_directory: Option<PathBuf> = "PUTLANE_STATS_DIR", "off", "a directory, or off",
        |text| match values::switch(text) { Some(is_on) => (!is_on).then_some(None), None => Some(Some(text.trim().into())) };
}

/// Whether `PUTLANE_DISABLE` is on. It reads no other setting, so that it is also the way out of a bad one.
pub fn is_disabled() -> bool {
    is_on("PUTLANE_DISABLE")
}

/// Whether `PUTLANE_ENCRYPT` is on.
pub fn demands_encryption() -> bool {
    is_on("PUTLANE_ENCRYPT")
}

fn is_on(name: &str) -> bool {
    values::switch(&variable(name)) == Some(true)
}

pub const SMALLEST_STAGING: u32 = 256 << 10;

/// Whether a staging ring may have this size.
pub fn is_staging_size(bytes: u32) -> bool {
    bytes.is_power_of_two() && (SMALLEST_STAGING..=1 << 30).contains(&bytes)
}

fn link_timeout(text: &str) -> Option<Option<Duration>> {
    if text.trim().eq_ignore_ascii_case("auto") {
        return Some(None);
    }
    values::seconds(text).filter(|seconds| (2..=86400).contains(seconds)).map(Duration::from_secs).map(Some)
}

/// One line for each variable that looks like ours and is not.
pub fn misspellings() -> Vec<String> {
    let ours = || DECLARATIONS.iter().map(|setting| setting.name);
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.to_string_lossy().into_owned())));
    let unknown = variables.filter(|(name, value)| {
        name.to_ascii_uppercase().starts_with("PUTLANE_")
            && !describes_a_service(name, value)
            && ours().all(|our| our != name)
    });
    let line = |(name, _): (String, String)| match nearest(&name, ours()) {
        Some(near) => format!("{name} is not a setting; did you mean {near}?"),
        None => format!("{name} is not a setting; docs/settings.md lists them all"),
    };
    unknown.map(line).collect()
}

/// The name that `text` may stand for, whatever its case and its first word: one that it is short or long for, or that a
/// slip in every third letter explains.
fn nearest<'a>(text: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let rest = |name: &str| name.split_once('_').map_or(name, |(_, rest)| rest).to_ascii_uppercase();
    let typed = rest(text);
    let slips = |name| {
        let (slips, meant) = (strsim::osa_distance(&typed, &rest(name)), rest(name));
        let shares_start = typed.len() >= 3 && (typed.starts_with(&meant) || meant.starts_with(&typed));
        (shares_start || 3 * slips <= typed.len().max(meant.len())).then_some((slips, name))
    };
    names.filter_map(slips).min().map(|(_, name)| name)
}

/// Whether Kubernetes has set this variable, as it does for a service whose name starts with putlane.
fn describes_a_service(name: &str, value: &str) -> bool {
    let has_port_number = name
        .split_once("_PORT_")
        .is_some_and(|(_, rest)| rest.starts_with(|first: char| first.is_ascii_digit()));
    has_port_number || name.contains("_SERVICE_") || (name.ends_with("_PORT") && value.contains("://"))
}

/// Whether the network that `NCCL_NET` names is ours. `None` if it leaves the choice to NCCL.
pub fn names_our_network() -> Option<bool> {
    let network = variable("NCCL_NET");
    (!network.is_empty()).then(|| network.eq_ignore_ascii_case("putlane"))
}

/// A variable's value; empty if it is unset.
pub fn variable(name: &str) -> String {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()).unwrap_or_default()
}

fn thread_count(text: &str) -> Option<Option<usize>> {
    auto_or(text, |count| (count <= 64).then_some(count as usize))
}

fn auto_or_switch(text: &str) -> Option<Option<bool>> {
    if text.trim().eq_ignore_ascii_case("auto") { Some(None) } else { values::switch(text).map(Some) }
}

fn auto_or<T>(text: &str, accept: impl FnOnce(u64) -> Option<T>) -> Option<Option<T>> {
    if text.trim().eq_ignore_ascii_case("auto") {
        Some(None)
    } else {
        accept(values::number(text)?).map(Some)
    }
}

fn read<T>(name: &str, default: &str, takes: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
    let value = variable(name);
    parse(if value.trim().is_empty() { default } else { &value })
        .ok_or_else(|| Error::new(ErrorKind::Usage, format_args!("{name} takes {takes}, not {value:?}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_that_is_near_is_suggested() {
        let suggest = |typed| nearest(&format!("PUTLANE_{typed}"), DECLARATIONS.iter().map(|each| each.name));
        for (typed, meant) in [
            ("lane", "PUTLANE_LANES"),
            ("STAT", "PUTLANE_STATS"),
            ("STAGIGN", "PUTLANE_STAGING"),
            ("COMPRESSION", "PUTLANE_COMPRESS"),
            ("DIRECTORY", "PUTLANE_DIR"),
            ("SOCKET_RETRY_CNT", "NCCL_SOCKET_RETRY_CNT"),
        ] {
            assert_eq!(suggest(typed), Some(meant));
        }
        assert_eq!(["DEBUG", "HOME", "VERSION", "LOG_LEVEL", ""].map(suggest), [None; 5]);
    }
}

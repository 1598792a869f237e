//! The settings that we give to UCX.

use putlane_core::put::ring::rdma::site::{self, DEFAULT_TIMEOUT_NANOSECONDS, LinkLayer, RdmaSite};

use crate::devices::{Device, Port, rdma};
use crate::settings::variable;
use crate::{Error, ErrorKind, Result};

/// An active message of up to this size crosses TCP in one segment.
pub const LONGEST_ACTIVE_MESSAGE: usize = 36 << 10;

/// Names without `UCX_`, and their values. Of two with one name, the later counts.
pub type UcxChoices = Vec<(&'static str, String)>;
pub type Version = (u32, u32);

/// How GPU memory is registered with an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuRoute {
    /// The adapter takes GPU addresses as it takes others, and UCX makes no CUDA call.
    PeerMemory,
    /// UCX asks the CUDA driver for a descriptor. It takes none from its caller.
    DmaBuf,
}

pub fn user_setting(name: &str) -> String {
    Some(variable(&format!("NCCL_UCX_{name}")))
        .filter(|value| !value.is_empty())
        .unwrap_or_else(|| variable(&format!("UCX_{name}")))
}

/// Whether the user has left an IP interface to its one transport.
pub fn is_tcp_alone() -> bool {
    ["", "tcp"].contains(&user_setting("TLS").as_str())
}

/// Whether the user's list of devices has room for this one.
pub fn is_allowed(device: &Device) -> bool {
    site::allows_port(&user_setting("NET_DEVICES"), &device.name)
}

/// The choices for a context in which each connection has a worker of its own. The user's transports count as they are.
pub fn for_private_workers(device: &Device, version: Version) -> Result<UcxChoices> {
    // Neither list has UCX's CUDA transports, which copy from the application's context, or its shared-memory
    // ones, whose puts the receiver cannot revoke.
    let mut choices = if device.port == Port::Ip {
        unless_set(on_tcp(device))
    } else {
        // UCX sizes a worker's locked rings for many peers, and ours has one.
        let rings = ["IB_RX_QUEUE_LEN", "IB_RX_BUFS_GROW", "IB_TX_BUFS_GROW"].map(|name| (name, "256"));
        [unless_set(owned(&[("TLS", "ib")])), unless_set(owned(&rings)), on_port(device, None, version)?]
            .concat()
    };
    choices.extend(for_any_context(version));
    // Older releases know a component's own settings only without its prefix. The other `IB_` ones are inherited.
    if version < (1, 17) {
        for (name, _) in &mut choices {
            *name = if *name == "IB_GID_INDEX" { "GID_INDEX" } else { name.trim_start_matches("TCP_") };
        }
    }
    Ok(choices)
}

/// The choices for a context whose workers many connections share.
pub fn for_rail(
    device: &Device,
    class: Option<u8>,
    gpu: Option<GpuRoute>,
    version: Version,
) -> Result<UcxChoices> {
    let refusal = |reason| Error::new(ErrorKind::Usage, reason);
    if version < (1, 17) {
        return Err(refusal("UCX is older than 1.17"));
    }
    let transports = site::connected_transports(&user_setting("TLS"));
    let transports = transports.ok_or_else(|| refusal("UCX_TLS or NCCL_UCX_TLS leaves out rc"))?;
    // Each record takes a buffer of the one receive queue. UD only sets connections up.
    let mut rings = owned(&[("IB_RX_BUFS_GROW", "256"), ("IB_TX_BUFS_GROW", "256")]);
    if user_setting("IB_RX_QUEUE_LEN").is_empty() {
        rings.extend(owned(&[("RC_RX_QUEUE_LEN", "2048"), ("UD_RX_QUEUE_LEN", "256")]));
    }
    let mut choices =
        [unless_set(rings), on_port(device, class, version)?, for_any_context(version)].concat();
    // Only the newer protocols put with the handle that they are given.
    choices.extend(owned(&[("TLS", transports), ("PROTO_ENABLE", "y")]));
    // These are all the protocols in which UCX itself copies a put's bytes to or from a GPU.
    const NO_COPIES: &str = "^put/am*,get/am*,*rndv*";
    choices.push(("PROTOS", NO_COPIES.into()));
    if gpu.is_some() {
        // UCX's cache would not learn that GPU memory has been freed, and would use its old pages again.
        choices.push(("RCACHE_ENABLE", "n".into()));
        // Sending a packet in place would then register it each time, and through CUDA too if UCX has that module.
        choices.push(("PROTOS", format!("{NO_COPIES},am/*zcopy*")));
    }
    if gpu == Some(GpuRoute::DmaBuf) {
        // That transport is there only to make DMA-BUF descriptors.
        choices.push(("TLS", format!("{transports},cuda_copy")));
    }
    Ok(choices)
}

fn on_tcp(device: &Device) -> UcxChoices {
    let segment = (LONGEST_ACTIVE_MESSAGE + 256).to_string();
    let mut choices = owned(&[
        ("NET_DEVICES", &device.name),
        ("TLS", "tcp"),
        ("TCP_TX_SEG_SIZE", &segment),
        ("TCP_RX_SEG_SIZE", &segment),
        ("TCP_CONN_NB", "y"),
        // UCX's keepalive would end a connection after 20 s of silence. The control socket keeps PUTLANE_LINK_TIMEOUT.
        ("TCP_KEEPIDLE", "inf"),
    ]);
    // These would reach the user's other transports too, and shared memory cannot start with them.
    if is_tcp_alone() {
        choices.extend(owned(&[
            // Huge pages or spare segments would make every idle connection's buffers resident.
            ("TCP_TX_BUFS_GROW", "1"),
            ("TCP_RX_BUFS_GROW", "1"),
            ("ALLOC_PRIO", "mmap"),
            ("SEG_SIZE", "256"),
            ("TCP_ALLOC", "mmap"),
            // We send nothing by rendezvous, and its tables are up to a quarter of a worker's memory.
            ("PROTOS", "^*rndv*"),
        ]));
    }
    choices
}

/// NCCL's settings for an RDMA port. They override the `UCX_*` that a site has for its MPI, but not `NCCL_UCX_*`.
fn on_port(device: &Device, class: Option<u8>, version: Version) -> Result<UcxChoices> {
    let link_layer = rdma::link_layer(device)?;
    let site = RdmaSite::read(variable, link_layer, class);
    let partition = site.partition_index.map(|index| rdma::partition_key(device, index)).transpose()?;
    // Where nothing is set, NCCL's defaults count. UCX's own class on RoCE is 106, which a switch may treat otherwise.
    let by_default = |name, value: u64| user_setting(name).is_empty().then_some(value);
    let timeout = site.timeout_nanoseconds.or(by_default("RC_TIMEOUT", DEFAULT_TIMEOUT_NANOSECONDS));
    let traffic_class = site.traffic_class.or(by_default("IB_TRAFFIC_CLASS", 0));
    let number = |value: Option<u64>| value.map(|value| value.to_string());
    let wanted = [
        ("IB_GID_INDEX", number(site.gid_index)),
        ("IB_TRAFFIC_CLASS", number(traffic_class)),
        ("IB_SL", number(site.service_level)),
        ("IB_PKEY", partition.map(|key| format!("{key:#x}"))),
        ("RC_TIMEOUT", timeout.map(|nanoseconds| format!("{nanoseconds}ns"))),
        ("RC_RETRY_COUNT", number(site.retries)),
    ];
    let mut choices: UcxChoices =
        wanted.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    choices.retain(|(name, _)| variable(&format!("NCCL_UCX_{name}")).is_empty());
    // From a longer list, UCX would pick an adapter that NCCL did not pair with the GPU.
    if is_allowed(device) {
        choices.push(("NET_DEVICES", device.name.clone()));
    }
    // These releases find a UD packet's destination by a field that only Mellanox adapters fill in. On others they
    // drop every packet that sets a connection up, and abort after 30 s.
    if version < (1, 19) && link_layer == LinkLayer::Ethernet && !rdma::is_mellanox(device)? {
        choices.extend(unless_set(owned(&[("UD_ETH_DGID_CHECK", "n")])));
    }
    Ok(choices)
}

fn for_any_context(version: Version) -> UcxChoices {
    let mut choices = UcxChoices::new();
    // UCX would take our own two settings for misspellings of its own.
    if ["PUT_ACK_DELAY", "PUT_ACK_SKIP"].iter().any(|name| !user_setting(name).is_empty()) {
        choices = unless_set(owned(&[("WARN_UNUSED_ENV_VARS", "n")]));
    }
    // A site may have turned the newer protocols off for its MPI, but from 1.22 on there are no other puts.
    if version >= (1, 22) {
        choices.push(("PROTO_ENABLE", "y".into()));
    }
    choices
}

fn owned(choices: &[(&'static str, &str)]) -> UcxChoices {
    choices.iter().map(|&(name, value)| (name, value.into())).collect()
}

fn unless_set(mut choices: UcxChoices) -> UcxChoices {
    choices.retain(|(name, _)| user_setting(name).is_empty());
    choices
}

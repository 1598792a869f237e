//! The UCP context of one device, and memory registered with it.

use std::ffi::CString;
use std::net::IpAddr;
use std::sync::Arc;
use std::{ptr, slice};

use putlane_core::region::Span;
use putlane_core::values;
use rustix::process::{Resource, getrlimit};
use ucx_sys::*;

use super::library::{check, library, version};
use crate::devices::{Device, Port};
use crate::os::limits::no_free_port;
use crate::os::tcp;
use crate::settings::{Settings, variable};
use crate::{Error, ErrorKind, Result, log};

/// An active message of up to this size crosses TCP in one segment.
pub const LONGEST_ACTIVE_MESSAGE: usize = 36 << 10;
/// More than a worker locks on an RDMA adapter.
const WORKER_RINGS: usize = 32 << 20;
const SPARE_PORTS: usize = 4;

/// Shared by the endpoints of one device.
pub struct Context {
    ucp: &'static Ucp,
    raw: handle,
    /// Whether each endpoint is one TCP socket.
    pub is_one_socket: bool,
    /// Whether a record may follow a put at once, with no flush between them.
    pub acknowledges_early: bool,
    /// Whether peers may put into our memory. UCX 1.13 aborts the process if one dies in a put over TCP, because
    /// it cannot answer the pieces that are still to be read.
    pub takes_puts: bool,
    /// Where its workers listen, if they use TCP.
    tcp_address: Option<IpAddr>,
}

// SAFETY: the context is made for workers in different threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn new(device: &Device, settings: &Settings) -> Result<Arc<Self>> {
        let ucp = library()?;
        let params = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
            features: UCP_FEATURE_RMA | UCP_FEATURE_AM,
            mt_workers_shared: 1,
            ..Default::default()
        };
        let (mut config, mut raw) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the strings end in NUL, the outputs are live locals, and `config` is released after its last use.
        unsafe {
            check(
                ucp,
                "reading UCX's settings",
                (ucp.ucp_config_read)(c"NCCL".as_ptr(), ptr::null(), &mut config),
            )?;
            for (name, value) in defaults(device, version(ucp)) {
                if let (Ok(name), Ok(value)) = (CString::new(name), CString::new(value)) {
                    (ucp.ucp_config_modify)(config, name.as_ptr(), value.as_ptr());
                }
            }
            let status = (ucp.ucp_init_version)(API_VERSION.0, API_VERSION.1, &params, config, &mut raw);
            (ucp.ucp_config_release)(config);
            check(ucp, &format!("starting UCX on {}", device.name), status)
                .map_err(|error| blame_memlock(error, device.port != Port::Ip))?;
        }
        let is_one_socket = device.port == Port::Ip
            && is_tcp_alone()
            && ["", &device.name].contains(&user_setting("NET_DEVICES").as_str());
        if !settings.ack_delay && !is_one_socket && !user_setting("PUT_ACK_DELAY").is_empty() {
            log::info("NCCL_UCX_PUT_ACK_DELAY=0 is not honoured: only one TCP socket is known to keep order");
        }
        let (major, minor) = version(ucp);
        log::info(format_args!("UCX {major}.{minor} started on {}", device.name));
        if (major, minor) == (1, 20) && is_one_socket && device.address.is_some_and(|ip| ip.is_loopback()) {
            log::warn("UCX 1.20 finds no route over loopback; use another interface or another release");
        }
        let acknowledges_early = is_one_socket && !settings.ack_delay;
        let takes_puts = device.port != Port::Ip || (major, minor) >= (1, 16);
        let tcp_address = device.address.filter(|_| device.port == Port::Ip);
        Ok(Arc::new(Self { ucp, raw, is_one_socket, acknowledges_early, takes_puts, tcp_address }))
    }

    pub fn ucp(&self) -> &'static Ucp {
        self.ucp
    }

    pub fn raw(&self) -> handle {
        self.raw
    }

    /// For a call that locks memory on an RDMA adapter.
    pub fn check_locking(&self, action: &str, status: ucs_status_t) -> Result<()> {
        check(self.ucp, action, status).map_err(|error| blame_memlock(error, !self.is_one_socket))
    }

    /// UCX retries for ever when a worker's rings cannot be locked, so we find out first.
    pub fn require_lockable_memory(self: &Arc<Self>) -> Result<()> {
        if !self.is_one_socket && getrlimit(Resource::Memlock).current.is_some() {
            let trial = vec![0_u8; WORKER_RINGS];
            self.register(Span { base: trial.as_ptr() as u64, len: WORKER_RINGS as u64 })?;
        }
        Ok(())
    }

    /// UCX also retries for ever when a worker finds no free port.
    pub fn require_ports(&self) -> Result<()> {
        const ACTION: &str = "making a UCX worker";
        let Some(ip) = self.tcp_address else { return Ok(()) };
        let range = values::ports(&user_setting("TCP_PORT_RANGE"));
        // Other processes may take some before UCX does, so a range that can afford it must have a few to spare.
        let wanted = range.as_ref().map_or(SPARE_PORTS, |range| (range.len() / 16).clamp(1, SPARE_PORTS));
        match range {
            _ if tcp::has_free_ports(ip, range.clone(), wanted) => Ok(()),
            Some(_) => {
                Err(Error::new(ErrorKind::System, "no port is free; widen UCX_TCP_PORT_RANGE").during(ACTION))
            }
            None => Err(no_free_port(ACTION)),
        }
    }

    /// Registers host memory.
    pub fn register(self: &Arc<Self>, span: Span) -> Result<Memory> {
        let params = ucp_mem_map_params_t {
            field_mask: UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            address: span.base as handle,
            length: span.len as usize,
            memory_type: UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        let mut raw = ptr::null_mut();
        // SAFETY: the output is a live local; registering does not touch the bytes.
        let status = unsafe { (self.ucp.ucp_mem_map)(self.raw, &params, &mut raw) };
        self.check_locking("registering memory with UCX", status)?;
        Ok(Memory { context: self.clone(), raw })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every worker and registration holds a reference, so none is left.
        unsafe { (self.ucp.ucp_cleanup)(self.raw) };
    }
}

/// UCX reports only an input/output error when it may lock no more.
fn blame_memlock(error: Error, may_be_rdma: bool) -> Error {
    match getrlimit(Resource::Memlock).current.filter(|_| may_be_rdma) {
        Some(limit) => Error::new(error.kind, format_args!("{error}; `ulimit -l` is only {}", limit >> 10)),
        None => error,
    }
}

fn user_setting(name: &str) -> String {
    Some(variable(&format!("NCCL_UCX_{name}")))
        .filter(|value| !value.is_empty())
        .unwrap_or_else(|| variable(&format!("UCX_{name}")))
}

/// Whether the user has left an IP interface to its one transport.
fn is_tcp_alone() -> bool {
    ["", "tcp"].contains(&user_setting("TLS").as_str())
}

/// Our choices, less those that the user has made and that work.
fn defaults(device: &Device, version: (u32, u32)) -> Vec<(&'static str, String)> {
    let mut choices = vec![("NET_DEVICES", device.name.clone())];
    // Neither list has UCX's CUDA transports, which copy from the application's context, or its shared-memory
    // ones, whose puts the receiver cannot revoke.
    if device.port == Port::Ip {
        let segment = (LONGEST_ACTIVE_MESSAGE + 256).to_string();
        choices.extend([
            ("TLS", "tcp".into()),
            ("TCP_TX_SEG_SIZE", segment.clone()),
            ("TCP_RX_SEG_SIZE", segment),
        ]);
        choices.push(("TCP_CONN_NB", "y".into()));
        // UCX's keepalive would end a connection after 20 s of silence. The control socket keeps PUTLANE_LINK_TIMEOUT.
        choices.push(("TCP_KEEPIDLE", "inf".into()));
        // These would reach the user's other transports too, and shared memory cannot start with them.
        if is_tcp_alone() {
            // Huge pages or spare segments would make every idle connection's buffers resident.
            choices.extend([("TCP_TX_BUFS_GROW", "1".into()), ("TCP_RX_BUFS_GROW", "1".into())]);
            choices.extend([("ALLOC_PRIO", "mmap".into()), ("SEG_SIZE", "256".into())]);
            choices.push(("TCP_ALLOC", "mmap".into()));
            // We send nothing by rendezvous, and its tables are up to a quarter of a worker's memory.
            choices.push(("PROTOS", "^*rndv*".into()));
        }
    } else {
        choices.push(("TLS", "ib".into()));
        // UCX sizes a worker's locked rings for many peers, and ours has one.
        choices.extend(
            ["IB_RX_QUEUE_LEN", "IB_RX_BUFS_GROW", "IB_TX_BUFS_GROW"].map(|name| (name, "256".into())),
        );
    }
    // UCX would take our own two settings for misspellings of its own.
    if ["PUT_ACK_DELAY", "PUT_ACK_SKIP"].iter().any(|name| !user_setting(name).is_empty()) {
        choices.push(("WARN_UNUSED_ENV_VARS", "n".into()));
    }
    choices.retain(|(name, _)| user_setting(name).is_empty());
    // A site may have turned the newer protocols off for its MPI, but from 1.22 on there are no other puts.
    if version >= (1, 22) {
        choices.push(("PROTO_ENABLE", "y".into()));
    }
    // Older releases know a transport's settings only without its prefix.
    if version < (1, 17) {
        choices
            .iter_mut()
            .for_each(|(name, _)| *name = name.trim_start_matches("TCP_").trim_start_matches("IB_"));
    }
    choices
}

/// Registered memory.
pub struct Memory {
    context: Arc<Context>,
    raw: handle,
}

// SAFETY: a registration belongs to its context, not to a thread.
unsafe impl Send for Memory {}

impl Memory {
    /// The key with which a peer puts into it.
    pub fn key(&self) -> Result<Vec<u8>> {
        let ucp = self.context.ucp;
        let (mut packed, mut len) = (ptr::null_mut(), 0);
        // SAFETY: on success `packed` holds `len` bytes until it is released.
        unsafe {
            check(
                ucp,
                "packing a UCX key",
                (ucp.ucp_rkey_pack)(self.context.raw, self.raw, &mut packed, &mut len),
            )?;
            let key = slice::from_raw_parts(packed.cast::<u8>(), len).to_vec();
            (ucp.ucp_rkey_buffer_release)(packed);
            Ok(key)
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the handle is ours and is not used again.
        unsafe { (self.context.ucp.ucp_mem_unmap)(self.context.raw, self.raw) };
    }
}

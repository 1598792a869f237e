//! The UCP context of one device.

use std::ffi::CString;
use std::net::IpAddr;
use std::ptr;
use std::sync::Arc;

use putlane_core::base::values;
use ucx_sys::*;

use super::blame;
use super::config::{self, GpuRoute, UcxChoices, is_tcp_alone, user_setting};
use super::gpudirect;
use super::library::{check, library, version};
use super::survey::transports_of;
use crate::devices::{Device, Port};
use crate::log::{self, Topic};
use crate::os::limits::no_free_port;
use crate::os::tcp;
use crate::settings::Settings;
use crate::{Error, ErrorKind, Result};

const SPARE_PORTS: usize = 4;

/// Shared by the workers of one device.
pub struct UcxContext {
    ucp: &'static Ucp,
    raw: handle,
    /// Whether its device is an RDMA port.
    pub is_on_port: bool,
    /// Whether each endpoint is one TCP socket.
    pub is_one_socket: bool,
    /// Whether a record may follow a put at once, with no flush between them.
    pub acknowledges_early: bool,
    /// Whether peers may put into our memory. UCX 1.13 aborts the process if one dies in a put over TCP, because
    /// it cannot answer the pieces that are still to be read.
    pub takes_puts: bool,
    /// How GPU memory is registered, or why it is not.
    pub gpu_route: Result<GpuRoute>,
    /// Where its workers listen, if they use TCP.
    tcp_address: Option<IpAddr>,
}

// SAFETY: the context is made for workers in different threads.
unsafe impl Send for UcxContext {}
// SAFETY: UCX lets workers in different threads share the context.
unsafe impl Sync for UcxContext {}

impl UcxContext {
    /// One in which each connection has a worker of its own, and which therefore works on any transport.
    pub fn for_private_workers(device: &Device, settings: &Settings) -> Result<Arc<Self>> {
        let release = version(library()?);
        let mut context = Self::start(device, config::for_private_workers(device, release)?)?;
        if device.port == Port::Ip {
            context.is_one_socket =
                is_tcp_alone() && ["", &device.name].contains(&user_setting("NET_DEVICES").as_str());
            context.acknowledges_early = context.is_one_socket && !settings.ack_delay;
            context.takes_puts = release >= (1, 16);
            context.tcp_address = device.address;
        }
        if !settings.ack_delay && !context.is_one_socket && !user_setting("PUT_ACK_DELAY").is_empty() {
            log::info("NCCL_UCX_PUT_ACK_DELAY=0 is not honoured: only one TCP socket is known to keep order");
        }
        if release == (1, 20) && context.is_one_socket && device.address.is_some_and(|ip| ip.is_loopback()) {
            log::warn("UCX 1.20 finds no route over loopback; use another interface or another release");
        }
        Ok(Arc::new(context))
    }

    /// One on an RDMA port, with only the transports on which connections can share a worker.
    pub fn for_rail(device: &Device, traffic_class: Option<u8>) -> Result<Arc<Self>> {
        let release = version(library()?);
        let gpu_route = gpudirect::route(device, release);
        let choices = config::for_rail(device, traffic_class, gpu_route.clone().ok(), release)?;
        let mut context = Self::start(device, choices)?;
        context.require_transport(&["rc_"])?;
        context.gpu_route = gpu_route;
        Ok(Arc::new(context))
    }

    fn start(device: &Device, choices: UcxChoices) -> Result<Self> {
        let (ucp, is_on_port) = (library()?, device.port != Port::Ip);
        let params = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
            features: UCP_FEATURE_RMA | UCP_FEATURE_AM,
            mt_workers_shared: 1,
            ..Default::default()
        };
        let (mut config, mut raw) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the strings end in NUL, the outputs are live locals, and `config` is released after its last use.
        unsafe {
            let status = (ucp.ucp_config_read)(c"NCCL".as_ptr(), ptr::null(), &mut config);
            check(ucp, "reading UCX's settings", status).map_err(|error| blame::set_up(error, false))?;
            for (name, value) in choices {
                if let (Ok(name), Ok(value)) = (CString::new(name), CString::new(value)) {
                    (ucp.ucp_config_modify)(config, name.as_ptr(), value.as_ptr());
                }
            }
            let status = (ucp.ucp_init_version)(API_VERSION.0, API_VERSION.1, &params, config, &mut raw);
            (ucp.ucp_config_release)(config);
            check(ucp, &format!("starting UCX on {}", device.name), status)
                .map_err(|error| blame::set_up(error, is_on_port))?;
        }
        let (major, minor) = version(ucp);
        log::info(format_args!("UCX {major}.{minor} started on {}", device.name));
        if is_on_port && !config::is_allowed(device) {
            let line = format_args!(
                "UCX_NET_DEVICES leaves out {}, so its traffic takes another device, which is slower; set \
                 NCCL_UCX_NET_DEVICES=all, and choose adapters with NCCL_IB_HCA",
                device.name
            );
            log::notice(Topic::Trouble("adapter"), line);
        }
        let reason = "one side has a putlane before shared workers, a UCX before 1.17, or no rc in UCX_TLS";
        Ok(Self {
            ucp,
            raw,
            is_on_port,
            is_one_socket: false,
            acknowledges_early: false,
            takes_puts: true,
            gpu_route: Err(Error::new(ErrorKind::System, reason)),
            tcp_address: None,
        })
    }

    pub fn ucp(&self) -> &'static Ucp {
        self.ucp
    }

    pub fn raw(&self) -> handle {
        self.raw
    }

    /// It is an error if the user's settings have left it no transport on an adapter.
    pub fn require_rdma(&self) -> Result<()> {
        self.require_transport(&["rc_", "dc_", "ud_", "srd"])
    }

    /// Turns the status of a call that makes a worker or an endpoint into a result.
    pub fn check_set_up(&self, action: &str, status: ucs_status_t) -> Result<()> {
        check(self.ucp, action, status).map_err(|error| blame::set_up(error, self.is_on_port))
    }

    /// UCX retries for ever when a worker finds no free port.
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

    fn require_transport(&self, prefixes: &[&str]) -> Result<()> {
        // SAFETY: the context lives.
        let transports = unsafe { transports_of(self.ucp, self.raw) }?;
        if transports.iter().any(|name| prefixes.iter().any(|prefix| name.starts_with(prefix))) {
            return Ok(());
        }
        let reason = format!("UCX has only {}", transports.join(" "));
        Err(blame::set_up(Error::new(ErrorKind::System, reason), true))
    }
}

impl Drop for UcxContext {
    fn drop(&mut self) {
        // SAFETY: every worker and registration holds a reference, so none is left.
        unsafe { (self.ucp.ucp_cleanup)(self.raw) };
    }
}

//! The network devices: RDMA ports where there are any, else IP interfaces. Finding them needs no UCX.

mod device;
mod ip;
pub mod rdma;
mod sysfs;

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

pub use device::{Device, Port};
use putlane_core::base::values::is_on_for_nccl;
use putlane_core::link::interfaces;

use self::ip::Interface;
use crate::Result;
use crate::os::tcp;
use crate::settings::variable;

/// The devices that NCCL's own settings select. There is always at least one.
pub fn discover() -> Result<Vec<Device>> {
    Network::discover().map(|network| network.devices)
}

/// Whether any of these is an RDMA port.
pub fn has_rdma(devices: &[Device]) -> bool {
    devices.iter().any(|device| matches!(device.port, Port::Rdma { .. }))
}

/// The devices, and the interfaces on which they listen.
pub struct Network {
    pub devices: Vec<Device>,
    interfaces: Vec<Interface>,
    /// The addresses of the interfaces that are most likely to lead to other machines, and fastest among those.
    pub best: Vec<IpAddr>,
    /// Whether the machine shows RDMA adapters that the user has not turned off, and none can be used.
    pub lacks_its_adapters: bool,
}

impl Network {
    pub fn discover() -> Result<Self> {
        let interfaces = ip::discover()?;
        let traits: Vec<_> = interfaces.iter().map(|interface| interface.traits).collect();
        let best: Vec<_> = interfaces::best(&traits).map(|index| interfaces[index].ip).collect();
        let mut devices = Vec::new();
        let may_use_rdma = !is_on_for_nccl(&variable("NCCL_IB_DISABLE"));
        // NCCL's bootstrap uses the first interface, so that one is sure to reach the other ranks. The fastest may lead to
        // a network of its own.
        if let Some(first) = interfaces.first().filter(|_| may_use_rdma) {
            devices = rdma::ports(Path::new("/"), &variable("NCCL_IB_HCA"), first.ip)?;
        }
        let lacks_its_adapters = may_use_rdma && devices.is_empty() && rdma::has_adapters();
        if devices.is_empty() {
            devices.extend(interfaces.iter().map(|interface| Device {
                name: interface.name.clone(),
                port: Port::Ip,
                speed: interface.traits.speed_among(&traits),
                address: Some(interface.ip),
            }));
        }
        if devices.is_empty() {
            devices.push(Device { name: "local".into(), port: Port::Local, speed: None, address: None });
        }
        Ok(Self { devices, interfaces, best, lacks_its_adapters })
    }

    /// The device for a program that has no NCCL to choose one.
    pub fn best_device(&self) -> usize {
        self.devices.iter().position(|device| device.address.as_ref() == self.best.first()).unwrap_or(0)
    }

    /// Our addresses in the order in which a peer should try them: the best, then the one that NCCL's own start-up would
    /// take, which must lead to all ranks, and then the rest.
    pub fn addresses_to_try(&self) -> Vec<IpAddr> {
        let mut addresses: Vec<_> = self.interfaces.iter().map(|interface| interface.ip).collect();
        let first = addresses.first().copied();
        addresses
            .sort_by_key(|ip| (Some(ip) != self.best.first(), Some(*ip) != first, !self.best.contains(ip)));
        addresses
    }

    /// The address of `ip` and `port`, as seen from our own address `from`.
    pub fn locate(&self, ip: IpAddr, port: u16, from: Option<IpAddr>) -> SocketAddr {
        let interface = self.interfaces.iter().find(|interface| Some(interface.ip) == from);
        tcp::address(ip, port, interface.map_or(0, |interface| interface.number))
    }
}

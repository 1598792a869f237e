//! What NCCL sees as one network device.

use std::net::IpAddr;
use std::path::PathBuf;

/// What a device is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Port {
    /// An InfiniBand or RoCE port.
    Rdma {
        /// The adapter's place in sysfs, if it is on a PCI bus.
        pci_path: Option<PathBuf>,
        /// The adapter's node GUID.
        guid: u64,
        /// The port's number on the adapter.
        number: u32,
    },
    /// An IP interface.
    Ip,
    /// No network at all: only peers on this machine can be reached.
    Local,
}

/// One device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// Its name, as UCX spells it.
    pub name: String,
    /// What it is.
    pub port: Port,
    /// The speed in Mb/s by which NCCL is to rank it. A lone virtual interface has none.
    pub speed: Option<u32>,
    /// Where listeners wait for peers on other machines.
    pub address: Option<IpAddr>,
}

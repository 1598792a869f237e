//! The network devices: RDMA ports where there are any, else IP interfaces. Finding them needs no UCX.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use putlane_core::nccl::filter::selects;
use putlane_core::values;

use crate::os::limits::{is_shortage, unless_scarce};
use crate::settings::variable;
use crate::{Error, Result, log};

/// What a device is to UCX.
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
    /// Its speed in Mb/s, if it has one.
    pub speed: Option<u32>,
    /// Where listeners wait for peers on other machines.
    pub address: Option<IpAddr>,
}

/// The devices that NCCL's own settings select. There is always at least one.
pub fn discover() -> Result<Vec<Device>> {
    let interfaces = interfaces(&variable("NCCL_SOCKET_IFNAME"), &variable("NCCL_SOCKET_FAMILY"))?;
    if let Some(first) =
        interfaces.first().filter(|_| values::switch(&variable("NCCL_IB_DISABLE")) != Some(true))
    {
        let ports = rdma_ports(Path::new("/sys/class/infiniband"), &variable("NCCL_IB_HCA"), first.address)?;
        // A container can see the host's adapters in sysfs without being allowed to open them.
        if !ports.is_empty() && Path::new("/dev/infiniband").exists() {
            return Ok(ports);
        }
    }
    if interfaces.is_empty() {
        return Ok(vec![Device { name: "local".into(), port: Port::Local, speed: None, address: None }]);
    }
    Ok(interfaces)
}

fn interfaces(wanted: &str, family: &str) -> Result<Vec<Device>> {
    const ACTION: &str = "listing the network interfaces";
    let mut all = match if_addrs::get_if_addrs() {
        Ok(all) => all,
        Err(cause) if is_shortage(&cause) => return Err(Error::system(ACTION, cause)),
        // A sandbox may forbid netlink, and the lanes of one machine need no interface.
        Err(cause) => {
            log::warn(format_args!("{ACTION}: {cause}; only peers on this machine can be reached"));
            Vec::new()
        }
    };
    all.retain(|interface| match interface.ip() {
        IpAddr::V4(_) => family != "AF_INET6",
        IpAddr::V6(ip) => family != "AF_INET" && !ip.is_unicast_link_local(),
    });
    all.retain(|interface| interface.is_loopback() || interface.oper_status != if_addrs::IfOperStatus::Down);
    all.sort_by_key(|interface| (interface.name.clone(), interface.ip().is_ipv6()));
    all.dedup_by(|later, first| later.name == first.name);
    // Unasked, NCCL tries these lists in turn.
    let lists =
        if wanted.trim().is_empty() { &["ib", "^docker,lo,virbr", "docker", "lo"][..] } else { &[wanted] };
    let selected = |list| all.iter().filter(move |interface| selects(list, &interface.name, None));
    let device = |interface: &if_addrs::Interface| {
        let speed = hardware_speed(&Path::new("/sys/class/net").join(&interface.name))?;
        Ok(Device { name: interface.name.clone(), port: Port::Ip, speed, address: Some(interface.ip()) })
    };
    let list = lists.iter().copied().find(|list| selected(list).next().is_some());
    list.into_iter().flat_map(selected).map(device).collect()
}

/// A container's virtual interface claims 10 Gb/s, which would halve NCCL's channels between containers.
fn hardware_speed(interface: &Path) -> Result<Option<u32>> {
    Ok(read(interface, "speed")?.parse().ok().filter(|_| interface.join("device").exists()))
}

fn rdma_ports(class: &Path, wanted: &str, address: Option<IpAddr>) -> Result<Vec<Device>> {
    let mut devices = Vec::new();
    for (adapter_name, adapter) in children(class)? {
        for (number, port) in children(&adapter.join("ports"))? {
            let Ok(number) = number.parse() else { continue };
            if !read(&port, "state")?.ends_with(" ACTIVE") || !selects(wanted, &adapter_name, Some(number)) {
                continue;
            }
            let gigabits = read(&port, "rate")?.split(' ').next().and_then(|rate| rate.parse::<f32>().ok());
            let (device, guid) = (adapter.join("device"), read(&adapter, "node_guid")?);
            devices.push(Device {
                name: format!("{adapter_name}:{number}"),
                port: Port::Rdma {
                    pci_path: device.canonicalize().ok().filter(|path| path.join("vendor").exists()),
                    guid: u64::from_str_radix(&guid.replace(':', ""), 16).unwrap_or(0),
                    number,
                },
                speed: gigabits.map(|rate| (rate * 1000.0) as u32),
                address,
            });
        }
    }
    Ok(devices)
}

fn children(directory: &Path) -> Result<Vec<(String, PathBuf)>> {
    let entries = unless_scarce(format_args!("listing {}", directory.display()), fs::read_dir(directory))?;
    let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into(), entry.path());
    let mut children: Vec<_> = entries.into_iter().flatten().flatten().map(named).collect();
    children.sort();
    Ok(children)
}

fn read(directory: &Path, file: &str) -> Result<String> {
    let path = directory.join(file);
    let text = unless_scarce(format_args!("reading {}", path.display()), fs::read_to_string(&path))?;
    Ok(text.unwrap_or_default().trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn active_selected_rdma_ports_are_found_with_their_speed() {
        let class = std::env::temp_dir().join(format!("putlane-sysfs-{}", std::process::id()));
        for (file, text) in [
            ("mlx5_0/node_guid", "0c42:a103:0000:00ff\n"),
            ("mlx5_0/device/vendor", "0x15b3\n"),
            ("mlx5_0/ports/1/state", "4: ACTIVE\n"),
            ("mlx5_0/ports/1/rate", "200 Gb/sec (4X HDR)\n"),
            ("mlx5_0/ports/2/state", "1: DOWN\n"),
            ("rxe0/ports/1/state", "4: ACTIVE\n"),
            ("rxe0/ports/1/rate", "2.5 Gb/sec (1X SDR)\n"),
        ] {
            fs::create_dir_all(class.join(file).parent().unwrap()).unwrap();
            fs::write(class.join(file), text).unwrap();
        }
        let (all, filtered) =
            (rdma_ports(&class, "", None).unwrap(), rdma_ports(&class, "^mlx5", None).unwrap());
        let pci_path = class.join("mlx5_0/device").canonicalize().ok();
        fs::remove_dir_all(&class).unwrap();

        let summary: Vec<_> = all.iter().map(|device| (device.name.as_str(), device.speed)).collect();
        assert_eq!(summary, [("mlx5_0:1", Some(200_000)), ("rxe0:1", Some(2500))]);
        assert_eq!(all[0].port, Port::Rdma { pci_path, guid: 0x0c42_a103_0000_00ff, number: 1 });
        assert_eq!(all[1].port, Port::Rdma { pci_path: None, guid: 0, number: 1 });
        assert_eq!(filtered, all[1..]);
    }
}

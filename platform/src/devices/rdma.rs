//! The ports of RDMA adapters that this process can use, and what sysfs says of them.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use putlane_core::base::filter::selects;
use putlane_core::put::ring::rdma::site::LinkLayer;
use rustix::fs::{Access, access};

use super::device::{Device, Port};
use super::sysfs::{children, read};
use crate::{Error, ErrorKind, Result};

const ADAPTERS: &str = "sys/class/infiniband";

/// The active ports that `wanted` selects, in a file system with this root.
pub(super) fn ports(root: &Path, wanted: &str, address: IpAddr) -> Result<Vec<Device>> {
    let (mut devices, usable) = (Vec::new(), usable_adapters(root)?);
    for name in &usable {
        let adapter = root.join(ADAPTERS).join(name);
        for (number, port) in children(&adapter.join("ports"))? {
            let Ok(number) = number.parse() else { continue };
            let is_known = LinkLayer::parse(&read(&port, "link_layer")?).is_some();
            if !is_known
                || !read(&port, "state")?.ends_with(" ACTIVE")
                || !selects(wanted, name, Some(number))
            {
                continue;
            }
            let gigabits = read(&port, "rate")?.split(' ').next().and_then(|rate| rate.parse::<f32>().ok());
            let guid = u64::from_str_radix(&read(&adapter, "node_guid")?.replace(':', ""), 16).unwrap_or(0);
            devices.push(Device {
                name: format!("{name}:{number}"),
                port: Port::Rdma { pci_path: pci_path(&adapter), guid, number },
                speed: gigabits.map(|rate| (rate * 1000.0) as u32),
                address: Some(address),
            });
        }
    }
    Ok(devices)
}

/// Whether this machine shows any adapter, usable or not.
pub fn has_adapters() -> bool {
    children(&Path::new("/").join(ADAPTERS)).is_ok_and(|all| !all.is_empty())
}

pub fn link_layer(device: &Device) -> Result<LinkLayer> {
    Ok(LinkLayer::parse(&read(&folder(device), "link_layer")?).unwrap_or(LinkLayer::InfiniBand))
}

pub(crate) fn is_mellanox(device: &Device) -> Result<bool> {
    const VENDOR: &str = "0x15b3";
    match &device.port {
        Port::Rdma { pci_path: Some(path), .. } => Ok(read(path, "vendor")? == VENDOR),
        _ => Ok(false),
    }
}

/// The partition at this place in a port's table, without the bit for full membership.
pub(crate) fn partition_key(device: &Device, index: u64) -> Result<u16> {
    let text = read(&folder(device), &format!("pkeys/{index}"))?;
    let key = u16::from_str_radix(text.trim_start_matches("0x"), 16).map(|key| key & 0x7fff);
    key.ok().filter(|&key| key != 0).ok_or_else(|| {
        Error::new(
            ErrorKind::Usage,
            format_args!("NCCL_IB_PKEY={index} is no index of a partition of {}", device.name),
        )
    })
}

fn folder(device: &Device) -> PathBuf {
    let (adapter, port) = device.name.split_once(':').unwrap_or((&device.name, "1"));
    Path::new("/").join(ADAPTERS).join(adapter).join("ports").join(port)
}

/// A container sees all the machine's adapters in sysfs, but has device files only for its own.
fn usable_adapters(root: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for (file, folder) in children(&root.join("sys/class/infiniband_verbs"))? {
        if access(root.join("dev/infiniband").join(file), Access::READ_OK | Access::WRITE_OK).is_ok() {
            names.push(read(&folder, "ibdev")?);
        }
    }
    names.sort();
    Ok(names)
}

fn pci_path(adapter: &Path) -> Option<PathBuf> {
    adapter.join("device").canonicalize().ok().filter(|path| path.join("vendor").exists())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_active_selected_ports_that_can_be_opened_are_found() {
        let root = std::env::temp_dir().join(format!("putlane-sysfs-{}", std::process::id()));
        let write = |file: String, text: &str| {
            fs::create_dir_all(root.join(&file).parent().unwrap()).unwrap();
            fs::write(root.join(file), format!("{text}\n")).unwrap();
        };
        let adapters = [
            ("rxe0", "Ethernet", "4: ACTIVE", "2.5 Gb/sec (1X SDR)", true),
            ("mlx5_0", "InfiniBand", "4: ACTIVE", "200 Gb/sec (4X HDR)", true),
            ("mlx5_1", "InfiniBand", "1: DOWN", "10 Gb/sec", true),
            ("mlx5_2", "InfiniBand", "4: ACTIVE", "200 Gb/sec (4X HDR)", false),
            ("efa_0", "Unknown", "4: ACTIVE", "100 Gb/sec", true),
        ];
        for (number, (name, link, state, rate, is_ours)) in adapters.into_iter().enumerate() {
            for (file, text) in [("link_layer", link), ("state", state), ("rate", rate)] {
                write(format!("{ADAPTERS}/{name}/ports/1/{file}"), text);
            }
            write(format!("sys/class/infiniband_verbs/uverbs{number}/ibdev"), name);
            if is_ours {
                write(format!("dev/infiniband/uverbs{number}"), "");
            }
        }
        write(format!("{ADAPTERS}/mlx5_0/node_guid"), "0c42:a103:0000:00ff");
        write(format!("{ADAPTERS}/mlx5_0/device/vendor"), "0x15b3");
        let [all, filtered] =
            ["", "^mlx5"].map(|wanted| ports(&root, wanted, [127, 0, 0, 1].into()).unwrap());
        let pci_path = root.join(ADAPTERS).join("mlx5_0/device").canonicalize().ok();
        fs::remove_dir_all(&root).unwrap();

        let summary: Vec<_> = all.iter().map(|device| (device.name.as_str(), device.speed)).collect();
        assert_eq!(summary, [("mlx5_0:1", Some(200_000)), ("rxe0:1", Some(2500))]);
        assert_eq!(all[0].port, Port::Rdma { pci_path, guid: 0x0c42_a103_0000_00ff, number: 1 });
        assert_eq!(all[1].port, Port::Rdma { pci_path: None, guid: 0, number: 1 });
        assert_eq!(filtered, all[1..]);
    }
}

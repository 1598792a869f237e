//! The active ports of RDMA adapters.

use std::net::IpAddr;
use std::path::Path;

use putlane_core::nccl::filter::selects;

use super::device::{Device, Port};
use super::sysfs::{children, read};
use crate::Result;

pub fn rdma_ports(class: &Path, wanted: &str, address: Option<IpAddr>) -> Result<Vec<Device>> {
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

#[cfg(test)]
mod tests {
    use std::fs;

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

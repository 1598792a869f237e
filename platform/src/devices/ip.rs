//! The IP interfaces that NCCL's settings select.

use std::net::{IpAddr, ToSocketAddrs};
use std::path::Path;

use if_addrs::IfAddr;
use putlane_core::link::interfaces::{self, InterfaceAddress, InterfaceTraits, Medium, Wishes};

use super::sysfs::{children, read};
use crate::os::limits::is_shortage;
use crate::settings::variable;
use crate::{Error, Result, log};

/// Hardware types of interfaces that only wrap packets: PPP, IP in IP, GRE and the like, and TUN or WireGuard.
const TUNNELS: [&str; 7] = ["512", "768", "769", "776", "778", "823", "65534"];
/// The deepest that the kernel stacks interfaces.
const MOST_LAYERS: u32 = 8;

/// A chosen interface.
#[derive(Clone, Debug)]
pub struct Interface {
    pub name: String,
    pub ip: IpAddr,
    /// The kernel's number for it.
    pub number: u32,
    pub traits: InterfaceTraits,
}

pub fn discover() -> Result<Vec<Interface>> {
    let mut running = list()?;
    running.retain(if_addrs::Interface::is_oper_up);
    let all: Vec<_> = running.iter().map(address).collect();
    let (names, family) = (variable("NCCL_SOCKET_IFNAME"), variable("NCCL_SOCKET_FAMILY"));
    // Looking a name up may be slow, and a list of interfaces makes it needless.
    let root = if names.trim().is_empty() { root_address() } else { None };
    let describe = |address: &InterfaceAddress| {
        let number = running
            .iter()
            .find(|interface| interface.name == address.interface)
            .and_then(|found| found.index);
        // An alias such as eth0:1 has no folder of its own.
        let folder =
            Path::new("/sys/class/net").join(address.interface.split(':').next().unwrap_or_default());
        Ok(Interface {
            name: address.interface.into(),
            ip: address.ip,
            number: number.unwrap_or(0),
            traits: traits(&folder)?,
        })
    };
    interfaces::choose(&all, Wishes { names: &names, family: &family, root }).map(describe).collect()
}

fn list() -> Result<Vec<if_addrs::Interface>> {
    const ACTION: &str = "listing the network interfaces";
    match if_addrs::get_if_addrs() {
        Ok(all) => Ok(all),
        Err(cause) if is_shortage(&cause) => Err(Error::system(ACTION, cause)),
        // A sandbox may forbid netlink, and the lanes of one machine need no interface.
        Err(cause) => {
            log::warn(format_args!("{ACTION}: {cause}; only peers on this machine can be reached"));
            Ok(Vec::new())
        }
    }
}

fn address(interface: &if_addrs::Interface) -> InterfaceAddress<'_> {
    let prefix = match &interface.addr {
        IfAddr::V4(address) => address.prefixlen,
        IfAddr::V6(address) => address.prefixlen,
    };
    InterfaceAddress { interface: &interface.name, ip: interface.ip(), prefix }
}

fn root_address() -> Option<IpAddr> {
    Some(variable("NCCL_COMM_ID").trim().to_socket_addrs().ok()?.next()?.ip())
}

fn traits(folder: &Path) -> Result<InterfaceTraits> {
    let medium = if has_card(folder, MOST_LAYERS)? {
        Medium::Card
    } else if folder.join("bridge").exists() || TUNNELS.contains(&read(folder, "type")?.as_str()) {
        Medium::Overlay
    } else {
        Medium::Virtual
    };
    Ok(InterfaceTraits { medium, speed: read(folder, "speed")?.parse().ok().filter(|&speed| speed > 0) })
}

fn has_card(folder: &Path, layers: u32) -> Result<bool> {
    if folder.join("device").exists() {
        return Ok(true);
    }
    for (name, lower) in children(folder)? {
        if name.starts_with("lower_") && layers > 0 && has_card(&lower, layers - 1)? {
            return Ok(true);
        }
    }
    Ok(false)
}

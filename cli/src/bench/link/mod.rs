//! A capped link: a network namespace for each rank, whose one card leads to a bridge and sends at a limited rate.
//!
//! All of it lives in namespaces that only this process and its ranks hold, so the kernel removes it however they end.

mod namespace;
mod rate;

use std::ffi::CStr;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags, mkdir, open};

use self::namespace::{NetworkNamespace, cover_privately, gain_rights};
pub use self::rate::LinkRate;

pub const MOST_RANKS: usize = 8;
/// The name of each rank's card.
pub const CARD: &str = "eth0";

/// A veth claims 10 Gb/s whatever its cap, and NCCL chooses its channels by that claim. So each rank gets a folder of its
/// own in place of the kernel's list of cards.
const CARDS_FOLDER: &CStr = c"/sys/class/net";
const CARD_FOLDER: &CStr = c"/sys/class/net/eth0";
const SPEED_FILE: &CStr = c"/sys/class/net/eth0/speed";
/// Ranks that shared a directory would meet there and bypass the link. This one is private, and ends with its rank. A
/// private /dev/shm would not do, because MPS needs the machine's.
const OWN_DIRECTORY: &CStr = c"/sys/class/net/eth0/putlane";

/// How long the kernel may take to report that a card is up.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct CappedLink {
    pub rate: LinkRate,
    machines: Vec<NetworkNamespace>,
    /// It holds the bridge.
    switch: NetworkNamespace,
}

impl CappedLink {
    /// Makes a link for each rate. It must be called before this process starts a thread.
    pub fn for_each(rates: &[LinkRate], ranks: usize) -> Result<Vec<Self>> {
        if !rates.is_empty() {
            gain_rights()?;
        }
        rates.iter().map(|&rate| Self::new(rate, ranks)).collect()
    }

    fn new(rate: LinkRate, ranks: usize) -> Result<Self> {
        let machines = (0..ranks).map(|_| NetworkNamespace::new()).collect::<Result<_>>()?;
        let link = Self { rate, machines, switch: NetworkNamespace::new()? };
        link.switch.run("ip link add switch up type bridge")?;
        (0..ranks).try_for_each(|rank| link.plug_in(rank))?;
        (0..ranks).try_for_each(|rank| link.wait_until_up(rank))?;
        // A system may allow networks and forbid mounts, and that should not show only as the failure of every case.
        let trial = link.place(Command::new("/bin/sh").args(["-c", ""]), 0)?.status();
        trial.context("mounting a folder over /sys/class/net")?;
        Ok(link)
    }

    pub fn address(rank: usize) -> IpAddr {
        Ipv4Addr::new(10, 77, 0, rank as u8 + 1).into()
    }

    fn plug_in(&self, rank: usize) -> Result<()> {
        let (machine, mbps) = (&self.machines[rank], self.rate.mbps);
        // The bucket holds about 100 µs of traffic, and no packet may be larger than it.
        let burst = (mbps * 13).max(18_000);
        let packet = if burst < 70_000 { 16_000 } else { 65_536 };
        self.switch.cable(&port(rank), machine, CARD)?;
        self.switch.run(&format!("ip link set {} master switch up", port(rank)))?;
        machine.run("ip link set lo up")?;
        machine.run(&format!("ip address add {}/24 dev {CARD}", Self::address(rank)))?;
        machine.run(&format!("tc qdisc add dev {CARD} root tbf rate {mbps}mbit burst {burst} limit 64m"))?;
        machine.run(&format!("ip link set {CARD} gso_max_size {packet} up"))?;
        // Most distributions use cubic. A kernel that lacks it keeps its own choice, for every case alike.
        let _ = machine.run(&format!("ip route replace 10.77.0.0/24 dev {CARD} congctl cubic"));
        Ok(())
    }

    /// The plugin passes over a card that is not up yet, and the bridge drops what such a port receives.
    fn wait_until_up(&self, rank: usize) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        for (namespace, end) in [(&self.machines[rank], CARD), (&self.switch, &port(rank))] {
            while !namespace.run(&format!("ip link show {end}"))?.contains("state UP") {
                ensure!(Instant::now() < deadline, "the card of rank {rank} did not come up");
                std::thread::sleep(Duration::from_millis(20));
            }
        }
        Ok(())
    }

    /// Has the command start on a rank's machine, where it reaches the others only over the link.
    pub fn place<'a>(&self, command: &'a mut Command, rank: usize) -> Result<&'a mut Command> {
        let speed = self.rate.mbps.to_string();
        command.envs([("NCCL_SOCKET_IFNAME", CARD), ("UCX_NET_DEVICES", CARD), ("NCCL_IB_DISABLE", "1")]);
        command.env("PUTLANE_SPEED", &speed).env("PUTLANE_DIR", OWN_DIRECTORY.to_str()?);
        self.machines[rank].host(command)?;
        // SAFETY: the closure only makes system calls on strings that exist already, and allocates nothing.
        Ok(unsafe { command.pre_exec(move || furnish(&speed)) })
    }
}

/// The bridge's end of a rank's cable.
fn port(rank: usize) -> String {
    format!("port{rank}")
}

/// Gives this process the files of its machine.
fn furnish(speed: &str) -> io::Result<()> {
    cover_privately(CARDS_FOLDER)?;
    mkdir(CARD_FOLDER, Mode::RWXU)?;
    mkdir(OWN_DIRECTORY, Mode::RWXU)?;
    let file = open(SPEED_FILE, OFlags::CREATE | OFlags::WRONLY, Mode::RUSR)?;
    Ok(rustix::io::write(file, speed.as_bytes()).map(drop)?)
}

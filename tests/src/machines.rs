//! Machines `a` and `b` and a router `r`, as network namespaces that a test cables itself.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use crate::needs::has_firewall;
use crate::paths::search_path;
use crate::process::{Setup, is_rerun};

/// What a layout's script may use. `a`, `b` and `r` run `ip` on that machine.
const PRELUDE: &str = r#"
set -e
mount -t tmpfs none /run
for machine in a b r; do
    mkdir /run/$machine && ip netns add $machine && ip -n $machine link set lo up
    ip netns exec $machine sh -c 'cd /proc/sys/net && echo 0 >ipv6/conf/default/accept_dad'
done
ip netns exec r sh -c 'cd /proc/sys/net && echo 1 >ipv4/ip_forward && echo 1 >ipv6/conf/all/forwarding'
a() { ip -n a "$@"; }; b() { ip -n b "$@"; }; r() { ip -n r "$@"; }
cable() { ip link add $2 netns $1 type veth peer name $4 netns $3; $1 link set $2 up; $3 link set $4 up; }
subnet() { a addr add $2.1/24 dev $1; b addr add $2.2/24 dev $1; }
direct() { cable a $1 b $1; subnet $1 $2; }
"#;
/// The kernel takes up to a second to report a link's new state.
const SETTLE: &str = "sleep 1.2; echo ready; read end";

/// The three machines, which last until this is dropped.
pub struct Machines {
    /// The process that holds the namespaces. `None` in a process that runs on one of the machines.
    holder: Option<Child>,
}

impl Machines {
    /// Makes the machines, and cables them by a shell script. `None` if the test has to skip.
    pub fn new(layout: &str) -> Option<Self> {
        if is_rerun() {
            return Some(Self { holder: None });
        }
        if !has_firewall() {
            return None;
        }
        let mut holder = Command::new("unshare")
            .args([
                "--map-root-user",
                "--net",
                "--mount",
                "sh",
                "-c",
                &format!("{PRELUDE}\n{layout}\n{SETTLE}"),
            ])
            .env("PATH", search_path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let answer = BufReader::new(holder.stdout.take().unwrap()).lines().next();
        let machines = Self { holder: Some(holder) };
        assert_eq!(answer.transpose().unwrap().as_deref(), Some("ready"), "the layout could not be made");
        Some(machines)
    }

    /// A process on one machine, with no interface named and no directory shared. It first runs `script`, in a mount
    /// namespace of its own.
    pub fn after(&self, machine: &str, script: &str) -> Setup {
        let holder = self.holder.as_ref().map_or(0, Child::id).to_string();
        let enter = ["nsenter", "--target", &holder, "--user", "--mount", "--preserve-credentials"];
        let script = format!("{script} && exec \"$@\"");
        Setup::default()
            .wrapped(&[&enter[..], &["ip", "netns", "exec", machine, "sh", "-c", &script, "sh"]].concat())
            .set("PUTLANE_DIR", format!("/run/{machine}"))
            .set("NCCL_SOCKET_IFNAME", "")
    }

    pub fn on(&self, machine: &str) -> Setup {
        self.after(machine, "true")
    }
}

impl Drop for Machines {
    fn drop(&mut self) {
        if let Some(holder) = &mut self.holder {
            // This closes its input, on which it ends.
            holder.wait().unwrap();
        }
    }
}

/// The bytes that an interface of this process's machine has received.
pub fn received_on(interface: &str) -> u64 {
    let table = std::fs::read_to_string("/proc/net/dev").unwrap();
    let row = table.lines().find_map(|row| row.trim().strip_prefix(interface)?.strip_prefix(':')).unwrap();
    row.split_whitespace().next().unwrap().parse().unwrap()
}

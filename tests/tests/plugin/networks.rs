//! Two machines find each other on the networks that people have, with no setting that NCCL's Socket would not need.

use std::io::{Read, Write};

use nccl_sys::net::HANDLE_BYTES;
use nccl_sys::{INVALID_USAGE, REMOTE_ERROR};
use putlane_api::{Buffer, Signal, Window};
use putlane_core::link::control::ListenHandle;
use putlane_tests::conformance::End;
use putlane_tests::group::{PATIENCE, join};
use putlane_tests::hosts::Ucx;
use putlane_tests::machines::{Machines, received_on};
use putlane_tests::plugin::Memory::Host;
use putlane_tests::plugin::{Comm, start};
use putlane_tests::process::{Setup, Side, assert_success, count_entries, isolated, two_sided};
use putlane_tests::rdma::with_made_up_adapters;
use putlane_tests::ucc::{Job, NEWEST};
use putlane_tests::{assert_same, eventually, pattern};

const LEN: usize = 1 << 20;
const DIRECT: &str = "direct eth0 10.1.0";
/// What Docker Compose leaves on every host, before the card in the kernel's order. It runs once `v0` is up.
const COMPOSE: &str = "for m in a b; do
    $m link add br-0a1b type bridge; $m addr add 172.18.0.1/16 dev br-0a1b; $m link set br-0a1b up
    $m link add v0 type veth peer name v1; $m link set v0 master br-0a1b; $m link set v1 up
done";
const DEAD_END: &str = "cable a eth1 r to-a; cable b eth1 r to-b; subnet eth1 10.2.0";
const START_COMPOSE: &str = "a link set v0 up; b link set v0 up";
const ROUTED_IPV6: &str = "for m in a b; do
    cable $m eth0 r to-$m; r addr add fd00:$m::1/64 dev to-$m
    $m addr add fd00:$m::2/64 dev eth0; $m route add default via fd00:$m::1
done";

/// Sends long messages through the plugin until they take four streams, and checks the interface that they came by.
fn use_the_plugin(side: &Side, interface: &str) {
    let (plugin, before) = (start(), received_on(interface));
    let mut comm = Comm::open(&plugin, side, Host);
    let (buffer, narrow) = (comm.buffer(LEN), count_entries("/proc/self/fd"));
    // Patterns with even seeds cannot shrink, so every byte passes the interface.
    let mut seeds = (0..).step_by(2);
    eventually(|| {
        let (seed, mut is_wide) = (seeds.next().unwrap(), [0]);
        if side.sends {
            comm.send_pattern(buffer, seed);
            (&side.socket).read_exact(&mut is_wide).unwrap();
        } else {
            comm.receive_pattern(buffer, LEN, seed);
            // The listening socket is open until the last stream has come.
            is_wide = [u8::from(count_entries("/proc/self/fd") == narrow + 4 && seed > 100)];
            (&side.socket).write_all(&is_wide).unwrap();
        }
        (is_wide == [1]).then_some(())
    });
    assert!(side.sends || received_on(interface) - before > 50 * LEN as u64);
    side.meet();
}

/// Each side puts into the other's window, and a fair share must have come by each of the interfaces.
fn use_a_group(side: &Side, interfaces: &[&str]) {
    const ROUNDS: u64 = 100;
    let (group, before) = (join(side), interfaces.iter().map(|name| received_on(name)).collect::<Vec<_>>());
    let (rank, other) = (group.rank() as u64, 1 - group.rank());
    let (window, mut landed) =
        (Window::register(&group, Buffer::host(64 + LEN).unwrap()).unwrap(), vec![0; LEN]);
    for round in 1..=ROUNDS {
        let signal = Signal { offset: 0, value: round };
        group.barrier().unwrap();
        window.target(other).unwrap().put(64, &pattern(4 * round + 2 * rank, LEN), Some(signal)).unwrap();
        window.wait(signal, PATIENCE).unwrap();
        window.read(64, &mut landed).unwrap();
        assert_same(&landed, &pattern(4 * round + 2 * other as u64, LEN));
    }
    group.barrier().unwrap();
    for (name, before) in interfaces.iter().zip(before) {
        assert!(received_on(name) - before > ROUNDS * LEN as u64 / 2 / interfaces.len() as u64, "{name}");
    }
}

/// Machine `a` receives from `b`.
fn between(layout: &str, setup: impl Fn(&Machines, &str) -> Setup, body: impl FnOnce(Side)) {
    let Some(machines) = Machines::new(layout) else { return };
    two_sided(&setup(&machines, "b"), &setup(&machines, "a"), body).assert_lanes(&["tcp"]);
}

fn works_with(layout: &str, interface: &str, setup: impl Fn(&Machines, &str) -> Setup) {
    between(layout, setup, |side| {
        use_the_plugin(&side, interface);
        use_a_group(&side, &[interface]);
    });
}

fn works(layout: &str, interface: &str) {
    works_with(layout, interface, Machines::on);
}

#[test]
fn an_address_on_a_bridge() {
    let layout = "cable a eth0 b eth0
        for m in a b; do $m link add br0 type bridge; $m link set eth0 master br0; $m link set br0 up; done
        subnet br0 10.1.0";
    works(layout, "br0");
}

#[test]
fn a_bridge_without_a_carrier_comes_first() {
    works(&[COMPOSE, DIRECT].join("\n"), "eth0");
}

#[test]
fn an_address_on_an_alias() {
    let layout = "cable a eth0 b eth0
        a addr add 10.3.0.1/24 dev eth0 label eth0:1; b addr add 10.3.0.2/24 dev eth0 label eth0:1";
    works(layout, "eth0");
}

#[test]
fn pods_with_one_address_each_and_two_next_hops() {
    let layout = "r addr add 10.99.0.1/32 dev lo; r addr add 10.99.0.2/32 dev lo
        pod() {
            cable $1 eth0 r to-$1; $1 addr add $2/32 dev eth0; r route add $2 dev to-$1
            $1 route add 10.99.0.0/30 dev eth0; $1 route add default nexthop via 10.99.0.1 nexthop via 10.99.0.2
        }
        pod a 10.5.1.7; pod b 10.5.9.8";
    works(layout, "eth0");
}

#[test]
fn ipv6_alone() {
    works(ROUTED_IPV6, "eth0");
}

#[test]
fn ipv6_beside_an_ipv4_that_leads_nowhere() {
    let layout = [ROUTED_IPV6, "subnet eth0 10.1.0"].join("\n");
    works_with(&layout, "eth0", |machines, name| machines.on(name).set("NCCL_SOCKET_FAMILY", "AF_INET6"));
}

#[test]
fn link_local_addresses_alone() {
    // The two ends get different interface numbers.
    works("a link add unused type bridge; cable a eth0 b eth0", "eth0");
}

#[test]
fn no_sysfs() {
    works_with(DIRECT, "eth0", |machines, name| machines.after(name, "mount -t tmpfs none /sys"));
}

#[test]
fn the_subnet_of_nccl_comm_id() {
    let layout = "cable a eth0 r to-a; cable b eth0 r to-b; subnet eth0 10.1.0; direct eth1 10.2.0";
    works_with(layout, "eth1", |machines, name| machines.on(name).set("NCCL_COMM_ID", "10.2.0.1:29500"));
}

#[test]
fn a_firewall_that_opens_only_our_range() {
    let layout = "direct eth0 10.1.0; for m in a b; do ip netns exec $m nft 'add table inet wall
        add chain inet wall in { type filter hook input priority 0; }
        add rule inet wall in tcp flags & (syn | ack) == syn tcp dport != 50000-50001 drop'; done";
    works_with(layout, "eth0", |machines, name| machines.on(name).set("PUTLANE_PORT_RANGE", "50000-50001"));
}

#[test]
fn each_machine_listens_on_another_subnet() {
    let setup = |machines: &Machines, name: &str| {
        machines.on(name).set("NCCL_SOCKET_IFNAME", if name == "a" { "eth0" } else { "eth1" })
    };
    between("direct eth0 10.1.0; direct eth1 10.2.0", setup, |side| {
        use_the_plugin(&side, "eth0");
        use_a_group(&side, &[if side.sends { "eth1" } else { "eth0" }]);
    });
}

#[test]
fn a_group_spreads_over_two_cards_and_shuns_a_running_bridge() {
    let layout = [COMPOSE, START_COMPOSE, DIRECT, "direct eth1 10.2.0"].join("\n");
    between(&layout, Machines::on, |side| use_a_group(&side, &["eth0", "eth1"]));
}

#[test]
fn a_group_does_without_streams_on_a_card_that_leads_nowhere() {
    between(&[DIRECT, DEAD_END].join("\n"), Machines::on, |side| use_a_group(&side, &["eth0"]));
}

#[test]
fn a_group_tries_the_next_address_when_the_first_leads_nowhere() {
    between(&[DEAD_END, DIRECT].join("\n"), Machines::on, |side| use_a_group(&side, &["eth0"]));
}

#[test]
fn the_ucc_shim_tries_the_next_address_when_the_first_leads_nowhere() {
    use_the_ucc_shim(&[DEAD_END, DIRECT].join("\n"));
}

#[test]
fn the_ucc_shim_shuns_a_running_bridge() {
    use_the_ucc_shim(&[COMPOSE, START_COMPOSE, DIRECT].join("\n"));
}

fn use_the_ucc_shim(layout: &str) {
    let (Some(job), Some(machines)) = (Job::on(NEWEST), Machines::new(layout)) else { return };
    let job = job.set("UCX_TLS", "tcp,self").set("UCX_NET_DEVICES", "eth0");
    let reports = Job { ranks: 2, ..job }.try_run_in(&[machines.on("a"), machines.on("b")], "sizes");
    assert_success(&reports);
    reports.iter().for_each(|report| report.assert_lanes(&["tcp"]));
}

#[test]
fn devices_keep_the_kernels_order_and_none_is_faster_than_the_card() {
    let layout = [COMPOSE, START_COMPOSE, DIRECT, "direct a-tunnel 10.2.0; direct docker0 10.3.0"].join("\n");
    let Some(machines) = Machines::new(&layout) else { return };
    let sysfs = "mount -t tmpfs none /sys/class/net && cd /sys/class/net && mkdir -p eth0/device br-0a1b/bridge a-tunnel &&
        echo 2500 >eth0/speed && echo 10000 >br-0a1b/speed && echo 65534 >a-tunnel/type";
    isolated(&machines.after("a", sysfs), || {
        let plugin = start();
        let describe = |device| {
            let properties = plugin.properties(device).unwrap();
            format!("{} {}", properties.name, properties.speed)
        };
        let devices: Vec<_> = (0..plugin.devices().unwrap()).map(describe).collect();
        assert_eq!(devices, ["br-0a1b 2500", "eth0 2500", "a-tunnel 2500"]);
    });
}

/// NCCL's bootstrap has shown that the first leads to the other ranks. A faster one may be a network of its own.
#[test]
fn beside_an_rdma_card_the_plugin_listens_on_the_first_interface() {
    let Some(machines) = Machines::new("direct eth0 10.1.0; direct eth1 10.2.0") else { return };
    let sysfs =
        "mount -t tmpfs none /sys/class/net && cd /sys/class/net && mkdir -p eth0/device eth1/device &&
        echo 1000 >eth0/speed && echo 100000 >eth1/speed";
    let card = with_made_up_adapters(&[["mlx5_0", "InfiniBand", "/nowhere"]]);
    isolated(&card.within(&machines.after("a", sysfs)), || {
        let (plugin, mut handle) = (start(), [0; HANDLE_BYTES]);
        assert_eq!(plugin.properties(0).unwrap().name, "mlx5_0:1");
        plugin.listen(0, &mut handle).unwrap();
        assert_eq!(ListenHandle::decode(&handle).unwrap().remote[0].unwrap().ip().to_string(), "10.1.0.1");
    });
}

#[test]
fn an_address_that_cannot_be_reached_is_named_with_its_variable() {
    let Some(machines) = Machines::new("cable a eth0 r to-a; cable b eth0 r to-b; subnet eth0 10.1.0") else {
        return;
    };
    let report = two_sided(&machines.on("b").set("PUTLANE_LINK_TIMEOUT", "2s"), &machines.on("a"), |side| {
        let (plugin, mut handle) = (start(), [0; HANDLE_BYTES]);
        if side.sends {
            (&side.socket).read_exact(&mut handle).unwrap();
            assert_eq!(eventually(|| plugin.connect(0, &mut handle).transpose()), Err(REMOTE_ERROR));
        } else {
            plugin.listen(0, &mut handle).unwrap();
            (&side.socket).write_all(&handle).unwrap();
        }
        side.meet();
    });
    report.assert_says("connecting to the peer at 10.1.0.1:");
    report.assert_says("its NCCL_SOCKET_IFNAME chooses that address");
}

#[test]
fn sides_with_no_lane_in_common_are_both_told() {
    let [sender, receiver] = ["ucx", "tcp"].map(|lanes| Setup::default().set("PUTLANE_LANES", lanes));
    if Ucx::System.prefix().is_none() {
        return;
    }
    let report = two_sided(&sender, &receiver, |side| {
        let (plugin, mut handle) = (start(), [0; HANDLE_BYTES]);
        if side.sends {
            (&side.socket).read_exact(&mut handle).unwrap();
            assert_eq!(eventually(|| plugin.connect(0, &mut handle).transpose()), Err(REMOTE_ERROR));
        } else {
            let listener = plugin.listen(0, &mut handle).unwrap();
            (&side.socket).write_all(&handle).unwrap();
            // SAFETY: the listener is open.
            assert_eq!(eventually(|| unsafe { plugin.accept(listener) }.transpose()), Err(INVALID_USAGE));
        }
    });
    assert_eq!(report.text.matches("no network lane in common").count(), 2, "{}", report.text);
}

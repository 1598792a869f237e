//! A site's settings, and what is said when one of them breaks the lane.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use nccl_sys::net::HANDLE_BYTES;
use putlane_tests::conformance::End;
use putlane_tests::eventually;
use putlane_tests::hosts::Ucx;
use putlane_tests::plugin::Memory::Host;
use putlane_tests::plugin::{Comm, load, start};
use putlane_tests::process::{Report, Setup, Side, isolated, two_sided};
use putlane_tests::rdma::{on_adapter, on_adapter_with, packets_sent, with_verbs_double};
use rustix::net::{AddressFamily, RecvFlags, SocketType, eth, recv, socket};

fn move_a_message(plugin: &nccl_sys::host::Plugin, side: &Side) {
    let mut comm = Comm::open(plugin, side, Host);
    comm.pass_message(side.sends, 40_000);
}

/// The index of the GID that stands for an IPv4 address.
fn gid_index(adapter: &str, ip: Ipv4Addr) -> usize {
    let gid = |index| {
        std::fs::read_to_string(format!("/sys/class/infiniband/{adapter}/ports/1/gids/{index}")).unwrap()
    };
    (0..).find(|&index| gid(index).trim().parse() == Ok(ip.to_ipv6_mapped())).unwrap()
}

/// Runs a connection over the cable between `rxe2` and `rxe3`. Returns its report, and the source and the type of
/// service of its RC packets, as captured there.
fn on_the_cable(setups: [Setup; 2], table: u32, class: i32) -> (Report, BTreeSet<(Ipv4Addr, u8)>) {
    const ROCE_PORT: [u8; 2] = 4791_u16.to_be_bytes();
    let capture = socket(AddressFamily::PACKET, SocketType::DGRAM, Some(eth::IP)).unwrap();
    let [sender, receiver] = setups.map(|setup| with_verbs_double(setup).set("FAKE_PEER_MEMORY_QPS", "1"));
    let report =
        two_sided(&sender.set("NCCL_IB_HCA", "rxe2"), &receiver.set("NCCL_IB_HCA", "rxe3"), |side| {
            let mut plugin = load(table);
            plugin.init_in_class(None, if side.sends { class } else { -1 }).unwrap();
            move_a_message(&plugin, &side);
        });
    let (mut seen, mut packet) = (BTreeSet::new(), [0; 29]);
    while recv(&capture, &mut packet, RecvFlags::DONTWAIT).is_ok() {
        // The transport's opcode follows the IP and UDP headers, and those of RC are the first 32.
        if packet[9] == 17 && packet[22..24] == ROCE_PORT && packet[28] < 32 {
            // The last two bits signal congestion.
            seen.insert((Ipv4Addr::new(packet[12], packet[13], packet[14], packet[15]), packet[1] & !3));
        }
    }
    (report, seen)
}

fn addresses(last_bytes: [u8; 2]) -> [Ipv4Addr; 2] {
    last_bytes.map(|last| Ipv4Addr::new(203, 0, 113, last))
}

/// NCCL's settings must win over those that the site has for its MPI, and over the communicator's class.
fn the_gid_index_and_the_traffic_class_show_on_the_wire(ucx: Ucx) {
    let Some(setup) = on_adapter_with(ucx) else { return };
    let setup = setup.set("UCX_IB_GID_INDEX", "0").set("UCX_IB_TRAFFIC_CLASS", "8").set("NCCL_IB_TC", "160");
    let setup = setup
        .set("NCCL_IB_TIMEOUT", "18")
        .set("NCCL_IB_RETRY_CNT", "5")
        .set("NCCL_IB_SL", "3")
        .set("NCCL_IB_PKEY", "0");
    let second = addresses([130, 131]);
    let indices = [gid_index("rxe2", second[0]), gid_index("rxe3", second[1])];
    let (report, seen) =
        on_the_cable(indices.map(|index| setup.clone().set("NCCL_IB_GID_INDEX", index.to_string())), 12, 64);
    assert_eq!(seen, second.map(|ip| (ip, 160)).into());
    report.assert_says(&format!("queue pair: gid={} class=160 timeout=18 retries=5", indices[0]));
    assert!(!report.text.contains("invalid configuration"), "{}", report.text);
}

#[test]
fn settings_show_on_the_wire_with_a_new_ucx() {
    the_gid_index_and_the_traffic_class_show_on_the_wire(Ucx::CondaForge);
}

#[test]
fn settings_show_on_the_wire_with_the_systems_ucx() {
    the_gid_index_and_the_traffic_class_show_on_the_wire(Ucx::System);
}

fn the_communicators_class_shows_in_both_directions(table: u32) {
    let Some(setup) = on_adapter() else { return };
    let (report, seen) = on_the_cable([setup.clone(), setup], table, 64);
    assert_eq!(seen, addresses([2, 3]).map(|ip| (ip, 64)).into());
    report.assert_says("class=64 timeout=20 retries=7");
}

#[test]
fn the_class_is_0_by_default_as_in_nccl() {
    let Some(setup) = on_adapter() else { return };
    assert_eq!(on_the_cable([setup.clone(), setup], 12, -1).1, addresses([2, 3]).map(|ip| (ip, 0)).into());
}

#[test]
fn the_communicators_class_shows_on_the_wire_from_init() {
    the_communicators_class_shows_in_both_directions(12);
}

#[test]
fn the_communicators_class_shows_on_the_wire_from_connect() {
    the_communicators_class_shows_in_both_directions(10);
}

#[test]
fn the_lists_that_a_site_has_for_its_mpi_are_narrowed_to_rc_on_the_chosen_adapter() {
    let Some(setup) = on_adapter() else { return };
    let setup = setup
        .set("UCX_TLS", "sm,self,tcp,rc")
        .set("UCX_NET_DEVICES", "rxe0:1,rxe1:1,lo")
        .set("NCCL_IB_HCA", "rxe1");
    let before = ["rxe0", "rxe1"].map(packets_sent);
    let report = two_sided(&setup, &setup, |side| move_a_message(&start(), &side));
    assert!(packets_sent("rxe0") == before[0] && packets_sent("rxe1") >= before[1].map(|count| count + 10));
    assert!(!report.text.contains("its own UCX worker"), "{}", report.text);
}

fn falls_back_to_tcp(name: &str, value: &str, words: &str) {
    let Some(setup) = on_adapter() else { return };
    let setup = setup.set("PUTLANE_LANES", "ucx,tcp");
    let report = two_sided(&setup.clone().set(name, value), &setup, |side| move_a_message(&start(), &side));
    report.assert_lanes(&["tcp"]);
    let line =
        report.text.lines().find(|line| line.contains("RDMA is not used, but tcp")).expect(&report.text);
    assert!(line.contains(words) && !line.contains("ulimit"), "{line}");
}

#[test]
fn a_list_of_devices_without_an_adapter_is_named() {
    falls_back_to_tcp("UCX_NET_DEVICES", "lo", "UCX_NET_DEVICES=lo");
}

#[test]
fn a_list_of_transports_without_rdma_is_named() {
    falls_back_to_tcp("UCX_TLS", "sm,self", "UCX_TLS=sm,self");
}

#[test]
fn a_partition_that_is_not_there_is_named() {
    falls_back_to_tcp("NCCL_IB_PKEY", "99", "NCCL_IB_PKEY=99");
}

/// UCX looks for its modules beside its own file, so a copy of the main libraries has none.
#[test]
fn a_ucx_without_verbs_is_named() {
    let (Some(prefix), copy) = (Ucx::CondaForge.prefix(), tempfile::TempDir::new().unwrap()) else {
        return;
    };
    for library in ["libucp.so.0", "libuct.so.0", "libucs.so.0", "libucm.so.0"] {
        std::fs::copy(prefix.join("lib").join(library), copy.path().join(library)).unwrap();
    }
    let Some(setup) = on_adapter() else { return };
    let setup =
        Setup::default().library_path(copy.path().into()).within(&setup).set("PUTLANE_LANES", "ucx,tcp");
    let setup = setup.set("UCX_MODULE_DIR", copy.path());
    let report = two_sided(&setup, &setup, |side| move_a_message(&start(), &side));
    report.assert_lanes(&["tcp"]);
    report.assert_says("this UCX has no verbs");
}

/// The limit is ample, and must not get the blame.
fn fails_by_name(name: &str, value: &str) {
    let Some(setup) = on_adapter() else { return };
    let limited = setup.wrapped(&["prlimit", "--memlock=1000000000", "setpriv", "--bounding-set=-ipc_lock"]);
    let report = isolated(&limited.set(name, value), || {
        let (plugin, mut handle) = (start(), [0; HANDLE_BYTES]);
        let listener = plugin.listen(0, &mut handle).unwrap();
        eventually(|| {
            // SAFETY: the listener is open.
            plugin.connect(0, &mut handle).err().or_else(|| unsafe { plugin.accept(listener) }.err())
        });
    });
    report.assert_says(&format!("{name}={value}"));
    assert!(!report.text.contains("ulimit"), "{}", report.text);
}

#[test]
fn without_tcp_a_bad_list_of_transports_is_an_error_that_names_it() {
    fails_by_name("UCX_TLS", "rc_mlx5");
}

#[test]
fn a_gid_that_is_not_there_is_an_error_that_names_it() {
    fails_by_name("NCCL_IB_GID_INDEX", "77");
}

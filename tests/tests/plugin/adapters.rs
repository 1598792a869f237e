//! What NCCL and the user are told on a machine with RDMA adapters. These exist only in sysfs, and carry nothing.

use nccl_sys::{INTERNAL_ERROR, INVALID_USAGE};
use putlane_tests::command::succeeds;
use putlane_tests::conformance::End;
use putlane_tests::needs::may_unshare;
use putlane_tests::plugin::Memory::Host;
use putlane_tests::plugin::{Comm, communicator, load, start};
use putlane_tests::process::{Setup, isolated, two_sided};
use putlane_tests::rdma::with_made_up_adapters;
use tempfile::TempDir;

/// Runs a test beside adapters with these names and link layers, which lie on a PCI bus.
fn beside(adapters: &[[&str; 2]], test: impl FnOnce(Setup)) {
    let card = TempDir::new().unwrap();
    std::fs::write(card.path().join("vendor"), "0x15b3").unwrap();
    let adapters: Vec<_> =
        adapters.iter().map(|&[name, link]| [name, link, card.path().to_str().unwrap()]).collect();
    if may_unshare() {
        test(with_made_up_adapters(&adapters));
    }
}

const TWO: [[&str; 2]; 2] = [["mlx5_0", "Ethernet"], ["mlx5_1", "Ethernet"]];

#[test]
fn only_adapters_that_can_be_opened_and_driven_are_offered() {
    beside(&[["other_0", "InfiniBand"], ["mlx5_1", "InfiniBand"], ["efa_0", "Unknown"]], |setup| {
        isolated(&setup, || {
            let plugin = start();
            assert_eq!((plugin.devices(), plugin.properties(0).unwrap().name), (Ok(1), "mlx5_1:1".into()));
        });
    });
}

#[test]
fn without_one_the_lane_is_tcp_and_a_line_says_so() {
    beside(&[["other_0", "InfiniBand"], ["efa_0", "Unknown"]], |setup| {
        let setup = setup.set("PUTLANE_LANES", "ucx,tcp");
        let report = two_sided(&setup, &setup, |side| {
            let plugin = start();
            let mut comm = Comm::open(&plugin, &side, Host);
            comm.pass_message(side.sends, 1000);
        });
        report.assert_lanes(&["tcp"]);
        report.assert_says("RDMA is not used, but tcp: no adapter is");
    });
}

#[test]
fn ports_of_one_link_layer_are_fused_for_as_long_as_the_plugin_is_loaded() {
    let names: Vec<String> = (0..8).map(|number| format!("mlx5_{number}")).collect();
    let mut adapters: Vec<_> = names.iter().map(|name| [name, "Ethernet"]).collect();
    adapters.push(["mlx5_8", "InfiniBand"]);
    beside(&adapters, |setup| {
        isolated(&setup, || {
            let plugin = start();
            assert_eq!(
                [plugin.fuse(&[2, 1]), plugin.fuse(&[0, 1, 2, 3, 4, 5, 6, 7])],
                [Ok(Some(9)), Ok(Some(10))]
            );
            let refused = [&[0, 8][..], &[0, 0], &[0, 9], &[0, -1], &[], &[0, 1, 2, 3, 4, 5, 6, 7, 8]];
            let codes = refused.map(|parts| plugin.fuse(parts).unwrap_err());
            assert!(codes[0] == INVALID_USAGE && codes[1..] == [INTERNAL_ERROR; 5], "{codes:?}");
            assert_eq!((plugin.devices(), plugin.properties(10).unwrap().speed), (Ok(11), 800_000));
            plugin.finalize().unwrap();

            // NCCL either remembers the fused devices, or has reloaded the plugin and fuses anew.
            let mut plugin = load(11);
            plugin.init(None).unwrap();
            let fused = plugin.properties(9).unwrap();
            assert_eq!((fused.name.as_str(), fused.speed), ("mlx5_2:1+mlx5_1:1", 200_000));
            assert_eq!((plugin.devices(), plugin.fuse(&[0, 1, 2, 3])), (Ok(9), Ok(Some(9))));
        });
    });
}

#[test]
fn nccls_settings_for_fusing_are_followed() {
    beside(&TWO, |setup| {
        isolated(&setup.set("NCCL_IB_MERGE_NICS", "0").set("NCCL_NET_FORCE_MERGE", "mlx5_0,mlx5_1"), || {
            let plugin = start();
            assert_eq!(
                (plugin.fuse(&[0, 1]), plugin.properties(1).unwrap().name),
                (Err(INVALID_USAGE), "mlx5_1".into())
            );
        });
    });
}

#[test]
fn an_ip_interface_is_refused_without_a_warning() {
    let report = isolated(&Setup::default(), || assert_eq!(start().fuse(&[0]), Err(INVALID_USAGE)));
    assert!(!report.text.contains("putlane: "), "{}", report.text);
}

fn shows_the_pci_path(variables: &[(&str, &str)], is_shown: bool) {
    beside(&TWO, |setup| {
        let setup = setup.set("FAKE_NCCL_VERSION", "23007").set("NCCL_NET", "putlane");
        let setup = variables.iter().fold(setup, |setup, (name, value)| setup.set(name, value));
        let report =
            isolated(&setup, || assert_eq!(communicator(12).properties(1).unwrap().has_pci_path, is_shown));
        assert_eq!(report.text.contains("cannot pair them with GPUs"), !is_shown, "{}", report.text);
    });
}

#[test]
fn the_pci_path_is_shown_under_our_tuner() {
    shows_the_pci_path(&[], true);
}

#[test]
fn the_pci_path_is_hidden_where_it_would_bring_ll128() {
    shows_the_pci_path(&[("NCCL_TUNER_PLUGIN", "none")], false);
}

#[test]
fn the_pci_path_is_shown_under_any_tuner_without_ll128() {
    shows_the_pci_path(&[("NCCL_TUNER_PLUGIN", "none"), ("NCCL_PROTO", "^LL128")], true);
}

#[test]
fn run_and_doctor_say_that_the_lane_is_unmeasured() {
    const COMMAND: &str = "putlane bench cluster --nccl --json";
    beside(&TWO, |setup| {
        let print = |setup: Setup| succeeds(setup, &["run", "--rdma", "--print"]).text;
        let (first, second) =
            (print(setup.clone()), print(setup.clone().set("RANK", "1").set("WORLD_SIZE", "2")));
        assert!(first.contains("never been measured") && first.contains(COMMAND), "{first}");
        assert!(
            !second.contains(COMMAND) && !print(setup.clone().set("PUTLANE_QUIET", "1")).contains(COMMAND)
        );
        assert!(!first.contains("NCCL_NET_GDR_LEVEL"), "{first}");
        succeeds(setup.set("PUTLANE_LANES", "shm"), &["doctor"]).assert_says(COMMAND);

        let without = print(Setup::default().set("NCCL_NET_FORCE_MERGE", "mlx5_0,mlx5_1"));
        assert!(!without.contains(COMMAND) && without.contains("NCCL_NET_FORCE_MERGE=';'"), "{without}");
    });
}

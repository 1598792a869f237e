//! NCCL finds the plugin under `putlane run`, and the command sees the settings that NCCL will.

use std::fs;
use std::os::unix::fs::symlink;

use putlane_tests::command::{putlane, set_by_run, succeeds};
use putlane_tests::paths::built;
use putlane_tests::process::Setup;
use tempfile::TempDir;

use super::{both_ways, doctor};

#[test]
fn the_plugin_is_named_by_its_path_unless_nccl_is_too_old_for_that() {
    let folder = TempDir::new().unwrap();
    symlink(built("doubles/nccl_identity.so"), folder.path().join("libnccl.so.2")).unwrap();
    let named_for = |release| {
        let setup = Setup::default().library_path(folder.path().into()).set("FAKE_NCCL_VERSION", release);
        set_by_run(setup, &[]).0.remove("NCCL_NET_PLUGIN").unwrap()
    };
    assert_eq!(named_for("22105"), built("tree/lib/libnccl-net-putlane.so").to_str().unwrap());
    assert_eq!(named_for("22005"), "putlane");
}

#[test]
fn doctor_judges_the_settings_and_the_interfaces_of_nccl_conf() {
    let scratch = TempDir::new().unwrap();
    for (name, value, subject, expected) in [
        ("PUTLANE_STAGING", "3M", "settings", "PUTLANE_STAGING takes"),
        ("NCCL_SOCKET_IFNAME", "nosuch0", "network", "missing: no interface"),
    ] {
        let [_, in_file] = both_ways(name, value, &scratch);
        let (_, finding) = doctor(in_file.wrapped(&["env", "-u", name, "PATH=", "PUTLANE_LANES=shm"]));
        assert!(finding(subject).contains(expected), "{}", finding(subject));
    }
}

#[test]
fn nccl_conf_is_read_as_nccl_reads_it_and_not_passed_on() {
    let home = TempDir::new().unwrap();
    let with = |text: &str| {
        fs::write(home.path().join(".nccl.conf"), text).unwrap();
        Setup::default().set("HOME", home.path())
    };
    let is_left = |setup| set_by_run(setup, &[]).0.is_empty();
    assert!(is_left(with("\n=\n\0\nNCCL_NET=IB")));
    assert!(!is_left(with("export NCCL_NET=IB\n NCCL_NET=IB\nNCCL_NET =IB\n#NCCL_NET=IB\n")));
    assert!(!is_left(with("NCCL_NET_PLUGIN=ofi\n").set("NCCL_NET_PLUGIN", "")));
    assert!(!is_left(with("NCCL_NET=IB\n").set("NCCL_CONF_FILE", "/nowhere")));
    let script = "echo ${NCCL_ALGO-unset} $NCCL_NET";
    assert_eq!(succeeds(with("NCCL_ALGO=Ring\n"), &["run", "sh", "-c", script]).text, "unset putlane\n");
    putlane(with("PUTLANE_STAGING=3M\n"), &["run", "true"]).assert_says("PUTLANE_STAGING takes");
}

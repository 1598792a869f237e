//! `putlane bench --link`: the link that it makes, and that nothing of it stays.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use putlane_tests::command::{putlane, succeeds};
use putlane_tests::needs::has_namespaces;
use putlane_tests::paths::{built, search_path};
use putlane_tests::patience;
use putlane_tests::process::{Setup, children_of, write_program};
use serde_json::Value;
use tempfile::TempDir;

#[test]
fn an_ordinary_user_gets_a_link_that_is_no_faster_than_each_rate() {
    if !has_namespaces() {
        return;
    }
    let scratch = TempDir::new().unwrap();
    let json = scratch.path().join("a.json");
    let arguments = "bench --link 200mbit,0.4Gb/s --sizes 1M --batches 1 --case tcp --case default --json";
    let arguments = Vec::from_iter(arguments.split(' ').chain(json.to_str()));
    let user = Setup::default().wrapped(&["unshare", "--map-user=1000", "--map-group=1000"]);
    let report = succeeds(user, &arguments);
    report.assert_says("on a link capped at 200 Mb/s");
    report.assert_says("batches of float-like gradients");
    let runs: [Value; 2] = serde_json::from_slice(&fs::read(json).unwrap()).unwrap();
    for (run, cap) in runs.iter().zip([200, 400]) {
        let [socket, ours] = [&run["cases"][0], &run["cases"][1]];
        // Only a round trip is sure to hold all the time on the wire, however the two ranks are scheduled.
        let round_trip = &socket["figures"][0];
        assert_eq!((&run["link_mbps"], &round_trip["operation"]), (&cap.into(), &"ping-pong".into()));
        let mbps = f64::from(8 << 20) / round_trip["microseconds"].as_f64().unwrap();
        assert!(mbps <= f64::from(cap), "{run}");
        assert!(ours["bytes_by_lane"]["tcp"].as_u64() > Some(1 << 20), "{run}");
    }
}

#[test]
fn the_link_changes_no_card_and_no_mount_of_the_machine() {
    if !has_namespaces() {
        return;
    }
    // Mounts are shared, as under systemd, so that one of a rank's could spread.
    let machine = ["unshare", "--map-root-user", "--net", "--mount", "--propagation", "shared"];
    let script = r#"state() { ip address; ip route; tc qdisc; ip netns; cat /proc/self/mountinfo; }
        before=$(state) && "$@" && [ "$(state)" = "$before" ]"#;
    let setup = Setup::default().wrapped(&[&machine[..], &["sh", "-c", script, "sh"]].concat());
    let arguments =
        "bench --link 1G --data random --sizes 8 --batches 1 --case tcp --case tcp-4 --case default";
    let report = succeeds(setup, &Vec::from_iter(arguments.split(' ')));
    report.assert_says("batches of random bytes");
    report.assert_says("times as fast as the better of tcp and tcp-4");
}

fn network_of(process: &str) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{process}/ns/net")).ok()
}

fn eventually(mut holds: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + patience(60);
    while !holds() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    true
}

#[test]
fn each_rank_has_a_machine_of_its_own_that_ends_with_a_killed_bench() {
    if !has_namespaces() {
        return;
    }
    let scratch = TempDir::new().unwrap();
    let setup = Setup::default().set("TMPDIR", scratch.path());
    let mut command = setup.command(&built("tree/bin/putlane"), &scratch);
    command.args("bench --link 2.5G --sizes 8 --batches 9999 --case default".split(' '));
    let mut bench = command.stderr(Stdio::null()).spawn().unwrap();
    let file_of =
        |process: &str, name: &str| fs::read_to_string(format!("/proc/{process}/{name}")).unwrap_or_default();
    let mut ranks = Vec::new();
    let have_started = eventually(|| {
        ranks = Vec::from_iter(children_of(bench.id()).iter().map(u32::to_string));
        ranks.retain(|rank| file_of(rank, "maps").contains("libnccl-net-putlane.so"));
        ranks.len() == 2
    });
    let networks = Vec::from_iter(ranks.iter().map(|rank| network_of(rank)));
    let speeds = Vec::from_iter(ranks.iter().map(|rank| file_of(rank, "root/sys/class/net/eth0/speed")));
    bench.kill().and_then(|()| bench.wait()).unwrap();

    assert!(have_started);
    assert_eq!(speeds, ["2500", "2500"]);
    assert!(networks[0] != networks[1] && !networks.contains(&network_of("self")), "{networks:?}");
    assert!(eventually(|| ranks.iter().all(|rank| network_of(rank).is_none())), "a rank lives on");
    let mounts = file_of("self", "mountinfo");
    assert!(networks.iter().flatten().all(|network| !mounts.contains(network.to_str().unwrap())), "{mounts}");
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_system_that_cannot_make_the_link_gets_one_line_and_the_status_of_a_skip() {
    if !has_namespaces() {
        return;
    }
    let tools = TempDir::new().unwrap();
    write_program(&tools.path().join("tc"), "#!/bin/sh\necho 'Specified qdisc kind is unknown.' >&2; exit 2");
    let without_tbf = Setup::default().set("PATH", format!("{}:{}", tools.path().display(), search_path()));
    // A user with no number in its own namespace may not make another.
    let without_rights = Setup::default().wrapped(&["unshare", "--user"]);
    for (setup, cause) in [(without_tbf, "qdisc kind is unknown"), (without_rights, "user namespaces")] {
        let report = putlane(setup, &["bench", "--link", "1G"]);
        report.assert_says("skipped the capped link");
        report.assert_says(cause);
        assert_eq!((report.status.code(), report.text.lines().count()), (Some(77), 1), "{}", report.text);
    }
}

//! `putlane bench`: alone, between two sides, and as the tasks of a job.

use putlane_tests::command::{bench_as_job, putlane, succeeds};
use putlane_tests::hosts::Ucx;
use putlane_tests::lanes::ucx;
use putlane_tests::needs::{has_descriptors, has_namespaces, has_tool};
use putlane_tests::paths::built;
use putlane_tests::process::{Report, Setup, assert_success, run_together};
use tempfile::TempDir;

#[test]
fn bench_compares_with_tcp_and_writes_its_files() {
    let scratch = TempDir::new().unwrap();
    let [json, svg] = ["a.json", "a.svg"].map(|name| scratch.path().join(name).to_str().unwrap().to_owned());
    let arguments = [
        "bench",
        "lanes",
        "--sizes",
        "1m,8",
        "--batches",
        "1",
        "--cold",
        "4k",
        "--json",
        &json,
        "--svg",
        &svg,
    ];
    succeeds(Setup::default(), &arguments).assert_says("times as fast as tcp");
    let report: serde_json::Value = serde_json::from_slice(&std::fs::read(json).unwrap()).unwrap();
    let shm = &report["cases"][2];
    assert_eq!((shm["name"].as_str(), shm["figures"][3]["bytes"].as_u64()), (Some("shm"), Some(1 << 20)));
    assert!(shm["bytes_by_lane"]["shm"].as_u64() > Some(1 << 20), "{report}");
    assert_eq!(report["data"], "random");
    assert!(report["cases"][5].is_null(), "the variants of tcp run only on request: {report}");
    assert!(shm["cold"]["after_silence"].as_f64() > Some(0.0), "{report}");
    assert!(std::fs::read_to_string(svg).unwrap().contains("1 MiB"));
}

#[test]
fn bench_runs_as_the_tasks_of_a_job() {
    let (report, json) =
        bench_as_job(&[Setup::default(), Setup::default()], "--sizes 8,1m --case tcp --case tcp-lane");
    report.assert_says("times as fast as tcp");
    assert!(json["cases"][1]["bytes_by_lane"]["tcp"].as_u64() > Some(1 << 20), "{json}");
    assert_eq!(json["site"]["environment"]["NCCL_SOCKET_IFNAME"], "lo");
}

#[test]
fn bench_runs_under_mpirun_and_fails_a_case_that_found_no_rdma() {
    if !(has_tool("libopenmpi-dev", "mpicc.openmpi --showme") & has_namespaces()) {
        return;
    }
    let (directory, program) = (TempDir::new().unwrap(), built("tree/bin/putlane"));
    let options = "--allow-run-as-root --oversubscribe -n 2";
    let arguments = format!(
        "{options} {} bench --sizes 8 --batches 1 --job {}",
        program.display(),
        directory.path().display()
    );
    let report = putlane_tests::capi::run(
        &Setup::default().own_network(),
        "/usr/bin/mpirun.openmpi".as_ref(),
        &arguments,
    );
    report.assert_says("latency, one way");
    report.assert_says("FAILED rdma: its data went on lane shm");
    assert_eq!((report.status.code(), directory.path().read_dir().unwrap().count()), (Some(1), 0));
}

#[test]
fn bench_says_that_a_job_needs_a_launcher() {
    putlane(Setup::default(), &["bench", "--job"]).assert_says("needs two tasks or more of mpirun or srun");
}

#[test]
fn bench_measures_idle_connections_on_a_lane_that_sends_early() {
    if has_descriptors() {
        let arguments = ["bench", "--idle", "--sizes", "8", "--batches", "1", "--case", "tcp-lane"];
        succeeds(Setup::default(), &arguments).assert_says("KiB for each end of a connection");
    }
}

#[test]
fn bench_fails_a_case_whose_data_took_another_lane() {
    let Some(setup) = ucx(Ucx::CondaForge) else { return };
    let report = putlane(setup, &["bench", "--sizes", "8", "--case", "ucx PUTLANE_LANES=shm"]);
    report.assert_says("FAILED ucx PUTLANE_LANES=shm: its data went on lane shm");
    assert_eq!(report.status.code(), Some(1));
}

#[test]
fn a_bench_without_figures_leaves_its_files_as_they_were() {
    let scratch = TempDir::new().unwrap();
    let [kept, absent] =
        ["kept", "absent"].map(|name| scratch.path().join(name).to_str().unwrap().to_owned());
    std::fs::write(&kept, "earlier figures").unwrap();
    // The first never starts, and the second's only case fails.
    for failing in [["--connect", "/nowhere/bench"], ["--case", "shm PUTLANE_STAGING=3"]] {
        for [json, svg] in [[&kept, &absent], [&absent, &kept]] {
            let arguments = [&["bench", "--json", json, "--svg", svg], &failing[..]].concat();
            assert_eq!(putlane(Setup::default(), &arguments).status.code(), Some(1));
            assert_eq!(std::fs::read_to_string(&kept).unwrap(), "earlier figures");
            assert!(!std::fs::exists(&absent).unwrap());
        }
    }
}

#[test]
fn bench_names_what_is_wrong() {
    for (arguments, complaint) in [
        (
            &["--case", "cuda"][..],
            r#"there is no case "cuda"; this benchmark has tcp, tcp-4, shm, tcp-lane, ucx, tcp-lane-uncompressed, tcp-lane-encrypted"#,
        ),
        (&["--sizes", "3"], "a size is a multiple of 4 bytes"),
        (&["--nccl", "--nccl-library", "/nowhere/libnccl.so.2"], "opening /nowhere/libnccl.so.2"),
        (&["--nccl", "--nccl-library", "a", "b", "--svg", "c"], "--svg plots one library"),
        (
            &["--steps", "--case", "shm"],
            "this benchmark has socket, socket-tuned, nccl-shm, plugin, gpu-plugin, default, host, gpu-buffers, gpu",
        ),
        (&["--steps", "--case", "default 4"], r#""4" is not NAME=VALUE"#),
        (&["--steps", "--workloads", "ddp,lora"], "ddp, fsdp2, ddp-bf16, fsdp2-bf16, all-to-all"),
        (&["--steps", "--data", "random"], "cannot be used with"),
        (&["--link", "1G,10"], "a rate is in bits a second"),
        (&["--link", "10GB/s"], "a rate is in bits a second"),
        (&["--link", "1G", "--connect", "/nowhere/bench"], "cannot be used with"),
        (&["--link", "1G", "--steps", "--ranks", "9"], "--link joins at most 8 ranks"),
        (&["--link", "1G,10G", "--svg", "a"], "--svg plots one rate"),
        (&["--cores", "60000", "--case", "tcp"], "cores are too few for 60000 a rank"),
        (&["--json", "/nowhere/a.json"], "writing /nowhere/a.json"),
        (&["--case", "shm PUTLANE_STAGING=3"], "PUTLANE_STAGING takes a power of two"),
    ] {
        let report = putlane(Setup::default(), &[&["bench"], arguments].concat());
        report.assert_says(complaint);
        assert!(!report.status.success());
    }
}

/// What the connecting side prints.
fn bench_between(listening: &Setup, connecting: &Setup, address: &str) -> Report {
    let scratch = TempDir::new().unwrap();
    let side = |setup: &Setup, arguments: &[&str]| {
        let mut command = setup.command(&built("tree/bin/putlane"), &scratch);
        command.current_dir(scratch.path()).arg("bench").args(arguments);
        command
    };
    let connect = side(connecting, &["--connect", address, "--sizes", "8,1M", "--batches", "1"]);
    let mut reports = run_together(vec![connect, side(listening, &["--listen", address])], &scratch);
    assert_success(&reports);
    reports.remove(0)
}

#[test]
fn bench_between_containers_that_share_only_a_directory() {
    if !has_namespaces() {
        return;
    }
    let alone =
        Setup::default().wrapped(&["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]);
    bench_between(&alone, &alone, "./bench").assert_says("on lane shm, since the destination is host memory");
}

#[test]
fn bench_between_hosts_says_why_it_took_tcp() {
    let elsewhere = TempDir::new().unwrap();
    let address = format!("127.0.0.1:{}", putlane_tests::free_port());
    let report =
        bench_between(&Setup::default().set("PUTLANE_DIR", elsewhere.path()), &Setup::default(), &address);
    report.assert_says("through tcp: no socket of the peer in PUTLANE_DIR=");
    report.assert_says("times as fast as tcp");
    report.assert_says("batches of float-like gradients");
    assert!(!report.text.contains("tcp-4"), "only --sockets adds that case");
}

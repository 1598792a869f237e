//! The `putlane` command.

mod finding_the_plugin;
mod stepping_aside;

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use putlane_tests::command::{bench_as_job, putlane, set_by_run, succeeds};
use putlane_tests::hosts::Ucx;
use putlane_tests::lanes::ucx;
use putlane_tests::needs::{conda_host, has_descriptors, has_namespaces, has_tool};
use putlane_tests::paths::built;
use putlane_tests::process::{Report, Setup, assert_success, run_together};
use tempfile::TempDir;

#[test]
fn bench_compares_with_tcp_and_writes_its_files() {
    let scratch = TempDir::new().unwrap();
    let [json, svg] = ["a.json", "a.svg"].map(|name| scratch.path().join(name).to_str().unwrap().to_owned());
    let arguments =
        ["bench", "--sizes", "1m,8", "--batches", "1", "--cold", "4k", "--json", &json, "--svg", &svg];
    succeeds(Setup::default(), &arguments).assert_says("times as fast as tcp");
    let report: serde_json::Value = serde_json::from_slice(&std::fs::read(json).unwrap()).unwrap();
    let shm = &report["cases"][2];
    assert_eq!((shm["name"].as_str(), shm["figures"][3]["bytes"].as_u64()), (Some("shm"), Some(1 << 20)));
    assert!(shm["bytes_by_lane"]["shm"].as_u64() > Some(1 << 20), "{report}");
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
    putlane(Setup::default(), &["bench", "--job"])
        .assert_says("--job needs two tasks or more of mpirun or srun");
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
            r#"there is no case "cuda"; this benchmark has tcp, tcp-4, shm, tcp-lane, ucx"#,
        ),
        (&["--sizes", "3"], "a size is a multiple of 4 bytes"),
        (&["--nccl", "--nccl-library", "/nowhere/libnccl.so.2"], "opening /nowhere/libnccl.so.2"),
        (&["--nccl", "--nccl-library", "a", "b", "--svg", "c"], "--svg plots one library"),
        (
            &["--steps", "--case", "shm"],
            "this benchmark has socket, socket-tuned, default, host, gpu-buffers, gpu",
        ),
        (&["--json", "/nowhere/a.json"], "writing /nowhere/a.json"),
        (&["--case", "shm PUTLANE_STAGING=3"], "PUTLANE_STAGING takes a power of two"),
    ] {
        let report = putlane(Setup::default(), &[&["bench"], arguments].concat());
        report.assert_says(complaint);
        assert!(!report.status.success());
    }
}

#[test]
fn run_keeps_what_the_user_set() {
    let setup = Setup::default().set("NCCL_BUFFSIZE", "123").set("LD_LIBRARY_PATH", "/it's mine");
    let script = "echo $NCCL_NET $NCCL_NET_GDR_LEVEL $NCCL_BUFFSIZE $LD_LIBRARY_PATH";
    let expected = format!("putlane SYS 123 {}:/it's mine\n", built("tree/lib/putlane").display());
    let report = succeeds(setup.clone(), &["run", "--gpu", "--", "sh", "-c", script]);
    report.assert_says(&expected);
    let printed =
        format!("eval \"$('{}' run --gpu --print)\"; {script}", built("tree/bin/putlane").display());
    succeeds(setup, &["run", "sh", "-c", &printed]).assert_says(&expected);
}

#[test]
fn run_sets_nothing_by_default_that_would_change_a_job_on_nvlink() {
    let (variables, said) = set_by_run(Setup::default(), &[]);
    let expected = "LD_LIBRARY_PATH NCCL_LL128_C2C NCCL_NET NCCL_NET_PLUGIN NCCL_NET_PLUGIN_REF_COUNT \
         NCCL_SYM_GIN_KERNELS_ENABLE";
    assert_eq!(variables.keys().collect::<Vec<_>>(), expected.split(' ').collect::<Vec<_>>());
    assert_eq!(said, "");
}

#[test]
fn run_makes_nccl_take_gpu_buffers_only_on_request() {
    for (name, value, options, buffers, level) in [
        ("NCCL_NET_GDR_LEVEL", "SYS", &[][..], None, None),
        ("PUTLANE_BUFFERS", "auto", &[], None, None),
        ("PUTLANE_BUFFERS", "host", &[], None, None),
        ("PUTLANE_BUFFERS", " GPU", &[], None, Some("SYS")),
        ("PUTLANE_BUFFERS", "gpu", &["--host"], Some("host"), None),
        ("PUTLANE_BUFFERS", "auto", &["--gpu"], Some("gpu"), Some("SYS")),
    ] {
        let (variables, _) = set_by_run(Setup::default().set(name, value), options);
        let set =
            ["PUTLANE_BUFFERS", "NCCL_NET_GDR_LEVEL"].map(|name| variables.get(name).map(String::as_str));
        assert_eq!(set, [buffers, level], "{name}={value} {options:?}");
    }
}

/// One setting, in the environment and in a file that Windows has saved.
fn both_ways(name: &str, value: &str, scratch: &TempDir) -> [Setup; 2] {
    let file = scratch.path().join("nccl.conf");
    std::fs::write(&file, format!("#{name}=0\r\n{name}_X=0\r\n{name}={value}\r\n{name}=0\r\n")).unwrap();
    [Setup::default().set(name, value), Setup::default().set("NCCL_CONF_FILE", file)]
}

#[test]
fn the_gpu_preset_keeps_within_the_users_limits_on_channels() {
    let scratch = TempDir::new().unwrap();
    for (name, value, least, for_each_peer) in [
        ("NCCL_MAX_NCHANNELS", "2", Some("2"), "2"),
        ("NCCL_MAX_CTAS", "15", Some("15"), "15"),
        ("NCCL_MAX_NRINGS", "17", Some("16"), "16"),
        ("NCCL_MIN_NCHANNELS", "4", None, "16"),
        ("NCCL_MIN_CTAS", "4", None, "16"),
    ] {
        for setup in both_ways(name, value, &scratch) {
            let (variables, _) = set_by_run(setup, &["--gpu"]);
            assert_eq!(variables.get("NCCL_MIN_NCHANNELS").map(String::as_str), least, "{name}");
            assert_eq!(variables["NCCL_NCHANNELS_PER_NET_PEER"], for_each_peer, "{name}");
        }
    }
}

#[test]
fn another_network_makes_run_step_aside_and_doctor_fail() {
    let scratch = TempDir::new().unwrap();
    for (name, value) in [("NCCL_NET", "IB"), ("NCCL_NET_PLUGIN", "ofi"), ("NCCL_NET_PLUGIN", "none")] {
        for setup in both_ways(name, value, &scratch) {
            let (variables, said) = set_by_run(setup.clone(), &["--gpu"]);
            assert!(
                variables.is_empty() && said.contains(&format!("{name}={value} is set")),
                "{variables:?} {said}"
            );
            let (code, finding) = doctor(setup.set("PATH", "").set("PUTLANE_LANES", "shm"));
            assert_eq!(
                (code, finding("plugin")),
                (Some(1), format!("failed: {name}={value} keeps NCCL from using the plugin"))
            );
        }
    }
}

#[test]
fn doctor_fails_when_the_named_plugin_is_not_there() {
    for name in ["/nowhere/libnccl-net-putlane.so", "putlane2"] {
        let (code, finding) =
            doctor(Setup::default().set("PATH", "").set("PUTLANE_LANES", "shm").set("NCCL_NET_PLUGIN", name));
        assert!(code == Some(1) && finding("plugin").contains(name), "{}", finding("plugin"));
    }
}

#[test]
fn run_preloads_the_shims_before_what_is_there() {
    let [ucc, ompi] = ["ucc", "ompi"].map(|shim| built(&format!("tree/lib/libputlane-{shim}.so")));
    let script = "echo $LD_PRELOAD; grep -o 'libputlane-.*' /proc/$$/maps | sort -u";
    let arguments = ["run", "--ucc", "--ompi", "--", "sh", "-c", script];
    let expected =
        format!("{}:{}:libm.so.6\nlibputlane-ompi.so\nlibputlane-ucc.so\n", ucc.display(), ompi.display());
    assert_eq!(succeeds(Setup::default().set("LD_PRELOAD", "libm.so.6"), &arguments).text, expected);
}

#[test]
fn a_misspelt_setting_gets_the_nearest_name() {
    let said = |variables: &[(&str, &str)]| {
        let setup = variables.iter().fold(Setup::default(), |setup, (name, value)| setup.set(name, value));
        succeeds(setup, &["run", "true"]).text
    };
    let expected = "putlane: PUTLANE_STAT is not a setting; did you mean PUTLANE_STATS?\n";
    assert_eq!(said(&[("PUTLANE_STAT", "1")]), expected);
    for name in ["PUTLANE_PORT", "PUTLANE_PORTS", "PUTLANE_TCP_PORTS"] {
        assert!(said(&[(name, "50000-50099")]).contains("is not a setting"), "{name}");
    }
    let of_kubernetes = [
        ("PUTLANE_SERVICE_HOST", "a"),
        ("PUTLANE_SERVICE_PORT_HTTP", "80"),
        ("PUTLANE_PORT", "tcp://a:80"),
        ("PUTLANE_WORKERS_PORT_80_TCP_PORT", "80"),
    ];
    assert_eq!(said(&of_kubernetes), "");
}

/// The exit code, and the state and detail of each subject.
fn doctor(setup: Setup) -> (Option<i32>, impl Fn(&str) -> String) {
    let Report { status, text } = putlane(setup, &["doctor", "--json"]);
    let report: serde_json::Value = serde_json::from_str(&text[text.find("{\n").expect(&text)..]).unwrap();
    let finding = move |subject: &str| {
        let finding =
            report["findings"].as_array().unwrap().iter().find(|it| it["subject"] == subject).unwrap();
        assert_eq!(finding["state"] == "ok", finding["fix"].is_null());
        format!("{}: {}", finding["state"].as_str().unwrap(), finding["detail"].as_str().unwrap())
    };
    (status.code(), finding)
}

#[test]
fn doctor_finds_the_hosts_and_tries_every_lane() {
    let [Some(ucc), Some(mpi)] = ["ucc-1.8", "openmpi-4.1.6"].map(conda_host) else { return };
    let (code, finding) =
        doctor(Setup::default().fake_gpu().library_path(ucc.join("lib")).set("PATH", mpi.join("bin")));
    for (subject, words) in [
        ("UCX", "tcp/lo"),
        ("UCC", "ok: 1.8"),
        ("Open MPI", "ok: 4.1.6, built with CUDA"),
        ("GPU 0", "without MPS"),
        ("lane shm", "ok: moved"),
        ("lane ucx", "ok: moved"),
        ("lane tcp", "ok: moved"),
        ("lane cuda", "ok: moved"),
        ("lane cuda-staged", "ok: moved"),
    ] {
        assert!(finding(subject).contains(words), "{subject} is {}", finding(subject));
    }
    assert_eq!(code, Some(0));
}

#[test]
fn doctor_says_which_open_mpi_gets_its_buffers_staged() {
    if !has_tool("libopenmpi-dev", "mpicc.openmpi --showme") {
        return;
    }
    let open_mpi =
        |path: &Path| doctor(Setup::default().set("PATH", path).set("PUTLANE_LANES", "shm")).1("Open MPI");
    let debian = open_mpi("/usr/bin".as_ref());
    assert!(
        debian.starts_with("ok: ") && debian.contains("without CUDA; `putlane run --ompi` stages all"),
        "{debian}"
    );
    let folder = TempDir::new().unwrap();
    let program = folder.path().join("ompi_info");
    fs::write(&program, "#!/bin/sh\necho ompi:version:full:3.1.6\n").unwrap();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    assert!(open_mpi(folder.path()).starts_with("missing: 3.1.6, built without CUDA"));
}

#[test]
fn doctor_fails_when_no_lane_works_and_says_why() {
    let setup = Setup::default().set("PATH", "");
    let (code, finding) = doctor(setup.clone().set("PUTLANE_LANES", "shm").set("PUTLANE_DIR", "/nowhere"));
    assert!(
        finding("lane shm").starts_with("failed: ") && finding("lane shm").contains("PUTLANE_DIR=/nowhere")
    );
    assert_eq!((code, &finding("lane ucx")[..]), (Some(1), "missing: PUTLANE_LANES leaves it out"));
    let (code, finding) = doctor(setup.set("PUTLANE_STAGING", "3"));
    assert!(code == Some(1) && finding("settings").starts_with("failed: PUTLANE_STAGING takes"));
}

#[test]
fn doctor_objects_only_to_an_nccl_proto_that_leaves_nothing_but_ll128() {
    for (value, expected) in [("^LL", "ok: "), ("LL128", "failed: NCCL_PROTO")] {
        let (_, finding) =
            doctor(Setup::default().set("PATH", "").set("PUTLANE_LANES", "shm").set("NCCL_PROTO", value));
        assert!(finding("settings").starts_with(expected), "{}", finding("settings"));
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
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let report =
        bench_between(&Setup::default().set("PUTLANE_DIR", elsewhere.path()), &Setup::default(), &address);
    report.assert_says("through tcp: no socket of the peer in PUTLANE_DIR=");
    report.assert_says("times as fast as tcp");
    assert!(!report.text.contains("tcp-4"), "the first release's listener has no such case");
}

#[test]
fn run_ends_as_its_program_ends() {
    let status = |arguments: &[&str]| putlane(Setup::default(), &[&["run", "--"], arguments].concat()).status;
    assert_eq!(status(&["sh", "-c", "exit 7"]).code(), Some(7));
    assert_eq!(status(&["sh", "-c", "kill -TERM $$"]).signal(), Some(libc::SIGTERM));
    assert_eq!(status(&["no-such-program"]).code(), Some(127));
}

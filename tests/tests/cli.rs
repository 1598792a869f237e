//! The `putlane` command.

use std::os::unix::process::ExitStatusExt;

use putlane_tests::hosts::built;
use putlane_tests::process::{Report, Scratch, Setup, assert_success, run_together};

fn putlane(setup: Setup, arguments: &[&str]) -> Report {
    let scratch = Scratch::default();
    let mut command = setup.command(&built("tree/bin/putlane"), &scratch);
    command.args(arguments);
    run_together(vec![command], &scratch).remove(0)
}

fn succeeds(setup: Setup, arguments: &[&str]) -> Report {
    let reports = [putlane(setup, arguments)];
    assert_success(&reports);
    reports.into_iter().next().unwrap()
}

#[test]
fn bench_compares_with_tcp_and_writes_its_files() {
    let scratch = Scratch::default();
    let [json, svg] = ["a.json", "a.svg"].map(|name| scratch.0.join(name).to_str().unwrap().to_owned());
    let arguments = ["bench", "--sizes", "1m,8", "--batches", "1", "--json", &json, "--svg", &svg];
    succeeds(Setup::default(), &arguments).assert_says("times as fast as tcp");
    let report: serde_json::Value = serde_json::from_slice(&std::fs::read(json).unwrap()).unwrap();
    let shm = &report["cases"][1];
    assert_eq!((shm["name"].as_str(), shm["figures"][3]["bytes"].as_u64()), (Some("shm"), Some(1 << 20)));
    assert!(shm["bytes_by_lane"]["shm"].as_u64() > Some(1 << 20), "{report}");
    assert!(std::fs::read_to_string(svg).unwrap().contains("1 MiB"));
}

#[test]
fn bench_fails_a_case_whose_data_took_another_lane() {
    let report = putlane(Setup::default(), &["bench", "--sizes", "8", "--case", "ucx PUTLANE_LANES=shm"]);
    if !report.text.contains("skipped ucx") {
        report.assert_says("FAILED ucx PUTLANE_LANES=shm: its data went on lane shm");
        assert_eq!(report.status.code(), Some(1));
    }
}

#[test]
fn bench_names_what_is_wrong() {
    for (arguments, complaint) in [
        (&["--case", "cuda"][..], r#"there is no case "cuda"; this benchmark has tcp, shm, ucx"#),
        (&["--sizes", "3"], "a size is a multiple of 4 bytes"),
        (&["--nccl", "--nccl-library", "/nowhere/libnccl.so.2"], "opening /nowhere/libnccl.so.2"),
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
fn run_warns_of_the_wait_without_mps() {
    let setup = || Setup::default().set("CUDA_MPS_PIPE_DIRECTORY", "/nowhere");
    succeeds(setup(), &["run", "--gpu", "true"]).assert_says("no MPS daemon is running");
    assert_eq!(succeeds(setup(), &["run", "true"]).text, "");
    assert_eq!(succeeds(setup().set("PUTLANE_LANES", "cuda-staged"), &["run", "--gpu", "true"]).text, "");
}

#[test]
fn run_ends_as_its_program_ends() {
    let status = |arguments: &[&str]| putlane(Setup::default(), &[&["run", "--"], arguments].concat()).status;
    assert_eq!(status(&["sh", "-c", "exit 7"]).code(), Some(7));
    assert_eq!(status(&["sh", "-c", "kill -TERM $$"]).signal(), Some(libc::SIGTERM));
    assert_eq!(status(&["no-such-program"]).code(), Some(127));
}

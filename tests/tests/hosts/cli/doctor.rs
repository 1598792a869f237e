//! `putlane doctor`: what it finds, and when it fails.

use std::path::Path;

use putlane_tests::command::putlane;
use putlane_tests::needs::{conda_host, has_tool, may_unshare};
use putlane_tests::process::{Setup, write_program};
use tempfile::TempDir;

use super::doctor;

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
fn doctor_ends_with_what_will_be_faster_and_one_step() {
    let setup = Setup::default().set("PATH", "").set("PUTLANE_LANES", "shm");
    let two_gpus = setup.clone().fake_gpu().set("FAKE_CUDA_DEVICES", "01");
    for (setup, words) in [
        (
            two_gpus.clone().set("FAKE_CUDA_LINK", "refused"),
            "Faster here:\n  NCCL's collectives of up to 1 MiB",
        ),
        (
            two_gpus.set("FAKE_CUDA_LINK", "nvlink"),
            "Left alone:\n  NCCL among this machine's GPUs, which have peer",
        ),
        (setup.clone().set("CUDA_VISIBLE_DEVICES", ""), "Faster here:\n  nothing\n"),
        (setup.set("NCCL_NET", "IB"), "Next step:\n  see \"plugin\" above: unset it"),
    ] {
        putlane(setup, &["doctor"]).assert_says(words);
    }
}

#[test]
fn doctor_tells_a_container_of_any_engine_to_share_a_directory() {
    if may_unshare() {
        let container = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"];
        let setup = Setup::default().wrapped(&container).fake_gpu().set("PUTLANE_LANES", "shm");
        let advice = |setup| putlane(setup, &["doctor"]).text.contains("Next step:\n  if several containers");
        assert_eq!([advice(setup.clone().set("PUTLANE_DIR", "")), advice(setup)], [true, false]);
    }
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
    write_program(&folder.path().join("ompi_info"), "#!/bin/sh\necho ompi:version:full:3.1.6\n");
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

#[test]
fn doctor_fails_when_the_named_plugin_is_not_there() {
    for name in ["/nowhere/libnccl-net-putlane.so", "putlane2"] {
        let (code, finding) =
            doctor(Setup::default().set("PATH", "").set("PUTLANE_LANES", "shm").set("NCCL_NET_PLUGIN", name));
        assert!(code == Some(1) && finding("plugin").contains(name), "{}", finding("plugin"));
    }
}

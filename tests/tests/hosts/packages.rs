//! The installed libraries and the packages, as a whole.

use std::path::{Path, PathBuf};
use std::process::Command;

use putlane_tests::machines::Machines;
use putlane_tests::needs::{conda_host, has_namespaces, has_tool};
use putlane_tests::packages::{install_wheel, unpack_tarball};
use putlane_tests::paths::{built, root};
use putlane_tests::process::{Setup, assert_success, run_together};
use tempfile::TempDir;

/// Programs are linked against these. Add a line for a new symbol; a line is never removed.
#[test]
fn each_library_exports_exactly_the_listed_symbols() {
    let mut exported = Vec::new();
    for library in built("tree/lib").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if library.extension().is_some_and(|extension| extension == "so") {
            let symbols = Command::new("nm").args(["-Dj", "--defined-only"]).arg(&library).output().unwrap();
            let (name, symbols) =
                (library.file_name().unwrap().display(), String::from_utf8(symbols.stdout).unwrap());
            exported.extend(symbols.lines().map(|symbol| format!("{name} {symbol}")));
        }
    }
    exported.sort();
    let listed = std::fs::read_to_string(root().join("tests/exports.txt")).unwrap();
    assert_eq!(exported, listed.lines().collect::<Vec<_>>());
}

fn files(tree: &Path) -> Vec<String> {
    let found =
        Command::new("find").args(["bin", "lib", "libexec", "include"]).current_dir(tree).output().unwrap();
    let mut files: Vec<_> = String::from_utf8(found.stdout).unwrap().lines().map(Into::into).collect();
    files.sort();
    files
}

/// A script for a mount namespace of its own, which makes UCX and the CUDA driver empty files.
const HIDE_UCX_AND_CUDA: &str =
    "for file in $(/sbin/ldconfig -p | awk '/lib(ucp|cuda)\\.so/ { print $NF }'); do
    mount --bind /dev/null $file || exit; done";

/// In a mount namespace where UCX and the CUDA driver are empty files.
fn works_without_ucx_or_cuda(install: fn(&TempDir) -> PathBuf) {
    if !has_namespaces() {
        return;
    }
    let script = format!("{HIDE_UCX_AND_CUDA}; exec \"$@\"");
    let bare =
        Setup::default().wrapped(&["unshare", "--map-root-user", "--mount", "sh", "-c", &script, "sh"]);
    let (bare, scratch) = (bare.set("LD_LIBRARY_PATH", ""), TempDir::new().unwrap());
    let program = install(&scratch);
    assert_eq!(files(&scratch.path().join("putlane")), files(&built("tree")));
    for (arguments, words) in [
        (&["doctor"][..], ["ok       lane shm", "missing  lane ucx"]),
        (&["bench", "--sizes", "8,1M", "--batches", "1"], ["times as fast as tcp", "skipped ucx"]),
    ] {
        let mut command = bare.command(&program, &scratch);
        command.args(arguments).current_dir("/").env("PYTHONPATH", scratch.path());
        let reports = run_together(vec![command], &scratch);
        assert_success(&reports);
        words.into_iter().for_each(|words| reports[0].assert_says(words));
    }
}

#[test]
fn the_tarball_works_anywhere() {
    if has_tool("python3", "python3 -V") {
        works_without_ucx_or_cuda(unpack_tarball);
    }
}

#[test]
fn the_wheel_works_anywhere() {
    if has_tool("python3-pip", "python3 -m pip -V") {
        works_without_ucx_or_cuda(install_wheel);
    }
}

#[test]
fn the_wheel_can_be_enabled_from_python() {
    if has_tool("python3-pip", "python3 -m pip -V") {
        let scratch = TempDir::new().unwrap();
        install_wheel(&scratch);
        assert!(scratch.path().join("putlane/py.typed").exists());
        let mut command =
            Setup::default().set("PYTHONPATH", scratch.path()).command(Path::new("python3"), &scratch);
        command.arg(root().join("tests/clients/nccl/enable_without_gpu.py"));
        assert_success(&run_together(vec![command], &scratch));
    }
}

#[test]
fn the_wheel_runs_its_benchmark_between_two_machines_without_ucx() {
    let (true, Some(machines)) =
        (has_tool("python3-pip", "python3 -m pip -V"), Machines::new("direct eth0 10.1.0"))
    else {
        return;
    };
    let scratch = TempDir::new().unwrap();
    let program = install_wheel(&scratch);
    let side = |machine, arguments: &str| {
        let bare = machines.after(machine, HIDE_UCX_AND_CUDA).set("LD_LIBRARY_PATH", "");
        let mut command = bare.set("PYTHONPATH", scratch.path()).command(&program, &scratch);
        command.args(arguments.split(' '));
        command
    };
    let connect = side("b", "bench pair --connect 10.1.0.1:7000 --sockets 3 --sizes 8,1M --batches 1");
    let reports = run_together(vec![connect, side("a", "bench pair --listen 10.1.0.1:7000")], &scratch);
    assert_success(&reports);
    reports[0].assert_says("reaching 10.1.0.1:");
    reports[0].assert_says("on lane tcp");
    reports[0].assert_says("times as fast as tcp-3");
}

#[test]
fn all_four_libraries_work_in_one_process() {
    let (Some(host), true) = (conda_host("ucc-1.8"), has_namespaces()) else { return };
    let (setup, scratch) =
        (Setup::default().own_network().fake_gpu().library_path(host.join("lib")), TempDir::new().unwrap());
    for lane in ["shm", "tcp", "ucx"] {
        let mut command = setup.command(&host.join("bin/mpirun"), &scratch);
        command.args(
            "--allow-run-as-root --oversubscribe --bind-to none -n 2 --mca pml ob1 --mca btl self,sm"
                .split(' '),
        );
        // The fake driver is no GPU to UCX and UCC.
        command.envs([("PUTLANE_LANES", lane), ("UCX_MODULES", "^cuda"), ("UCC_TLS", "ucp,self")]);
        command.arg(built("ucc/1.8/together"));
        let reports = run_together(vec![command], &scratch);
        assert_success(&reports);
        let counts = [&format!(" lane={lane} "), "putlane: ompi mode="]
            .map(|words| reports[0].text.matches(words).count());
        // Both ranks send through UCC and through the window, and one through the plugin.
        assert!(counts == [5, 2] && !reports[0].text.contains(" blocks=0 "), "{}", reports[0].text);
    }
}

//! The recipes of docs/clusters.md, under the real launchers. Where there is no GPU, the ranks stand in for NCCL.

use std::path::Path;

use putlane_tests::command::succeeds;
use putlane_tests::machines::Machines;
use putlane_tests::nccl::without_mps;
use putlane_tests::needs::{expects_gpu, has_gpu};
use putlane_tests::packages::install_wheel;
use putlane_tests::paths::{built, root, search_path};
use putlane_tests::process::{Report, Setup, assert_success, run_together, write_program};
use tempfile::TempDir;

/// Runs a line of the shell with the wheel installed, and checks by `putlane report` that two ranks took this lane. Returns
/// what the line printed, and that report.
fn recipe(setup: Setup, line: &str, lane: &str) -> (Report, Report) {
    let scratch = TempDir::new().unwrap();
    let (folder, statistics) = (scratch.path(), scratch.path().join("statistics"));
    install_wheel(&scratch);
    for name in ["train.py", "stand_in.py"] {
        std::fs::copy(root().join("tests/clients/stacks").join(name), folder.join(name)).unwrap();
    }
    write_ssh(&folder.join("bin/ssh"));
    let path = format!("{}/bin:{}:{}", folder.display(), built("stacks/bin").display(), search_path());
    let setup = setup.set("PATH", path).set("PYTHONPATH", folder).set("HOME", folder).set("TMPDIR", folder);
    // Rust stays installed in the real home.
    let tool_home =
        |name, usual| std::env::var_os(name).map_or(std::env::home_dir().unwrap().join(usual), Into::into);
    let setup = setup.set("CARGO_HOME", tool_home("CARGO_HOME", ".cargo"));
    let setup = setup.set("RUSTUP_HOME", tool_home("RUSTUP_HOME", ".rustup"));
    let mut command = setup.set("PUTLANE_STATS_DIR", &statistics).command(Path::new("sh"), &scratch);
    command.args(["-ec", &format!("cd; {line}")]);
    let mut reports = run_together(vec![command], &scratch);
    assert_success(&reports);
    let summary = succeeds(Setup::default(), &["report", statistics.to_str().unwrap()]);
    for (rank, next) in [(0, 1), (1, 0)] {
        summary.assert_says(&format!("rank {rank} to rank {next} on {lane}: 4.00 MiB"));
    }
    (reports.remove(0), summary)
}

/// It enters the machine whose address it is given. As the real one does, it passes on none of our variables.
fn write_ssh(path: &Path) {
    // The driver may be found only there.
    let libraries = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    let script = "#!/bin/sh\nuntil [ \"${1#10.1.0.}\" != \"$1\" ]; do shift; done\n\
        machine=$(echo \"${1#10.1.0.}\" | tr 12 ab); shift\n\
        exec ip netns exec $machine unshare --uts env -i PATH=\"$PATH\" HOME=\"$HOME\" TMPDIR=\"$TMPDIR\" \
        GLOO_SOCKET_IFNAME=eth0 LD_LIBRARY_PATH='LIBRARIES' sh -c \"hostname $machine; $*\"\n";
    write_program(path, script.replace("LIBRARIES", &libraries));
}

fn on_one_machine(line: &str) -> Report {
    let (report, summary) =
        recipe(Setup::default().own_network().set("GLOO_SOCKET_IFNAME", "lo"), line, "shm");
    assert_eq!(summary.text.contains(" calls, of "), expects_gpu(), "our kernels:\n{}", summary.text);
    report
}

/// The ranks encrypt only if the launcher has passed that setting on.
fn on_two_machines(line: &str) {
    let Some(machines) = Machines::new("direct eth0 10.1.0") else { return };
    let setup = machines.on("a").set("PUTLANE_LANES", "tcp").set("PUTLANE_ENCRYPT", "on");
    let (report, _) = recipe(without_mps(setup).set("GLOO_SOCKET_IFNAME", "eth0"), line, "tcp");
    assert_eq!(report.text.matches("encrypted").count(), 2, "{}", report.text);
}

/// `make gpu-test` runs the example itself.
#[test]
#[ignore = "run `make stack-test`"]
fn the_first_commands_of_the_readme() {
    let readme = std::fs::read_to_string(root().join("README.md")).unwrap();
    let commands = readme.split_once("```sh\n").unwrap().1.split_once("```").unwrap().0;
    let (install, rest) = commands.split_once('\n').unwrap();
    // The wheel that `recipe` has installed is replaced, and the rest runs outside the checkout.
    let line = format!(
        "(cd '{}'; PIP_TARGET=$HOME PIP_UPGRADE=1 {install})
         mkdir examples; cp train.py examples/all_reduce.py; ln -s stats statistics; {rest}",
        root().display()
    );
    let report = on_one_machine(&line);
    for words in ["Next step:", " (rank 0) sends on lane shm", "Who sent to whom"] {
        report.assert_says(words);
    }
}

#[test]
#[ignore = "run `make stack-test`"]
fn accelerate() {
    on_one_machine("putlane run -- accelerate launch --multi_gpu --num_processes 2 train.py accelerate");
}

#[test]
#[ignore = "run `make stack-test`"]
fn ray() {
    on_one_machine("python train.py ray");
}

#[test]
#[ignore = "run `make stack-test`"]
fn vllm() {
    if has_gpu() {
        on_one_machine("putlane run -- torchrun --nproc-per-node 2 train.py vllm");
    }
}

#[test]
#[ignore = "run `make stack-test`"]
fn slurm() {
    let script = root().join("tests/scripts/with_slurm.sh");
    let cluster = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc", script.to_str().unwrap()];
    let setup = Setup::default().wrapped(&cluster).set("GLOO_SOCKET_IFNAME", "lo");
    let setup = setup.set("MASTER_ADDR", "127.0.0.1").set("MASTER_PORT", "29500");
    recipe(without_mps(setup), "srun --ntasks 2 putlane run -- python train.py slurm", "shm");
}

#[test]
#[ignore = "run `make stack-test`"]
fn deepspeed() {
    on_two_machines(
        "printf '10.1.0.%s slots=1\\n' 1 2 >hosts
         putlane run -- deepspeed --hostfile hosts train.py deepspeed",
    );
}

#[test]
#[ignore = "run `make stack-test`"]
fn mpirun() {
    on_two_machines(
        "putlane run -- mpirun.openmpi --allow-run-as-root --mca plm rsh -n 2 -H 10.1.0.1,10.1.0.2 \
         -x MASTER_ADDR=10.1.0.1 -x MASTER_PORT=29500 python train.py mpi",
    );
}

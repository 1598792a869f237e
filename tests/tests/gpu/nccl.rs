//! Real NCCL without MPS, where contexts take turns on the GPU and sizes have to be modest.

use putlane_tests::nccl::{assert_exact, on_lane, ranks_of, through_putlane_run};
use putlane_tests::nccl_checks;
use putlane_tests::needs::has_gpu;
use putlane_tests::packages::install_wheel;
use putlane_tests::paths::{built, root};
use putlane_tests::process::{Setup, assert_success, run_together};
use tempfile::TempDir;

const MIB: usize = 1 << 20;

nccl_checks! {
    cuda: on_lane("cuda"), "cuda", 2, MIB, ["graph", "collectives", "deadlocks"];
    cuda_with_one_hardware_queue: on_lane("cuda").set("CUDA_DEVICE_MAX_CONNECTIONS", "1"), "cuda", 2, MIB, ["deadlocks"];
    cuda_with_legacy_memory: on_lane("cuda").set("NCCL_CUMEM_ENABLE", "0"), "cuda", 2, MIB, ["deadlocks"];
    cuda_staged: on_lane("cuda-staged"), "cuda-staged", 2, MIB, ["collectives", "deadlocks"];
}

#[test]
fn a_killed_rank_is_reported_and_the_others_go_on() {
    if has_gpu() {
        let setup = through_putlane_run(on_lane("cuda"), &[]);
        let reports = ranks_of(&setup, 3, &built("gpu/nccl_check"), &[], &["1048576", "recovery"]);
        assert_exact(&reports[..2], "cuda");
        reports[..2].iter().for_each(|report| report.assert_says("lost peer"));
    }
}

/// Children of Python's multiprocessing end this way.
#[test]
fn a_rank_may_exit_straight_after_a_collective() {
    for lane in ["shm", "tcp"].repeat(3).into_iter().filter(|_| has_gpu()) {
        let setup = through_putlane_run(on_lane(lane), &[]);
        let reports =
            ranks_of(&setup, 2, &built("gpu/nccl_check"), &[], &["8", "all-reduce", "exit-at-once"]);
        assert_success(&reports);
        reports[0].assert_says("every word was right");
        reports[0].assert_says(&format!("sends on lane {lane}"));
    }
}

#[test]
fn the_wheel_carries_two_process_groups_under_torchrun() {
    if !has_gpu() {
        return;
    }
    // With `cudaMalloc` buffers, the wheel's helper has to be found too.
    let (setup, scratch) = (Setup::default().set("NCCL_CUMEM_ENABLE", "0"), TempDir::new().unwrap());
    let program = install_wheel(&scratch);
    for (options, lane) in [(&[][..], "shm"), (&["--gpu"], "cuda-staged")] {
        let mut command = setup.command(&program, &scratch);
        command.arg("run").args(options).args([
            "--",
            "torchrun",
            "--nproc-per-node",
            "2",
            "examples/all_reduce.py",
        ]);
        command.current_dir(root()).env("PYTHONPATH", scratch.path());
        let reports = run_together(vec![command], &scratch);
        assert_success(&reports);
        let counts = ["the sum is right", &format!(" lane={lane} ")]
            .map(|words| reports[0].text.matches(words).count());
        assert_eq!(counts, [4, 4], "two ranks in two groups:\n{}", reports[0].text);
    }
}

#[test]
fn python_enables_the_default() {
    if !has_gpu() {
        return;
    }
    let scratch = TempDir::new().unwrap();
    install_wheel(&scratch);
    let (setup, script) =
        (Setup::default().set("PYTHONPATH", scratch.path()), root().join("tests/clients/nccl/enable.py"));
    let reports = ranks_of(&setup, 2, "python3".as_ref(), &[&script], &[]);
    assert_exact(&reports, "shm");
    for report in reports {
        let counts = ["it was too late", " lane=shm "].map(|words| report.text.matches(words).count());
        assert_eq!(counts, [2, 2], "{}", report.text);
    }
}

//! Real NCCL under MPS, which `make gpu-test` starts for every module named `mps_*`.

use putlane_tests::command::bench_as_job;
use putlane_tests::nccl::{assert_exact, minor_release, on_lane, ranks_of, through_putlane_run};
use putlane_tests::nccl_checks;
use putlane_tests::needs::has_gpu;
use putlane_tests::paths::built;
use putlane_tests::process::Setup;

const MIB: usize = 1 << 20;

nccl_checks! {
    two_ranks_by_default: Setup::default(), "shm", 2, 16 * MIB, ["graph", "deadlocks"];
    two_ranks_on_shm: on_lane("shm"), "shm", 2, 256 * MIB, ["collectives"];
    two_ranks_on_tcp: on_lane("tcp"), "tcp", 2, 256 * MIB, ["collectives"];
    two_ranks_on_ucx: on_lane("ucx"), "ucx", 2, 256 * MIB, ["collectives"];
    two_ranks_on_cuda: on_lane("cuda"), "cuda", 2, 256 * MIB, ["graph", "collectives", "registered", "deadlocks"];
    two_ranks_on_cuda_staged: on_lane("cuda-staged"), "cuda-staged", 2, 256 * MIB, ["collectives", "registered", "deadlocks"];
    cuda_staged_with_one_hardware_queue:
        on_lane("cuda-staged").set("CUDA_DEVICE_MAX_CONNECTIONS", "1"), "cuda-staged", 2, MIB, ["deadlocks"];
    four_ranks_on_shm: on_lane("shm"), "shm", 4, 256 * MIB, ["collectives"];
    four_ranks_on_tcp: on_lane("tcp"), "tcp", 4, 256 * MIB, ["collectives"];
    four_ranks_on_ucx: on_lane("ucx"), "ucx", 4, 256 * MIB, ["collectives"];
    four_ranks_on_cuda: on_lane("cuda"), "cuda", 4, 256 * MIB, ["collectives"];
    four_ranks_on_cuda_staged: on_lane("cuda-staged"), "cuda-staged", 4, 256 * MIB, ["collectives"];
    tcp_with_gpu_pointers: on_lane("cuda").set("PUTLANE_DIR", "/proc"), "tcp", 2, 16 * MIB, ["collectives", "deadlocks"];
    ucx_with_gpu_pointers: on_lane("cuda").set("PUTLANE_LANES", "cuda,ucx").set("PUTLANE_DIR", "/proc"),
        "ucx", 2, 16 * MIB, ["collectives", "deadlocks"];
    cuda_with_one_hardware_queue_and_skipped_acknowledgements:
        on_lane("cuda").set("CUDA_DEVICE_MAX_CONNECTIONS", "1").set("NCCL_UCX_PUT_ACK_SKIP", "1"),
        "cuda", 2, 16 * MIB, ["collectives", "deadlocks"];
    cuda_with_legacy_memory: on_lane("cuda").set("NCCL_CUMEM_ENABLE", "0"), "cuda", 2, 16 * MIB, ["collectives", "deadlocks"];
}

#[test]
fn cuda_with_the_settings_of_putlane_run() {
    if has_gpu() {
        let setup = through_putlane_run(Setup::default(), &["--gpu"]);
        let arguments = ["268435456", "collectives", "deadlocks"];
        assert_exact(&ranks_of(&setup, 2, &built("gpu/nccl_check"), &[], &arguments), "cuda");
    }
}

fn all_reduce(setup: Setup, program: &str) -> Vec<putlane_tests::process::Report> {
    ranks_of(&setup.set("NCCL_NET", "putlane"), 2, &built(program), &[], &["4194304", "all-reduce"])
}

#[test]
fn linked_into_the_program() {
    if has_gpu() {
        assert_exact(
            &all_reduce(on_lane("shm").set("NCCL_NET_PLUGIN", "STATIC_PLUGIN"), "gpu/nccl_check_linked"),
            "shm",
        );
    }
}

/// The newest table that each release of NCCL looks for.
fn newest_table(report: &str) -> u32 {
    let minor = minor_release(report);
    6 + [19, 20, 24, 26, 28, 30].into_iter().filter(|&first| minor >= first).count() as u32
}

#[test]
fn every_table_that_this_nccl_accepts() {
    if !has_gpu() {
        return;
    }
    let with_table = |version: u32| {
        let folder = built(&format!("tables/v{version}"));
        let reports = all_reduce(
            on_lane("cuda").set("NCCL_NET_PLUGIN", "putlane").library_path(folder),
            "gpu/nccl_check",
        );
        assert_exact(&reports, "cuda");
        newest_table(&reports[0].text)
    };
    let newest = with_table(6);
    std::thread::scope(|scope| (7..=newest).for_each(|version| _ = scope.spawn(move || with_table(version))));
}

/// There is no adapter here, so the cases are those on TCP.
#[test]
fn bench_runs_nccl_as_the_tasks_of_a_job() {
    if has_gpu() {
        let tasks = ["a", "b", "c"].map(|machine| Setup::default().set("NCCL_HOSTID", machine));
        let (report, json) = bench_as_job(&tasks, "--nccl --sizes 8,1m --case socket --case tcp");
        report.assert_says("times as fast as socket");
        assert!(
            json["ranks"] == 3 && json["cases"][1]["bytes_by_lane"]["tcp"].as_u64() > Some(1 << 20),
            "{json}"
        );
    }
}

//! Real NCCL without MPS, where contexts take turns on the GPU and sizes have to be modest.

use putlane_tests::hosts::{built, has_gpu};
use putlane_tests::nccl::{assert_exact, on_lane, ranks_of, through_putlane_run};
use putlane_tests::nccl_checks;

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

//! The UCC shim on a real GPU, which all ranks share.

use putlane_tests::needs::has_gpu;
use putlane_tests::ucc::{Job, Load, NEWEST, digests};

fn on_gpu(test: impl FnOnce(Job)) {
    if has_gpu()
        && let Some(job) = Job::on(NEWEST)
    {
        test(job.with(["gpu"; 2]).with_default_hooks());
    }
}

#[test]
fn ucc_results_are_exact_and_agree_with_stock() {
    on_gpu(|job| {
        let scenarios = "sizes persistent callbacks in_flight late_poster";
        let stock = Job { ranks: 2, load: Load::Stock, ..job.clone() }.run(scenarios);
        let linked = Job { ranks: 2, load: Load::Linked, ..job.clone() }.run(scenarios);
        assert_eq!(digests(&linked), digests(&stock));
        linked.assert_lanes(&["cuda"]);
        Job { ranks: 4, ..job }.run("sizes persistent").assert_lanes(&["cuda"]);
    });
}

#[test]
fn ucc_triggered_collectives_keep_their_place_in_a_stream() {
    on_gpu(|job| {
        job.run("triggered_on_a_gpu").assert_lanes(&["cuda"]);
        for lane in ["cuda-staged", "tcp"] {
            job.set("PUTLANE_LANES", lane).run("triggered_on_a_gpu").assert_lanes(&[lane]);
        }
    });
}

#[test]
fn ucc_takes_every_kind_of_gpu_memory() {
    on_gpu(|job| {
        let job = Job { ranks: 2, ..job };
        job.with(["gpu-vmm"; 2]).run("sizes gpu_memory_returns").assert_lanes(&["cuda"]);
        job.with(["gpu-managed"; 2]).run("sizes").assert_lanes(&["cuda-staged"]);
        job.with(["malloc", "gpu"]).run("sizes");
    });
}

#[test]
fn ucc_stages_gpu_buffers_where_it_must() {
    on_gpu(|job| {
        for lane in ["cuda-staged", "tcp", "ucx"] {
            Job { ranks: 2, ..job.set("PUTLANE_LANES", lane) }.run("sizes").assert_lanes(&[lane]);
        }
    });
}

#[test]
fn ucc_unmap_closes_the_import_and_ends_the_puts() {
    on_gpu(|job| {
        _ = Job { ranks: 2, ..job }.run("gpu_memory_returns unmapped_by_owner unmapped_in_flight timeout")
    });
}

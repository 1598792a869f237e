//! The UCC shim between ranks that reach each other through an adapter.

use putlane_tests::rdma::{GpuAccess, accounted_for, on_adapter, with_gpu};
use putlane_tests::ucc::Way::{GpuDirect, Rdma};
use putlane_tests::ucc::{Job, NEWEST, RESULTS, survivors_name_it};

#[test]
fn results_are_right_on_rdma() {
    let places = [on_adapter(), with_gpu(GpuAccess::PeerMemory), with_gpu(GpuAccess::None)];
    let ([Some(adapter), Some(gpudirect), Some(staged)], Some(job)) = (places, Job::on(NEWEST)) else {
        return;
    };
    // libucc crashes when its own UCX has an adapter that refuses a GPU buffer, so that one stays on TCP.
    let staged = staged.set("UCX_TLS", "tcp,self").set("UCX_NET_DEVICES", "lo");
    let staged = staged.set("NCCL_UCX_TLS", "rc").set("NCCL_UCX_NET_DEVICES", "all");
    let on_gpu = job.with(["gpu"; 2]);
    for (job, is_staged) in
        [(job.within(&adapter), false), (on_gpu.within(&gpudirect), false), (on_gpu.within(&staged), true)]
    {
        // Some of the collectives go to libucc, which takes no GPU memory here.
        let scenarios = if job.memory[0] == "gpu" { "sizes persistent late_poster" } else { RESULTS };
        let report = accounted_for(|| job.run(scenarios));
        report.assert_lanes(&["ucx"]);
        assert_eq!(report.text.contains("GPU buffers are staged"), is_staged, "{}", report.text);
    }
}

#[test]
fn a_rank_dies_or_stops_on_rdma() {
    for (way, job) in [Rdma, GpuDirect].into_iter().map_while(|way| Some((way, way.job()?))) {
        survivors_name_it(way, &job, "dies_idle");
        survivors_name_it(way, &job, "dies_in_a_put");
        job.set("PUTLANE_LINK_TIMEOUT", "2s").run("stops abort_while_stopped").assert_lanes(&["ucx"]);
    }
}

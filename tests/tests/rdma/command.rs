//! The `putlane` command beside an adapter.

use putlane_tests::command::{bench_as_job, putlane};
use putlane_tests::rdma::{GpuAccess, on_adapter, with_gpu};

#[test]
fn bench_writes_the_figures_and_the_adapters_of_a_job() {
    let Some(setup) = on_adapter() else { return };
    let (_, json) = bench_as_job(&[setup.clone(), setup], "--sizes 256k");
    assert!(json["cases"][1]["bytes_by_lane"]["ucx"].as_u64() > Some(1 << 20), "{json}");
    assert_eq!(json["site"]["adapters"][0]["name"], "rxe0:1");
}

#[test]
fn doctor_tries_gpudirect() {
    for (access, words) in [
        (GpuAccess::PeerMemory, "rxe0:1 takes GPU memory by the peer-memory module"),
        (GpuAccess::DmaBuf, "rxe0:1 takes GPU memory by DMA-BUF"),
        (GpuAccess::None, "nvidia_peermem is not loaded, and DMA-BUF needs a UCX that is built with CUDA"),
    ] {
        let Some(setup) = with_gpu(access) else { return };
        putlane(setup.set("PUTLANE_LANES", "shm"), &["doctor"]).assert_says(words);
    }
}

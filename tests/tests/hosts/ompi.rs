//! The Open MPI shim inside real builds of Open MPI, on the fake driver, whose device pages the CPU cannot read.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use libloading::Library;
use putlane_platform::cuda::driver;
use putlane_tests::ompi::*;
use putlane_tests::on_each_host;
use putlane_tests::paths::built;
use putlane_tests::process::{Report, Setup, isolated};

fn stock(host: &'static str) -> Option<Job> {
    Job::stock(host).map(Job::fake_gpu)
}

on_each_host! {
    stock_crashes_and_the_shim_passes: v4_1_6 v5_0 + v4_1_1;
    beside_smcuda_and_tcp: v4_1_6 v5_0 + v4_1_1;
    every_kind_of_memory_works: v4_1_6 v5_0;
    each_kind_of_datatype_moves_in_bulk: v4_1_6 v5_0;
    random_datatypes_over_ucx: v4_1_6 v5_0 + v4_1_1;
    random_datatypes_over_ob1: v4_1_6 v5_0;
    reductions_that_open_mpi_copies_wrongly_are_right: v4_1_6 v5_0 + v4_1_1;
    host_programs_may_pass_null: v4_1_6 v5_0;
    threads_need_no_context: v4_1_6 v5_0;
    a_reset_context_is_noticed: v4_1_6;
    host_programs_leave_cuda_untouched: v4_1_6 v5_0;
    most_host_buffers_cost_no_driver_call: v4_1_6 v5_0;
    mpi4py_is_cured: v4_1_6 v5_0;
    off_means_stock: v4_1_6 v5_0;
    disabled_means_stock: debian v4_1_6 v5_0;
    without_a_gpu_it_does_nothing: v4_1_6 v5_0;
    a_refusing_driver_costs_only_time: v5_0;
}

/// What the shim printed.
fn said(report: &Report) -> Vec<&str> {
    report.text.lines().filter_map(|line| line.strip_prefix("putlane: ")).collect()
}

#[track_caller]
fn assert_says_once(report: &Report, words: &str) {
    assert_eq!(said(report).iter().filter(|line| line.contains(words)).count(), 1, "{}", report.text);
}

fn stock_crashes_and_the_shim_passes(stock: Job) {
    gpu_buffers_work(stock, "");
}

fn beside_smcuda_and_tcp(stock: Job) {
    // The fake driver has no IPC events.
    smcuda_and_tcp_still_work(stock.mca("btl_smcuda_use_cuda_ipc", "0"), "vector allreduce self_alltoall");
}

fn host_programs_leave_cuda_untouched(stock: Job) {
    host_programs_get_no_context(stock).assert_says("CUDA is untouched");
}

fn most_host_buffers_cost_no_driver_call(stock: Job) {
    stock.preloaded().passes("few_queries");
}

fn off_means_stock(stock: Job) {
    let off = stock.preloaded().set("PUTLANE_OMPI", " OFF");
    off.crashes("vector");
    let report = off.mca("opal_cuda_support", "1").mca("btl", "self,tcp").passes("vector allreduce");
    assert_eq!(said(&report), [""; 0]);
}

fn disabled_means_stock(stock: Job) {
    let disabled = stock.set("PUTLANE_DISABLE", "1");
    disabled.clone().preloaded().crashes("vector");
    // A bad value and a misspelt name would each be reported, and so would a wrong link order.
    let misset = disabled.clone().set("PUTLANE_STAGING", "lots").set("PUTLANE_STAGNIG", "4M").preloaded();
    let late = (misset.host == V4_1_6).then(|| disabled.client("linked-late"));
    for job in late.into_iter().chain([misset]) {
        assert_eq!(said(&job.passes("host vector allreduce")), [""; 0]);
    }
}

fn without_a_gpu_it_does_nothing(stock: Job) {
    let no_driver =
        matches!(driver::load_uninitialised(), Ok(None)).then(|| Job::stock(stock.host)).flatten();
    for job in no_driver.into_iter().chain([stock.set("FAKE_CUDA_REFUSE", "cuDeviceGetCount")]) {
        assert_eq!(said(&job.preloaded().passes("host vector allreduce")), [""; 0]);
    }
}

fn a_refusing_driver_costs_only_time(stock: Job) {
    let refusing = |function| stock.clone().set("FAKE_CUDA_REFUSE", function);
    let report = same_bytes_as_stock(refusing("cuModuleLoadData"));
    report.assert_says("irregular GPU data takes one copy for each run: cuModuleLoadData failed");
    assert_eq!(counted(&report, "kernels"), 0);
    same_bytes_as_stock(refusing("cuLaunchKernel")).assert_says("block by block: cuLaunchKernel failed");
    let report = refusing("cuMemcpy2DAsync_v2").preloaded().passes("vector");
    assert_eq!(counted(&report, "bulk_copies"), VECTOR_BLOCKS);
    let report = refusing("cuMemHostAlloc").preloaded().passes("vector");
    assert_eq!(report.text.matches("block by block: cuMemHostAlloc failed").count(), 2, "once a rank");
}

/// A build with CUDA under the shim, which takes it for another release.
fn passing_for(release: &str) -> Option<Job> {
    let preload = std::env::join_paths([shim_path(), built("doubles/unknown_openmpi.so")]).unwrap();
    Some(stock(V4_1_6)?.ob1("self,vader").set("LD_PRELOAD", preload).set("TEST_OPENMPI_RELEASE", release))
}

#[test]
fn a_release_that_cannot_be_staged_is_left_as_it_is() {
    for release in ["3.1.6", "6.0.0"] {
        let Some(job) = passing_for(release) else { return };
        job.crashes("allreduce");
        assert_says_once(&job.passes("host vector"), &format!("cannot help Open MPI v{release}"));
    }
}

#[test]
fn a_release_with_unknown_internals_is_cured_and_copies_block_by_block() {
    let Some(job) = passing_for("4.2.0") else { return };
    let report = job.passes("vector allreduce alltoall self_alltoall");
    assert_says_once(&report, "strided GPU data is left to Open MPI v4.2.0");
    assert_eq!(counted(&report, "blocks"), 0);
    assert!(counted(&report, "single_copies") > VECTOR_BLOCKS);
}

#[test]
fn a_bad_setting_and_a_wrong_link_order_are_named_once() {
    let Some(job) = stock(V4_1_6) else { return };
    let report = job.clone().preloaded().set("PUTLANE_OMPI", "maybe").passes("host vector");
    assert_says_once(&report, "PUTLANE_OMPI takes on or off, not \"maybe\"");
    assert_says_once(&job.client("linked-late").passes("host vector"), "it was loaded after libmpi");
}

#[test]
#[ignore = "run `make test-all`"]
fn users_are_counted_and_the_pml_outlives_them() {
    let Some(job) = stock(V4_1_1) else { return };
    let job = job.preloaded().mca("opal_cuda_support", "1").mca("mpi_common_cuda_verbose", "20");
    let report = job.passes("extra_users vector async_copy extra_users vector");
    report.assert_says("the copy was still to be made");
    assert_eq!(counted(&report, "blocks"), 2 * VECTOR_BLOCKS);
    // Open MPI's own log shows that each round reached its stage one and its teardown once, on each rank.
    let lines = ["stage_one_init_ref_count is now", "fini, never completed", "cleaning up all done"];
    assert_eq!(lines.map(|line| report.text.matches(line).count()), [4, 2, 2], "{}", report.text);
}

#[test]
fn in_a_process_without_mpi_it_does_nothing_and_refuses_calls() {
    type Pack = unsafe extern "C" fn(*mut c_void, *mut c_void, *mut u32, *mut usize) -> c_int;
    // SAFETY: the types are those in putlane/ompi.h, and with no Open MPI no pointer is followed.
    let report = isolated(&Setup::default().fake_gpu(), || unsafe {
        let shim = Library::new(shim_path()).unwrap();
        let stage_one =
            shim.get::<unsafe extern "C" fn() -> c_int>("mca_common_cuda_stage_one_init").unwrap();
        let select = shim.get::<unsafe extern "C" fn(bool, bool) -> c_int>("mca_pml_base_select").unwrap();
        let pack = shim.get::<Pack>("opal_convertor_pack").unwrap();
        assert_eq!(stage_one(), 1);
        shim.get::<unsafe extern "C" fn()>("mca_common_cuda_fini").unwrap()();
        assert_eq!([select(false, false), pack(null_mut(), null_mut(), null_mut(), null_mut())], [-1; 2]);
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda"));
    });
    assert_says_once(&report, "mca_pml_base_select: no Open MPI in this process");
    assert_says_once(&report, "opal_convertor_pack: an argument is NULL");
    assert_eq!(said(&report).len(), 2);
}

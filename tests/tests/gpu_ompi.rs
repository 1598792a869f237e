//! The Open MPI shim inside real builds of Open MPI, on a real GPU and a CUDA-aware UCX.

use putlane_tests::needs::has_gpu;
use putlane_tests::ompi::*;
use putlane_tests::on_hosts;

fn stock(host: &'static str) -> Option<Job> {
    // UCX keeps its cache of memory types with hooks that need the CUDA runtime, which may not be installed.
    has_gpu().then(|| Job::stock(host))?.map(|job| job.set("UCX_MEMTYPE_CACHE", "n"))
}

on_hosts! {
    stock_crashes_and_the_shim_cures: v4_1_1 = V4_1_1, v4_1_6 = V4_1_6, v5_0 = V5_0;
    beside_smcuda_and_tcp: v4_1_1 = V4_1_1, v4_1_6 = V4_1_6, v5_0 = V5_0;
    every_kind_of_memory_works: v4_1_6 = V4_1_6, v5_0 = V5_0;
    each_kind_of_datatype_moves_in_bulk: v4_1_6 = V4_1_6, v5_0 = V5_0;
    random_datatypes_over_ucx: v4_1_1 = V4_1_1, v4_1_6 = V4_1_6, v5_0 = V5_0;
    random_datatypes_over_ob1: v4_1_6 = V4_1_6;
    reductions_that_open_mpi_copies_wrongly_are_right: v4_1_1 = V4_1_1, v4_1_6 = V4_1_6, v5_0 = V5_0;
    host_programs_may_pass_null: v4_1_6 = V4_1_6, v5_0 = V5_0;
    threads_need_no_context: v4_1_6 = V4_1_6, v5_0 = V5_0;
    a_reset_context_is_noticed: v4_1_6 = V4_1_6;
    host_programs_run_as_before: v4_1_6 = V4_1_6, v5_0 = V5_0;
    mpi4py_is_cured: v4_1_6 = V4_1_6, v5_0 = V5_0;
}

fn stock_crashes_and_the_shim_cures(stock: Job) {
    let asked = stock.clone().mca("opal_cuda_support", if stock.host == V4_1_1 { "1" } else { "0" });
    asked.crashes("alltoall");
    cures(stock, " alltoall");
}

fn beside_smcuda_and_tcp(stock: Job) {
    smcuda_and_tcp_still_work(stock, "vector allreduce self_alltoall alltoall");
}

fn host_programs_run_as_before(stock: Job) {
    host_programs_get_no_context(stock.clone());
    stock.preloaded().set("CUDA_VISIBLE_DEVICES", "").passes("host vector allreduce self_alltoall");
}

//! The Open MPI shim inside real builds of Open MPI, on a real GPU. conda-forge's builds have a CUDA-aware UCX.

use putlane_tests::needs::has_gpu;
use putlane_tests::ompi::calls::*;
use putlane_tests::ompi::collectives::ranks_that_take_turns_leave_collectives_to_open_mpi;
use putlane_tests::ompi::table::Column;
use putlane_tests::ompi::*;
use putlane_tests::on_each_host;

pub fn stock(host: &'static str) -> Option<Job> {
    // UCX keeps its cache of memory types with hooks that need the CUDA runtime, which may not be installed.
    let job = has_gpu().then(|| Job::stock(host))??.set("UCX_MEMTYPE_CACHE", "n");
    // Where a container turns the mechanism off, Debian's build has no windows, and the others of 4.1 hang in a long
    // MPI_Get_accumulate over UCX, on host memory too. This one needs no permission.
    Some(job.mca("btl_vader_single_copy_mechanism", "emulated"))
}

on_each_host! {
    stock_crashes_and_the_shim_passes: v4_1_1 v4_1_6 v5_0;
    beside_smcuda_and_tcp: v4_1_1 v4_1_6 v5_0;
    every_kind_of_memory_works: v4_1_6 v5_0;
    each_kind_of_datatype_moves_in_bulk: v4_1_6 v5_0;
    random_datatypes_over_ucx: v4_1_1 v4_1_6 v5_0;
    random_datatypes_over_ob1: v4_1_6;
    reductions_that_open_mpi_copies_wrongly_are_right: v4_1_1 v4_1_6 v5_0;
    host_programs_may_pass_null: v4_1_6 v5_0;
    threads_need_no_context: v4_1_6 v5_0;
    a_reset_context_is_noticed: v4_1_6;
    host_programs_run_as_before: v4_1_6 v5_0;
    mpi4py_is_cured: debian v4_1_6 v5_0;
    every_call_goes_as_the_docs_say: debian v4_1_1 v4_1_6 v5_0;
    every_call_takes_mixed_memory_on_ob1: debian v4_1_1 v4_1_6 v5_0;
    every_call_takes_mixed_memory_on_ucx: debian v4_1_1 v4_1_6 v5_0;
    every_call_works_on_a_ucx_without_cuda: v4_1_6 v5_0;
    a_ucx_with_cuda_is_left_the_contiguous_messages: debian;
    every_call_works_over_smcuda: v4_1_6 v5_0;
    other_kinds_of_gpu_memory: debian v4_1_6 v5_0;
    threads_share_requests_with_host_buffers: debian v5_0;
    composed_predefined_types_work: debian v5_0;
    freed_receives_and_exceptions_on_a_ucx_without_cuda: debian v5_0;
    gpu_windows_are_refused_on_a_ucx_without_cuda: debian v5_0;
    gpu_windows_work_on_osc_ucx: v4_1_6 v5_0;
    host_copies_outlive_a_context: debian;
    messages_may_pass_2_gib: debian;
    fortran_is_served: debian;
    cupy_and_pytorch_arrays_work: debian;
    host_addresses_may_lead_to_gpu_memory: debian v5_0;
    buffers_of_null_ranks_are_not_touched: debian v5_0;
    ranks_that_take_turns_leave_collectives_to_open_mpi: debian;
}

fn stock_crashes_and_the_shim_passes(stock: Job) {
    let asked = stock.clone().mca("opal_cuda_support", if stock.host == V4_1_1 { "1" } else { "0" });
    asked.crashes("alltoall");
    gpu_buffers_work(stock, " alltoall");
}

fn host_addresses_may_lead_to_gpu_memory(stock: Job) {
    datatypes_and_displacements_lead_to_gpu_memory(stock);
}

fn beside_smcuda_and_tcp(stock: Job) {
    smcuda_and_tcp_still_work(stock, "vector allreduce self_alltoall alltoall");
}

fn host_programs_run_as_before(stock: Job) {
    host_programs_get_no_context(stock.clone());
    stock.preloaded().set("CUDA_VISIBLE_DEVICES", "").passes("host vector allreduce self_alltoall");
}

fn every_call_goes_as_the_docs_say(stock: Job) {
    // Over a UCX with CUDA, the calls go as they do on ob1.
    for pml in ["ob1", "ucx"] {
        assert_eq!(Column::of(stock.clone().on_shared_memory(pml)), Column::documented(stock.host, "ob1"));
    }
}

fn every_call_takes_mixed_memory_on_ob1(stock: Job) {
    mixed_memory(&stock.on_shared_memory("ob1").ranks(3));
}

fn every_call_takes_mixed_memory_on_ucx(stock: Job) {
    // MPI does not say when the data of a freed receive is there, and UCX copies it to the GPU late.
    mixed_memory_with(&stock.on_shared_memory("ucx"), "-freed_early mixed");
}

fn every_call_works_on_a_ucx_without_cuda(stock: Job) {
    let job = stock.on_shared_memory("ucx").set("UCX_TLS", "self,sm");
    assert_eq!(Column::of(job.clone()), Column::documented(job.host, "ucx"));
}

fn freed_receives_and_exceptions_on_a_ucx_without_cuda(stock: Job) {
    let job = stock.on_shared_memory("ucx").set("UCX_TLS", "self,sm");
    freed_receives_are_there_in_time(job.clone());
    handlers_may_throw(job);
}

fn a_ucx_with_cuda_is_left_the_contiguous_messages(stock: Job) {
    let Some(job) = stock.on_shared_memory("ucx").with_cuda_ucx() else { return };
    let stages_send = |words| staged(&passes_every_call(&job, words).0).contains_key("MPI_Send");
    assert_eq!(["plain", "-freed_early mixed"].map(stages_send), [false, true]);
}

fn every_call_works_over_smcuda(stock: Job) {
    mixed_memory(&stock.ob1("self,smcuda").mca("opal_cuda_support", "1"));
}

fn gpu_windows_work_on_osc_ucx(stock: Job) {
    let report = calls_client(&stock.clone().on_shared_memory("ucx").mca("osc", "ucx")).passes("gpu_windows");
    assert!(staged(&report).is_empty());
    // Only the window shows this choice, and UCX starts only for it.
    calls_client(&stock.on_shared_memory("ob1").mca("osc", "ucx,sm")).passes("gpu_windows");
}

fn gpu_windows_are_refused_on_a_ucx_without_cuda(stock: Job) {
    // With `^cuda`, a module for adapters may still load that one as its dependency.
    gpu_windows_are_refused_with_one_line(stock.set("UCX_MODULES", "cma"));
}

fn messages_may_pass_2_gib(stock: Job) {
    let report = calls_client(&stock.on_shared_memory("ob1")).passes("huge");
    assert_eq!(staged(&report), [("MPI_Recv", 2), ("MPI_Send", 2)].into());
}

fn cupy_and_pytorch_arrays_work(stock: Job) {
    let job = stock.on_shared_memory("ob1");
    let Some(report) = script_is_cured(job, "arrays.py", "cupy, mpi4py, torch", "arrays passed") else {
        return;
    };
    assert_eq!(
        staged(&report),
        ["MPI_Allreduce", "MPI_Iallreduce", "MPI_Sendrecv"].map(|call| (call, 4)).into()
    );
}

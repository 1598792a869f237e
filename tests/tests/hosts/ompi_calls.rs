//! GPU buffers in every call of real builds of Open MPI, on the fake driver.

use putlane_tests::ompi::calls::*;
use putlane_tests::ompi::collectives::ranks_that_take_turns_leave_collectives_to_open_mpi;
use putlane_tests::ompi::table::Column;
use putlane_tests::ompi::*;
use putlane_tests::on_each_host;
use putlane_tests::paths::built;

fn stock(host: &'static str) -> Option<Job> {
    Job::stock(host).map(Job::fake_gpu)
}

on_each_host! {
    every_call_goes_as_the_docs_say: debian v5_0;
    one_to_four_ranks_on_ob1: debian + v4_1_1 v4_1_6 v5_0;
    three_ranks_on_ob1: v5_0;
    one_to_four_ranks_on_a_ucx_without_cuda: v5_0 + debian v4_1_1 v4_1_6;
    seventeen_ranks: v5_0;
    every_allreduce_algorithm_takes_some_ranks_in_place: debian;
    other_kinds_of_gpu_memory: debian + v4_1_6;
    threads_share_requests_with_host_buffers: debian v5_0 + v4_1_6;
    composed_predefined_types_work: debian v5_0 + v4_1_1 v4_1_6;
    freed_receives_on_a_ucx_without_cuda: debian v5_0 + v4_1_1 v4_1_6;
    freed_receives_on_ob1: debian;
    no_thread_overtakes_a_freed_receive: debian v5_0;
    a_slow_copy_holds_up_no_other_call: debian;
    handlers_may_throw_on_ob1: debian;
    handlers_may_throw_on_a_ucx_without_cuda: debian v5_0 + v4_1_6;
    operators_may_throw: debian v5_0 + v4_1_6;
    gpu_windows_are_refused_with_one_line: debian v5_0 + v4_1_6;
    host_copies_outlive_a_context: debian;
    fortran_is_served: debian;
    mpi4py_is_served: debian;
    a_profiler_sees_the_programs_own_buffers: debian;
    the_query_tells_the_truth: debian v5_0 + v4_1_6;
    over_tcp_with_pt2pt_windows_and_romio: debian;
    over_smcuda: v4_1_6;
    without_the_cuda_accelerator: v5_0;
    a_failed_copy_is_an_mpi_error: debian;
    refused_pinning_costs_only_time: debian;
    warm_calls_allocate_nothing: debian;
    host_buffers_are_never_staged: debian;
    host_addresses_may_lead_to_gpu_memory: debian v5_0 + v4_1_6;
    buffers_of_null_ranks_are_not_touched: debian v4_1_6 + v5_0;
    a_step_that_repeats_pins_nothing_anew: debian;
    reductions_need_no_particular_component: v5_0 + v4_1_6;
    a_gpu_window_is_judged_by_its_component: v4_1_6;
    ranks_that_take_turns_leave_collectives_to_open_mpi: debian;
}

/// `make test-all` checks the whole table, which needs every host.
fn every_call_goes_as_the_docs_say(stock: Job) {
    for pml in ["ob1", "ucx"] {
        assert_eq!(Column::of(stock.clone().on_shared_memory(pml)), Column::documented(stock.host, pml));
    }
}

fn one_to_four_ranks_on_ob1(stock: Job) {
    (1..=4).for_each(|ranks| mixed_memory(&stock.clone().on_shared_memory("ob1").ranks(ranks)));
}

fn three_ranks_on_ob1(stock: Job) {
    mixed_memory(&stock.on_shared_memory("ob1").ranks(3));
}

fn one_to_four_ranks_on_a_ucx_without_cuda(stock: Job) {
    (1..=4).for_each(|ranks| mixed_memory(&stock.clone().on_shared_memory("ucx").ranks(ranks)));
}

fn seventeen_ranks(stock: Job) {
    let report =
        calls_client(&stock.on_shared_memory("ucx")).ranks(17).passes("+MPI_Ia +MPI_Ir +MPI_Gat mixed");
    assert!(staged(&report)["MPI_Ialltoallw"] >= 17);
}

fn every_allreduce_algorithm_takes_some_ranks_in_place(stock: Job) {
    let job = calls_client(&stock.on_shared_memory("ob1")).ranks(5).mca("coll_tuned_use_dynamic_rules", "1");
    for algorithm in 1..=6 {
        let job = job.clone().mca("coll_tuned_allreduce_algorithm", &algorithm.to_string());
        assert!(staged(&job.passes("+MPI_Allreduce mixed")).contains_key("MPI_Allreduce"));
    }
}

fn freed_receives_on_a_ucx_without_cuda(stock: Job) {
    freed_receives_are_there_in_time(stock.on_shared_memory("ucx"));
}

fn freed_receives_on_ob1(stock: Job) {
    freed_receives_are_there_in_time(stock.clone().on_shared_memory("ob1"));
    freed_receives_are_there_in_time(stock.ob1("self,tcp"));
}

fn no_thread_overtakes_a_freed_receive(stock: Job) {
    let pml = if stock.host == DEBIAN { "ob1" } else { "ucx" };
    let report = calls_client(&stock.on_shared_memory(pml)).passes("threads_slow_freed_receive");
    assert_eq!(staged(&report)["MPI_Irecv"], 1);
}

fn a_slow_copy_holds_up_no_other_call(stock: Job) {
    // With this mechanism a get needs the target's answer, so its request outlives its call.
    let job = stock.on_shared_memory("ob1").mca("btl_vader_single_copy_mechanism", "emulated");
    assert_eq!(staged(&calls_client(&job).passes("threads_slow_results"))["MPI_Rget"], 1);
}

fn handlers_may_throw_on_ob1(stock: Job) {
    handlers_may_throw(stock.on_shared_memory("ob1"));
}

fn handlers_may_throw_on_a_ucx_without_cuda(stock: Job) {
    handlers_may_throw(stock.on_shared_memory("ucx"));
}

fn operators_may_throw(stock: Job) {
    calls_client(&stock.on_shared_memory("ob1")).passes("throwing_operator");
}

fn mpi4py_is_served(stock: Job) {
    mpi4py_is_cured(stock.on_shared_memory("ob1"));
}

fn a_profiler_sees_the_programs_own_buffers(stock: Job) {
    let profiler = built("doubles/mpi_profiler.so");
    for order in [[profiler.clone(), shim_path()], [shim_path(), profiler]] {
        let job = stock.clone().client("calls").set("LD_PRELOAD", std::env::join_paths(order).unwrap());
        let report = job.passes("+MPI_Allreduce plain");
        // Each rank makes the call with two lengths, on each kind of memory.
        let seen =
            ["GPU", "host"].map(|kind| report.text.matches(&format!("the profiler saw {kind}")).count());
        assert_eq!((seen, staged(&report)["MPI_Allreduce"]), ([4, 4], 4), "{}", report.text);
    }
}

fn the_query_tells_the_truth(stock: Job) {
    let job = calls_client(&stock);
    job.passes("query").assert_says("CUDA support: 1");
    if stock.host != V4_1_6 {
        job.set("PUTLANE_OMPI", "off").passes("query").assert_says("CUDA support: 0");
    }
}

fn over_tcp_with_pt2pt_windows_and_romio(stock: Job) {
    let job = stock.ob1("self,tcp").mca("osc", "pt2pt");
    mixed_memory(&job);
    // ROMIO fails with some of the other cases on host memory too.
    let report = calls_client(&job).mca("io", "romio321").passes("+MPI_File_write +past_the_end plain");
    assert!(staged(&report).contains_key("MPI_File_read_at_all_begin"));
}

fn over_smcuda(stock: Job) {
    // The fake driver has no IPC events.
    mixed_memory(&stock.ob1("self,smcuda").mca("opal_cuda_support", "1").mca("btl_smcuda_use_cuda_ipc", "0"));
}

fn without_the_cuda_accelerator(stock: Job) {
    let (report, calls) =
        passes_every_call(&stock.on_shared_memory("ob1").mca("accelerator", "^cuda"), "plain");
    assert_eq!(staged(&report).len(), calls.len());
}

fn a_failed_copy_is_an_mpi_error(stock: Job) {
    let report =
        calls_client(&stock).ranks(1).set("FAKE_CUDA_REFUSE", "cuMemcpyAsync").passes("failing_copies");
    for line in ["MPI_Iallreduce: cuMemcpyAsync failed", "MPI_Wait: cuMemcpyAsync failed"] {
        assert_eq!(report.text.matches(line).count(), 1, "{}", report.text);
    }
}

fn refused_pinning_costs_only_time(stock: Job) {
    let (report, _) = passes_every_call(&stock.set("FAKE_CUDA_REFUSE", "cuMemHostRegister_v2"), "plain");
    assert_eq!(report.text.matches("GPU buffers are staged in pageable memory").count(), 2, "once a rank");
}

fn warm_calls_allocate_nothing(stock: Job) {
    let preload = std::env::join_paths([built("doubles/count_allocations.so"), shim_path()]).unwrap();
    let report = stock.client("calls").set("LD_PRELOAD", preload).passes("allocations");
    assert_eq!(staged(&report)["MPI_Allreduce"], 2 * 40);
}

fn host_addresses_may_lead_to_gpu_memory(stock: Job) {
    datatypes_and_displacements_lead_to_gpu_memory(stock).assert_says("an int reached the GPU");
}

fn a_step_that_repeats_pins_nothing_anew(stock: Job) {
    calls_client(&stock.on_shared_memory("ob1")).ranks(1).passes("repeated_steps");
}

fn reductions_need_no_particular_component(stock: Job) {
    let job = calls_client(&stock.on_shared_memory("ob1"));
    for job in
        [job.clone().mca("coll", "^cuda"), job.mca("coll_ucc_enable", "1").mca("coll_ucc_priority", "100")]
    {
        assert_eq!(staged(&job.passes("+MPI_Allreduce +MPI_Reduce_scatter_block plain"))["MPI_Allreduce"], 4);
    }
}

fn a_gpu_window_is_judged_by_its_component(stock: Job) {
    let packaged = stock.client("calls").ob1("self,vader");
    let with_cuda = packaged.clone().ob1("self,vader,tcp").mca("opal_cuda_support", "1");
    with_cuda.passes("gpu_windows");
    with_cuda.preloaded().passes("gpu_windows");
    packaged.clone().preloaded().ob1("self,tcp").passes("gpu_windows");
    packaged.preloaded().passes("refusals").assert_says("would reach with the CPU in its rdma window");
}

fn host_buffers_are_never_staged(stock: Job) {
    let (report, _) = passes_every_call(&stock, "host mixed");
    report.assert_says("mode=staging single_copies=0 blocks=0");
    assert!(staged(&report).is_empty());
}

//! Open MPI's collectives on a real GPU, whose ranks run side by side under MPS.

use putlane_tests::ompi::calls::{calls_client, mixed_memory};
use putlane_tests::ompi::collectives::*;
use putlane_tests::ompi::*;
use putlane_tests::on_each_host;

use crate::ompi::stock;

on_each_host! {
    drawn_calls_give_what_host_buffers_give: debian v5_0;
    long_calls_give_what_host_buffers_give: debian v5_0;
    a_rank_may_lack_the_shim: debian;
    drawn_calls_work_beside_a_rank_without_the_shim: v5_0;
    each_kind_of_communicator_is_taken: debian v5_0;
    threads_keep_their_communicators_apart: debian v5_0;
    no_rank_depends_on_anothers_coming: debian;
    no_set_up_waits_for_a_kernel_that_waits_for_its_call: debian;
    a_call_behind_the_default_stream_is_taken: debian;
    no_set_up_ends_a_capture: debian;
    mpi_may_end_as_the_process_exits: debian;
    the_gpu_may_be_reset_after_collectives: debian;
    every_call_takes_mixed_memory_over_smcuda: v5_0;
    cupy_and_pytorch_arrays_are_summed_there: debian;
}

fn long_calls_give_what_host_buffers_give(stock: Job) {
    let job = calls_client(&stock.on_shared_memory("ob1")).ranks(3);
    assert_each_ran_among_ranks(&job.passes("long_collectives"), 3);
}

/// mpi4py ends MPI as the process exits.
fn cupy_and_pytorch_arrays_are_summed_there(stock: Job) {
    let job = stock.on_shared_memory("ob1");
    if let Some(report) = script_is_cured(job, "arrays.py", "cupy, mpi4py, torch", "arrays passed") {
        assert_eq!(on_gpus(&report), [("MPI_Allreduce", 4)].into());
    }
}

fn every_call_takes_mixed_memory_over_smcuda(stock: Job) {
    mixed_memory(&stock.ob1("self,smcuda").mca("opal_cuda_support", "1"));
}

//! Collectives that run on the GPUs, on the fake driver and on a real GPU alike. Each scenario takes the stock job.

use super::calls::calls_client;
use super::job::{Job, counted, on_gpus, staged};
use crate::process::Report;

const TAKEN: [&str; 5] =
    ["MPI_Allgather", "MPI_Allreduce", "MPI_Alltoall", "MPI_Bcast", "MPI_Reduce_scatter_block"];

fn client(stock: Job, ranks: usize) -> Job {
    calls_client(&stock.on_shared_memory("ob1")).ranks(ranks)
}

#[track_caller]
pub fn assert_each_ran_among_ranks(report: &Report, least: u64) {
    let ran = on_gpus(report);
    assert!(TAKEN.iter().all(|call| ran.get(call).is_some_and(|&count| count >= least)), "{}", report.text);
    assert!(report.collectives_lane().is_some(), "{}", report.text);
}

pub fn drawn_calls_give_what_host_buffers_give(stock: Job) {
    for (ranks, words) in [(2, "drawn_collectives"), (4, "pool drawn_collectives")] {
        let report = client(stock.clone(), ranks).passes(words);
        assert_each_ran_among_ranks(&report, 4 * ranks as u64);
        assert!(staged(&report).contains_key("MPI_Allreduce"), "some ranks had host memory");
    }
}

/// Of the two halves that are split off, one has the shim on both ranks.
pub fn a_rank_may_lack_the_shim(stock: Job) {
    let report = client(stock, 4).set("RANK_WITHOUT_SHIM", "1").passes("each_communicator");
    assert_eq!(
        [on_gpus(&report), staged(&report)].map(|calls| calls["MPI_Allreduce"]),
        [2 * 20, 3 * 260 - 2 * 20]
    );
}

pub fn drawn_calls_work_beside_a_rank_without_the_shim(stock: Job) {
    client(stock, 4).set("RANK_WITHOUT_SHIM", "3").passes("drawn_collectives");
}

pub fn each_kind_of_communicator_is_taken(stock: Job) {
    let report = client(stock, 2).passes("each_communicator");
    assert_eq!((on_gpus(&report)["MPI_Allreduce"], staged(&report).len()), (2 * 260, 0), "{}", report.text);
}

pub fn threads_keep_their_communicators_apart(stock: Job) {
    assert!(on_gpus(&client(stock, 2).passes("threads_on_gpus"))["MPI_Allreduce"] >= 2 * 100);
}

pub fn no_rank_depends_on_anothers_coming(stock: Job) {
    let report = client(stock, 2).passes("late_ranks");
    assert_eq!([on_gpus(&report), staged(&report)].map(|calls| calls["MPI_Allreduce"]), [2, 2]);
}

pub fn no_set_up_waits_for_a_kernel_that_waits_for_its_call(stock: Job) {
    let report = client(stock, 2).passes("beside_a_kernel");
    assert_eq!([on_gpus(&report), staged(&report)].map(|calls| calls["MPI_Allreduce"]), [2, 2]);
    assert_eq!(counted(&report, "kernels"), 3, "all but rank 0's first irregular message");
}

/// Each call is made before rank 0's kernel fills the GPU, beside that, and after it.
pub fn no_call_needs_room_on_the_gpu(stock: Job) {
    let report = client(stock, 2).passes("beside_a_full_gpu");
    for name in ["MPI_Allreduce", "MPI_Alltoall", "MPI_Bcast"] {
        assert_eq!([on_gpus(&report), staged(&report)].map(|calls| calls[name]), [4, 2], "{}", report.text);
    }
    // This one is each rank's alone, as the irregular messages are. On a fake driver, rank 1 has a GPU to itself.
    assert!((4..6).contains(&on_gpus(&report)["MPI_Reduce_scatter_block"]), "{}", report.text);
    assert!((4..6).contains(&counted(&report, "kernels")), "{}", report.text);
}

pub fn a_call_behind_the_default_stream_is_taken(stock: Job) {
    assert_eq!(on_gpus(&client(stock, 2).passes("behind_the_default_stream"))["MPI_Allreduce"], 4);
}

pub fn no_set_up_ends_a_capture(stock: Job) {
    let report = client(stock, 2).passes("beside_a_capture");
    assert_eq!([on_gpus(&report), staged(&report)].map(|calls| calls["MPI_Allreduce"]), [2, 2]);
    assert_eq!(counted(&report, "kernels"), 3, "all but rank 0's first irregular message");
}

pub fn the_gpu_may_be_reset_after_collectives(stock: Job) {
    let report = client(stock, 2).passes("reset_after_collectives");
    assert_eq!(on_gpus(&report), [("MPI_Allreduce", 2), ("MPI_Alltoall", 2)].into());
    assert_eq!(staged(&report), [("MPI_Allreduce", 2)].into());
}

pub fn mpi_may_end_as_the_process_exits(stock: Job) {
    assert_eq!(on_gpus(&client(stock, 2).passes("finalize_at_exit"))["MPI_Allreduce"], 2);
}

/// The job must not run under MPS.
pub fn ranks_that_take_turns_leave_collectives_to_open_mpi(stock: Job) {
    let report = client(stock, 2).passes("+MPI_Allreduce +MPI_Bcast plain");
    let line = "collectives among 2 ranks are left to Open MPI, because two ranks share a GPU without MPS";
    assert_eq!((report.text.matches(line).count(), on_gpus(&report).len()), (1, 0), "{}", report.text);
}

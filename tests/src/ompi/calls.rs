//! GPU buffers in every call of MPI, on the fake driver and on a real GPU alike. Each scenario takes the stock job.

use putlane_core::ompi::calls::{CALLS, Call, Mode, Parameter, Pattern};

use super::job::{DEBIAN, Job, V5_0, shim_path, staged};
use crate::paths::built;
use crate::process::Report;

/// The `calls` client under the shim.
pub fn calls_client(stock: &Job) -> Job {
    stock.clone().client("calls").preloaded()
}

/// Whether a host has a call. Those that came with MPI 4.0 are in 5.0, and 4.1 has some of them as extensions.
fn has_call(host: &str, call: &Call) -> bool {
    if call.name.starts_with("MPIX_") {
        return host != V5_0;
    }
    let is_new = call.pattern == Pattern::Partitioned
        || call.name.starts_with("MPI_Isendrecv")
        || call.mode == Mode::Persistent && call.has(Parameter::Info);
    host == V5_0 || !is_new
}

/// Runs the client, which must prove each call of the shim's table that the host has. Returns those calls too.
#[track_caller]
pub fn passes_every_call(stock: &Job, words: &str) -> (Report, Vec<&'static Call>) {
    let report = calls_client(stock).passes(words);
    let proved = report.text.lines().filter_map(|line| line.strip_suffix(" passed"));
    // A warning of Open MPI's may leave a NUL before the next line.
    let proved: Vec<_> = proved.flat_map(|names| names.split([' ', '\0'])).collect();
    let calls: Vec<_> = CALLS.iter().filter(|call| has_call(stock.host, call)).collect();
    for call in &calls {
        assert!(proved.contains(&call.name), "{} was not made:\n{}", call.name, report.text);
    }
    (report, calls)
}

/// Each call with seeded datatypes, in place, between groups and at `MPI_BOTTOM`, while some buffers are host memory.
pub fn mixed_memory(stock: &Job) {
    mixed_memory_with(stock, "mixed");
}

pub fn mixed_memory_with(stock: &Job, words: &str) {
    let (report, calls) = passes_every_call(stock, words);
    let staged = staged(&report);
    // A lone rank has no neighbors, and its lots may leave a call no GPU buffer that it uses.
    let is_all_staged = stock.host == DEBIAN && stock.ranks > 1;
    let is_due = |call: &&Call| is_all_staged || call.pattern == Pattern::File;
    for call in calls.into_iter().filter(is_due) {
        assert!(staged.contains_key(call.name), "{} was never staged:\n{}", call.name, report.text);
    }
}

pub fn other_kinds_of_gpu_memory(stock: Job) {
    let job = stock.on_shared_memory("ob1");
    assert!(staged(&passes_every_call(&job, "pool plain").0).contains_key("MPI_Iallreduce"));
    // The CPU can reach managed memory. Only the reductions of a build with CUDA take it for the GPU's.
    let reductions = "MPI_Allreduce MPI_Exscan MPI_Reduce MPI_Reduce_local MPI_Reduce_scatter MPI_Reduce_scatter_block MPI_Scan";
    let (managed, _) = passes_every_call(&job, "managed plain");
    let names: Vec<_> = staged(&managed).into_keys().collect();
    assert_eq!(names.join(" "), if job.host == DEBIAN { "" } else { reductions });
}

pub fn threads_share_requests_with_host_buffers(stock: Job) {
    let report = calls_client(&stock.on_shared_memory("ob1")).ranks(3).passes("threads");
    assert_eq!(staged(&report)["MPI_Iallreduce"], 3 * 2 * 15);
}

pub fn composed_predefined_types_work(stock: Job) {
    let report = calls_client(&stock.on_shared_memory("ob1")).passes("predefined_types");
    // Each rank reduces nine pair types with two operators.
    assert_eq!(staged(&report)["MPI_Iallreduce"], 2 * 9 * 2);
}

/// The job's transport must be one that is not left GPU buffers.
pub fn freed_receives_are_there_in_time(stock: Job) {
    let report = calls_client(&stock).passes("freed_receives");
    assert!(staged(&report).contains_key("MPI_Irecv") && staged(&report).contains_key("MPI_Recv_init"));
}

/// The job's transport must be one that is not left GPU buffers.
pub fn handlers_may_throw(stock: Job) {
    let preload = std::env::join_paths([built("doubles/count_allocations.so"), shim_path()]).unwrap();
    let report = stock.client("calls").set("LD_PRELOAD", preload).passes("throwing_handlers");
    assert!(staged(&report).contains_key("MPI_Send") && staged(&report).contains_key("MPI_Get"));
}

pub fn datatypes_and_displacements_lead_to_gpu_memory(stock: Job) -> Report {
    let report = calls_client(&stock.on_shared_memory("ob1")).passes("scattered_records displaced_shares");
    let expected =
        [("MPI_Send", 2), ("MPI_Ibcast", 2), ("MPI_File_read_at", 2), ("MPI_Neighbor_alltoallw", 2)];
    assert_eq!(expected.map(|(call, _)| (call, staged(&report)[call])), expected);
    report
}

pub fn buffers_of_null_ranks_are_not_touched(stock: Job) {
    let report = calls_client(&stock.on_shared_memory("ob1")).passes("null_ranks");
    assert!(staged(&report).into_keys().all(|call| call == "MPI_Ineighbor_alltoall"), "{}", report.text);
}

pub fn gpu_windows_are_refused_with_one_line(stock: Job) {
    let report = calls_client(&stock.on_shared_memory("ob1")).passes("refusals");
    for line in [
        "MPI_Win_create: a window cannot lie in GPU memory",
        "MPI_Win_attach: a window cannot lie in GPU memory",
        "MPI_Buffer_attach: the buffer for buffered sends must be host memory",
    ] {
        assert_eq!(report.text.matches(line).count(), 1, "{}", report.text);
    }
}

pub fn host_copies_outlive_a_context(stock: Job) {
    let report = calls_client(&stock.on_shared_memory("ob1")).passes("reset");
    // Of the six sums, those in managed and in pinned memory need no copy.
    assert_eq!(staged(&report)["MPI_Iallreduce"], 2 * 4);
}

pub fn fortran_is_served(stock: Job) {
    let job = stock.on_shared_memory("ob1").client("fortran");
    assert!(!job.attempt(&[]).status.success());
    let report = job.preloaded().passes("fortran");
    let expected = [("MPI_Iallreduce", 2), ("MPI_Irecv", 2), ("MPI_Isend", 2)];
    assert_eq!(staged(&report), expected.into());
}

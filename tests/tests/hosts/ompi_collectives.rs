//! Open MPI's collectives as our kernels, on the fake driver.

use putlane_tests::ompi::calls::calls_client;
use putlane_tests::ompi::collectives::*;
use putlane_tests::ompi::*;
use putlane_tests::on_each_host;
use putlane_tests::paths::built;

fn stock(host: &'static str) -> Option<Job> {
    Job::stock(host).map(|job| job.fake_gpu().set("FAKE_CUDA_MPS", "1"))
}

on_each_host! {
    drawn_calls_give_what_host_buffers_give: debian + v4_1_6 v5_0;
    a_rank_may_lack_the_shim: debian;
    drawn_calls_work_beside_a_rank_without_the_shim: v5_0;
    each_kind_of_communicator_is_taken: v5_0 + debian v4_1_6;
    threads_keep_their_communicators_apart: debian + v5_0;
    no_rank_depends_on_anothers_coming: debian;
    no_set_up_waits_for_a_kernel_that_waits_for_its_call: debian;
    no_call_needs_room_on_the_gpu: debian;
    no_set_up_ends_a_capture: debian;
    mpi_may_end_as_the_process_exits: debian;
    the_gpu_may_be_reset_after_collectives: debian;
    gpus_that_cannot_map_each_other_use_host_memory: debian;
    a_failed_set_up_costs_only_speed: debian;
    a_profiler_on_one_rank_upsets_no_vote: debian;
}

fn sums(stock: Job) -> Job {
    calls_client(&stock.on_shared_memory("ob1"))
}

fn gpus_that_cannot_map_each_other_use_host_memory(stock: Job) {
    let report = sums(stock).set("FAKE_CUDA_NO_IMPORT", "1").passes("+MPI_Allreduce +MPI_Alltoall plain");
    let taken = [("MPI_Allreduce", 4), ("MPI_Alltoall", 4)];
    assert_eq!((report.collectives_lane(), on_gpus(&report)), (Some("shm"), taken.into()));
}

fn a_failed_set_up_costs_only_speed(stock: Job) {
    for (name, value, line) in [
        (
            "FAKE_CUDA_REFUSE",
            "cuModuleLoadData",
            Some("are left to Open MPI, because cuModuleLoadData failed"),
        ),
        (
            "PUTLANE_DIR",
            "/nonexistent",
            Some("are left to Open MPI, because meeting in PUTLANE_DIR=/nonexistent"),
        ),
        ("PUTLANE_LANES", "tcp", Some("are left to Open MPI, because")),
        ("PUTLANE_COLLECTIVES", "off", None),
    ] {
        let report = sums(stock.clone()).set(name, value).passes("+MPI_Allreduce plain");
        assert_eq!((staged(&report)["MPI_Allreduce"], on_gpus(&report).len()), (4, 0));
        assert!(
            line.map_or(!report.text.contains("left to"), |line| report.text.contains(line)),
            "{}",
            report.text
        );
    }
}

#[test]
fn a_driver_that_cannot_see_running_kernels_takes_collectives_only_if_told_to() {
    let Some(job) = Job::stock("debian") else { return };
    let job = sums(job.fake_gpu_of_cuda_12_0().set("FAKE_CUDA_MPS", "1"));
    let report = job.passes("+MPI_Allreduce plain");
    report.assert_says("are left to Open MPI, because a driver before CUDA 12.5");
    assert_eq!(on_gpus(&report).len(), 0);
    assert_eq!(
        on_gpus(&job.set("PUTLANE_COLLECTIVES", "on").passes("+MPI_Allreduce plain"))["MPI_Allreduce"],
        4
    );
}

/// Behind the shim, it brings each call back under the other name.
fn a_profiler_on_one_rank_upsets_no_vote(stock: Job) {
    let script = format!(
        "[ $OMPI_COMM_WORLD_RANK = 0 ] && LD_PRELOAD=$LD_PRELOAD:{}; exec {} each_communicator",
        built("doubles/mpi_profiler.so").display(),
        built("ompi/debian/calls").display()
    );
    let report = sums(stock).program("/bin/sh".as_ref()).attempt(&["-c", &script]);
    report.assert_says("the profiler saw");
    assert_eq!((report.status.success(), on_gpus(&report)["MPI_Allreduce"]), (true, 2 * 260));
}

//! What the Open MPI shim must do on the fake driver and on a real GPU alike. Each takes the stock job.

use std::path::PathBuf;
use std::process::Command;

use super::job::{Job, V4_1_1, V4_1_6, V5_0, counted};
use crate::needs::has_package;
use crate::paths::{root, search_path};
use crate::process::{Report, assert_success};

/// The blocks that the two sides of the `vector` case move.
pub const VECTOR_BLOCKS: u64 = 2 * 4096;

/// Declares a test for each scenario and host. The file that uses it supplies `fn stock(host) -> Option<Job>`.
#[macro_export]
macro_rules! on_hosts {
    ($($scenario:ident: $($name:ident = $host:ident),*;)*) => {$(
        mod $scenario {
            use super::*;
            $(#[test]
            fn $name() {
                stock($host).map_or((), $scenario)
            })*
        }
    )*};
}

/// Each case crashes the stock host, and all of them and `more` pass under the shim.
pub fn gpu_buffers_work(stock: Job, more: &str) {
    // 4.1.1 never sets CUDA up, even when asked to. The others fail by their packaged parameters.
    let stock = if stock.host == V4_1_1 { stock.mca("opal_cuda_support", "1") } else { stock };
    let cases = ["vector", "allreduce", "self_alltoall"];
    cases.iter().for_each(|case| stock.crashes(case));
    let words = format!("{}{more}", cases.join(" "));
    for report in [
        stock.clone().preloaded().passes(&words),
        stock.clone().client("linked").passes(&format!("early {words}")),
    ] {
        assert_eq!(counted(&report, "blocks"), VECTOR_BLOCKS, "{}", report.text);
        assert!(counted(&report, "bulk_copies") + counted(&report, "kernels") <= 16, "{}", report.text);
        if stock.host == V5_0 {
            report.assert_says("mode=accelerator");
        } else {
            assert!(counted(&report, "single_copies") >= 6, "{}", report.text);
        }
    }
}

/// smcuda and tcp use Open MPI's own CUDA state, with support on, and must do without it with support off.
pub fn smcuda_and_tcp_still_work(stock: Job, cases: &str) {
    let on = stock.clone().preloaded().mca("opal_cuda_support", "1");
    let shared = if stock.host == V5_0 { "sm" } else { "vader" };
    for job in [
        on.clone().mca("btl", "self,smcuda,tcp"),
        on.clone().ob1("self,smcuda,tcp"),
        on.ob1("self,tcp"),
        stock.preloaded().ob1(&format!("self,{shared},smcuda,tcp")),
    ] {
        let report = job.passes(&format!("early {cases}"));
        assert!(counted(&report, "blocks") >= VECTOR_BLOCKS, "{}", report.text);
    }
}

pub fn every_kind_of_memory_works(stock: Job) {
    let more = if stock.host == V5_0 { "" } else { " async_copy shift" };
    let words = ["plain", "vmm", "pool", "managed"]
        .map(|kind| format!("{kind} vector allreduce self_alltoall{more}"));
    let report = stock.preloaded().passes(&format!("{} pinned vector plain scattered", words.join(" ")));
    // Pinned memory is the CPU's to copy. Of the scattered blocks, those on the GPU go in batches.
    assert_eq!(counted(&report, "blocks"), 4 * VECTOR_BLOCKS + 2 * 2 * 8, "{}", report.text);
}

pub fn each_kind_of_datatype_moves_in_bulk(stock: Job) {
    let report = stock.preloaded().passes("subarray indexed structs");
    // A fragment that ends inside a block makes two of it.
    assert!(counted(&report, "blocks") >= 3 * VECTOR_BLOCKS, "{}", report.text);
    let calls = ["single_copies", "bulk_copies", "kernels"].map(|name| counted(&report, name));
    assert!(calls.iter().sum::<u64>() <= 3 * 16, "{}", report.text);
}

fn digests(report: &Report) -> Vec<&str> {
    report.text.lines().filter(|line| line.starts_with("digest ")).collect()
}

/// Runs the random datatypes under the shim, and compares with what the stock host makes of host buffers.
pub fn same_bytes_as_stock(stock: Job) -> Report {
    // Odd sizes, so that fragments end inside blocks and numbers.
    let stock = stock
        .set("UCX_MM_SEG_SIZE", "3001")
        .mca("btl_tcp_eager_limit", "1001")
        .mca("btl_tcp_max_send_size", "5003");
    // 5.0 is no oracle: in host buffers it misplaces some numbers whose stride is no multiple of their size.
    let oracle = if stock.host == V5_0 { Job::stock(V4_1_6).unwrap() } else { stock.clone() };
    let (oracle, report) = (oracle.passes("host datatypes"), stock.preloaded().passes("datatypes"));
    let (expected, actual) = (digests(&oracle), digests(&report));
    assert_eq!((expected.len(), actual.len()), (150 * 8, 150 * 8));
    assert_eq!(expected.iter().zip(&actual).find(|(expected, actual)| expected != actual), None);
    report
}

pub fn random_datatypes_over_ucx(stock: Job) {
    let report = same_bytes_as_stock(stock);
    assert!(counted(&report, "blocks") > 1_000_000);
    assert!(counted(&report, "kernels") > 0 && counted(&report, "bulk_copies") > 0);
}

pub fn random_datatypes_over_ob1(stock: Job) {
    random_datatypes_over_ucx(stock.ob1("self,tcp"));
}

pub fn reductions_that_open_mpi_copies_wrongly_are_right(stock: Job) {
    let cases = "in_place_reduce_scatter padded_reduce_scatter displaced_reductions";
    stock.preloaded().ob1("self,tcp").passes(&format!("host {cases} plain {cases} managed {cases}"));
}

pub fn host_programs_may_pass_null(stock: Job) {
    let job = stock.on_shared_memory("ob1");
    job.passes("empty_windows empty_messages");
    job.preloaded().passes("empty_windows empty_messages").assert_says("putlane: ompi mode=");
}

pub fn threads_need_no_context(stock: Job) {
    let report = stock.preloaded().ob1("self,tcp").passes("threads pool threads");
    assert_eq!(counted(&report, "blocks"), 2 * 2 * 4 * 20 * VECTOR_BLOCKS);
}

pub fn a_reset_context_is_noticed(stock: Job) {
    let report = stock.preloaded().ob1("self,tcp").passes("vector reset vector allreduce reset");
    assert_eq!(counted(&report, "blocks"), 2 * VECTOR_BLOCKS, "{}", report.text);
}

pub fn host_programs_get_no_context(stock: Job) -> Report {
    let report = stock.preloaded().ob1("self,smcuda,tcp").passes("host vector allreduce self_alltoall idle");
    assert_eq!(counted(&report, "blocks") + counted(&report, "single_copies"), 0);
    report
}

/// A Python that has these modules, by its whole path, since mpirun puts its own folder first in `PATH`.
fn python_with(modules: &str) -> Option<PathBuf> {
    let script = format!("import sys, {modules}; print(sys.executable, end='')");
    let path = ["/usr/bin/python3", "python3"].into_iter().find_map(|python| {
        let output = Command::new(python).env("PATH", search_path()).args(["-c", &script]).output().ok()?;
        output.status.success().then(|| String::from_utf8(output.stdout).unwrap().into())
    });
    has_package(&format!("python3 with {modules}"), path.is_some()).then_some(path)?
}

/// A script must crash on the stock host, and print `line` on both ranks under the shim.
pub fn script_is_cured(stock: Job, name: &str, modules: &str, line: &str) -> Option<Report> {
    let (job, script) = (stock.program(&python_with(modules)?), root().join("tests/clients/ompi").join(name));
    let words = [script.to_str().unwrap()];
    job.attempt(&words).assert_says("Segmentation fault");
    let report = job.preloaded().attempt(&words);
    assert_success(std::slice::from_ref(&report));
    assert_eq!(report.text.matches(line).count(), 2);
    Some(report)
}

pub fn mpi4py_is_cured(stock: Job) {
    let Some(report) = script_is_cured(stock, "vector.py", "mpi4py", "mpi4py passed") else { return };
    assert_eq!(counted(&report, "blocks"), VECTOR_BLOCKS);
}

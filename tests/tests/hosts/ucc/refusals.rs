//! Bad input, and trouble on one rank, get an error code and a line.

use std::ffi::{c_int, c_void};
use std::ptr;

use putlane_tests::on_each_host;
use putlane_tests::packages::released_symbols;
use putlane_tests::process::{Report, Setup, isolated};
use putlane_tests::ucc::{Job, shim};

use super::{FAILURES, on_newest, stock};

fn assert_says_all(report: &Report, causes: &[&str]) {
    causes.iter().for_each(|cause| report.assert_says(cause));
}

on_each_host!(bad_input_gets_a_code_and_a_line: v1_8 + v1_5 v1_6);
fn bad_input_gets_a_code_and_a_line(job: Job) {
    let scenarios =
        "damaged_handles null_arguments second_unmap destroyed_context bad_collectives misused_requests";
    let report = Job { ranks: 2, ..job }.run(scenarios);
    assert_says_all(
        &report,
        &[
            "ucc_mem_map: the UCC memory handle is cut short or altered",
            "ucc_mem_map: the UCC memory handle was not made by putlane",
            "ucc_mem_map: memh_size is NULL",
            "ucc_mem_map: there are no 4096 bytes at 0x0",
            "ucc_mem_map: one call maps one segment",
            "is not a mapped handle",
            "ucc_mem_unmap: the handle's context has been destroyed",
            "lie outside the region of 4096 bytes",
            "is not an array of handles",
            "the source and the destination overlap",
            "ucc_collective_triggered_post: ee is NULL",
            "the request has already been finalized",
            "one of the request's handles has been unmapped",
        ],
    );
}

#[test]
fn trouble_on_one_rank_is_an_error_on_all() {
    on_newest(|job| {
        for job in [
            job.clone(),
            job.with(["shareable"; 2]),
            job.set("PUTLANE_LANES", "tcp"),
            job.set("PUTLANE_LANES", "ucx"),
        ] {
            assert_says_all(
                &job.run(FAILURES),
                &[
                    "rank 0 has refused this collective",
                    "disagree on the order of their operations",
                    "rank 0 has unmapped the destination",
                    "the handle's owner has unmapped its memory",
                    "memory was unmapped while a collective was using it",
                    "a collective timed out",
                ],
            );
        }
    });
}

#[test]
fn ranks_that_cannot_connect_all_fail() {
    on_newest(|job| {
        let job = job.set("PUTLANE_LANES", "shm");
        let apart =
            Job { first_rank_has: Some(("PUTLANE_LANES", "ucx")), ..job.clone() }.run("cannot_connect");
        apart.assert_says("no lane reaches the peer");
        let misspelt = Job { first_rank_has: Some(("PUTLANE_LANES", "shn")), ..job }.run("cannot_connect");
        assert_says_all(&misspelt, &["PUTLANE_LANES takes", "rank 0 could not start"]);
    });
}

#[test]
fn it_loads_without_ucc_and_exports_only_its_own_calls() {
    let report = isolated(&Setup::default(), || {
        // SAFETY: each symbol is given its C prototype and valid arguments.
        unsafe {
            let library = libloading::Library::new(shim()).unwrap();
            let allocate =
                library.get::<extern "C" fn(usize, *mut *mut u8) -> c_int>("putlane_ucc_alloc").unwrap();
            let free = library.get::<extern "C" fn(*mut u8) -> c_int>("putlane_ucc_free").unwrap();
            let mut memory = ptr::null_mut();
            assert_eq!([allocate(0, &mut memory), allocate(1, ptr::null_mut())], [-3, -3]);
            assert_eq!(allocate(usize::MAX, &mut memory), -5);
            assert_eq!(allocate(5000, &mut memory), 0);
            assert_eq!(memory.add(4999).replace(1), 0);
            assert_eq!(
                [memory.add(1), memory, memory, ptr::null_mut()].map(|memory| free(memory)),
                [-3, 0, -3, 0]
            );
            let unmap = library.get::<extern "C" fn(*mut *mut c_void) -> c_int>("ucc_mem_unmap").unwrap();
            assert!(unmap(&mut ptr::null_mut()) < 0);
        }
    });
    report.assert_says("putlane: ucc_mem_unmap: ");
    let symbols =
        std::process::Command::new("nm").args(["-D", "--defined-only", "-j"]).arg(shim()).output().unwrap();
    let symbols = String::from_utf8(symbols.stdout).unwrap();
    assert_eq!(symbols.lines().collect::<Vec<_>>(), released_symbols("libputlane-ucc.so"));
}

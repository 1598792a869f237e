//! libputlane-nccl.so in front of real NCCL. `TEST_CALLS` lengthens the seeded mix.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use putlane_tests::nccl::{on_release, on_socket, ranks_of, ranks_with, through_putlane_run, train};
use putlane_tests::needs::has_gpu;
use putlane_tests::packages::install_wheel;
use putlane_tests::paths::{built, root};
use putlane_tests::process::{Report, Setup, assert_success};
use tempfile::TempDir;

/// NCCL's kernels of many ranks must fit on the one GPU together.
fn base() -> Setup {
    on_release(Setup::default()).set("NCCL_MAX_NCHANNELS", "8")
}

fn with_kernels(options: &[&str]) -> Setup {
    through_putlane_run(base().set("PUTLANE_COLLECTIVES", "auto"), options)
}

fn run(setups: &[Setup], modes: &str) -> Vec<Report> {
    ranks_with(
        setups,
        &built("gpu/collectives"),
        &[],
        &Vec::from_iter(["4000000"].into_iter().chain(modes.split(' '))),
    )
}

/// Every rank must have run our kernels over this lane, or none at all.
#[track_caller]
fn assert_right(reports: &[Report], lane: Option<&str>) {
    assert_success(reports);
    for report in reports {
        report.assert_says("every word was right");
        assert_eq!(report.collectives_lane(), lane, "{}", report.text);
    }
}

#[track_caller]
fn check(setup: Setup, ranks: usize, modes: &str, lane: Option<&str>) {
    if has_gpu() {
        assert_right(&run(&vec![setup; ranks], modes), lane);
    }
}

const CONTRACT: &str =
    "order uneven-groups non-blocking children max-ctas bad-arguments init-behind-a-kernel";

#[test]
fn a_seeded_mix_has_no_wrong_word() {
    check(with_kernels(&[]), 2, "mix", Some("shm"));
    check(with_kernels(&[]).set("TEST_CALLS", "20000"), 4, "mix", Some("shm"));
    check(with_kernels(&[]).set("TEST_CALLS", "20000").set("PUTLANE_BUFFERS", "gpu"), 3, "mix", Some("cuda"));
}

#[test]
fn nccls_contract_holds_as_it_does_without_us() {
    check(with_kernels(&[]), 3, CONTRACT, Some("shm"));
    check(base().within(&on_socket()), 3, "order uneven-groups non-blocking children bad-arguments", None);
    check(with_kernels(&[]), 2, "locked-context early-exit", Some("shm"));
    check(with_kernels(&[]), 3, "shrink-with-abort", Some("shm"));
}

#[test]
fn the_survivors_of_a_death_hear_of_it_and_go_on() {
    if has_gpu() {
        let reports = run(&vec![with_kernels(&[]); 3], "death");
        assert_eq!(reports[2].status.signal(), Some(libc::SIGKILL));
        assert_right(&reports[..2], Some("shm"));
        reports[0].assert_says("a collective cannot end");
    }
}

#[test]
fn it_works_linked_and_leaves_all_to_nccl_if_a_rank_lacks_it() {
    if has_gpu() {
        let socket = base().within(&on_socket());
        assert_right(
            &ranks_of(
                &socket.clone().set("LD_PRELOAD", ""),
                2,
                &built("gpu/collectives_linked"),
                &[],
                &["4000000", "order"],
            ),
            Some("shm"),
        );
        let reports = run(&[with_kernels(&[]), with_kernels(&[]).set("PUTLANE_COLLECTIVES", "off")], "order");
        assert_right(&reports, None);
        reports[0].assert_says("NCCL runs all collectives among 2 ranks, because a rank");
    }
}

#[test]
fn pytorch_jax_and_ctypes_reach_it() {
    if !has_gpu() {
        return;
    }
    let ((ours, reports), (theirs, _)) = (train(with_kernels(&[]), 2), train(base().within(&on_socket()), 2));
    assert!(ours.len() == 48 && ours == theirs, "{ours:?}, not {theirs:?}");
    assert!(reports.iter().all(|report| report.collectives_lane() == Some("shm")));
    let port = putlane_tests::free_port().to_string();
    let setup = with_kernels(&[]).set("XLA_PYTHON_CLIENT_PREALLOCATE", "false");
    let scratch = TempDir::new().unwrap();
    install_wheel(&scratch);
    // It is for a process in which NCCL has not been loaded yet.
    let with_wheel = Setup::default().set("PYTHONPATH", scratch.path());
    for (kind, setup) in [("ctypes", &setup), ("jax", &setup), ("enable", &with_wheel)] {
        let before = [&*root().join("tests/clients/nccl/opened.py"), Path::new(kind)];
        assert_right(&ranks_of(setup, 2, Path::new("python3"), &before, &[&port]), Some("shm"));
    }
}

//! A rank that dies is an error within seconds; one that is only stopped is not, and cannot hold up an abort.

use putlane_tests::needs::has_firewall;
use putlane_tests::process::{Setup, assert_success, isolated};
use putlane_tests::ucc::Way::{self, CudaStaged, Pulled, Staged, Tcp, Ucx};
use putlane_tests::ucc::{on_each, survivors, survivors_name_it};

/// Where no socket of the dead rank is left in the shared directory, the network is the last lane that was tried.
#[test]
fn a_rank_dies_before_or_while_connecting() {
    on_each(&[Pulled, Tcp, Ucx], |_, job| {
        for scenario in ["dies_before_connecting", "dies_while_connecting"] {
            survivors(&job, scenario, |_, _, error| {
                let about_it = error.split_once(" rank 0: ").expect(error).1;
                assert!(about_it.split("; ").next().unwrap().contains(" on lane "), "{error}");
            });
        }
    });
}

#[test]
fn an_idle_rank_dies_and_the_others_abort() {
    on_each(&Way::ALL, |way, job| survivors_name_it(way, &job, "dies_idle"));
}

/// A copy into shareable or GPU memory is one step, which needs neither side once it has begun.
#[test]
fn a_rank_dies_in_a_long_block() {
    on_each(&[Pulled, Staged, CudaStaged, Tcp, Ucx], |way, job| {
        survivors_name_it(way, &job, "dies_in_a_block")
    });
}

#[test]
fn a_stopped_rank_is_not_lost_and_cannot_hold_up_an_abort_or_write_after_it() {
    on_each(&Way::ALL, |way, job| {
        job.set("PUTLANE_LINK_TIMEOUT", "2s").run("stops abort_while_stopped").assert_lanes(&[way.lane()]);
    });
}

#[test]
fn a_cut_link_is_reported_in_the_set_time() {
    a_cut_link_is_reported(Tcp);
}

#[test]
fn a_cut_link_is_reported_in_the_set_time_on_ucx() {
    a_cut_link_is_reported(Ucx);
}

fn a_cut_link_is_reported(way: Way) {
    let Some(job) = way.job() else { return };
    if !has_firewall() {
        return;
    }
    isolated(&Setup::default().own_network(), || {
        let cut = "nft 'add table inet cut; \
            add chain inet cut in { type filter hook input priority 0; policy drop; }'";
        let reports = job.set("PUTLANE_LINK_TIMEOUT", "2s").set("JOB_CUT", cut).try_run("cut_link");
        assert_success(&reports);
        reports
            .iter()
            .for_each(|report| report.assert_says(&format!(" on lane {}: Connection timed out", way.lane())));
    });
}

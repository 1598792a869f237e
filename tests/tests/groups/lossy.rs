//! Whole jobs between machines that lose 2% of their packets. `TEST_JOBS` sets their number, as `make loss-test` does.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use putlane_tests::capi::Way;
use putlane_tests::machines::Machines;
use putlane_tests::plugin::Memory::Host;
use putlane_tests::plugin::{Comm, start};
use putlane_tests::process::{Setup, exit_at_once, two_sided};
use putlane_tests::stream;

/// Most of a job's time is spent waiting for what was lost.
const JOBS_AT_ONCE: usize = 6;
/// Without segmentation offload, a loss costs one packet and not a burst.
const LOSSY: &str = "direct eth0 10.1.0; for m in a b; do
    $m link set eth0 gso_max_segs 1
    ip netns exec $m nft 'add table inet loss; add chain inet loss in { type filter hook input priority 0; }
        add rule inet loss in numgen random mod 100 < 2 drop'
done";

/// Hands `run` the setups of the two machines for each job, whose number is in `TEST_JOB`.
fn run_jobs(run: impl Fn([Setup; 2]) + Sync) {
    let Some(machines) = Machines::new(LOSSY) else { return };
    let count = std::env::var("TEST_JOBS").map_or(JOBS_AT_ONCE, |count| count.parse().unwrap());
    let (next, test) = (AtomicUsize::new(0), thread::current().name().unwrap().to_owned());
    let work = || {
        for job in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&job| job < count) {
            run(["a", "b"].map(|machine| machines.on(machine).set("TEST_JOB", job.to_string())));
        }
    };
    // A process in which the test runs again plays its one part. It finds the test by the thread's name.
    let threads = if putlane_tests::process::is_rerun() { 1 } else { JOBS_AT_ONCE };
    thread::scope(|scope| {
        (0..threads)
            .for_each(|_| _ = thread::Builder::new().name(test.clone()).spawn_scoped(scope, work).unwrap());
    });
}

#[test]
fn jobs_of_four_ranks_start_move_their_data_and_end() {
    run_jobs(|[a, _]| {
        let way = Way::named("tcp", Setup::default()).unwrap().with(|setup| setup.within(&a));
        way.with(|setup| setup.set("TEST_ODD_RANKS_IN", "/run/netns/b")).check("small_job", 4);
    });
}

#[test]
fn plugin_pairs_start_move_their_data_and_end() {
    run_jobs(|[a, b]| {
        let report = two_sided(&a, &b, |side| {
            let (plugin, job) = (start(), std::env::var("TEST_JOB").unwrap().parse().unwrap());
            let mut comm = Comm::open(&plugin, &side, Host);
            stream::run(&mut comm, side.sends, job, 21, 24, drop).unwrap();
            if job % 2 == 0 {
                exit_at_once();
            }
        });
        report.assert_says("sends on lane tcp");
    });
}

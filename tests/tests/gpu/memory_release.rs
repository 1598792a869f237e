//! The default takes next to no GPU memory. The driver counts that for the whole card, so this test runs alone.

use putlane_tests::nccl::{on_release, on_socket, ranks_of, through_putlane_run};
use putlane_tests::needs::has_gpu;
use putlane_tests::paths::built;
use putlane_tests::process::{Setup, assert_success};

/// The MiB that each of two ranks holds with one, two and three communicators.
fn held(setup: Setup) -> Vec<i64> {
    let arguments = ["4194304", "memory", "another", "memory", "another", "memory"];
    let reports = ranks_of(&on_release(setup), 2, &built("gpu/nccl_check"), &[], &arguments);
    assert_success(&reports);
    let totals = reports[0].text.lines().filter_map(|line| line.strip_prefix("GPU MiB "));
    totals.map(|total| total.parse::<i64>().unwrap() / 2).collect()
}

#[test]
fn a_group_takes_at_most_16_mib_more_than_on_socket_and_the_process_nothing() {
    if has_gpu() {
        let (sockets, ours) = (held(on_socket()), held(through_putlane_run(Setup::default(), &[])));
        eprintln!("MiB a rank: {ours:?}, and on Socket {sockets:?}");
        let more: Vec<_> = ours.iter().zip(&sockets).map(|(ours, sockets)| ours - sockets).collect();
        let [first, second, third] = more[..] else { panic!("{more:?}") };
        assert!([first, second - first, third - second].iter().all(|&more| more <= 16), "{more:?}");
        assert!(first <= second - first + 2, "the first group pays for the process too: {more:?}");
    }
}

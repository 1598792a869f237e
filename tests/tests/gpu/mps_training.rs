//! PyTorch training under MPS, on every lane and on Socket at once.
//!
//! One MPS daemon serves 48 contexts. The four-rank jobs take 32 of them, so they share it with no other test.

use putlane_tests::nccl::{on_lane, on_socket, through_putlane_run, train};
use putlane_tests::needs::has_gpu;

fn training_matches_socket(ranks: usize, tolerance: f64) {
    if !has_gpu() {
        return;
    }
    std::thread::scope(|scope| {
        let on = |lane| (lane, scope.spawn(move || train(through_putlane_run(on_lane(lane), &[]), ranks)));
        let runs = ["shm", "tcp", "ucx", "cuda", "cuda-staged"].map(on);
        let (expected, _) = train(on_socket(), ranks);
        assert!(
            expected.len() == ranks * 24 && expected[11] < expected[0] * 0.9,
            "no training: {expected:?}"
        );
        for (lane, run) in runs {
            let (losses, reports) = run.join().unwrap();
            let agree = losses.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= tolerance * b);
            assert!(agree && losses.len() == expected.len(), "{lane}: {losses:?}, not {expected:?}");
            for report in reports {
                report.assert_lanes(&[lane]);
                let second_group = report.text.rsplit_once("losses ").unwrap().1;
                assert!(second_group.contains(&format!(" lane={lane} ")), "{}", report.text);
            }
        }
    });
}

#[test]
fn ddp_losses_equal_sockets_on_every_lane() {
    training_matches_socket(2, 0.0);
    // With more than two ranks, the order of a floating-point sum depends on NCCL's channels and protocol.
    training_matches_socket(4, 1e-5);
}

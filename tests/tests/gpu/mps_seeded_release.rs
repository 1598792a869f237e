//! One seeded scenario gives the same bytes in every mode as on NCCL's Socket. `TEST_SEED` chooses another.

use putlane_tests::lanes::{compressed, encrypted};
use putlane_tests::nccl::{
    on_lane, on_release, on_socket, only_named, ranks_of, through_putlane_run, with_gpu_buffers,
};
use putlane_tests::needs::has_gpu;
use putlane_tests::paths::built;
use putlane_tests::process::{Report, Setup, assert_success};

/// Four kinds of memory, nine operations, eager and captured, at three sizes.
const STEPS: usize = 4 * 9 * 2 * 3;

fn run(setup: Setup) -> Vec<Report> {
    let seed = std::env::var("TEST_SEED").unwrap_or("1".into());
    let reports = ranks_of(&on_release(setup), 2, &built("gpu/seeded"), &[], &["18000000", &seed]);
    assert_success(&reports);
    reports
}

fn steps(report: &Report) -> Vec<&str> {
    report.text.lines().filter(|line| line.starts_with("step ")).collect()
}

#[test]
fn every_mode_gives_the_bytes_that_socket_gives() {
    if !has_gpu() {
        return;
    }
    let launched = |setup| through_putlane_run(setup, &[]);
    let with_kernels = || Setup::default().set("PUTLANE_COLLECTIVES", "auto");
    let modes = [
        ("the default", launched(with_kernels()), "shm"),
        ("--gpu", through_putlane_run(with_kernels(), &["--gpu"]), "cuda"),
        ("the plugin alone", launched(Setup::default()), "shm"),
        ("--host", through_putlane_run(Setup::default(), &["--host"]), "shm"),
        ("the default between machines", launched(on_lane("tcp")), "tcp"),
        ("compressed and encrypted", launched(compressed(encrypted(on_lane("tcp")))), "tcp"),
        ("the plugin alone with --gpu", through_putlane_run(Setup::default(), &["--gpu"]), "cuda"),
        ("PUTLANE_BUFFERS=gpu", launched(Setup::default().set("PUTLANE_BUFFERS", "gpu")), "cuda"),
        ("GPU buffers with no import", launched(on_lane("cuda-staged")), "cuda-staged"),
        ("GPU buffers between machines", launched(with_gpu_buffers().set("PUTLANE_DIR", "/proc")), "tcp"),
        ("the bare plugin", only_named(Setup::default().set("NCCL_NET_GDR_LEVEL", "SYS")), "shm"),
        ("the bare plugin with GPU buffers", only_named(with_gpu_buffers()), "cuda"),
    ];
    let expected = run(on_socket());
    assert!(expected.iter().all(|rank| steps(rank).len() == STEPS), "{}", expected[0].text);
    // More jobs at once could starve each other of the GPU's blocks.
    for some in modes.chunks(3) {
        std::thread::scope(|scope| {
            for (mode, setup, lane) in some {
                let expected = &expected;
                scope.spawn(move || {
                    for (ours, sockets) in run(setup.clone()).iter().zip(expected) {
                        let (ours_steps, sockets) = (steps(ours), steps(sockets));
                        let wrong: Vec<_> =
                            sockets.iter().filter(|step| !ours_steps.contains(step)).collect();
                        assert!(wrong.is_empty(), "{mode} differs from Socket in {wrong:#?}");
                        ours.assert_lanes(&[lane]);
                        if *mode == "compressed and encrypted" {
                            ours.assert_says(", encrypted");
                            assert!(ours.compression() > 1.0, "{}", ours.text);
                        }
                        assert_eq!(
                            ours.collectives_lane().is_some(),
                            ["the default", "--gpu"].contains(mode)
                        );
                    }
                });
            }
        });
    }
}

//! A connection that has warmed up allocates nothing, on any lane.

use std::ffi::c_ulong;

use putlane_tests::conformance::End;
use putlane_tests::hosts::Ucx;
use putlane_tests::lanes::{compressed, encrypted, tcp};
use putlane_tests::paths::built;
use putlane_tests::plugin::Memory::{self, Host, Vmm};
use putlane_tests::plugin::{Comm, start, transfer};
use putlane_tests::process::{Setup, isolated};

fn allocates_nothing(setup: Setup, memory: Memory, lane: &str) {
    let setup = setup.fake_gpu().set("LD_PRELOAD", built("doubles/count_allocations.so"));
    let report = isolated(&setup.set("PUTLANE_COPY_THREADS", "1"), || {
        let program = libloading::os::unix::Library::this();
        // SAFETY: the preloaded library has this function.
        let allocations =
            unsafe { program.get::<extern "C" fn() -> c_ulong>("putlane_allocations") }.unwrap();
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        (sender.memory, receiver.memory) = (memory, memory);
        let (from, to) = (sender.buffer(1 << 20), receiver.buffer(1 << 20));
        let mut rounds = |count: usize| {
            for len in [0, 8, 70_001, 1 << 20].repeat(count) {
                transfer(&mut sender, from.part(0, len), &mut receiver, to, len);
            }
            allocations()
        };
        // Streams open within the first few ticks of the clock.
        let warm = rounds(50);
        assert!(warm > 0, "the counter does not see the plugin");
        assert_eq!(rounds(100), warm);
    });
    report.assert_lanes(&[lane]);
}

#[test]
fn steady_state_allocates_nothing_on_shm() {
    allocates_nothing(Setup::default(), Host, "shm");
}

#[test]
fn steady_state_allocates_nothing_on_cuda() {
    allocates_nothing(putlane_tests::lanes::cuda(), Vmm, "cuda");
}

#[test]
fn steady_state_allocates_nothing_with_the_copy_kernel() {
    allocates_nothing(Setup::default().set("FAKE_CUDA_MPS", "1"), Vmm, "cuda");
}

#[test]
fn steady_state_allocates_nothing_on_cuda_staged() {
    allocates_nothing(Setup::default().set("PUTLANE_LANES", "cuda-staged"), Vmm, "cuda-staged");
}

#[test]
fn steady_state_allocates_nothing_with_compression_and_encryption() {
    allocates_nothing(compressed(encrypted(tcp())), Host, "tcp");
}

#[test]
fn steady_state_allocates_nothing_on_tcp() {
    allocates_nothing(tcp(), Host, "tcp");
}

#[test]
fn steady_state_allocates_nothing_on_tcp_with_gpu_buffers() {
    allocates_nothing(tcp(), Vmm, "tcp");
}

#[test]
fn steady_state_allocates_nothing_on_ucx() {
    if Ucx::System.prefix().is_some() {
        allocates_nothing(Setup::default().set("PUTLANE_LANES", "ucx"), Host, "ucx");
    }
}

//! A GPU copy that fails, or a helper that dies, is an error at both ends.

use std::io::{Read, Write};
use std::thread::sleep;
use std::time::Duration;

use nccl_sys::{CUDA_ERROR, REMOTE_ERROR, SYSTEM_ERROR};
use putlane_tests::conformance::End;
use putlane_tests::eventually;
use putlane_tests::plugin::Memory::{Host, Legacy, Vmm};
use putlane_tests::plugin::{Comm, start, transfer};
use putlane_tests::process::{Setup, children, die, isolated, signal, with_a_death};

use super::fails_soon;

#[test]
fn a_dead_helper_is_an_error() {
    let report = isolated(&putlane_tests::lanes::cuda(), || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        (sender.memory, receiver.memory) = (Legacy, Host);
        let (from, to) = (sender.buffer(1000), receiver.buffer(1000));
        transfer(&mut sender, from, &mut receiver, to, 1);
        children().into_iter().for_each(|helper| signal(helper, libc::SIGKILL));
        sleep(Duration::from_millis(100));
        let request = receiver.receive(&[to]);
        fails_soon(SYSTEM_ERROR, || sender.try_send(from).and_then(|send| sender.test(send.unwrap())));
        fails_soon(REMOTE_ERROR, || receiver.test(request));
    });
    report.assert_says("lost putlane-helper");
}

#[test]
fn the_helper_does_not_outlive_a_killed_process() {
    with_a_death(&putlane_tests::lanes::cuda(), |side| {
        let plugin = start();
        let mut comm = Comm::open(&plugin, &side, Legacy);
        if side.sends {
            comm.buffer(1000);
            (&side.socket).write_all(&children()[0].to_ne_bytes()).unwrap();
            die();
        }
        let mut id = [0; 4];
        (&side.socket).read_exact(&mut id).unwrap();
        let state = || std::fs::read_to_string(format!("/proc/{}/stat", u32::from_ne_bytes(id)));
        eventually(|| (!state().is_ok_and(|state| !state.contains(") Z "))).then_some(()));
    });
}

fn a_gpu_fault_fails_both_ends(setup: Setup) {
    let report =
        isolated(&setup.fake_gpu().by_default("PUTLANE_LANES", putlane_tests::lanes::ALWAYS_CUDA), || {
            let plugin = start();
            let (mut sender, mut receiver) = Comm::pair(&plugin);
            (sender.memory, receiver.memory) = (Vmm, Vmm);
            let (from, to) = (sender.buffer(1024), receiver.buffer(1024));
            transfer(&mut sender, from, &mut receiver, to, 1);
            // SAFETY: the plugin's one thread does not read the environment.
            unsafe { std::env::set_var("FAKE_CUDA_FAULT", "1") };
            let (request, mut send) = (receiver.receive(&[to]), None);
            fails_soon(CUDA_ERROR, || match send {
                None => sender.try_send(from).map(|started| send = started).map(|()| None),
                Some(send) => sender.test(send),
            });
            fails_soon(REMOTE_ERROR, || receiver.test(request));
        });
    report.assert_says("it failed: ");
}

#[test]
fn a_failed_copy_fails_both_ends() {
    a_gpu_fault_fails_both_ends(Setup::default());
}

#[test]
fn a_failed_batch_kernel_fails_both_ends() {
    a_gpu_fault_fails_both_ends(Setup::default().set("FAKE_CUDA_MPS", "1"));
}

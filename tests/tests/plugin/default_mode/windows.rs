//! The GIN and RMA device harms no job in any release of NCCL.

use std::ptr::null_mut;

use libloading::Library;
use nccl_sys::SUCCESS;
use nccl_sys::net::Opaque;
use nccl_sys::rma::{GinV11, RmaV14};
use putlane_tests::paths::{built, plugin_path};
use putlane_tests::plugin::{communicator, logger};
use putlane_tests::process::{Setup, isolated};

fn table<T>(name: &str) -> &'static T {
    // SAFETY: it is our own library, which is never unloaded, and each caller names the symbol's type.
    unsafe { &**Library::new(plugin_path()).unwrap().get::<*const T>(name).unwrap() }
}

fn pose_as(release: &str) {
    // SAFETY: no other thread of these tests reads the environment meanwhile.
    unsafe { std::env::set_var("FAKE_NCCL_VERSION", release) };
}

fn devices_in(release: &str) -> i32 {
    pose_as(release);
    let (_network, rma, mut count) = (communicator(12), table::<RmaV14>("ncclRmaPlugin_v14"), -1);
    // SAFETY: the outputs are live locals.
    let statuses = unsafe { [(rma.init)(&mut null_mut(), 0, logger()), (rma.devices)(&mut count)] };
    assert_eq!(statuses, [SUCCESS; 2]);
    count
}

fn without_gin_kernels() -> Setup {
    Setup::default().set("NCCL_SYM_GIN_KERNELS_ENABLE", "0")
}

#[test]
fn an_unknown_release_gets_no_device() {
    isolated(&without_gin_kernels(), || assert_eq!(["24000", "-1", "22809"].map(devices_in), [0, 0, 1]));
}

#[test]
fn pytorch_gets_no_device_in_a_release_in_which_it_would_crash() {
    let setup = without_gin_kernels().set("LD_PRELOAD", built("doubles/pytorch.so"));
    isolated(&setup, || assert_eq!(["22809", "22903", "22907"].map(devices_in), [0, 0, 1]));
}

/// NCCL's `struct ncclGinState` starts with the table and the instance. Its four contexts are words 8 to 11.
#[test]
fn an_early_query_of_errors_finds_contexts_without_one() {
    isolated(&Setup::default(), || {
        let gin = table::<GinV11>("ncclGinPlugin_v11");
        let after_init = |release, first: Opaque| {
            pose_as(release);
            let mut state = [null_mut(); 16];
            state[0] = first;
            // SAFETY: the output lies in a live local, as NCCL's does in its state.
            assert_eq!(unsafe { (gin.init)(state.as_mut_ptr().add(1), 0, logger()) }, SUCCESS);
            (2..16).filter(|&word| !state[word].is_null()).map(|word| (word, state[word])).collect::<Vec<_>>()
        };
        let ours = std::ptr::from_ref(gin).cast_mut().cast();
        let (words, contexts): (Vec<_>, Vec<_>) = after_init("22809", ours).into_iter().unzip();
        assert_eq!(words, [8, 9, 10, 11]);
        // SAFETY: NCCL reads its flag from within so many bytes.
        assert!(contexts.iter().all(|context| unsafe { *context.cast::<[u8; 512]>() } == [0; 512]));
        assert_eq!([after_init("22809", null_mut()), after_init("22907", ours)], [[]; 2]);
    });
}

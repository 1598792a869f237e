//! A job that encrypts NCCL's sockets sends nothing in clear through us.

use std::ffi::c_int;

use nccl_sys::Logger;
use putlane_tests::conformance::End;
use putlane_tests::plugin::{Comm, load, symbol_of_double, transfer};
use putlane_tests::process::{Setup, isolated};

/// Connects as an NCCL of this build that has set this mode. `cause` is why it must encrypt.
fn connects(build: &str, mode: c_int, variables: &[(&str, &str)], cause: Option<&str>) {
    let setup = Setup::default()
        .set("FAKE_NCCL_VERSION", "23207")
        .set("PUTLANE_LANES", "tcp")
        .set("PUTLANE_VERBOSE", "on");
    let setup = variables.iter().fold(setup, |setup, (name, value)| setup.set(name, value));
    let report = isolated(&setup, || {
        let (logger, mut earlier, mut plugin) =
            (symbol_of_double::<Logger>(build, "fake_nccl_logger"), load(12), load(12));
        earlier.init(logger).unwrap();
        assert_eq!(symbol_of_double::<extern "C" fn(c_int) -> c_int>(build, "ncclSetEncryption")(mode), 0);
        plugin.init(logger).unwrap();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to) = (sender.buffer(1000), receiver.buffer(1000));
        transfer(&mut sender, from, &mut receiver, to, 1);
    });
    assert_eq!(report.text.contains(", encrypted"), cause.is_some(), "{}", report.text);
    report.assert_says(cause.unwrap_or_default());
}

macro_rules! cases {
    ($($name:ident: $build:literal, $mode:literal, [$($variable:ident = $value:literal)*] => $cause:expr;)*) => {
        $(#[test]
        fn $name() {
            connects($build, $mode, &[$((stringify!($variable), $value))*], $cause);
        })*
    };
}

cases! {
    a_job_that_encrypts_gets_our_encryption: "nccl_tls", 1, [] => Some("the program has called ncclSetEncryption");
    it_keeps_the_lanes_of_one_machine: "nccl_tls", 1, [PUTLANE_LANES = "shm,tcp"] => None;
    it_may_allow_plaintext: "nccl_tls", 1, [PUTLANE_ENCRYPT = "Off"] => None;
    a_job_that_does_not_encrypt_runs: "nccl_tls", 0, [] => None;
    a_stripped_build_might_encrypt: "nccl_tls_stripped", 0, [] => Some("this NCCL can encrypt");
    a_stripped_build_without_tls_cannot: "nccl_without_tls_stripped", 0, [] => None;
    a_build_that_hides_its_release_might: "nccl_tls", 1, [FAKE_NCCL_VERSION = "-1"] => Some("the program");
    it_can_be_asked_for: "nccl_tls", 0, [PUTLANE_ENCRYPT = "on"] => Some("");
}

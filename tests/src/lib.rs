//! What the integration tests share. They run against the tree that `make test` installs in `build/`.

pub mod capi;
pub mod collectives;
pub mod command;
pub mod conformance;
pub mod faults;
pub mod group;
pub mod hosts;
pub mod imports;
pub mod kernels;
pub mod lanes;
pub mod machines;
pub mod matrix;
pub mod nccl;
pub mod needs;
pub mod ompi;
pub mod packages;
pub mod paths;
pub mod plugin;
pub mod process;
pub mod ranks;
pub mod rdma;
pub mod rma;
pub mod storage;
pub mod stream;
pub mod ucc;

use std::fs;
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// A time limit, which an emulated machine stretches by TEST_SLOWDOWN.
pub fn patience(seconds: u64) -> Duration {
    static SLOWDOWN: LazyLock<u64> =
        LazyLock::new(|| std::env::var("TEST_SLOWDOWN").map_or(1, |factor| factor.parse().unwrap()));
    Duration::from_secs(seconds * *SLOWDOWN)
}

/// Polls until there is a value. A test that would hang fails instead.
#[track_caller]
pub fn eventually<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + patience(60);
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out");
        std::thread::yield_now();
    }
}

/// Bytes that differ with the seed and repeat nowhere. With an odd seed they can be compressed, as floats can.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    if seed % 2 == 1 {
        bytes.iter_mut().skip(3).step_by(4).for_each(|exponent| *exponent = 0x38 | *exponent & 7);
    }
    bytes
}

/// Like `assert_eq!`, but names the first difference instead of printing megabytes.
#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8]) {
    if actual != expected {
        let first = actual.iter().zip(expected).position(|(a, b)| a != b);
        panic!("{} bytes differ from the {} expected, first at {first:?}", actual.len(), expected.len());
    }
}

/// Asserts that a generated file has this text. Under `make generated` it is given the text first.
#[track_caller]
pub fn assert_current(path: &Path, expected: &str) {
    if std::env::var_os("TEST_REWRITES").is_some() {
        fs::write(path, expected).unwrap();
    }
    assert!(
        fs::read_to_string(path).is_ok_and(|text| text == expected),
        "{path:?} is stale: run `make generated`"
    );
}

/// A port for a program that is about to listen on loopback. It lies below those that the kernel hands out, of which
/// another test may get any at any moment.
pub fn free_port() -> u16 {
    let is_free = |&port: &u16| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok();
    std::iter::repeat_with(|| fastrand::u16(20000..30000)).take(100).find(is_free).unwrap()
}

//! Repeats a test on several releases of UCC or Open MPI.

use crate::ompi::{DEBIAN, V4_1_1, V4_1_6, V5_0};

/// The host that a test of this name runs on, as `Job::stock` and `Job::on` take it.
pub fn host_named(test: &str) -> &'static str {
    match test {
        "debian" => DEBIAN,
        "v4_1_1" => V4_1_1,
        "v4_1_6" => V4_1_6,
        "v5_0" => V5_0,
        "v1_5" => "1.5",
        "v1_6" => "1.6",
        "v1_8" => "1.8",
        _ => panic!("{test} is no host"),
    }
}

/// Makes each function of a job into one test for each host. Only `make test-all` runs those after a `+`.
/// The file supplies `fn stock(host) -> Option<Job>`.
#[macro_export]
macro_rules! on_each_host {
    ($($test:ident: $($host:ident)* $(+ $($older:ident)*)?);+ $(;)?) => {$(
        mod $test {
            fn on(host: &str) {
                super::stock($crate::matrix::host_named(host)).map_or((), super::$test)
            }
            $(#[test]
            fn $host() {
                on(stringify!($host))
            })*
            $($(#[test]
            #[ignore = "run `make test-all`"]
            fn $older() {
                on(stringify!($older))
            })*)?
        }
    )*};
}

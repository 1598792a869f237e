//! Finds the built tree, the test doubles and the real hosts, and says so when a test has to skip.

use std::io::Write;
use std::path::{Path, PathBuf};

use putlane_lanes::cuda;

/// The checkout. Test programs may have been built elsewhere and copied into it.
pub fn root() -> PathBuf {
    let program = std::env::current_exe().unwrap();
    let around_program = program.ancestors().find(|folder| folder.join("tests/doubles").is_dir());
    around_program.unwrap_or(Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()).into()
}

/// A file that make builds.
pub fn built(path: &str) -> PathBuf {
    let path = root().join("build").join(path);
    assert!(path.exists(), "{} is missing: run the tests with `make test`", path.display());
    path
}

pub fn plugin_path() -> PathBuf {
    // `make asan-test` names its own build.
    std::env::var_os("TEST_PLUGIN").map_or_else(|| built("tree/lib/libnccl-net-putlane.so"), Into::into)
}

/// Written past the test runner's capture, so that it shows in a passing run.
pub fn say_skipped(reason: &str) {
    let line = format!("SKIPPED {}: {reason}\n", std::thread::current().name().unwrap());
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Skips a test that CI must run.
pub fn skip(reason: &str) {
    assert!(std::env::var_os("CI").is_none(), "CI may not skip this test: {reason}");
    say_skipped(reason);
}

/// Whether there is a GPU. Without one the test skips, except under `make gpu-test`.
pub fn has_gpu() -> bool {
    let Err(reason) = cuda::driver::get() else { return true };
    assert!(std::env::var_os("TEST_NEEDS_GPU").is_none(), "{reason}");
    say_skipped(&reason.to_string());
    false
}

/// Whether this user may make PID, network and mount namespaces.
pub fn may_make_namespaces() -> bool {
    let arguments = ["--map-root-user", "--pid", "--net", "--fork", "--mount-proc", "true"];
    std::process::Command::new("unshare").args(arguments).status().is_ok_and(|status| status.success())
}

/// An installation of UCX.
#[derive(Clone, Copy, Debug)]
pub enum Ucx {
    System,
    CondaForge,
}

impl Ucx {
    /// Its prefix. Without one the test skips.
    pub fn prefix(self) -> Option<PathBuf> {
        let is_on_system = || {
            let cache = std::process::Command::new("/sbin/ldconfig").arg("-p").output();
            cache.is_ok_and(|cache| String::from_utf8_lossy(&cache.stdout).contains("libucp.so.0"))
        };
        let (prefix, advice) = match self {
            Self::System => {
                (is_on_system().then(|| "/usr".into()), "the system has no libucp.so.0 (Debian: libucx0)")
            }
            Self::CondaForge => (
                Some(root().join(".hosts/ucx")).filter(|prefix| prefix.join("lib/libucp.so.0").exists()),
                "conda-forge's ucx was not fetched; that needs micromamba, mamba or conda",
            ),
        };
        if prefix.is_none() {
            skip(advice);
        }
        prefix
    }
}

//! Finds the built tree, the test doubles and the real hosts.

use std::path::{Path, PathBuf};

use crate::needs::{conda_host, has_package};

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
        match self {
            Self::System => has_package("libucx0", is_on_system()).then(|| "/usr".into()),
            Self::CondaForge => conda_host("ucx"),
        }
    }
}

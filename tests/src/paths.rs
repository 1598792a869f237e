//! Finds the checkout, what make has built in it, and the system's tools.

use std::path::{Path, PathBuf};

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

/// The search path with the administrator's tools, which a user may run in namespaces of their own.
pub fn search_path() -> String {
    format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default())
}

//! Finds the real installations of UCX.

use std::path::PathBuf;

use crate::needs::{conda_host, has_package};

/// An installation of UCX.
#[derive(Clone, Copy, Debug)]
pub enum Ucx {
    System,
    CondaForge,
}

impl Ucx {
    /// The folder in which it is installed. `None` if the test has to skip.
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

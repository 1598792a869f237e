//! The installation that this program is part of.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

/// A file under the installation's `lib`.
pub fn library(name: &str) -> Result<PathBuf> {
    let program = std::env::current_exe().context("finding this program")?;
    let path = program.ancestors().nth(2).unwrap_or(&program).join("lib").join(name);
    ensure!(path.exists(), "{} is missing; `make install` puts it beside bin/putlane", path.display());
    Ok(path)
}

/// The NCCL net plugin.
pub fn plugin() -> Result<PathBuf> {
    library("libnccl-net-putlane.so")
}

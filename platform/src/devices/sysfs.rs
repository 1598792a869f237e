//! Reading sysfs, of which a sandbox may show little or nothing.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::os::limits::unless_scarce;

pub fn children(directory: &Path) -> Result<Vec<(String, PathBuf)>> {
    let entries = unless_scarce(format_args!("listing {}", directory.display()), fs::read_dir(directory))?;
    let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into(), entry.path());
    let mut children: Vec<_> = entries.into_iter().flatten().flatten().map(named).collect();
    children.sort();
    Ok(children)
}

pub fn read(directory: &Path, file: &str) -> Result<String> {
    let path = directory.join(file);
    let text = unless_scarce(format_args!("reading {}", path.display()), fs::read_to_string(&path))?;
    Ok(text.unwrap_or_default().trim().into())
}

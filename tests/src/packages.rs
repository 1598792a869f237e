//! What is released: the symbols of each library, and the packages, installed outside the checkout.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::paths::{built, root};
use crate::process::{assert_success, run_together};

/// The symbols that tests/exports.txt lists for one library, in alphabetical order.
pub fn released_symbols(library: &str) -> Vec<String> {
    let listed = std::fs::read_to_string(root().join("tests/exports.txt")).unwrap();
    let symbols = listed.lines().filter_map(|line| line.strip_prefix(library)?.strip_prefix(' '));
    let symbols: Vec<_> = symbols.map(String::from).collect();
    assert!(!symbols.is_empty(), "tests/exports.txt lists nothing for {library}");
    symbols
}

fn package(ending: &str) -> PathBuf {
    let folder = built(&std::env::var("TEST_PACKAGES").unwrap_or("packages".into()));
    let ending = format!("{}{ending}", std::env::consts::ARCH);
    let mut files = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    files.find(|path| path.to_string_lossy().ends_with(&ending)).unwrap()
}

/// Both packages end up as the tree `putlane` in the scratch folder.
fn install(command: Command, scratch: &TempDir, program: &str) -> PathBuf {
    assert_success(&run_together(vec![command], scratch));
    scratch.path().join(program)
}

/// Unpacks the tarball into the scratch folder, and returns its `putlane` command.
pub fn unpack_tarball(scratch: &TempDir) -> PathBuf {
    let mut tar = Command::new("tar");
    tar.arg("-xf")
        .arg(package(".tar.gz"))
        .arg("--transform=s,^putlane-[^/]*,putlane,")
        .current_dir(scratch.path());
    install(tar, scratch, "putlane/bin/putlane")
}

/// Installs the wheel into the scratch folder, and returns its `putlane` command, which needs that folder on
/// PYTHONPATH.
pub fn install_wheel(scratch: &TempDir) -> PathBuf {
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--no-index", "--target"]).arg(scratch.path()).arg(package(".whl"));
    install(pip, scratch, "bin/putlane")
}

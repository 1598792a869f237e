//! What `make dist` builds, installed outside the checkout.

use std::path::PathBuf;
use std::process::Command;

use crate::hosts::built;
use crate::process::{Scratch, assert_success, run_together};

fn package(ending: &str) -> PathBuf {
    let mut files = built("dist").read_dir().unwrap().map(|entry| entry.unwrap().path());
    files.find(|path| path.to_string_lossy().ends_with(ending)).unwrap()
}

/// Both packages end up as the tree `putlane` in the scratch folder.
fn install(command: Command, scratch: &Scratch, program: &str) -> PathBuf {
    assert_success(&run_together(vec![command], scratch));
    scratch.0.join(program)
}

/// Returns the `putlane` command.
pub fn unpack_tarball(scratch: &Scratch) -> PathBuf {
    let mut tar = Command::new("tar");
    tar.arg("-xf")
        .arg(package(".tar.gz"))
        .arg("--transform=s,^putlane-[^/]*,putlane,")
        .current_dir(&scratch.0);
    install(tar, scratch, "putlane/bin/putlane")
}

/// Returns the `putlane` command, which needs the scratch folder on PYTHONPATH.
pub fn install_wheel(scratch: &Scratch) -> PathBuf {
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--no-index", "--target"]).arg(&scratch.0).arg(package(".whl"));
    install(pip, scratch, "bin/putlane")
}

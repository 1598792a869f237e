//! DeepSpeed's launcher passes on `NCCL_*`, and the lines of a file. Its ranks would lack our kernels and settings, even
//! `PUTLANE_ENCRYPT`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Write;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::{env, fs};

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};

const FILE: &str = "DS_ENV_FILE";

/// Names a file of these variables and then the user's own, which so win. It is open in the launcher that we become, and
/// goes with that.
pub fn forwarding(variables: &BTreeMap<String, OsString>) -> Result<(&'static str, OsString)> {
    let name = env::var_os(FILE).unwrap_or(".deepspeed_env".into());
    let folders = env::home_dir().into_iter().chain([".".into()]);
    let own = folders.filter_map(|folder| fs::read(folder.join(&name)).ok()).filter(|text| !text.is_empty());
    let ours = variables.iter().map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat());
    let mut file = fs::File::from(memfd_create("putlane-deepspeed", MemfdFlags::empty())?);
    for text in ours.chain(own) {
        file.write_all(&[text.trim_ascii_end(), b"\n"].concat())
            .context("listing variables for DeepSpeed")?;
    }
    Ok((FILE, format!("/proc/self/fd/{}", file.into_raw_fd()).into()))
}

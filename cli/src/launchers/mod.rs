//! Has a launcher pass our variables on to ranks on other machines, which get only those that it is told of.

mod deepspeed;
mod mpirun;

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use putlane_platform::launcher::LauncherTask;

pub type Variables = Vec<(&'static str, OsString)>;

/// The variables that make the command pass on `ours` and the user's settings. With `may_hide_mpirun`, it may be a script
/// that starts that.
pub fn forwarding(ours: &Variables, command: &[OsString], may_hide_mpirun: bool) -> Result<Variables> {
    let name = command.first().and_then(|program| Path::new(program).file_stem()?.to_str());
    Ok(match name {
        _ if ours.is_empty() => Variables::new(),
        Some("deepspeed" | "ds") => vec![deepspeed::forwarding(&needed_elsewhere(ours))?],
        _ if LauncherTask::find().is_some() => Variables::new(),
        Some("mpirun" | "mpiexec" | "orterun") => mpirun::forwarding(&needed_elsewhere(ours), command),
        // What a script gives its launcher cannot be seen from here.
        _ if may_hide_mpirun => mpirun::forwarding(&needed_elsewhere(ours), &[]),
        _ => Variables::new(),
    })
}

fn needed_elsewhere(ours: &Variables) -> BTreeMap<String, OsString> {
    let settings = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let settings = settings.filter(|(name, _)| name.starts_with("PUTLANE_") || name == "JULIA_MPI_HAS_CUDA");
    // Another machine's own library path may be the only one that works there, so it stays unless NCCL needs ours.
    let needs_path = ours.iter().any(|(name, value)| *name == "NCCL_NET_PLUGIN" && value == "putlane");
    let ours = ours.iter().filter(|(name, _)| *name != "LD_LIBRARY_PATH" || needs_path);
    settings.chain(ours.map(|(name, value)| (name.to_string(), value.clone()))).collect()
}

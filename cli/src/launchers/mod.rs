//! Has a launcher pass our variables on to ranks on other machines, which get only those that it is told of.

mod deepspeed;
mod mpirun;

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;
use putlane_platform::launcher::LauncherTask;
use putlane_platform::settings::names_our_network;

pub type Variables = Vec<(&'static str, OsString)>;

/// A command that starts ranks on other machines, with variables from this one.
enum Launcher {
    DeepSpeed,
    Mpirun,
    /// It passes on every variable unasked.
    Slurm,
}

fn launcher(command: &[OsString]) -> Option<Launcher> {
    match Path::new(command.first()?).file_stem()?.to_str()? {
        "deepspeed" | "ds" => Some(Launcher::DeepSpeed),
        "mpirun" | "mpiexec" | "orterun" => Some(Launcher::Mpirun),
        "srun" | "sbatch" | "salloc" => Some(Launcher::Slurm),
        _ => None,
    }
}

/// Whether what is decided here may hold for ranks on other machines.
pub fn reaches_other_machines(command: &[OsString]) -> bool {
    launcher(command).is_some()
}

/// The variables that make the command pass on `ours` and the user's settings. With `may_hide_mpirun`, it may be a script
/// that starts that.
pub fn forwarding(ours: &Variables, command: &[OsString], may_hide_mpirun: bool) -> Result<Variables> {
    Ok(match launcher(command) {
        _ if ours.is_empty() => Variables::new(),
        Some(Launcher::DeepSpeed) => vec![deepspeed::forwarding(&needed_elsewhere(ours))?],
        _ if LauncherTask::find().is_some() => Variables::new(),
        Some(Launcher::Mpirun) => mpirun::forwarding(&needed_elsewhere(ours), command),
        // What a script gives its launcher cannot be seen from here.
        _ if may_hide_mpirun => mpirun::forwarding(&needed_elsewhere(ours), &[]),
        _ => Variables::new(),
    })
}

fn needed_elsewhere(ours: &Variables) -> BTreeMap<String, OsString> {
    let is_for_us = |(name, value): &(String, OsString)| match name.as_str() {
        "NCCL_NET" => names_our_network() == Some(true),
        "NCCL_NET_PLUGIN" => value.to_string_lossy().contains("putlane"),
        name => name.starts_with("PUTLANE_") || name == "JULIA_MPI_HAS_CUDA",
    };
    let settings = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let ours = ours.iter().map(|(name, value)| (name.to_string(), value.clone()));
    let mut needed = BTreeMap::from_iter(settings.filter(is_for_us).chain(ours));
    // Another machine's own library path may be the only one that works there, so it stays unless NCCL needs ours.
    if needed.get("NCCL_NET_PLUGIN").is_none_or(|plugin| plugin != "putlane") {
        needed.remove("LD_LIBRARY_PATH");
    }
    needed
}

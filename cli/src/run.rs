//! `putlane run`: sets the environment, then becomes the program, so that signals and the status are its own.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use putlane_core::nccl::buffers::size;
use putlane_platform::devices::{self, Port};
use putlane_platform::settings::{JobSettings, Settings};

use crate::launcher::Task;
use crate::nccl_settings::NcclSettings;
use crate::site::{COMPARE, UNMEASURED};
use crate::tree;

/// The settings that spend memory for speed. docs/performance.md says what they buy.
pub const GPU_PRESET: &[(&str, &str)] = &[
    ("NCCL_BUFFSIZE", "8388608"),
    ("NCCL_P2P_NET_CHUNKSIZE", "1048576"),
    ("NCCL_MIN_NCHANNELS", "16"),
    ("NCCL_NCHANNELS_PER_NET_PEER", "16"),
];
/// NCCL lets our number of channels override these limits.
const MOST_CHANNELS: [&str; 3] = ["NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS", "NCCL_MAX_CTAS"];
/// The other ways to choose the least number of channels.
const LEAST_CHANNELS: [&str; 2] = ["NCCL_MIN_NRINGS", "NCCL_MIN_CTAS"];

#[derive(clap::Args)]
pub struct Options {
    /// Keeps NCCL's buffers in host memory. By default they are on the GPU wherever that helps
    #[arg(long, conflicts_with = "gpu")]
    host: bool,
    /// Always uses GPU buffers, and spends about 1 GiB of GPU memory a communicator on faster long messages
    #[arg(long)]
    gpu: bool,
    /// Also preloads the UCC shim
    #[arg(long)]
    ucc: bool,
    /// Also preloads the Open MPI shim
    #[arg(long)]
    ompi: bool,
    /// Prints the settings as shell lines, and runs nothing
    #[arg(long)]
    print: bool,
    /// The program and its arguments
    #[arg(trailing_var_arg = true, required_unless_present = "print")]
    command: Vec<OsString>,
}

pub type Variables = Vec<(&'static str, OsString)>;

/// What makes any release of NCCL load the plugin, and fail rather than fall back to another network.
pub fn plugin_variables() -> Result<Variables> {
    // This folder holds only the plugin, so no other library's lookup changes. It has the default name too,
    // which is all that some releases look for once they have unloaded a plugin.
    let folder = tree::library("putlane")?;
    Ok(vec![
        ("NCCL_NET", "putlane".into()),
        ("NCCL_NET_PLUGIN", "putlane".into()),
        ("LD_LIBRARY_PATH", prepended("LD_LIBRARY_PATH", &[folder])?),
    ])
}

fn prepended(name: &str, paths: &[PathBuf]) -> Result<OsString> {
    // The loader has no way to quote these.
    let separators: &[u8] = if name == "LD_PRELOAD" { b": " } else { b":;" };
    for path in paths {
        let is_whole = !path.as_os_str().as_bytes().iter().any(|byte| separators.contains(byte));
        ensure!(is_whole, "{name} cannot hold {}; move the installation", path.display());
    }
    let present = env::var_os(name).unwrap_or_default();
    // An empty entry would mean the working directory.
    let others = env::split_paths(&present).filter(|other| !paths.contains(other) && !present.is_empty());
    Ok(env::join_paths(paths.iter().cloned().chain(others))?)
}

/// `--gpu`'s settings, within the user's own limits on channels.
fn gpu_preset(nccl: &NcclSettings) -> Variables {
    let most = MOST_CHANNELS.iter().filter_map(|name| size(&nccl.get(name))).min();
    let has_least = LEAST_CHANNELS.iter().any(|name| !nccl.get(name).is_empty());
    let within_limits = |&(name, value): &(&'static str, &str)| match most {
        _ if has_least && name == "NCCL_MIN_NCHANNELS" => None,
        Some(most) if name.contains("NCHANNELS") && Some(most) < size(value) => {
            Some((name, most.max(1).to_string().into()))
        }
        _ => Some((name, value.into())),
    };
    GPU_PRESET.iter().filter_map(within_limits).collect()
}

/// What NCCL and the plugin need, less what the user has set.
fn nccl_variables(options: &Options) -> Result<Variables> {
    let nccl = NcclSettings::read();
    if let Some(setting) = nccl.other_network() {
        eprintln!("putlane: NCCL runs without putlane, because {setting} is set; unset it to use the plugin");
        return Ok(Variables::new());
    }
    let mut variables = plugin_variables()?;
    // On Grace, NCCL takes a device with no PCI path for one that can carry LL128. Our tuner keeps that off, and this
    // does so under any other. Within a node it changes nothing.
    variables.push(("NCCL_LL128_C2C", "0".into()));
    // Our GIN device would otherwise take ReduceScatter on windows off the net path, and cost a spinning thread. Beside
    // an RDMA card the device is NCCL's own, and its kernels run as they do without us.
    let devices = devices::discover().unwrap_or_default();
    if devices::has_rdma(&devices) {
        say_unmeasured()?;
    } else {
        variables.push(("NCCL_SYM_GIN_KERNELS_ENABLE", "0".into()));
    }
    // NCCL's own rule keeps GPUDirect off an adapter that lies far from the GPU, where it is slow or fails.
    let has_placed_adapter =
        devices.iter().any(|device| matches!(device.port, Port::Rdma { pci_path: Some(_), .. }));
    if options.gpu || !(options.host || has_placed_adapter) {
        variables.push(("NCCL_NET_GDR_LEVEL", "SYS".into()));
    }
    if options.gpu {
        variables.extend(gpu_preset(&nccl));
    }
    variables.retain(|(name, _)| name.starts_with("LD_") || nccl.get(name).is_empty());
    // NCCL would end the job for want of the adapters that this names. Its Socket transport ignores it.
    if !devices::has_rdma(&devices) && !nccl.get("NCCL_NET_FORCE_MERGE").is_empty() {
        variables.push(("NCCL_NET_FORCE_MERGE", ";".into()));
    }
    // A user who has set NCCL's level has chosen the buffers.
    let has_chosen = !nccl.get("NCCL_NET_GDR_LEVEL").is_empty() || !nccl.get("PUTLANE_BUFFERS").is_empty();
    let buffers = [(options.host, "host"), (options.gpu, "gpu"), (!has_chosen, "auto")];
    variables.extend(
        buffers.into_iter().find(|(is_it, _)| *is_it).map(|(_, value)| ("PUTLANE_BUFFERS", value.into())),
    );
    Ok(variables)
}

/// Of a launcher's tasks, only the first says it.
fn say_unmeasured() -> Result<()> {
    if !JobSettings::from_env()?.quiet && Task::find().is_none_or(|task| task.rank == 0) {
        eprintln!("putlane: {UNMEASURED}; {COMPARE}");
    }
    Ok(())
}

fn variables(options: &Options) -> Result<Variables> {
    let mut variables = nccl_variables(options)?;
    let shims = [(options.ucc, "libputlane-ucc.so"), (options.ompi, "libputlane-ompi.so")];
    let shims = shims.into_iter().filter(|(is_wanted, _)| *is_wanted).map(|(_, name)| tree::library(name));
    let shims = shims.collect::<Result<Vec<_>>>()?;
    if !shims.is_empty() {
        variables.push(("LD_PRELOAD", prepended("LD_PRELOAD", &shims)?));
    }
    Ok(variables)
}

fn shell_line(name: &str, value: &OsStr) -> Vec<u8> {
    let pieces: Vec<&[u8]> = value.as_bytes().split(|&byte| byte == b'\'').collect();
    [b"export ", name.as_bytes(), b"='", &pieces.join(&br"'\''"[..]), b"'\n"].concat()
}

pub fn main(options: &Options) -> Result<ExitCode> {
    Settings::from_env()?;
    let variables = variables(options)?;
    let Some((program, arguments)) = options.command.split_first().filter(|_| !options.print) else {
        let lines: Vec<u8> = variables.iter().flat_map(|(name, value)| shell_line(name, value)).collect();
        std::io::stdout().write_all(&lines)?;
        return Ok(ExitCode::SUCCESS);
    };
    let cause = Command::new(program).args(arguments).envs(variables).exec();
    eprintln!("putlane: cannot run {}: {cause}", program.display());
    // A shell's codes for the same two failures.
    Ok(if cause.kind() == ErrorKind::NotFound { 127 } else { 126 }.into())
}

//! `putlane run`: sets the environment, then becomes the program, so that signals and the status are its own.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use putlane_core::base::values::{BufferPlace, nccl_number};
use putlane_platform::devices::{self, Device, Port};
use putlane_platform::settings::{self, Settings, variable};

use crate::launchers::{self, Variables};
use crate::probe::{Question, ask};
use crate::site::{COMPARE, UNMEASURED};
use crate::{step_aside, tree};
use putlane_platform::launcher::LauncherTask;

const SEND_CHUNK: &str = "NCCL_P2P_NET_CHUNKSIZE";
/// The settings that spend memory for speed. docs/performance.md says what they buy.
pub const GPU_PRESET: &[(&str, &str)] = &[
    ("NCCL_BUFFSIZE", "8388608"),
    (SEND_CHUNK, "1048576"),
    ("NCCL_MIN_NCHANNELS", "16"),
    ("NCCL_NCHANNELS_PER_NET_PEER", "16"),
];
/// NCCL lets our number of channels override these limits.
const MOST_CHANNELS: [&str; 3] = ["NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS", "NCCL_MAX_CTAS"];
/// The other ways to choose the least number of channels.
const LEAST_CHANNELS: [&str; 2] = ["NCCL_MIN_NRINGS", "NCCL_MIN_CTAS"];

pub const COLLECTIVES_SHIM: &str = "libputlane-nccl.so";

#[derive(clap::Args)]
pub struct Options {
    /// Keeps NCCL's buffers in host memory, as by default, and also does without GPUDirect and NCCL's windows
    #[arg(long, conflicts_with = "gpu")]
    host: bool,
    /// Uses GPU buffers, and spends about 1 GiB of GPU memory a communicator on faster long messages
    #[arg(long)]
    gpu: bool,
    /// Takes an InfiniBand or RoCE card, which is otherwise left to NCCL's own transport
    #[arg(long)]
    rdma: bool,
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

/// What makes any release of NCCL load the plugin, and fail rather than fall back to another network.
pub fn plugin_variables() -> Result<Variables> {
    Ok(vec![
        ("NCCL_NET", "putlane".into()),
        ("NCCL_NET_PLUGIN", "putlane".into()),
        // NCCL 2.28.3 to 2.29.7 forget the name when they unload a plugin, and this keeps them from unloading it.
        ("NCCL_NET_PLUGIN_REF_COUNT", "1".into()),
        // With NCCL's own 128 KiB, too little of a long send is under way: for a peer that is slow to wake, or that takes
        // turns with us on a GPU.
        (SEND_CHUNK, "262144".into()),
        // This folder holds only the plugin, so no other library's lookup changes.
        ("LD_LIBRARY_PATH", prepended("LD_LIBRARY_PATH", &[tree::library("putlane")?])?),
    ])
}

/// The plugin's path, if NCCL will take that for its name. Only a path reaches a job that replaces LD_LIBRARY_PATH, or
/// whose launcher does not pass that on.
fn plugin_path() -> Result<Option<OsString>> {
    // NCCL takes a comma for the end of a name, and ignores a name of this length.
    const TOO_LONG: usize = 255;
    let path = tree::plugin()?.into_os_string();
    let fits = path.len() < TOO_LONG && !path.as_bytes().contains(&b',');
    Ok((fits && ask(Question::OldNccl)? != Some(true)).then_some(path))
}

/// Puts these libraries of ours before any that are preloaded already.
pub fn preloading(names: &[&str]) -> Result<(&'static str, OsString)> {
    let shims = names.iter().map(|name| tree::library(name)).collect::<Result<Vec<_>>>()?;
    Ok(("LD_PRELOAD", prepended("LD_PRELOAD", &shims)?))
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
fn gpu_preset() -> Variables {
    let most = MOST_CHANNELS.iter().filter_map(|name| nccl_number(&variable(name))).min();
    let has_least = LEAST_CHANNELS.iter().any(|name| !variable(name).is_empty());
    let within_limits = |&(name, value): &(&'static str, &str)| match most {
        _ if has_least && name == "NCCL_MIN_NCHANNELS" => None,
        Some(most) if name.contains("NCHANNELS") && Some(most) < nccl_number(value) => {
            Some((name, most.max(1).to_string().into()))
        }
        _ => Some((name, value.into())),
    };
    GPU_PRESET.iter().filter_map(within_limits).collect()
}

/// What NCCL and the plugin need, less what the user has set.
fn nccl_variables(options: &Options, devices: &[Device]) -> Result<Variables> {
    let mut variables = plugin_variables()?;
    if let Some(path) = plugin_path()? {
        variables.retain(|&(name, _)| name != "NCCL_NET_PLUGIN");
        variables.push(("NCCL_NET_PLUGIN", path));
    }
    // On Grace, NCCL takes a device with no PCI path for one that can carry LL128. Our tuner keeps that off, and this
    // does so under any other. Within a node it changes nothing.
    variables.push(("NCCL_LL128_C2C", "0".into()));
    // Our GIN device would otherwise take ReduceScatter on windows off the net path, and cost a spinning thread. Beside
    // an RDMA card the device is NCCL's own, and its kernels run as they do without us.
    if devices::has_rdma(devices) && !settings::demands_encryption() {
        say_unmeasured()?;
    } else {
        variables.push(("NCCL_SYM_GIN_KERNELS_ENABLE", "0".into()));
    }
    // NCCL's own rule keeps GPUDirect off an adapter that lies far from the GPU, where it is slow or fails.
    let has_placed_adapter =
        devices.iter().any(|device| matches!(device.port, Port::Rdma { pci_path: Some(_), .. }));
    let wants_gpu_buffers = !options.host && Settings::from_env()?.buffers == BufferPlace::Gpu;
    if options.gpu || (wants_gpu_buffers && !has_placed_adapter) {
        variables.push(("NCCL_NET_GDR_LEVEL", "SYS".into()));
    }
    if options.gpu {
        variables.retain(|&(name, _)| name != SEND_CHUNK);
        variables.extend(gpu_preset());
    }
    variables.retain(|(name, _)| name.starts_with("LD_") || variable(name).is_empty());
    // NCCL would end the job for want of the adapters that this names. Its Socket transport ignores it.
    if !devices::has_rdma(devices) && !variable("NCCL_NET_FORCE_MERGE").is_empty() {
        variables.push(("NCCL_NET_FORCE_MERGE", ";".into()));
    }
    if options.host || options.gpu {
        variables.push(("PUTLANE_BUFFERS", if options.gpu { "gpu" } else { "host" }.into()));
    }
    Ok(variables)
}

/// Of a launcher's tasks, only the first says it.
fn say_unmeasured() -> Result<()> {
    if !Settings::from_env()?.quiet && LauncherTask::find().is_none_or(|task| task.rank == 0) {
        eprintln!("putlane: {UNMEASURED}; {COMPARE}");
    }
    Ok(())
}

fn variables(options: &Options) -> Result<Variables> {
    let devices = devices::discover().unwrap_or_default();
    let reason = step_aside::reason(&devices, options.rdma, &options.command)?;
    let mut variables = match &reason {
        Some(reason) => {
            eprintln!("putlane: {reason}");
            Variables::new()
        }
        None => nccl_variables(options, &devices)?,
    };
    if settings::is_disabled() {
        return Ok(variables);
    }
    let settings = Settings::from_env()?;
    let mut takes_collectives =
        step_aside::leaves_room_for_collectives(reason.as_ref(), settings.collectives);
    if takes_collectives && let Err(cause) = preloading(&[COLLECTIVES_SHIM]) {
        eprintln!("putlane: NCCL runs all collectives, because {cause}");
        takes_collectives = false;
    }
    let shims = [
        (takes_collectives, COLLECTIVES_SHIM),
        (options.ucc, "libputlane-ucc.so"),
        (options.ompi, "libputlane-ompi.so"),
    ];
    let shims = Vec::from_iter(shims.into_iter().filter(|(is_wanted, _)| *is_wanted).map(|(_, name)| name));
    if !shims.is_empty() {
        variables.push(preloading(&shims)?);
    }
    // MPI.jl asks libmpi itself, past the shim, whether it takes GPU buffers.
    if options.ompi && settings.ompi && variable("JULIA_MPI_HAS_CUDA").is_empty() {
        variables.push(("JULIA_MPI_HAS_CUDA", "true".into()));
    }
    variables.extend(launchers::forwarding(&variables, &options.command, options.ompi || options.ucc)?);
    Ok(variables)
}

fn shell_line(name: &str, value: &OsStr) -> Vec<u8> {
    let pieces: Vec<&[u8]> = value.as_bytes().split(|&byte| byte == b'\'').collect();
    [b"export ", name.as_bytes(), b"='", &pieces.join(&br"'\''"[..]), b"'\n"].concat()
}

/// `from_files` names the variables that only nccl.conf has set. NCCL will set them again, and no other library is to
/// see them.
pub fn main(options: &Options, from_files: &[OsString]) -> Result<ExitCode> {
    if !settings::is_disabled() {
        Settings::from_env()?;
    }
    let variables = variables(options)?;
    // An outer `putlane run` may have named our network, and NCCL would then refuse its own.
    let is_ours = settings::names_our_network() == Some(true);
    let withdrawn = (settings::is_disabled() && is_ours).then_some("NCCL_NET");
    let Some((program, arguments)) = options.command.split_first().filter(|_| !options.print) else {
        let mut lines: Vec<u8> = variables.iter().flat_map(|(name, value)| shell_line(name, value)).collect();
        lines.extend(withdrawn.map(|name| format!("unset {name}\n")).unwrap_or_default().bytes());
        std::io::stdout().write_all(&lines)?;
        return Ok(ExitCode::SUCCESS);
    };
    let mut command = Command::new(program);
    for name in from_files.iter().map(OsString::as_os_str).chain(withdrawn.map(OsStr::new)) {
        command.env_remove(name);
    }
    let cause = command.args(arguments).envs(variables).exec();
    eprintln!("putlane: cannot run {}: {cause}", program.display());
    // A shell's codes for the same two failures.
    Ok(if cause.kind() == ErrorKind::NotFound { 127 } else { 126 }.into())
}

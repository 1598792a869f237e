//! `putlane run`: sets the environment, then becomes the program, so that signals and the status are its own.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use putlane_platform::settings::{Settings, variable};

use crate::tree;

/// The settings that measured best for GPU buffers. docs/performance.md says what each one buys.
pub const GPU_PRESET: &[(&str, &str)] = &[
    ("NCCL_NET_GDR_LEVEL", "SYS"),
    ("NCCL_BUFFSIZE", "8388608"),
    ("NCCL_P2P_NET_CHUNKSIZE", "1048576"),
    ("NCCL_MIN_NCHANNELS", "16"),
    ("NCCL_NCHANNELS_PER_NET_PEER", "16"),
];

#[derive(clap::Args)]
pub struct Options {
    /// Also hands GPU buffers to the plugin, with the NCCL settings that measured best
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

fn variables(options: &Options) -> Result<Variables> {
    let mut variables = plugin_variables()?;
    // On Grace, NCCL takes a device with no PCI path for one that can carry LL128. Our tuner keeps that off, and this
    // does so under any other. Within a node it changes nothing.
    if ["", "putlane"].contains(&variable("NCCL_NET").to_lowercase().as_str()) {
        variables.push(("NCCL_LL128_C2C", "0".into()));
    }
    if options.gpu {
        variables.extend(GPU_PRESET.iter().map(|&(name, value)| (name, value.into())));
    }
    let shims = [(options.ucc, "libputlane-ucc.so"), (options.ompi, "libputlane-ompi.so")];
    let shims = shims.into_iter().filter(|(is_wanted, _)| *is_wanted).map(|(_, name)| tree::library(name));
    let shims = shims.collect::<Result<Vec<_>>>()?;
    if !shims.is_empty() {
        variables.push(("LD_PRELOAD", prepended("LD_PRELOAD", &shims)?));
    }
    variables.retain(|(name, ours)| {
        let theirs = variable(name);
        if name.starts_with("LD_") || theirs.is_empty() {
            return true;
        }
        if matches!(*name, "NCCL_NET" | "NCCL_NET_PLUGIN") && !theirs.to_lowercase().contains("putlane") {
            eprintln!("putlane: {name}={theirs} is kept, but the plugin needs {name}={}", ours.display());
        }
        false
    });
    Ok(variables)
}

/// An MPS daemon has a control socket in its pipe directory.
pub fn has_mps() -> bool {
    let pipes = Some(variable("CUDA_MPS_PIPE_DIRECTORY")).filter(|folder| !folder.is_empty());
    PathBuf::from(pipes.as_deref().unwrap_or("/tmp/nvidia-mps")).join("control").exists()
}

fn shell_line(name: &str, value: &OsStr) -> Vec<u8> {
    let pieces: Vec<&[u8]> = value.as_bytes().split(|&byte| byte == b'\'').collect();
    [b"export ", name.as_bytes(), b"='", &pieces.join(&br"'\''"[..]), b"'\n"].concat()
}

pub fn main(options: &Options) -> Result<ExitCode> {
    let settings = Settings::from_env()?;
    let variables = variables(options)?;
    if options.gpu && settings.lanes.has(putlane_core::lanes::LaneId::Cuda) && !has_mps() {
        eprintln!(
            "putlane: no MPS daemon is running, so a copy on the cuda lane can wait milliseconds for its turn on \
             the GPU. Start MPS, or set PUTLANE_LANES=cuda-staged,shm,ucx,tcp, which does not wait"
        );
    }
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

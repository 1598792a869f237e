//! Questions whose answer takes loading a library of someone else's. Each is put to a child process with a time
//! limit, since such a library may crash, hang or print.

use std::ffi::{OsStr, c_char, c_int, c_ulong};
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use libloading::Library;
use nccl_sys::Status;
use nccl_sys::host::{Plugin, VERSIONS};
use putlane_platform::cuda::driver;
use putlane_platform::settings::variable;

use crate::nccl_library;

/// A plugin for a real fabric takes seconds to open its adapters.
const TIME_LIMIT: Duration = Duration::from_secs(20);
/// From this release, `NCCL_NET_PLUGIN` may be a path.
const FIRST_TO_TAKE_A_PATH: c_int = 22100;

#[derive(Clone, Copy, ValueEnum)]
pub enum Question {
    /// Would NCCL get its settings from an env plugin?
    EnvPlugin,
    /// Is there a libnccl-net.so, not ours, that has a device?
    SitePlugin,
    /// Can NCCL load libibverbs?
    Verbs,
    /// Is the system's NCCL, or that of python3's packages, too old to load a plugin by its path?
    OldNccl,
    /// Does the CUDA driver find a GPU?
    Gpu,
}

#[derive(clap::Args)]
pub struct Options {
    question: Question,
}

/// `None` if the library crashed, or took too long.
pub fn ask(question: Question) -> Result<Option<bool>> {
    let ((mut ours, theirs), mut answer) = (UnixStream::pair()?, [0]);
    let name = question.to_possible_value().unwrap_or_default();
    let mut child = Command::new(std::env::current_exe()?)
        .args(["probe", name.get_name()])
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    let is_answered =
        ours.set_read_timeout(Some(TIME_LIMIT)).and_then(|()| ours.read_exact(&mut answer)).is_ok();
    // It is not left to run the library's destructors.
    let _ = (child.kill(), child.wait());
    Ok(is_answered.then_some(answer == [1]))
}

/// The child, which answers through its standard input.
pub fn main(options: &Options) -> Result<ExitCode> {
    let mut socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let is_so = match options.question {
        Question::EnvPlugin => has_env_plugin(),
        Question::SitePlugin => site_plugin_has_a_device(),
        Question::Verbs => ["libibverbs.so", "libibverbs.so.1"].into_iter().any(|name| open(name).is_some()),
        Question::OldNccl => has_old_nccl(),
        Question::Gpu => driver::get().is_ok_and(|driver| driver.count_gpus().is_ok_and(|count| count > 0)),
    };
    socket.write_all(&[is_so.into()])?;
    Ok(ExitCode::SUCCESS)
}

/// The library stays loaded, so that no destructor of it runs before the answer is given.
fn open(name: impl AsRef<OsStr>) -> Option<&'static Library> {
    // SAFETY: NCCL would load the same file, and nothing depends on this process.
    Some(Box::leak(Box::new(unsafe { Library::new(name.as_ref()) }.ok()?)))
}

fn has_env_plugin() -> bool {
    let library = match variable("NCCL_ENV_PLUGIN").as_str() {
        "" => open("libnccl-env.so"),
        name if name.eq_ignore_ascii_case("none") => None,
        // It is linked into the program, where we cannot look.
        name if name.eq_ignore_ascii_case("STATIC_PLUGIN") => return true,
        name => open(name).or_else(|| open(format!("libnccl-env-{name}.so"))),
    };
    library.is_some()
}

/// This is NCCL's own test. The file alone says nothing, since images carry one on machines without its adapters.
fn site_plugin_has_a_device() -> bool {
    extern "C" fn ignore(
        _level: c_int,
        _subsystems: c_ulong,
        _file: *const c_char,
        _line: c_int,
        _format: *const c_char,
    ) {
    }
    const FILE: &str = "libnccl-net.so";
    open(FILE);
    // SAFETY: NCCL would load the same file, and take a symbol of that name for such a table.
    let newest = VERSIONS.rev().find_map(|version| unsafe { Plugin::load(Path::new(FILE), version) }.ok());
    let Some(mut plugin) = newest.filter(|plugin| plugin.name() != "putlane") else { return false };
    // SAFETY: Rust cannot define a variadic function, but under Linux's C ABIs the callee may ignore further arguments.
    let logger = unsafe { std::mem::transmute::<*const (), nccl_sys::Logger>(ignore as *const ()) };
    plugin.init(logger).and_then(|()| plugin.devices()).is_ok_and(|count| count > 0)
}

fn has_old_nccl() -> bool {
    let is_old = |nccl: &Library| {
        let mut release = c_int::MAX;
        // SAFETY: this is its prototype in nccl.h, and the output is a live local.
        let _ = unsafe {
            nccl.get::<unsafe extern "C" fn(*mut c_int) -> Status>("ncclGetVersion")
                .map(|get| get(&mut release))
        };
        release < FIRST_TO_TAKE_A_PATH
    };
    open("libnccl.so.2").is_some_and(is_old) || nccl_library::of_pytorch().and_then(open).is_some_and(is_old)
}

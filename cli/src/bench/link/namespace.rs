//! Network namespaces that have no name, and so end with the last descriptor or process that holds them.

use std::ffi::{CStr, c_int, c_ulong};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::ptr::null;

use anyhow::{Context, Result, anyhow, bail, ensure};
use putlane_platform::settings::variable;
use rustix::process::{getegid, geteuid};
use rustix::thread::{CapabilitySet, LinkNameSpaceType, capabilities, move_into_link_name_space};

pub struct NetworkNamespace(OwnedFd);

/// Makes this process root of a user namespace of its own, unless it may make networks already. The kernel allows that
/// only while the process has one thread.
pub fn gain_rights() -> Result<()> {
    if capabilities(None)?.effective.contains(CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN) {
        return Ok(());
    }
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    let become_root = || {
        unshare(libc::CLONE_NEWUSER)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
        fs::write("/proc/self/gid_map", format!("0 {group} 1"))
    };
    become_root().context("it needs root's capabilities, or user namespaces, which this system refuses")
}

impl NetworkNamespace {
    pub fn new() -> Result<Self> {
        // Only the thread that makes a namespace moves into it, so the rest of this process stays where it is.
        let make = || unshare(libc::CLONE_NEWNET).and_then(|()| File::open("/proc/thread-self/ns/net"));
        let made = std::thread::spawn(make).join().map_err(|_| anyhow!("a thread has panicked"))?;
        Ok(Self(made.context("making a network namespace")?.into()))
    }

    /// Has the command start in this namespace.
    pub fn host(&self, command: &mut Command) -> Result<()> {
        let namespace = self.0.try_clone()?;
        let enter =
            move || Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?);
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(enter) };
        Ok(())
    }

    /// Runs a command line of iproute2 in this namespace, and returns what it prints.
    pub fn run(&self, line: &str) -> Result<String> {
        self.run_with(line, Stdio::null())
    }

    /// Makes a veth pair, with one end here and one in the other namespace.
    pub fn cable(&self, end: &str, other: &Self, other_end: &str) -> Result<()> {
        // `ip` takes a namespace without a name by any path that opens it.
        let line = format!("ip link add {end} type veth peer name {other_end} netns /proc/self/fd/0");
        self.run_with(&line, other.0.try_clone()?.into()).map(drop)
    }

    fn run_with(&self, line: &str, input: Stdio) -> Result<String> {
        let (program, arguments) = line.split_once(' ').unwrap_or((line, ""));
        let mut command = Command::new(program);
        // An ordinary user's path often lacks the administrator's tools.
        command.env("PATH", variable("PATH") + ":/usr/sbin:/sbin");
        self.host(command.args(arguments.split(' ')).stdin(input))?;
        let output = match command.output() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => bail!("it needs `{program}`, of iproute2"),
            output => output.with_context(|| format!("starting `{program}` in a network namespace"))?,
        };
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "it needs a kernel with veth, bridge and tbf, and `{line}` said: {}",
            complaint.lines().next().unwrap_or("nothing")
        );
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }
}

/// Covers a folder with an empty one in memory, which only this process and its children see. It allocates nothing, and
/// so may run between fork and exec.
pub fn cover_privately(folder: &CStr) -> io::Result<()> {
    let mount = |kind: &CStr, target: &CStr, flags: c_ulong| {
        // SAFETY: the strings end with a zero and outlive the call, and the options may be null.
        checked(unsafe { libc::mount(kind.as_ptr(), target.as_ptr(), kind.as_ptr(), flags, null()) })
    };
    unshare(libc::CLONE_NEWNS)?;
    // Without this, the next mount would spread to the namespace that ours was copied from.
    mount(c"none", c"/", libc::MS_REC | libc::MS_SLAVE)?;
    mount(c"tmpfs", folder, 0)
}

fn unshare(namespace: c_int) -> io::Result<()> {
    // SAFETY: it takes no pointer, and no kind of namespace parts this thread from the descriptors of the others.
    checked(unsafe { libc::unshare(namespace) })
}

fn checked(status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

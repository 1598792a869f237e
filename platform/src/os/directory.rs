//! The directory that peers on one machine share: listeners' sockets, and the files through which ranks meet.

use std::fmt::Display;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{FlockOperation, Mode, OFlags, flock};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix};

use super::stream::{BACKLOG, stream_socket};
use super::wait::Waiter;
use super::{signals, standard_streams};
use crate::os::close_on_fork::CloseOnFork;
use crate::{Error, Result};

const PREFIX: &str = "putlane-";
const SUFFIX: &str = ".sock";
const MEETING_SUFFIX: &str = ".ranks";
/// An exclusive lock on a meeting's file is held for microseconds, unless its holder is stopped.
const LONGEST_LOCK: Duration = Duration::from_secs(1);
/// Anyone may have put a link or a pipe into the directory.
const UNHARMED: i32 = libc::O_NOFOLLOW | libc::O_NONBLOCK;

/// A listening socket, whose file goes when this is dropped.
pub struct LocalListener {
    socket: CloseOnFork,
    path: PathBuf,
}

impl LocalListener {
    /// Listens under a listen handle's [`name`], or any other.
    pub fn bind(directory: &Path, name: impl Display) -> io::Result<Self> {
        // It gets its real name only once it listens, or a sweep could take it for a dead one.
        let (name, socket) = (file_name(name), CloseOnFork::new(stream_socket(AddressFamily::UNIX)?));
        let early_name = format!("{name}.new");
        with_address(directory, &early_name, |address| net::bind(&socket, address))?;
        let mut listener = Self { socket, path: directory.join(early_name) };
        fs::set_permissions(&listener.path, Permissions::from_mode(0o600))?;
        net::listen(&listener.socket, BACKLOG)?;
        fs::rename(&listener.path, directory.join(&name))?;
        listener.path = directory.join(name);
        Ok(listener)
    }
}

impl AsFd for LocalListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for LocalListener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Connects at once or not at all. `AGAIN` means that the listener's queue is full.
pub fn connect(directory: &Path, id: u64) -> rustix::io::Result<OwnedFd> {
    connect_to(directory, &file_name(name(id)))
}

/// The name of the listener with this id.
pub fn name(id: u64) -> String {
    format!("{id:016x}")
}

/// The names of all listeners.
pub fn names(directory: &Path) -> impl Iterator<Item = String> {
    stems(directory, SUFFIX)
}

fn stems(directory: &Path, suffix: &'static str) -> impl Iterator<Item = String> {
    let name = move |entry: fs::DirEntry| {
        Some(entry.file_name().to_str()?.strip_prefix(PREFIX)?.strip_suffix(suffix)?.into())
    };
    fs::read_dir(directory).into_iter().flatten().flatten().filter_map(name)
}

/// The file through which the ranks of this machine that have one key meet. Dropping it removes its name.
pub struct MeetingFile {
    pub file: File,
    /// Until it has been removed.
    path: Option<PathBuf>,
}

impl MeetingFile {
    /// Opens it, and appends this rank's first record.
    pub fn join(directory: &Path, key: u64, record: &[u8]) -> Result<Self> {
        // Two machines may share the directory, and their appends would not be atomic.
        let (file, path) = open_meeting(directory, key ^ super::machine_number()).map_err(|cause| {
            Error::system(format_args!("meeting in PUTLANE_DIR={}", directory.display()), cause)
        })?;
        let meeting = Self { file, path: Some(path) };
        meeting.append(record).map(|()| meeting)
    }

    pub fn append(&self, record: &[u8]) -> Result<()> {
        signals::write_unharmed(|| (&self.file).write_all(record))
            .map_err(|cause| Error::system("writing to PUTLANE_DIR", cause))
    }

    /// Removes its name, so that no more ranks can come.
    pub fn unlink(&mut self) {
        self.path.take().map(fs::remove_file);
    }
}

impl Drop for MeetingFile {
    fn drop(&mut self) {
        self.unlink();
    }
}

/// Opens the file with this key, for appending. It is empty unless a live process has it open.
///
/// Each holds a shared lock on it, so whoever gets an exclusive one knows that its makers are dead.
pub fn open_meeting(directory: &Path, key: u64) -> io::Result<(File, PathBuf)> {
    let (path, mut waiter) =
        (directory.join(format!("{PREFIX}{}{MEETING_SUFFIX}", name(key))), Waiter::new(LONGEST_LOCK));
    standard_streams::reserve();
    loop {
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(UNHARMED)
            .open(&path)?;
        // What is gathered through it admits its reader to the group.
        if file.metadata()?.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        if flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok() {
            file.set_len(0)?;
        }
        // A sweep may have removed it meanwhile.
        if flock(&file, FlockOperation::NonBlockingLockShared).is_ok() && file.metadata()?.nlink() > 0 {
            return Ok((file, path));
        }
        if !waiter.pause() {
            return Err(io::ErrorKind::TimedOut.into());
        }
    }
}

/// Removes what killed processes left behind.
pub fn sweep(directory: &Path) {
    for path in
        stems(directory, MEETING_SUFFIX).map(|stem| directory.join(format!("{PREFIX}{stem}{MEETING_SUFFIX}")))
    {
        if let Ok(file) = File::options().read(true).custom_flags(UNHARMED).open(&path)
            && flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok()
        {
            let _ = fs::remove_file(path);
        }
    }
    for file in names(directory).map(file_name) {
        if connect_to(directory, &file).err() == Some(Errno::CONNREFUSED) {
            let _ = fs::remove_file(directory.join(file));
        }
    }
}

fn file_name(name: impl Display) -> String {
    format!("{PREFIX}{name}{SUFFIX}")
}

fn connect_to(directory: &Path, name: &str) -> rustix::io::Result<OwnedFd> {
    let socket = stream_socket(AddressFamily::UNIX)?;
    with_address(directory, name, |address| net::connect(&socket, address))?;
    Ok(socket)
}

/// A socket's address holds only 107 bytes, so a longer path goes through a descriptor of its directory.
fn with_address(
    directory: &Path,
    name: &str,
    action: impl FnOnce(&SocketAddrUnix) -> rustix::io::Result<()>,
) -> rustix::io::Result<()> {
    if let Ok(address) = SocketAddrUnix::new(directory.join(name)) {
        return action(&address);
    }
    let opened =
        rustix::fs::open(directory, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    action(&SocketAddrUnix::new(format!("/proc/self/fd/{}/{name}", opened.as_raw_fd()))?)
}

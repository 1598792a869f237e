//! Runs parts of a test in processes of their own, since settings and libraries belong to a process.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::paths::built;

const ROLE: &str = "TEST_ROLE";
/// Names the folder that the processes of a rerun share.
pub(crate) const SCRATCH: &str = "TEST_SCRATCH";

/// How to start a process.
#[derive(Clone, Default)]
pub struct Setup {
    variables: Vec<(String, OsString)>,
    libraries: Vec<PathBuf>,
    wrapper: Vec<String>,
}

impl Setup {
    pub fn set(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.into(), value.as_ref().into()));
        self
    }

    /// Sets a variable unless the setup has it already.
    pub fn by_default(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.insert(0, (name.into(), value.as_ref().into()));
        self
    }

    pub fn library_path(mut self, folder: PathBuf) -> Self {
        self.libraries.push(folder);
        self
    }

    pub fn fake_gpu(self) -> Self {
        self.library_path(built("doubles/cuda"))
    }

    pub fn wrapped(mut self, command: &[&str]) -> Self {
        self.wrapper = command.iter().map(|&word| word.into()).collect();
        self
    }

    pub fn preloaded(&self) -> Option<&OsString> {
        self.variables.iter().rfind(|(name, _)| name == "LD_PRELOAD").map(|(_, files)| files)
    }

    /// Adds the variables, the libraries and the wrapper of `place`.
    pub fn within(mut self, place: &Self) -> Self {
        self.variables.extend(place.variables.iter().cloned());
        self.libraries.extend(place.libraries.iter().cloned());
        self.wrapper.splice(..0, place.wrapper.iter().cloned());
        self
    }

    /// Starts the process in a network namespace that has only loopback.
    pub fn own_network(self) -> Self {
        self.wrapped(&[
            "unshare",
            "--map-root-user",
            "--net",
            "sh",
            "-c",
            "ip link set lo up && exec \"$@\"",
            "sh",
        ])
    }

    /// A command with this setup, whose traffic stays on loopback and whose sockets go in `scratch`.
    pub fn command(&self, program: &Path, scratch: &TempDir) -> Command {
        let mut words = self.wrapper.iter().map(OsStr::new).chain([program.as_os_str()]);
        let mut command = Command::new(words.next().unwrap());
        let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let libraries = self.libraries.iter().cloned().chain(std::env::split_paths(&inherited));
        command.args(words).env("LD_LIBRARY_PATH", std::env::join_paths(libraries).unwrap());
        command.envs([("NCCL_SOCKET_IFNAME", "lo"), ("UCX_NET_DEVICES", "lo"), ("NCCL_IB_DISABLE", "1")]);
        command.env("PATH", crate::paths::search_path());
        command
            .env("PUTLANE_STATS", "1")
            .env("PUTLANE_DIR", scratch.path())
            .envs(self.variables.iter().cloned());
        command
    }
}

/// How a process ended, and all that it printed.
pub struct Report {
    pub status: ExitStatus,
    pub text: String,
}

impl Report {
    /// The bytes that this process sent on a lane, by the plugin's own counters.
    pub fn sent_on(&self, lane: &str) -> u64 {
        let lines = self.text.lines().filter(|line| line.contains(&format!(" lane={lane} ")));
        lines.map(|line| line.rsplit_once("bytes=").unwrap().1.parse::<u64>().unwrap()).sum()
    }

    /// How many times shorter compression has made the bytes on `tcp`.
    pub fn compression(&self) -> f64 {
        let number = |line: &str, name| {
            line.split(' ').find_map(|field| field.strip_prefix(name)?.parse::<u64>().ok())
        };
        let saved = self
            .text
            .lines()
            .filter_map(|line| Some(number(line, "bytes=")? - number(line, "after_compression=")?));
        self.sent_on("tcp") as f64 / (self.sent_on("tcp") - saved.sum::<u64>()) as f64
    }

    /// The bytes that this process's groups sent on a lane. Their counters name the peer's rank.
    pub fn put_on(&self, lane: &str) -> u64 {
        let text =
            self.text.lines().filter(|line| line.contains(" peer_rank=")).collect::<Vec<_>>().join("\n");
        Self { text, status: self.status }.sent_on(lane)
    }

    /// The lane over which this process ran collectives as our kernels, if it ran any.
    pub fn collectives_lane(&self) -> Option<&str> {
        let line = self.text.lines().find(|line| line.starts_with("putlane: sent peer=collectives "))?;
        line.split(' ').find_map(|field| field.strip_prefix("lane="))
    }

    /// Asserts that each of these lanes carried data, and no other.
    #[track_caller]
    pub fn assert_lanes(&self, expected: &[&str]) {
        let used: Vec<_> = ["cuda", "cuda-staged", "shm", "ucx", "tcp"]
            .into_iter()
            .filter(|lane| self.sent_on(lane) > 0)
            .collect();
        assert_eq!(used, expected, "{}", self.text);
    }

    #[track_caller]
    pub fn assert_says(&self, words: &str) {
        assert!(self.text.contains(words), "no {words:?} in:\n{}", self.text);
    }
}

/// Another process writes the file. If we did, a child of another thread could still hold it open, and it would not start.
pub fn write_program(path: &Path, contents: impl AsRef<[u8]>) {
    let source = tempfile::NamedTempFile::new().unwrap();
    fs::write(&source, contents).unwrap();
    assert!(Command::new("install").arg("-D").arg(source.path()).arg(path).status().unwrap().success());
}

/// Runs commands side by side. The others are killed soon after one fails, and all at the time limit.
pub fn run_together(commands: Vec<Command>, scratch: &TempDir) -> Vec<Report> {
    let log = |index: usize| scratch.path().join(format!("log-{index}"));
    let start = |(index, mut command): (usize, Command)| {
        let file = File::create(log(index)).unwrap();
        // SAFETY: between fork and exec the function makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(inherit_only_standard_streams) };
        command.stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap()
    };
    let mut children: Vec<Child> = commands.into_iter().enumerate().map(start).collect();
    let mut deadline = Instant::now() + crate::patience(180);
    while Instant::now() < deadline {
        let statuses: Vec<_> = children.iter_mut().map(|child| child.try_wait().unwrap()).collect();
        if statuses.iter().all(Option::is_some) {
            break;
        }
        if statuses.iter().flatten().any(|status| !status.success()) {
            deadline = deadline.min(Instant::now() + Duration::from_secs(10));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    let finish = |(index, child): (usize, &mut Child)| {
        let _ = child.kill();
        let status = child.wait().unwrap();
        Report { status, text: String::from_utf8_lossy(&fs::read(log(index)).unwrap()).into() }
    };
    children.iter_mut().enumerate().map(finish).collect()
}

/// A descriptor from the caller's shell would change what a low `ulimit -n` leaves to spare.
fn inherit_only_standard_streams() -> std::io::Result<()> {
    // SAFETY: the call takes no pointer and closes nothing before exec. A kernel before 5.11 refuses it, and the
    // descriptors then stay.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
    Ok(())
}

#[track_caller]
pub fn assert_success(reports: &[Report]) {
    let all: Vec<_> =
        reports.iter().map(|report| format!("--- {}\n{}", report.status, report.text)).collect();
    assert!(reports.iter().all(|report| report.status.success()), "{}", all.join("\n"));
}

/// One side of a two-sided test, with a socket to the other.
pub struct Side {
    pub sends: bool,
    pub socket: UnixStream,
}

impl Side {
    /// Waits until the other side has come as far.
    pub fn meet(&self) {
        (&self.socket).write_all(&[0]).unwrap();
        (&self.socket).read_exact(&mut [0]).unwrap();
    }
}

/// Whether this is one of the processes in which a test runs again.
pub fn is_rerun() -> bool {
    std::env::var_os(ROLE).is_some()
}

/// Reruns the calling test in one or two processes, of which the first sends.
fn rerun(setups: &[&Setup], body: impl FnOnce(Side)) -> Vec<Report> {
    rerun_numbered(setups, |role| {
        let socket = std::io::stdin().as_fd().try_clone_to_owned().unwrap().into();
        body(Side { sends: role == 0, socket });
    })
}

/// Runs the calling test again in a new process for each setup, where this call runs `body` with the setup's index
/// and exits. The first two processes have a socket to each other as their input.
pub(crate) fn rerun_numbered(setups: &[&Setup], body: impl FnOnce(usize)) -> Vec<Report> {
    if let Ok(role) = std::env::var(ROLE) {
        body(role.parse().unwrap());
        println!("the body ran");
        std::process::exit(0);
    }
    let scratch = TempDir::new().unwrap();
    let mut sockets = <[UnixStream; 2]>::from(UnixStream::pair().unwrap()).into_iter();
    let command = |(role, setup): (usize, &&Setup)| {
        let mut command = setup.command(&std::env::current_exe().unwrap(), &scratch);
        command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture", "--quiet"]);
        command.arg("--include-ignored");
        command.env(ROLE, role.to_string()).env(SCRATCH, scratch.path());
        command.stdin(sockets.next().map_or_else(Stdio::null, |socket| OwnedFd::from(socket).into()));
        command
    };
    run_together(setups.iter().enumerate().map(command).collect(), &scratch)
}

/// Ends a process in which a test runs again, with no destructor and no exit handler, as Python's workers end.
pub fn exit_at_once() -> ! {
    println!("the body ran");
    // SAFETY: it takes no pointer.
    unsafe { libc::_exit(0) }
}

pub(crate) fn checked(reports: Vec<Report>) -> Report {
    assert_success(&reports);
    reports.iter().for_each(|report| report.assert_says("the body ran"));
    Report { status: reports[0].status, text: reports.iter().map(|report| report.text.as_str()).collect() }
}

/// Runs `body` in one new process. The process runs the whole test again, so a test may start only one such rerun.
pub fn isolated(setup: &Setup, body: impl FnOnce()) -> Report {
    checked(rerun(&[setup], |_| body()))
}

/// Runs `body` in a sending and a receiving process, and returns what both printed.
pub fn two_sided(sender: &Setup, receiver: &Setup, body: impl FnOnce(Side)) -> Report {
    checked(rerun(&[sender, receiver], body))
}

/// Runs `body` in a sending and a receiving process, of which one kills itself. Returns the survivor's report.
pub fn with_a_death(setup: &Setup, body: impl FnOnce(Side)) -> Report {
    checked(survivors(rerun(&[setup, setup], body)))
}

pub(crate) fn survivors(mut reports: Vec<Report>) -> Vec<Report> {
    let started = reports.len();
    reports.retain(|report| report.status.signal() != Some(libc::SIGKILL));
    assert_eq!(reports.len(), started - 1, "exactly one process must be killed");
    reports
}

pub fn die() -> ! {
    // SAFETY: `raise` takes no pointer, and no handler runs for this signal.
    unsafe { libc::raise(libc::SIGKILL) };
    unreachable!()
}

/// How many entries a folder has, such as the descriptors in /proc/self/fd.
pub fn count_entries(folder: &str) -> usize {
    fs::read_dir(folder).unwrap().count()
}

/// A field of /proc/self/status, such as `VmRSS:`.
pub fn status_kib(field: &str) -> usize {
    kib_in("/proc/self/status", field)
}

/// A field of one of the kernel's files.
pub fn kib_in(file: &str, field: &str) -> usize {
    fs::read_to_string(file)
        .unwrap()
        .split_once(field)
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

/// Signals a process that this test started.
pub fn signal(process: u32, signal: i32) {
    // SAFETY: `kill` takes no pointer.
    assert_eq!(unsafe { libc::kill(process as i32, signal) }, 0);
}

/// The processes that this one has started.
pub fn children() -> Vec<u32> {
    children_of(std::process::id())
}

pub fn children_of(parent: u32) -> Vec<u32> {
    let parent = format!("\nPPid:\t{parent}\n");
    let ids =
        fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    ids.filter(|id| {
        fs::read_to_string(format!("/proc/{id}/status")).is_ok_and(|status| status.contains(&parent))
    })
    .collect()
}

/// Sets this process's soft limit, as far as the hard one allows.
pub fn limit_descriptors(limit: u64) {
    // SAFETY: the structure is a live local.
    unsafe {
        let mut limits: libc::rlimit = std::mem::zeroed();
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limits);
        limits.rlim_cur = limit.min(limits.rlim_max);
        assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &limits), 0);
    }
}

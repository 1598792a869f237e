//! The other host of a benchmark between two.
//!
//! The connecting side's first connection lasts for the whole benchmark. Each later one gets a worker.

use std::convert::Infallible;
use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Child, ExitCode};
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt;
use rustix::net::{SocketFlags, accept_with, getpeername, getsockname};

use super::messages::Line;
use super::process::{ends_within, worker_command};

/// The format is that of the workers' messages and data.
const GREETING: &str = concat!("putlane bench ", env!("CARGO_PKG_VERSION"), ", format 2");
/// The two sides are often started together.
const START_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub enum BenchAddress {
    Tcp(String),
    /// A socket file, for containers that share a directory and no network.
    Path(PathBuf),
}

impl FromStr for BenchAddress {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(if text.contains('/') { Self::Path(text.into()) } else { Self::Tcp(text.trim().into()) })
    }
}

impl fmt::Display for BenchAddress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(text) => text.fmt(out),
            Self::Path(path) => path.display().fmt(out),
        }
    }
}

impl BenchAddress {
    fn dial(&self) -> io::Result<OwnedFd> {
        match self {
            Self::Tcp(text) => TcpStream::connect(text).map(Into::into),
            Self::Path(path) => UnixStream::connect(path).map(Into::into),
        }
    }
}

/// Both sides say who they are. The result is the other's words.
fn greet(socket: &OwnedFd) -> Result<String> {
    let mut line = Line::new(socket.try_clone()?);
    line.set_patience(START_PATIENCE)?;
    line.say(&GREETING).and_then(|()| line.hear())
}

/// A listening side, held until this is dropped.
pub struct Remote {
    address: BenchAddress,
    lease: OwnedFd,
}

impl Remote {
    pub fn reach(address: &BenchAddress) -> Result<Self> {
        let deadline = Instant::now() + START_PATIENCE;
        let is_early =
            |cause: &io::Error| matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound);
        let lease = loop {
            match address.dial() {
                Err(cause) if is_early(&cause) && Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(50))
                }
                dialled => {
                    break dialled
                        .with_context(|| format!("reaching `putlane bench pair --listen` at {address}"))?;
                }
            }
        };
        let theirs =
            greet(&lease).with_context(|| format!("{address} is not `putlane bench pair --listen`"))?;
        ensure!(theirs == GREETING, "the other side is {theirs:?}, and this is {GREETING:?}");
        Ok(Self { address: address.clone(), lease })
    }

    pub fn ip(&self) -> Option<IpAddr> {
        let Ok(Some(peer)) = getpeername(&self.lease) else { return None };
        SocketAddr::try_from(peer).ok().map(|address| address.ip())
    }

    /// A socket to a new worker there.
    pub fn worker(&self) -> Result<OwnedFd> {
        self.address.dial().with_context(|| format!("reaching {}", self.address))
    }
}

/// Serves one benchmark.
pub fn serve(address: &BenchAddress) -> Result<ExitCode> {
    let listener = match address {
        BenchAddress::Tcp(text) => TcpListener::bind(text).map(OwnedFd::from),
        BenchAddress::Path(path) => {
            // A killed listener leaves its socket behind.
            let is_socket = path
                .metadata()
                .is_ok_and(|file| std::os::unix::fs::FileTypeExt::is_socket(&file.file_type()));
            if is_socket && address.dial().is_err_and(|cause| cause.kind() == ErrorKind::ConnectionRefused) {
                let _ = std::fs::remove_file(path);
            }
            UnixListener::bind(path).map(OwnedFd::from)
        }
    };
    let listener =
        listener.with_context(|| format!("listening at {address}, which must be HOST:PORT or a path"))?;
    let bound =
        SocketAddr::try_from(getsockname(&listener)?).map_or(address.to_string(), |at| at.to_string());
    eprintln!("putlane: listening at {bound}");
    let mut worker = None;
    let outcome = run_workers(&listener, &mut worker);
    end_worker(&mut worker);
    if let BenchAddress::Path(path) = address {
        let _ = std::fs::remove_file(path);
    }
    outcome.map(|()| ExitCode::SUCCESS)
}

fn end_worker(worker: &mut Option<Child>) {
    if let Some(worker) = worker {
        ends_within(worker, Duration::from_secs(1));
    }
}

fn run_workers(listener: &OwnedFd, worker: &mut Option<Child>) -> Result<()> {
    let accept = || accept_with(listener, SocketFlags::CLOEXEC);
    let lease = loop {
        let caller = accept()?;
        match greet(&caller) {
            Ok(theirs) if theirs == GREETING => break caller,
            Ok(theirs) => eprintln!("putlane: a caller is {theirs:?}, and this is {GREETING:?}"),
            Err(_) => {}
        }
    };
    let _ = sockopt::set_socket_keepalive(&lease, true);
    loop {
        let mut events = [&lease, listener].map(|socket| PollFd::new(socket, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut events, None))?;
        if !events[0].revents().is_empty() {
            return Ok(());
        }
        end_worker(worker);
        *worker = Some(worker_command(accept()?)?.arg("--remote").env("PUTLANE_VERBOSE", "1").spawn()?);
    }
}

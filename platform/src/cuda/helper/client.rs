//! The library's end of the helper process.

use std::ffi::{CStr, OsStr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use putlane_core::channel::Channel;
use putlane_core::codec::Writer;
use putlane_core::table::Key;

use super::{ASLEEP, ATTACH, ATTACHED, DETACH, FORMAT, Orders, START, WAKE, encode};
use crate::cuda::{Copier, GpuCopy, Shared, Ticket};
use crate::host::{Segment, Side};
use crate::os::socket::FrameSocket;
use crate::{Error, ErrorKind, Result};

/// Covers starting the CUDA driver on a machine with many GPUs.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);
const LIFE_CHECK_PERIOD: Duration = Duration::from_millis(10);

/// A [`Copier`] in a child process.
pub struct Helper {
    process: Child,
    socket: FrameSocket,
    orders: Orders,
    channel: Channel,
    ordered: u32,
    finished: u32,
    last_life_check: Instant,
}

impl Helper {
    pub fn start(device: i32) -> Result<Self> {
        let (path, segment) = (locate()?, Segment::create(0)?);
        let (ours, theirs) = UnixStream::pair().map_err(|cause| Error::system("making a socket", cause))?;
        let process = Command::new(&path)
            .arg(device.to_string())
            .env_remove("LD_PRELOAD")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            // Ctrl-C must not take it from an application that handles the signal.
            .process_group(0)
            .spawn()
            .map_err(|cause| Error::system(format_args!("starting {}", path.display()), cause))?;
        let mut helper = Self {
            process,
            socket: FrameSocket::new(ours, &FORMAT),
            orders: Orders { segment, side: Side::Sender },
            channel: Channel::new(0),
            ordered: 0,
            finished: 0,
            last_life_check: Instant::now(),
        };
        helper.tell(START, Some(helper.orders.segment.share()?), |_| ())?;
        Ok(helper)
    }

    fn tell(&mut self, kind: u8, descriptor: Option<OwnedFd>, body: impl FnOnce(&mut Writer)) -> Result<()> {
        let mut out = [0; 256];
        let message = FORMAT.seal(&mut out, |writer| body(writer.put(&[kind])))?;
        self.socket.send(message, descriptor).map_err(died)
    }

    fn read_progress(&mut self) -> Result<()> {
        while let Some(record) = self.channel.receive(&self.orders)? {
            self.finished = record.progress();
        }
        if self.channel.owes_credit(&self.orders) {
            self.channel.send(&mut self.orders, 0, &[]);
        }
        if self.last_life_check.elapsed() > LIFE_CHECK_PERIOD {
            self.last_life_check = Instant::now();
            self.socket.receive().map_err(died)?;
        }
        Ok(())
    }
}

impl Copier for Helper {
    /// The helper keeps all copies in one order.
    fn open_queue(&mut self) -> Result<Key> {
        Ok(Key::from_bits(0))
    }

    fn close_queue(&mut self, _: Key) {}

    fn attach(&mut self, memory: &Shared) -> Result<(Key, u64)> {
        let descriptor = memory.descriptor.map(|descriptor| descriptor.try_clone_to_owned()).transpose();
        self.tell(ATTACH, descriptor.map_err(|cause| Error::system("sharing memory", cause))?, |body| {
            let origin = memory.origin;
            body.u64(origin.owner).u64(origin.base).u64(origin.buffer_id).u64(memory.len).blob(memory.key);
        })?;
        let deadline = Instant::now() + ANSWER_LIMIT;
        while Instant::now() < deadline {
            self.socket.wait(LIFE_CHECK_PERIOD);
            self.socket.flush().map_err(died)?;
            let Some(answer) = self.socket.receive().map_err(died)? else { continue };
            let mut body = FORMAT.open(&answer.bytes)?;
            return match body.u8()? {
                ATTACHED => Ok((Key::from_bits(body.u64()?), body.u64()?)),
                _ => Err(Error::new(ErrorKind::Cuda, body.text()?)),
            };
        }
        // A late answer would be taken for the next request's.
        let _ = self.process.kill();
        Err(died(Error::new(ErrorKind::System, "it did not answer in time")))
    }

    fn detach(&mut self, mapping: Key) {
        let _ = self.tell(DETACH, None, |body| _ = body.u64(mapping.to_bits()));
    }

    unsafe fn start(&mut self, _: Key, copy: GpuCopy) -> Result<Option<Ticket>> {
        self.read_progress()?;
        if !self.channel.send(&mut self.orders, 0, &encode(copy)) {
            return Ok(None);
        }
        self.ordered = self.ordered.wrapping_add(1);
        // Pairs with the helper's fence: either it sees the order, or we see that it sleeps.
        fence(Ordering::SeqCst);
        if self.orders.segment.flag().swap(0, Ordering::Relaxed) == ASLEEP {
            self.tell(WAKE, None, |_| ())?;
        }
        Ok(Some(Ticket::Numbered(self.ordered)))
    }

    fn kick(&mut self) -> Result<()> {
        Ok(())
    }

    fn is_done(&mut self, ticket: Ticket) -> Result<bool> {
        let Ticket::Numbered(number) = ticket else {
            return Err(putlane_core::Error::Stale("GPU copy").into());
        };
        self.read_progress()?;
        Ok(self.finished.wrapping_sub(number) as i32 >= 0)
    }
}

impl Drop for Helper {
    /// Every connection has waited for its copies. The helper is killed only if it does not leave by itself,
    /// because killing an MPS client can disturb the others.
    fn drop(&mut self) {
        self.socket.hang_up();
        let deadline = Instant::now() + Duration::from_secs(2);
        while matches!(self.process.try_wait(), Ok(None))
            && Instant::now() < deadline + Duration::from_secs(2)
        {
            if Instant::now() > deadline {
                let _ = self.process.kill();
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

fn died(cause: Error) -> Error {
    Error::new(ErrorKind::System, format_args!("lost putlane-helper: {cause}"))
}

/// The helper of the tree that this code was loaded from.
fn locate() -> Result<PathBuf> {
    // SAFETY: `Dl_info` is plain pointers, and on success its file name is a C string that outlives this call.
    let library = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(locate as *const libc::c_void, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| Path::new(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes())))
    };
    let library = library.and_then(|path| path.canonicalize().ok()).unwrap_or_default();
    // A wheel holds no links, so there the library under lib/putlane is a copy.
    let mut candidates = library.ancestors().skip(2).take(2).map(|tree| tree.join("libexec/putlane-helper"));
    if let Some(helper) = candidates.find(|helper| helper.exists()) {
        return Ok(helper);
    }
    let reason =
        format!("cudaMalloc memory needs libexec/putlane-helper in the tree of {}", library.display());
    Err(Error::new(ErrorKind::System, reason))
}

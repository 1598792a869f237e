//! The library's end of the helper process.

use std::collections::{HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use putlane_core::group::rma::Update;
use putlane_core::memory::import_cache::MappingKey;
use putlane_core::put::ring::channel::Channel;

use super::protocol::{ASLEEP, AttachReply, FORMAT, HelperOrder, HelperRequest, OrderRing, encode};
use crate::cuda::memory::allocation::Mapped;
use crate::cuda::{CopyTicket, GpuCopy, SharedMemory, driver};
use crate::host::{Segment, Side};
use crate::loaded::own_file;
use crate::os::socket::EnvelopeSocket;
use crate::{Error, ErrorKind, Result, cu};

/// Covers starting the CUDA driver on a machine with many GPUs.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);
const LIFE_CHECK_PERIOD: Duration = Duration::from_millis(10);

/// A mapping in the helper.
type Attached = Result<Mapped>;

/// A child process that maps memory and copies it. No call waits for it.
pub struct Helper {
    process: Child,
    socket: EnvelopeSocket,
    orders: OrderRing,
    channel: Channel,
    ordered: u32,
    finished: u32,
    last_life_check: Instant,
    /// The requests for mappings that have no answer yet, in order, with their deadlines.
    unanswered: VecDeque<(u64, Instant)>,
    /// An entry for each request that somebody still waits for.
    answers: HashMap<u64, Option<Attached>>,
    requests: u64,
}

impl Helper {
    pub fn start(device: i32) -> Result<Self> {
        let (path, segment) = (locate()?, Segment::create(0)?);
        let (ours, theirs) = UnixStream::pair().map_err(|cause| Error::system("making a socket", cause))?;
        let process = Command::new(&path)
            .arg(device.to_string())
            .env_remove("LD_PRELOAD")
            .env("CUDA_VISIBLE_DEVICES", visible_devices()?)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            // Ctrl-C must not take it from an application that handles the signal.
            .process_group(0)
            .spawn()
            .map_err(|cause| Error::system(format_args!("starting {}", path.display()), cause))?;
        let mut helper = Self {
            process,
            socket: EnvelopeSocket::new(ours, &FORMAT),
            orders: OrderRing { segment, side: Side::Sender },
            channel: Channel::new(0),
            ordered: 0,
            finished: 0,
            last_life_check: Instant::now(),
            unanswered: VecDeque::new(),
            answers: HashMap::new(),
            requests: 0,
        };
        helper.tell(HelperRequest::Start, Some(helper.orders.segment.share()?))?;
        Ok(helper)
    }

    fn tell(&mut self, request: HelperRequest, descriptor: Option<OwnedFd>) -> Result<()> {
        self.socket.send(FORMAT.encode(&request, &mut [0; 256])?, descriptor).map_err(died)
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
            self.read_answers()?;
        }
        Ok(())
    }

    fn read_answers(&mut self) -> Result<()> {
        self.socket.flush().map_err(died)?;
        while let Some(answer) = self.socket.receive().map_err(died)? {
            let reply: AttachReply = FORMAT.decode(answer.bytes)?;
            let attached = reply.map_err(|reason| Error::new(ErrorKind::Cuda, reason));
            let request = self.unanswered.pop_front().map(|(request, _)| request);
            match (request.and_then(|request| self.answers.get_mut(&request)), attached) {
                (Some(place), attached) => *place = Some(attached),
                (None, Ok(mapped)) => self.detach(mapped.key),
                (None, Err(_)) => {}
            }
        }
        if self.unanswered.front().is_some_and(|&(_, deadline)| Instant::now() > deadline) {
            let _ = self.process.kill();
            return Err(died(Error::new(ErrorKind::System, "it did not answer in time")));
        }
        Ok(())
    }

    /// Asks for memory to be mapped, and returns the request's number.
    pub fn request_attach(&mut self, memory: &SharedMemory) -> Result<u64> {
        let descriptor = memory.descriptor.map(|descriptor| descriptor.try_clone_to_owned()).transpose();
        let descriptor = descriptor.map_err(|cause| Error::system("sharing memory", cause))?;
        self.tell(
            HelperRequest::Attach { origin: memory.origin, len: memory.len, key: memory.key },
            descriptor,
        )?;
        self.requests += 1;
        self.unanswered.push_back((self.requests, Instant::now() + ANSWER_LIMIT));
        self.answers.insert(self.requests, None);
        Ok(self.requests)
    }

    /// The answer to a request, once it has come. That ends the request.
    pub(in crate::cuda) fn poll_attach(&mut self, request: u64) -> Option<Attached> {
        let answer = match self.read_answers() {
            Ok(()) => self.answers.get_mut(&request)?.take()?,
            Err(error) => Err(error),
        };
        self.answers.remove(&request);
        Some(answer)
    }

    /// Ends a request whose answer is no longer wanted.
    pub fn cancel_attach(&mut self, request: u64) {
        if let Some(Some(Ok(mapped))) = self.answers.remove(&request) {
            self.detach(mapped.key);
        }
    }

    pub fn detach(&mut self, mapping: MappingKey) {
        let _ = self.tell(HelperRequest::Detach(mapping), None);
    }

    /// The helper keeps all copies in one order. `None` means "not yet".
    ///
    /// # Safety
    /// Both ranges must stay valid until the copy is done.
    pub unsafe fn start_copy(&mut self, copy: GpuCopy) -> Result<Option<CopyTicket>> {
        Ok(self.place(HelperOrder::Copy(copy))?.map(CopyTicket::Numbered))
    }

    /// OrderRing an update, and returns the number of its ticket. `None` means "not yet".
    ///
    /// # Safety
    /// The word must stay valid until the update is done.
    pub unsafe fn update(&mut self, update: Update) -> Result<Option<u32>> {
        self.place(HelperOrder::Update(update))
    }

    fn place(&mut self, order: HelperOrder) -> Result<Option<u32>> {
        self.read_progress()?;
        if !self.channel.send(&mut self.orders, 0, &encode(order)) {
            return Ok(None);
        }
        self.ordered = self.ordered.wrapping_add(1);
        // Pairs with the helper's fence: either it sees the order, or we see that it sleeps.
        fence(Ordering::SeqCst);
        if self.orders.segment.flag().swap(0, Ordering::Relaxed) == ASLEEP {
            self.tell(HelperRequest::Wake, None)?;
        }
        Ok(Some(self.ordered))
    }

    pub fn is_done(&mut self, ticket: CopyTicket) -> Result<bool> {
        let CopyTicket::Numbered(number) = ticket else {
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

/// Our GPUs by their UUIDs, in our order. The program may have changed the variable since the driver read it, and the
/// helper's ordinals must be ours.
fn visible_devices() -> Result<String> {
    let driver = driver::get()?;
    let name = |device| {
        let (mut card, mut instance) = ([0; 16], [0; 16]);
        // SAFETY: the outputs are live locals of a UUID's size.
        unsafe {
            cu!(driver, cuDeviceGetUuid(&mut card, device))?;
            cu!(driver, cuDeviceGetUuid_v2(&mut instance, device))?;
        }
        let (kind, hex) =
            (if card == instance { "GPU" } else { "MIG" }, format!("{:032x}", u128::from_be_bytes(instance)));
        Ok([kind, &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
    };
    Ok((0..driver.count_gpus()?).map(name).collect::<Result<Vec<_>>>()?.join(","))
}

/// The helper of the tree that this code was loaded from.
fn locate() -> Result<PathBuf> {
    let library = own_file().and_then(|path| path.canonicalize().ok()).unwrap_or_default();
    // A wheel holds no links, so there the library under lib/putlane is a copy.
    let mut candidates = library.ancestors().skip(2).take(2).map(|tree| tree.join("libexec/putlane-helper"));
    if let Some(helper) = candidates.find(|helper| helper.exists()) {
        return Ok(helper);
    }
    let reason =
        format!("cudaMalloc memory needs libexec/putlane-helper in the tree of {}", library.display());
    Err(Error::new(ErrorKind::System, reason))
}

//! A connection's data sockets. Each has a queue of pieces, on which one thread at a time works.

use std::os::fd::AsFd;
use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock};

use heapless::Deque;
use putlane_core::Error as CoreError;
use putlane_core::put::stream::{MAX_DATA_SOCKETS, SocketSet, StreamBlock};
use putlane_platform::host::{Side, Task};
use putlane_platform::os::clock;
use putlane_platform::os::socket::{EnvelopeSocket, broken, closed};
use putlane_platform::os::tcp::LinkWatch;
use putlane_platform::{Error, Result, lock};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::resources::{Permit, TcpResources};
use crate::memory::copies::Copies;

/// The most blocks that one end has under way. Each gives a data socket one piece at most.
pub const BLOCKS: usize = 32;
/// The most that the program's own thread moves before it returns to its other connections.
const BRIEF_BYTES: usize = 256 << 10;

/// Memory that is still to be sent or filled.
#[derive(Clone, Copy)]
struct PendingBytes {
    address: u64,
    len: usize,
}

struct DataSocket {
    socket: EnvelopeSocket,
    side: Side,
    pieces: Mutex<Deque<PendingBytes, BLOCKS>>,
    /// Counts the pieces that are done, and publishes their bytes.
    finished: AtomicU32,
    /// Set while it is in the pool's queue or being run. Only then is the memory of its pieces touched.
    is_scheduled: AtomicBool,
    /// Whether the socket took or gave less than was asked of it, the last time.
    is_blocked: AtomicBool,
    fault: OnceLock<Error>,
}

impl DataSocket {
    /// Moves at most `most` bytes of the oldest piece. True if there may be more to move at once.
    fn step(&self, most: usize) -> bool {
        let Some(&PendingBytes { address, len }) = lock(&self.pieces).front() else { return false };
        let wanted = len.min(most);
        // SAFETY: the caller of `DataSockets::queue` keeps a piece valid until it is done or closed.
        let outcome = unsafe {
            match self.side {
                Side::Sender => send(
                    &self.socket,
                    slice::from_raw_parts(address as *const u8, wanted),
                    SendFlags::NOSIGNAL,
                ),
                Side::Receiver => {
                    let place = slice::from_raw_parts_mut(address as *mut u8, wanted);
                    recv(&self.socket, place, RecvFlags::empty()).map(|(got, _)| got)
                }
            }
        };
        let moved = match outcome {
            Ok(moved @ 1..) => moved,
            Err(Errno::AGAIN | Errno::INTR) => 0,
            failed => {
                let _ = self.fault.set(failed.err().map_or_else(closed, broken));
                return false;
            }
        };
        self.is_blocked.store(moved < wanted, Relaxed);
        let mut pieces = lock(&self.pieces);
        if moved == len {
            pieces.pop_front();
            self.finished.fetch_add(1, Release);
        } else if let Some(piece) = pieces.front_mut() {
            *piece = PendingBytes { address: address + moved as u64, len: len - moved };
        }
        moved > 0
    }

    /// Whether the receiver has closed it. Nothing else comes to a sender on a data socket.
    fn has_ended(&self) -> bool {
        !matches!(recv(&self.socket, &mut [0; 1], RecvFlags::empty()), Err(Errno::AGAIN | Errno::INTR))
    }

    fn readiness(&self) -> PollFd<'_> {
        PollFd::new(&self.socket, if self.side == Side::Sender { PollFlags::OUT } else { PollFlags::IN })
    }
}

impl Task for DataSocket {
    fn run(&self) {
        while self.step(usize::MAX) {}
        self.is_scheduled.store(false, Release);
    }

    fn run_briefly(&self) {
        self.step(BRIEF_BYTES);
        self.is_scheduled.store(false, Release);
    }
}

struct Open {
    data_socket: Arc<DataSocket>,
    /// Counts the pieces that it has been given.
    queued: u32,
    watch: LinkWatch,
    _permit: Permit,
}

impl Open {
    fn is_pending(&self) -> bool {
        self.data_socket.finished.load(Relaxed) != self.queued && self.data_socket.fault.get().is_none()
    }
}

/// For each data socket of a block, how many pieces it must have finished for the block to be done.
#[derive(Clone, Copy, Default)]
pub struct SocketMarks {
    data_sockets: SocketSet,
    counts: [u32; MAX_DATA_SOCKETS],
}

pub struct DataSockets {
    open: [Option<Open>; MAX_DATA_SOCKETS],
    set: SocketSet,
    side: Side,
    pub resources: Arc<TcpResources>,
    _end: Permit,
}

impl DataSockets {
    pub fn new(resources: Arc<TcpResources>, side: Side) -> Self {
        Self {
            open: Default::default(),
            set: SocketSet::default(),
            side,
            _end: resources.count_end(),
            resources,
        }
    }

    /// The data sockets that are open, and have not been retired.
    pub fn set(&self) -> SocketSet {
        self.set
    }

    /// Takes in an admitted socket, unless that data socket is open already.
    pub fn add(&mut self, index: usize, socket: EnvelopeSocket, permit: Permit) {
        if self.set.has(index) {
            return;
        }
        let watch =
            LinkWatch::new(socket.as_fd(), clock::now(), self.resources.acceptors.settings.link_timeout);
        let data_socket = DataSocket {
            socket,
            side: self.side,
            pieces: Mutex::default(),
            finished: AtomicU32::new(0),
            is_scheduled: AtomicBool::new(false),
            is_blocked: AtomicBool::new(false),
            fault: OnceLock::new(),
        };
        self.open[index] =
            Some(Open { data_socket: Arc::new(data_socket), queued: 0, watch, _permit: permit });
        self.set = self.set.with(index);
    }

    /// Hands the pieces of a block at `address` to its data sockets.
    ///
    /// # Safety
    /// The memory must stay valid until [`Self::has_passed`] or [`Self::close`].
    pub unsafe fn queue(&mut self, block: StreamBlock, address: u64) -> Result<SocketMarks> {
        let mut marks = SocketMarks::default();
        for (index, at, len) in block.pieces() {
            let open = self.open[index]
                .as_mut()
                .ok_or(CoreError::Protocol("a block on a data socket that is not open"))?;
            let piece = PendingBytes { address: address + u64::from(at), len: len as usize };
            lock(&open.data_socket.pieces)
                .push_back(piece)
                .map_err(|_| CoreError::Full("queue of a data socket"))?;
            open.queued = open.queued.wrapping_add(1);
            (marks.data_sockets, marks.counts[index]) = (marks.data_sockets.with(index), open.queued);
        }
        Ok(marks)
    }

    pub fn has_passed(&self, marks: &SocketMarks) -> bool {
        marks.data_sockets.iter().all(|index| {
            let finished = self.open[index].as_ref().map(|open| open.data_socket.finished.load(Acquire));
            finished.is_some_and(|finished| finished.wrapping_sub(marks.counts[index]) as i32 >= 0)
        })
    }

    /// Offers the data sockets that can move to the pool's threads. True if any data socket has work.
    pub fn schedule(&mut self) -> bool {
        let mut has_work = false;
        for open in self.open.iter_mut().flatten().filter(|open| open.is_pending()) {
            has_work = true;
            if let Err(error) = open.watch.check(open.data_socket.socket.as_fd(), clock::last_tick()) {
                let _ = open.data_socket.fault.set(error);
            }
        }
        let offer = |data_socket: &Arc<DataSocket>| {
            data_socket.is_scheduled.store(true, Relaxed);
            self.resources.pool.offer(data_socket.clone());
        };
        let mut doubtful = heapless::Vec::<_, MAX_DATA_SOCKETS>::new();
        for Open { data_socket, .. } in self.open.iter().flatten().filter(|open| open.is_pending()) {
            match (data_socket.is_scheduled.load(Acquire), self.side) {
                (true, _) => {}
                (false, Side::Sender) if !data_socket.is_blocked.load(Relaxed) => offer(data_socket),
                _ => _ = doubtful.push(data_socket),
            }
        }
        // A read that finds nothing would take the socket's lock from the kernel's own receiving, which a poll does not.
        let mut polled: heapless::Vec<_, MAX_DATA_SOCKETS> =
            doubtful.iter().map(|data_socket| data_socket.readiness()).collect();
        if !polled.is_empty() && poll(&mut polled, Some(&Timespec::default())).is_ok() {
            let ready = doubtful.iter().zip(&polled).filter(|(_, polled)| !polled.revents().is_empty());
            ready.for_each(|(data_socket, _)| offer(data_socket));
        }
        has_work
    }

    /// Sees that what has been scheduled gets done. An end with GPU buffers leaves that to the threads, since its own has
    /// the copies to start.
    pub fn assist(&self, copies: &Copies) {
        match copies.home_queue() {
            Some(_) => self.resources.pool.delegate(),
            None => self.resources.pool.assist(self.resources.helpers),
        }
    }

    /// Why a data socket has stopped, if one has.
    pub fn fault(&self) -> Option<&Error> {
        self.open.iter().flatten().find_map(|open| open.data_socket.fault.get())
    }

    /// Gives the data sockets of a sender with no piece left nothing more, but keeps them open for what they still
    /// hold.
    pub fn retire(&mut self) {
        self.set = SocketSet::default();
    }

    /// Whether a retired data socket is still open.
    pub fn has_retired(&self) -> bool {
        self.set.is_empty() && self.open.iter().any(Option::is_some)
    }

    /// Closes the retired data sockets once the receiver has closed them all.
    pub fn close_abandoned(&mut self) {
        if self.has_retired() && self.open.iter().flatten().all(|open| open.data_socket.has_ended()) {
            self.close();
        }
    }

    /// No memory is read or written afterwards. The kernel tries for some minutes to send what it has taken.
    pub fn close(&mut self) {
        self.open.iter().flatten().for_each(|open| lock(&open.data_socket.pieces).clear());
        for open in self.open.iter_mut().filter_map(Option::take) {
            // A run waits for nothing, and has at most one system call left.
            while open.data_socket.is_scheduled.load(Acquire) {
                self.resources.pool.help();
                std::thread::yield_now();
            }
        }
        self.set = SocketSet::default();
    }
}

impl Drop for DataSockets {
    fn drop(&mut self) {
        self.close();
    }
}

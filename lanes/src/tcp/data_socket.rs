//! One open data socket. It has a queue of pieces, on which one thread at a time works.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, OnceLock};

use heapless::Deque;
use putlane_core::memory::region::Span;
use putlane_core::put::stream::{BLOCKS, PieceMover, PieceSocket, Step, Untransformed};
use putlane_platform::host::{CopyPool, Side, Task};
use putlane_platform::os::socket::Connected;
use putlane_platform::os::tcp;
use putlane_platform::{Error, Result, lock};
use rustix::net::SendFlags;

use super::transfer;

/// The most that the program's own thread moves before it returns to its other connections.
const BRIEF_BYTES: u64 = 256 << 10;

pub struct DataSocket {
    socket: Connected,
    side: Side,
    pieces: Mutex<Deque<Span, BLOCKS>>,
    mover: Mutex<PieceMover<Untransformed>>,
    /// Counts the pieces that are done, and publishes their bytes.
    finished: AtomicU32,
    /// Set while it is in the pool's queue or being run. Only then is the memory of its pieces touched.
    pub is_scheduled: AtomicBool,
    /// Whether the socket took or gave less than was asked of it, the last time.
    pub is_blocked: AtomicBool,
    pub fault: OnceLock<Error>,
}

impl DataSocket {
    pub fn new(socket: Connected, side: Side) -> Self {
        tcp::lift_limit(socket.as_fd());
        if side == Side::Receiver {
            tcp::stop_delaying_acknowledgements(socket.as_fd());
            tcp::enlarge_receive_buffer(socket.as_fd());
        }
        Self {
            socket,
            side,
            pieces: Mutex::default(),
            mover: Mutex::new(PieceMover::new(None)),
            finished: AtomicU32::new(0),
            is_scheduled: AtomicBool::new(false),
            is_blocked: AtomicBool::new(false),
            fault: OnceLock::new(),
        }
    }

    /// # Safety
    /// The memory must stay valid until the piece is [finished](Self::finished), or until [`Self::stop`].
    pub unsafe fn queue(&self, piece: Span) {
        if lock(&self.pieces).push_back(piece).is_err() {
            let _ = self.fault.set(putlane_core::Error::Full("queue of a data socket").into());
        }
    }

    pub fn finished(&self) -> u32 {
        self.finished.load(Acquire)
    }

    /// No memory is read or written afterwards. The kernel tries for some minutes to send what it has taken.
    pub fn stop(&self, pool: &CopyPool) {
        lock(&self.pieces).clear();
        // A run waits for nothing, and has at most one system call left.
        while self.is_scheduled.load(Acquire) {
            pool.help();
            std::thread::yield_now();
        }
    }

    /// Moves at most `most` bytes of the oldest piece. True if there may be more to move at once.
    fn step(&self, most: u64) -> bool {
        let Some(&piece) = lock(&self.pieces).front() else { return false };
        let (mover, socket) = (&mut *lock(&self.mover), &mut ForPieces(self.as_fd()));
        let step = match self.side {
            Side::Sender => mover.send(socket, piece, most),
            Side::Receiver => mover.receive(socket, piece, most),
        };
        let Ok(step) = step.map_err(|fault| self.fault.set(fault)) else { return false };
        self.is_blocked.store(matches!(step, Step::Blocked | Step::Short), Relaxed);
        if step == Step::Finished {
            let mut pieces = lock(&self.pieces);
            let is_last = pieces.pop_front().is_some() && pieces.is_empty();
            drop(pieces);
            self.finished.fetch_add(1, Release);
            // The sender's newest send waits for this, and the kernel would put it off for 40 ms after one full segment.
            if is_last && self.side == Side::Receiver {
                tcp::stop_delaying_acknowledgements(self.as_fd());
            }
        }
        step != Step::Blocked
    }
}

impl AsFd for DataSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Task for DataSocket {
    fn run(&self) {
        while self.step(u64::MAX) {}
        self.is_scheduled.store(false, Release);
    }

    fn run_briefly(&self) {
        self.step(BRIEF_BYTES);
        self.is_scheduled.store(false, Release);
    }
}

/// A data socket as its mover sees it.
struct ForPieces<'a>(BorrowedFd<'a>);

impl PieceSocket for ForPieces<'_> {
    type Error = Error;

    fn write(&mut self, header: &[u8], bytes: Span) -> Result<usize> {
        // SAFETY: the mover names only part of its piece, which the caller of `DataSocket::queue` keeps valid.
        unsafe { transfer::write(self.0, header, bytes, SendFlags::empty()) }
    }

    fn read(&mut self, bytes: Span, header: &mut [u8]) -> Result<usize> {
        // SAFETY: the mover names only part of its piece, which the caller of `DataSocket::queue` keeps valid.
        unsafe { transfer::read(self.0, bytes, header) }
    }
}

//! One open data socket. It has a queue of pieces, on which one thread at a time works.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock};

use heapless::Deque;
use putlane_core::memory::region::Span;
use putlane_core::put::stream::{BLOCKS, Flow, MOVER_BYTES, PieceMover, PieceSocket, Step};
use putlane_platform::host::{CopyPool, Side, Task};
use putlane_platform::os::noise::Sealed;
use putlane_platform::os::pages::Scratch;
use putlane_platform::os::socket::{Connected, EnvelopeSocket};
use putlane_platform::os::tcp;
use putlane_platform::{Error, Result, boundary, lock};
use rustix::net::SendFlags;

use super::coding::Coding;
use super::transfer;

/// The most that the program's own thread moves before it returns to its other connections.
const BRIEF_BYTES: usize = 256 << 10;

pub struct DataSocket {
    socket: Connected,
    side: Side,
    pieces: Mutex<Deque<Span, BLOCKS>>,
    mover: Mutex<(PieceMover<Scratch>, Option<Sealed>)>,
    coding: Arc<Coding>,
    /// Counts the pieces that are done, and publishes their bytes.
    finished: AtomicU32,
    /// Set while it is in the pool's queue or being run. Only then is the memory of its pieces touched.
    pub is_scheduled: AtomicBool,
    /// Whether the socket took or gave less than was asked of it, the last time.
    pub is_blocked: AtomicBool,
    /// Set while a thread is in a write, during which the kernel takes no note of acknowledgements.
    is_writing: AtomicBool,
    /// Whether there are decrypted bytes to read, which the socket no longer shows.
    pub holds_input: AtomicBool,
    pub fault: OnceLock<Error>,
}

impl DataSocket {
    /// A receiver thereby admits the call, with one byte. It must not fail after that, as the sender then uses the socket.
    pub fn new(socket: EnvelopeSocket, side: Side, coding: Arc<Coding>) -> Result<Self> {
        let (socket, mut sealed, _) = socket.into_parts();
        let mover = PieceMover::new(Scratch::new(MOVER_BYTES)?)?;
        tcp::lift_limit(socket.as_fd());
        if side == Side::Receiver {
            tcp::stop_delaying_acknowledgements(socket.as_fd());
            tcp::enlarge_receive_buffer(socket.as_fd());
            transfer::write(socket.as_fd(), &mut sealed, [&[0], &[]], SendFlags::empty())?;
        }
        Ok(Self {
            socket,
            side,
            pieces: Mutex::default(),
            mover: Mutex::new((mover, sealed)),
            coding,
            finished: AtomicU32::new(0),
            is_scheduled: AtomicBool::new(false),
            is_blocked: AtomicBool::new(false),
            is_writing: AtomicBool::new(false),
            holds_input: AtomicBool::new(false),
            fault: OnceLock::new(),
        })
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

    /// What the kernel shows of a sender's socket.
    pub fn flow(&self) -> Flow {
        let unacknowledged = tcp::unacknowledged(self.as_fd());
        let may_wait = unacknowledged > 0 && !self.is_writing.load(Relaxed);
        let (segment, window) = if may_wait { tcp::segment_and_window(self.as_fd()) } else { (0, 0) };
        Flow { unacknowledged, segment, window }
    }

    /// Whether the peer has closed it or reset it, with nothing left to read.
    pub fn is_at_its_end(&self) -> bool {
        transfer::peek(self.as_fd(), &mut [0]).is_err() && !self.holds_input.load(Relaxed)
    }

    /// No memory is read or written afterwards. The kernel tries for some minutes to send what it has taken.
    pub fn stop(&self, pool: &CopyPool) {
        lock(&self.pieces).clear();
        // A run waits for nothing, and has at most one piece left.
        while self.is_scheduled.load(Acquire) {
            pool.help();
            std::thread::yield_now();
        }
    }

    /// Moves at most `most` bytes of the oldest piece. True if there may be more to move at once.
    fn step(&self, most: usize) -> bool {
        let Some(&piece) = lock(&self.pieces).front() else { return false };
        let (mover, sealed) = &mut *lock(&self.mover);
        let socket = &mut ForPieces(self, sealed);
        // A panic would leave the socket scheduled for ever, and its end waiting for it.
        let step = boundary::without_panic(|| match self.side {
            Side::Sender => {
                // SAFETY: the caller of `queue` keeps the piece valid.
                let piece = unsafe { transfer::readable(piece) };
                self.coding.begin(mover, piece);
                mover.send(socket, piece, most)
            }
            // SAFETY: the caller of `queue` keeps the piece valid, and gives it to no other socket.
            Side::Receiver => mover.receive(socket, unsafe { transfer::writable(piece) }, most),
        });
        let Ok(step) = step.map_err(|fault| self.fault.set(fault)) else { return false };
        self.is_blocked.store(matches!(step, Step::Blocked | Step::Short), Relaxed);
        if let Step::Finished(len) = step {
            self.coding.finish(piece.len as usize - len, self.side == Side::Sender);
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
        while self.step(usize::MAX) {}
        self.is_scheduled.store(false, Release);
    }

    fn run_briefly(&self) {
        self.step(BRIEF_BYTES);
        self.is_scheduled.store(false, Release);
    }
}

/// A data socket as its mover sees it.
struct ForPieces<'a>(&'a DataSocket, &'a mut Option<Sealed>);

impl PieceSocket for ForPieces<'_> {
    type Error = Error;

    fn write(&mut self, parts: [&[u8]; 2]) -> Result<usize> {
        self.0.is_writing.store(true, Relaxed);
        let written = transfer::write(self.0.as_fd(), self.1, parts, SendFlags::empty());
        self.0.is_writing.store(false, Relaxed);
        written.inspect(|&written| _ = self.0.coding.written.fetch_add(written as u64, Relaxed))
    }

    fn read(&mut self, parts: [&mut [u8]; 2]) -> Result<usize> {
        let read = transfer::read(self.0.as_fd(), self.1, parts);
        self.0.holds_input.store(self.1.as_ref().is_some_and(|sealed| sealed.holds_input()), Relaxed);
        read
    }
}

//! Reads and writes frames and their payload on the control socket, between its envelopes.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::AsFd;
use std::slice;

use putlane_core::put::stream::{Frame, Unacknowledged};
use putlane_platform::Result;
use putlane_platform::host::Side;
use putlane_platform::os::socket::{EnvelopeSocket, broken, closed};
use putlane_platform::os::{clock, tcp};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};

/// One read takes a short message along with its frame. The rest of a longer one goes straight to its place.
const READ_AHEAD: usize = 2048;
const FRAME_BYTES_AT_ONCE: usize = 1024;

/// How far to read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    /// No further than the caller needs, and with no system call that is likely to find nothing.
    Needed,
    /// Until the kernel says that nothing is left, which also shows the socket's end.
    Everything,
}

/// The reading half. The socket's end and its errors go to [`EnvelopeSocket::sharing`].
pub struct Inlet {
    bytes: [u8; READ_AHEAD],
    start: usize,
    end: usize,
    /// The bytes of a control message that are still to be passed on.
    envelope_left: usize,
    /// Where the rest of a payload goes, and its length.
    payload: (u64, usize),
    /// Counts the payloads that have been expected.
    payloads: u32,
    /// Set by [`Reading::Everything`], until that has been done.
    must_drain: bool,
    seems_drained: bool,
    /// `None` for a sender, whose messages carry its acknowledgements.
    unacknowledged: Option<Unacknowledged>,
}

impl Inlet {
    pub fn new(socket: &mut EnvelopeSocket, side: Side) -> Self {
        socket.sharing();
        Self {
            bytes: [0; READ_AHEAD],
            start: 0,
            end: 0,
            envelope_left: 0,
            payload: (0, 0),
            payloads: 0,
            must_drain: false,
            seems_drained: false,
            unacknowledged: (side == Side::Receiver).then(Unacknowledged::default),
        }
    }

    /// Starts a round of reading.
    pub fn begin(&mut self, reading: Reading) {
        self.must_drain |= reading == Reading::Everything;
        self.seems_drained = false;
    }

    /// Whether frames are to be read although no receive waits for one.
    pub fn has_more(&self) -> bool {
        self.must_drain || self.start < self.end
    }

    /// The next frame that is no control message. Any payload before it must have been read.
    pub fn next_frame(&mut self, socket: &mut EnvelopeSocket) -> Result<Option<Frame>> {
        loop {
            let passed = self.envelope_left.min(self.end - self.start);
            socket.sharing().arrived.extend(&self.bytes[self.start..][..passed]);
            (self.start, self.envelope_left) = (self.start + passed, self.envelope_left - passed);
            let decoded = Frame::decode(&self.bytes[self.start..self.end])?;
            if let (Some(_), Some(unacknowledged)) = (decoded, &mut self.unacknowledged) {
                unacknowledged.add_frame();
            }
            match decoded {
                Some((Frame::Control(len), _)) => self.envelope_left = len,
                Some((frame, len)) => {
                    self.start += len;
                    return Ok(Some(frame));
                }
                None if self.read(socket) => {}
                None => return Ok(None),
            }
        }
    }

    /// Says where the payload of the latest frame goes, and returns its number for [`Self::has_read`].
    ///
    /// # Safety
    /// The memory must stay writable until it has been read, or until this inlet is no longer used.
    pub unsafe fn expect(&mut self, to: u64, len: u32) -> u32 {
        let ahead = (len as usize).min(self.end - self.start);
        if ahead > 0 {
            // SAFETY: the caller vouches for `len` bytes at `to`, and our own buffer holds `ahead` of them.
            unsafe { (to as *mut u8).copy_from_nonoverlapping(self.bytes[self.start..].as_ptr(), ahead) };
        }
        self.start += ahead;
        self.payload = (to + ahead as u64, len as usize - ahead);
        self.payloads = self.payloads.wrapping_add(1);
        self.payloads
    }

    /// Reads on. True once no payload is left to read.
    pub fn finish_payload(&mut self, socket: &mut EnvelopeSocket) -> bool {
        while self.payload.1 > 0 && self.read(socket) {}
        self.payload.1 == 0
    }

    pub fn has_read(&self, payload: u32) -> bool {
        payload != self.payloads || self.payload.1 == 0
    }

    /// One system call, for the rest of the payload and what follows it. True if anything came.
    fn read(&mut self, socket: &mut EnvelopeSocket) -> bool {
        if self.seems_drained || socket.sharing().end.is_some() {
            return false;
        }
        self.bytes.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        let ((to, left), ahead) = (self.payload, &mut self.bytes[self.end..]);
        let wanted = left + ahead.len();
        let outcome = if left == 0 {
            rustix::net::recv(&*socket, ahead, rustix::net::RecvFlags::empty()).map(|(got, _)| got)
        } else {
            // SAFETY: the caller of `expect` keeps the payload's place writable until it has been read.
            let payload = unsafe { slice::from_raw_parts_mut(to as *mut u8, left) };
            rustix::io::readv(&*socket, &mut [IoSliceMut::new(payload), IoSliceMut::new(ahead)])
        };
        match outcome {
            Ok(0) => socket.sharing().end = Some(closed()),
            Ok(got) => {
                let landed = got.min(left);
                (self.payload, self.end) = ((to + landed as u64, left - landed), self.end + got - landed);
                self.seems_drained = got < wanted && !self.must_drain;
                return true;
            }
            Err(Errno::INTR) => return true,
            Err(Errno::AGAIN) => {
                if self
                    .unacknowledged
                    .as_mut()
                    .is_some_and(|owed| owed.take_if_due(self.must_drain, clock::now))
                {
                    tcp::acknowledge(socket.as_fd());
                }
                (self.must_drain, self.seems_drained) = (false, true);
            }
            Err(cause) => socket.sharing().end = Some(broken(cause)),
        }
        false
    }
}

/// The sender's writing half: some frames, and the payload of the last.
#[derive(Default)]
pub struct Outlet {
    frames: heapless::Vec<u8, FRAME_BYTES_AT_ONCE>,
    payload: (u64, usize),
    /// Counts of bytes: those that were pushed, and those that are known to have left this machine.
    pushed: u64,
    sent: u64,
}

impl Outlet {
    pub fn has_room(&self) -> bool {
        self.payload.1 == 0 && self.frames.len() + Frame::MAX_BYTES <= FRAME_BYTES_AT_ONCE
    }

    pub fn is_empty(&self) -> bool {
        self.unwritten() == 0
    }

    /// Adds a frame, for which there must be room, and returns its end for [`Self::has_sent`].
    ///
    /// # Safety
    /// The `len` bytes at `from` must stay readable until they have been sent, or until this outlet is no longer used.
    pub unsafe fn push(&mut self, frame: Frame, from: u64, len: u32) -> u64 {
        let bytes = frame.encode();
        let _ = self.frames.extend_from_slice(&bytes);
        self.payload = (from, len as usize);
        self.pushed += bytes.len() as u64 + u64::from(len);
        self.pushed
    }

    /// Writes what the socket takes. Control messages that were waiting go first.
    pub fn flush(&mut self, socket: &mut EnvelopeSocket) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        if !socket.sharing().is_writing {
            socket.flush()?;
            if socket.backlog(false) > 0 {
                return Ok(());
            }
        }
        let (from, len) = self.payload;
        // SAFETY: the caller of `push` keeps the payload readable until it has been sent.
        let payload = if len == 0 { &[] } else { unsafe { slice::from_raw_parts(from as *const u8, len) } };
        let parts = [IoSlice::new(&self.frames), IoSlice::new(payload)];
        let written =
            match sendmsg(&*socket, &parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN | Errno::INTR) => return Ok(()),
                outcome => outcome.map_err(broken)?,
            };
        let of_frames = written.min(self.frames.len());
        self.frames.drain(..of_frames);
        self.payload = (from + (written - of_frames) as u64, len - (written - of_frames));
        socket.sharing().is_writing = !self.is_empty();
        socket.flush()
    }

    /// Whether the bytes up to `end` have left. Until then, the end of this process could take them along.
    pub fn has_sent(&mut self, socket: &EnvelopeSocket, end: u64) -> bool {
        let written = self.pushed - self.unwritten();
        if self.sent < end && end <= written {
            // Control messages among the unsent bytes only make this too cautious.
            self.sent = self.sent.max(written.saturating_sub(tcp::unsent(socket.as_fd())));
        }
        end <= self.sent
    }

    fn unwritten(&self) -> u64 {
        (self.frames.len() + self.payload.1) as u64
    }
}

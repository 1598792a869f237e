//! The owner of the control socket: frames, their payload and control messages, in both directions.

use heapless::Vec;

use super::frame::Frame;
use super::machine::{ControlIo, Reading, Socket};
use crate::Error;
use crate::memory::region::Span;

/// One read takes a short message along with its frame. The rest of a longer one goes straight to its place. Reading 32 KiB
/// ahead would save such messages under a microsecond, and add a quarter to the memory of every idle connection.
pub const READ_AHEAD: usize = 4096 + 256;
/// This fits one packet on any path.
const FRAME_BYTES_AT_ONCE: usize = 1024;

/// What a round of reading has brought.
#[derive(Clone, Copy, Default)]
pub struct Harvest {
    pub has_frames: bool,
    /// Whether the last bytes of a payload, or of a control message, were among it.
    pub ends_payload: bool,
    pub ends_control_message: bool,
    /// Whether a read found nothing.
    pub was_empty: bool,
}

/// The reading half.
pub struct Inlet<E> {
    bytes: [u8; READ_AHEAD],
    start: usize,
    end: usize,
    /// The bytes of a control message that are still to be passed on.
    message_left: usize,
    /// Where the rest of a payload goes.
    payload: Span,
    /// Counts the payloads that have been expected.
    payloads: u32,
    /// Set by [`Reading::Everything`], until that has been done.
    must_drain: bool,
    seems_drained: bool,
    pub harvest: Harvest,
    /// Why nothing comes after the bytes that have been read.
    pub ending: Option<E>,
}

impl<E: From<Error>> Inlet<E> {
    pub fn new() -> Self {
        Self {
            bytes: [0; READ_AHEAD],
            start: 0,
            end: 0,
            message_left: 0,
            payload: Span::default(),
            payloads: 0,
            must_drain: false,
            seems_drained: false,
            harvest: Harvest::default(),
            ending: None,
        }
    }

    /// Starts a round of reading.
    pub fn begin(&mut self, reading: Reading) {
        self.must_drain |= reading == Reading::Everything;
        (self.seems_drained, self.harvest) = (false, Harvest::default());
    }

    /// Whether frames are to be read although no request waits for one. Those that have left the socket must be, since
    /// nothing else would show them.
    pub fn has_more(&self, io: &impl ControlIo) -> bool {
        self.must_drain || io.holds_input() || (self.start < self.end && !self.ends_within_next_message())
    }

    /// Such a message hides no frame, and is best left until its buffer is posted. Reading on would copy it twice, and
    /// so each one behind it, while a receive that is done waits.
    pub fn ends_within_next_message(&self) -> bool {
        let ahead = &self.bytes[self.start..self.end];
        let Ok(Some((Frame::Message(_, block), len))) = Frame::decode(ahead) else { return false };
        self.message_left == 0 && block.data_sockets.is_empty() && block.len as usize > ahead.len() - len
    }

    /// The next frame that is no control message. Any payload before it must have been read.
    pub fn next_frame(&mut self, io: &mut impl ControlIo<Error = E>) -> Result<Option<Frame>, E> {
        loop {
            let passed = self.message_left.min(self.end - self.start);
            if passed > 0 {
                io.take_in(&self.bytes[self.start..][..passed]);
                (self.start, self.message_left) = (self.start + passed, self.message_left - passed);
                self.harvest.ends_control_message |= self.message_left == 0;
            }
            match Frame::decode(&self.bytes[self.start..self.end])? {
                Some((Frame::Control(len), _)) => self.message_left = len,
                Some((frame, len)) => {
                    (self.start, self.harvest.has_frames) = (self.start + len, true);
                    return Ok(Some(frame));
                }
                None if self.read(io) => {}
                None => return Ok(None),
            }
        }
    }

    /// Says where the payload of the latest frame goes, and returns its number for [`Self::has_read`].
    pub fn expect(&mut self, io: &mut impl ControlIo, place: Span) -> u32 {
        let ahead = (place.len as usize).min(self.end - self.start);
        if ahead > 0 {
            io.store(place.base, &self.bytes[self.start..][..ahead]);
        }
        (self.start, self.payload) = (self.start + ahead, place.after(ahead));
        self.payloads = self.payloads.wrapping_add(1);
        self.payloads
    }

    /// Reads on. True once no payload is left to read.
    pub fn finish_payload(&mut self, io: &mut impl ControlIo<Error = E>) -> bool {
        while self.payload.len > 0 && self.read(io) {
            self.harvest.ends_payload |= self.payload.len == 0;
        }
        self.payload.len == 0
    }

    pub fn has_read(&self, payload: u32) -> bool {
        payload != self.payloads || self.payload.len == 0
    }

    /// One system call, for the rest of the payload and what follows it. True if anything came.
    fn read(&mut self, io: &mut impl ControlIo<Error = E>) -> bool {
        if self.seems_drained || self.ending.is_some() {
            return false;
        }
        self.bytes.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        let (left, ahead) = (self.payload.len as usize, &mut self.bytes[self.end..]);
        let wanted = left + ahead.len();
        match io.read(self.payload, ahead) {
            Ok(0) => (self.must_drain, self.seems_drained, self.harvest.was_empty) = (false, true, true),
            Ok(got) => {
                let landed = got.min(left);
                (self.payload, self.end) = (self.payload.after(landed), self.end + got - landed);
                self.seems_drained = got < wanted && !self.must_drain;
                return true;
            }
            Err(ending) => self.ending = Some(ending),
        }
        false
    }
}

/// The writing half: some frames, and the payload of the last. An *offset* counts all the bytes up to some point.
pub struct Outlet<E> {
    frames: Vec<u8, FRAME_BYTES_AT_ONCE>,
    payload: Span,
    /// The offsets of what has been pushed, of the last control message in that, and of what is known to be acknowledged.
    pushed: u64,
    messages_end: u64,
    acknowledged: u64,
    /// Why nothing more can be written.
    pub fault: Option<E>,
}

impl<E> Outlet<E> {
    pub fn new() -> Self {
        Self {
            frames: Vec::new(),
            payload: Span::default(),
            pushed: 0,
            messages_end: 0,
            acknowledged: 0,
            fault: None,
        }
    }

    /// Whether a frame can be pushed. Control messages go first, and no frame may come in the middle of one.
    pub fn has_room(&self, io: &impl ControlIo) -> bool {
        self.payload.len == 0
            && self.frames.len() + Frame::MAX_BYTES <= FRAME_BYTES_AT_ONCE
            && io.outgoing().is_empty()
    }

    /// Adds a frame, for which there must be room, and returns the offset behind its payload.
    pub fn push(&mut self, frame: Frame, payload: Span) -> u64 {
        let bytes = frame.encode();
        let _ = self.frames.extend_from_slice(&bytes);
        (self.payload, self.pushed) = (payload, self.pushed + bytes.len() as u64 + payload.len);
        self.pushed
    }

    /// Writes what the socket takes. True if it took something, and nothing is left.
    pub fn flush(&mut self, io: &mut impl ControlIo<Error = E>) -> bool {
        let mut has_written = false;
        while self.fault.is_none() {
            if self.payload.len == 0 && !io.outgoing().is_empty() {
                let len = io.outgoing().len().min(FRAME_BYTES_AT_ONCE - self.frames.len());
                let _ = self.frames.extend_from_slice(&io.outgoing()[..len]);
                io.consume(len);
                self.pushed += len as u64;
                self.messages_end = self.pushed;
            }
            if self.written() == self.pushed {
                return has_written;
            }
            let written =
                io.write(&self.frames, self.payload).map_err(|fault| self.fault = Some(fault)).unwrap_or(0);
            let of_frames = written.min(self.frames.len());
            self.frames.drain(..of_frames);
            (self.payload, has_written) = (self.payload.after(written - of_frames), true);
            if self.written() < self.pushed {
                break;
            }
        }
        false
    }

    /// Sends the control messages that wait, unless a payload is in their way. Its memory may be gone.
    pub fn say_last_words(&mut self, io: &mut impl ControlIo<Error = E>) {
        if self.payload.len == 0 {
            self.flush(io);
        }
    }

    /// The offset of what the kernel has taken.
    pub fn written(&self) -> u64 {
        self.pushed - self.frames.len() as u64 - self.payload.len
    }

    /// Whether the other machine has the bytes before an offset. It asks the kernel only if that may have news.
    pub fn is_acknowledged(&mut self, io: &impl ControlIo, offset: u64) -> bool {
        if self.acknowledged < offset && offset <= self.written() {
            self.acknowledged = self.written().saturating_sub(io.unacknowledged(Socket::Control));
        }
        offset <= self.acknowledged
    }

    /// The bytes that the other machine lacks before it has all our control messages.
    pub fn backlog(&mut self, io: &impl ControlIo) -> u64 {
        let unacknowledged = if self.is_acknowledged(io, self.messages_end) {
            0
        } else {
            self.messages_end - self.acknowledged
        };
        unacknowledged + io.outgoing().len() as u64
    }
}

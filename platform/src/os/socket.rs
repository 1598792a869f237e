//! Envelopes, and descriptors with them, over a stream socket that never blocks.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use putlane_core::base::codec::{Format, HEADER_BYTES};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg, sockopt,
};

use crate::os::close_on_fork::CloseOnFork;
use crate::os::noise::Sealed;
use crate::os::standard_streams;
use crate::{Error, ErrorKind, Result};

/// The longest envelope.
pub const MAX_FRAME: usize = u16::MAX as usize;
/// Receiving an envelope of up to this length allocates nothing.
pub const USUAL_FRAME: usize = 256;

/// One whole envelope, until the next is received.
pub struct Envelope<'a> {
    pub bytes: &'a [u8],
    /// Absent if none was sent, and also if this process may open no more.
    pub descriptor: Option<OwnedFd>,
}

/// Part of an envelope.
#[derive(Default)]
struct Partial {
    bytes: Vec<u8>,
    descriptor: Option<OwnedFd>,
}

/// A connected socket. Dropping it tells the peer that we are gone.
pub struct Connected(CloseOnFork);

impl Connected {
    /// Tells the peer that we are gone, whoever else holds a copy of the descriptor.
    pub fn hang_up(&self) {
        let _ = rustix::net::shutdown(self, rustix::net::Shutdown::Both);
    }

    fn write(&self, bytes: &[u8], descriptor: Option<&OwnedFd>) -> Result<usize> {
        let descriptor = descriptor.map(AsFd::as_fd);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        match sendmsg(self, &[IoSlice::new(bytes)], &mut control, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN | Errno::INTR | Errno::TOOMANYREFS) => Ok(0),
            sent => sent.map_err(broken),
        }
    }

    /// Returns the number of bytes, which may be 0, and keeps any descriptor that came with them.
    fn read(&self, room: &mut [u8], descriptor: &mut Option<OwnedFd>) -> Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let got = match recvmsg(self, &mut [IoSliceMut::new(room)], &mut control, flags) {
            Ok(got) if got.bytes == 0 => return Err(closed()),
            Ok(got) => got.bytes,
            Err(Errno::AGAIN | Errno::INTR) => return Ok(0),
            Err(cause) => return Err(broken(cause)),
        };
        if let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next() {
            *descriptor = descriptors.next().and_then(|new| standard_streams::avoid(new).ok());
        }
        Ok(got)
    }
}

impl AsFd for Connected {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        self.hang_up();
    }
}

/// A connected socket with a queue in each direction.
pub struct EnvelopeSocket {
    socket: Connected,
    sealed: Option<Sealed>,
    format: &'static Format,
    arriving: Partial,
    /// Whether `arriving` is an envelope that has been handed out.
    has_arrived: bool,
    leaving: VecDeque<Partial>,
}

impl EnvelopeSocket {
    pub fn new(socket: impl Into<OwnedFd>, format: &'static Format) -> Self {
        Self {
            socket: Connected(CloseOnFork::new(socket.into())),
            sealed: None,
            format,
            arriving: Partial { bytes: Vec::with_capacity(USUAL_FRAME), descriptor: None },
            has_arrived: false,
            leaving: VecDeque::new(),
        }
    }

    /// Encrypts all that follows. It must come between two envelopes, with nothing left to write.
    ///
    /// A Unix socket stays as it is. It crosses no network, and its descriptors must keep their places among the bytes.
    pub fn seal(&mut self, sealed: Sealed) {
        self.sealed = (sockopt::socket_domain(&self.socket) != Ok(AddressFamily::UNIX)).then_some(sealed);
    }

    pub fn is_sealed(&self) -> bool {
        self.sealed.is_some()
    }

    /// The socket and its encryption, for bytes that are no envelope.
    pub fn stream(&mut self) -> (BorrowedFd<'_>, &mut Option<Sealed>) {
        (self.socket.as_fd(), &mut self.sealed)
    }

    /// Those, and the bytes that are still to be written, for another owner. It must come between two envelopes.
    pub fn into_parts(self) -> (Connected, Option<Sealed>, Vec<u8>) {
        (self.socket, self.sealed, self.leaving.into_iter().flat_map(|partial| partial.bytes).collect())
    }

    /// Queues an envelope and sends what the socket takes now.
    pub fn send(&mut self, bytes: &[u8], descriptor: Option<OwnedFd>) -> Result<()> {
        let sent = if self.leaving.is_empty() { self.write(bytes, descriptor.as_ref())? } else { 0 };
        if sent < bytes.len() {
            self.leaving.push_back(Partial {
                bytes: bytes[sent..].into(),
                descriptor: descriptor.filter(|_| sent == 0),
            });
        }
        Ok(())
    }

    /// Queues an envelope for the next [`Self::flush`].
    pub fn queue(&mut self, bytes: &[u8]) {
        self.leaving.push_back(Partial { bytes: bytes.into(), descriptor: None });
    }

    /// Sends as much of the queue as the socket takes.
    pub fn flush(&mut self) -> Result<()> {
        while let Some(mut frame) = self.leaving.pop_front() {
            let sent = self.write(&frame.bytes, frame.descriptor.as_ref())?;
            if sent < frame.bytes.len() {
                frame.bytes.drain(..sent);
                if sent > 0 {
                    frame.descriptor = None;
                }
                self.leaving.push_front(frame);
                break;
            }
        }
        Ok(())
    }

    /// The bytes that wait for room in the socket.
    pub fn unwritten(&self) -> u64 {
        self.leaving.iter().map(|partial| partial.bytes.len() as u64).sum()
    }

    fn write(&mut self, bytes: &[u8], descriptor: Option<&OwnedFd>) -> Result<usize> {
        match &mut self.sealed {
            Some(sealed) => sealed.write([bytes, &[]], |record| self.socket.write(record, None)),
            None => self.socket.write(bytes, descriptor),
        }
    }

    /// The next envelope, once all of it is here.
    pub fn receive(&mut self) -> Result<Option<Envelope<'_>>> {
        self.receive_up_to(MAX_FRAME)
    }

    /// The same, for one that cannot be longer than this. Otherwise a damaged length would leave us waiting.
    pub fn receive_up_to(&mut self, longest: usize) -> Result<Option<Envelope<'_>>> {
        if std::mem::take(&mut self.has_arrived) {
            self.arriving.bytes.clear();
        }
        loop {
            let have = self.arriving.bytes.len();
            let total = if have < HEADER_BYTES {
                HEADER_BYTES
            } else {
                self.format.stated_len(&self.arriving.bytes)?
            };
            if total > longest {
                return Err(putlane_core::Error::Damaged(self.format.name).into());
            }
            if have == total {
                self.has_arrived = true;
                return Ok(Some(Envelope {
                    bytes: &self.arriving.bytes,
                    descriptor: self.arriving.descriptor.take(),
                }));
            }
            // Reading no further than this envelope keeps each descriptor with its own.
            let mut chunk = [0; 512];
            let wanted = chunk.len().min(total - have);
            let mut read = |room: &mut [u8]| self.socket.read(room, &mut self.arriving.descriptor);
            let got = match &mut self.sealed {
                Some(sealed) => sealed.read([&mut chunk[..wanted], &mut []], read)?,
                None => read(&mut chunk[..wanted])?,
            };
            if got == 0 {
                return Ok(None);
            }
            self.arriving.bytes.extend_from_slice(&chunk[..got]);
        }
    }

    /// Sleeps until there is something to read, at most for `limit`. True if there is.
    pub fn wait(&self, limit: Duration) -> bool {
        let limit = Timespec::try_from(limit).unwrap_or_default();
        poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&limit)).is_ok_and(|ready| ready > 0)
    }

    /// See [`Connected::hang_up`].
    pub fn hang_up(&self) {
        self.socket.hang_up();
    }
}

impl AsFd for EnvelopeSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The error for the end of a socket's input.
#[cold]
pub fn closed() -> Error {
    Error::new(ErrorKind::Remote, "it closed the connection")
}

/// The error for a failed read or write.
#[cold]
pub fn broken(cause: Errno) -> Error {
    Error::new(ErrorKind::Remote, std::io::Error::from(cause))
}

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
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

use crate::os::close_on_fork::CloseOnFork;
use crate::os::{standard_streams, tcp};
use crate::{Error, ErrorKind, Result};

/// The longest envelope.
pub const MAX_FRAME: usize = u16::MAX as usize;
/// Receiving an envelope of up to this length allocates nothing.
const USUAL_FRAME: usize = 256;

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

/// A connected socket with a queue in each direction.
pub struct EnvelopeSocket {
    socket: CloseOnFork,
    format: &'static Format,
    arriving: Partial,
    /// Whether `arriving` is an envelope that has been handed out.
    has_arrived: bool,
    leaving: VecDeque<Partial>,
    sharing: Option<Sharing>,
}

/// The state of a socket that also carries another's bytes between the envelopes. That other does all the reading.
#[derive(Default)]
pub struct Sharing {
    /// The envelopes that it has found.
    pub arrived: VecDeque<u8>,
    /// Why nothing will come after them.
    pub end: Option<Error>,
    /// Whether it has written part of something, so that envelopes must wait.
    pub is_writing: bool,
}

impl EnvelopeSocket {
    pub fn new(socket: impl Into<OwnedFd>, format: &'static Format) -> Self {
        Self {
            socket: CloseOnFork::new(socket.into()),
            format,
            arriving: Partial { bytes: Vec::with_capacity(USUAL_FRAME), descriptor: None },
            has_arrived: false,
            leaving: VecDeque::new(),
            sharing: None,
        }
    }

    /// The first call ends this side's own reading, and must come between two envelopes.
    #[inline]
    pub fn sharing(&mut self) -> &mut Sharing {
        self.sharing.get_or_insert_with(|| Sharing {
            arrived: VecDeque::with_capacity(USUAL_FRAME),
            ..Sharing::default()
        })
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

    /// How many envelopes closing now could lose. A TCP socket that is closed with input unread drops the bytes that
    /// it has not sent, and those count as one.
    pub fn backlog(&self, is_tcp: bool) -> usize {
        self.leaving.len() + usize::from(is_tcp && tcp::unsent(self.as_fd()) > 0)
    }

    fn write(&self, bytes: &[u8], descriptor: Option<&OwnedFd>) -> Result<usize> {
        if self.sharing.as_ref().is_some_and(|sharing| sharing.is_writing) {
            return Ok(0);
        }
        let descriptor = descriptor.map(AsFd::as_fd);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        let sent = sendmsg(
            &self.socket,
            &[IoSlice::new(bytes)],
            &mut control,
            SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
        );
        match sent {
            Err(Errno::AGAIN | Errno::INTR | Errno::TOOMANYREFS) => Ok(0),
            sent => sent.map_err(broken),
        }
    }

    /// The next envelope, once all of it is here.
    pub fn receive(&mut self) -> Result<Option<Envelope<'_>>> {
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
            if have == total {
                self.has_arrived = true;
                return Ok(Some(Envelope {
                    bytes: &self.arriving.bytes,
                    descriptor: self.arriving.descriptor.take(),
                }));
            }
            if let Some(Sharing { arrived, end, .. }) = &mut self.sharing {
                if arrived.is_empty() {
                    return end.clone().map_or(Ok(None), Err);
                }
                self.arriving.bytes.extend(arrived.drain(..arrived.len().min(total - have)));
                continue;
            }
            // Reading no further than this envelope keeps each descriptor with its own.
            let mut chunk = [0; 512];
            let wanted = chunk.len().min(total - have);
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            match recvmsg(&self.socket, &mut [IoSliceMut::new(&mut chunk[..wanted])], &mut control, flags) {
                Ok(got) if got.bytes == 0 => return Err(closed()),
                Ok(got) => self.arriving.bytes.extend_from_slice(&chunk[..got.bytes]),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Err(cause) => return Err(broken(cause)),
            }
            if let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next() {
                self.arriving.descriptor =
                    descriptors.next().and_then(|new| standard_streams::avoid(new).ok());
            }
        }
    }

    /// Sleeps until there is something to read, at most for `limit`. True if there is.
    pub fn wait(&self, limit: Duration) -> bool {
        let limit = Timespec::try_from(limit).unwrap_or_default();
        poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&limit)).is_ok_and(|ready| ready > 0)
    }

    /// Tells the peer that we are gone, whoever else holds a copy of the descriptor.
    pub fn hang_up(&self) {
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
    }
}

impl AsFd for EnvelopeSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for EnvelopeSocket {
    fn drop(&mut self) {
        self.hang_up();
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

//! The sockets and the memory on which the core's ends work.
//!
//! The core names only memory that lies in one of the end's rings, or in the buffer of an open request. The paths are
//! promised those buffers until the request is done or they are severed. Every `unsafe` block here rests on that.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use putlane_core::base::time::Instant;
use putlane_core::link::control::ListenHandle;
use putlane_core::link::silence::Signs;
use putlane_core::memory::region::Span;
use putlane_core::put::stream::{Buffer, ControlIo, DataIo, Machine, Opening, Socket, SocketSet};
use putlane_platform::cuda::Direction;
use putlane_platform::host::{HostCopy, Side, Stores};
use putlane_platform::os::{clock, tcp};
use putlane_platform::{Error, Result};
use rustix::event::PollFlags;

use super::coding::Coding;
use super::control_socket::ControlSocket;
use super::data_sockets::DataSockets;
use super::resources::TcpResources;
use super::transfer;
use crate::link::Link;
use crate::memory::copies::{LocalBuffer, LocalCopy};

pub struct TcpMachine {
    /// Dropped before the link, whose staging ring their pieces may lie in.
    pub(super) data_sockets: DataSockets,
    pub(super) control_socket: ControlSocket,
    pub(super) side: Side,
    pub(super) now: Instant,
    pub(super) link: Link,
}

impl TcpMachine {
    /// A receiver offers its data sockets at `addresses`.
    pub(super) fn new(
        mut link: Link,
        resources: Arc<TcpResources>,
        side: Side,
        addresses: Vec<IpAddr>,
    ) -> Result<Self> {
        let control_socket = ControlSocket::new(link.control.hand_over()?, side);
        let coding = Coding::new(link.tally.savings());
        let data_sockets = DataSockets::new(resources, side, addresses, control_socket.is_sealed(), coding);
        Ok(Self { data_sockets, control_socket, side, now: clock::now(), link })
    }

    fn socket(&self, socket: Socket) -> Option<BorrowedFd<'_>> {
        match socket {
            Socket::Control => Some(self.control_socket.as_fd()),
            Socket::Data(index) => self.data_sockets.get(index).map(AsFd::as_fd),
        }
    }
}

impl Buffer for LocalBuffer {
    #[inline]
    fn span(&self) -> Span {
        Span { base: self.address, len: self.len }
    }

    #[inline]
    fn is_staged(&self) -> bool {
        self.queue.is_some()
    }
}

impl ControlIo for TcpMachine {
    type Error = Error;

    #[inline]
    fn now(&self) -> Instant {
        self.now
    }

    fn write(&mut self, frames: &[u8], payload: Span) -> Result<usize> {
        // SAFETY: the payload lies in the source of an open send, or in the staging ring.
        self.control_socket.write(frames, unsafe { transfer::readable(payload) })
    }

    fn read(&mut self, payload: Span, ahead: &mut [u8]) -> Result<usize> {
        // SAFETY: the payload's place lies in the buffer of an open receive, or in a ring.
        self.control_socket.read(unsafe { transfer::writable(payload) }, ahead)
    }

    #[inline]
    fn holds_input(&self) -> bool {
        self.control_socket.holds_input()
    }

    fn store(&mut self, to: u64, bytes: &[u8]) {
        // SAFETY: the place lies in the buffer of an open receive, or in a ring, and the bytes in the core's own buffer.
        unsafe { (to as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    fn acknowledge(&mut self) {
        self.control_socket.acknowledge();
    }

    fn reset(&mut self) {
        tcp::reset(self.control_socket.as_fd());
    }

    fn unacknowledged(&self, socket: Socket) -> u64 {
        match socket {
            Socket::Control => self.control_socket.unacknowledged(),
            Socket::Data(_) => self.socket(socket).map_or(0, tcp::unacknowledged),
        }
    }

    fn signs(&self, socket: Socket) -> Signs {
        self.socket(socket).map(tcp::signs).unwrap_or_default()
    }

    fn take_in(&mut self, bytes: &[u8]) {
        self.link.control.mailbox_mut().into_iter().for_each(|mailbox| mailbox.arrived.extend(bytes));
    }

    #[inline]
    fn outgoing(&self) -> &[u8] {
        self.link.control.mailbox().map_or(&[], |mailbox| mailbox.leaving.as_slices().0)
    }

    fn consume(&mut self, len: usize) {
        self.link.control.mailbox_mut().into_iter().for_each(|mailbox| drop(mailbox.leaving.drain(..len)));
    }
}

impl DataIo for TcpMachine {
    fn reserve(&mut self, most: u8) -> u8 {
        self.data_sockets.reserve(most)
    }

    fn dial(&mut self, index: usize, offer: ListenHandle) -> bool {
        self.data_sockets.dial(index, offer, tcp::interface_of(self.control_socket.as_fd())).is_some()
    }

    fn offer(&mut self, index: usize) -> Option<ListenHandle> {
        self.data_sockets.offer(index)
    }

    fn poll_opening(&mut self, index: usize) -> Opening {
        self.data_sockets.poll_opening(index)
    }

    fn close(&mut self, index: usize) {
        self.data_sockets.close(index);
    }

    fn ended(&self, among: SocketSet) -> SocketSet {
        self.data_sockets
            .ready(among, PollFlags::RDHUP)
            .filter(|index| self.data_sockets.get(index).is_some_and(|socket| socket.is_at_its_end()))
    }

    fn shortest_piece(&self) -> u32 {
        self.data_sockets.resources.shortest_piece()
    }

    fn queue(&mut self, index: usize, piece: Span) {
        if let Some(socket) = self.data_sockets.get(index) {
            // SAFETY: the piece lies in the buffer of an open request, or in a ring, until it is finished or closed.
            unsafe { socket.queue(piece) };
        }
    }

    #[inline]
    fn finished(&self, index: usize) -> u32 {
        self.data_sockets.get(index).map_or(0, |socket| socket.finished())
    }

    fn fault(&self, index: usize) -> Option<Error> {
        self.data_sockets.get(index)?.fault.get().cloned()
    }

    fn schedule(&mut self, among: SocketSet) {
        self.data_sockets.schedule(among);
    }

    /// An end with GPU buffers leaves the work to the threads, since its own has the copies to start. So does one whose
    /// pieces are compressed or encrypted, which would hold up its short messages.
    fn assist(&mut self) {
        let TcpResources { pool, movers, helpers, .. } = &*self.data_sockets.resources;
        if self.data_sockets.transforms() {
            pool.delegate(pool.thread_count());
        } else if self.link.has_gpu_work || self.link.copies.home_queue().is_some() {
            pool.delegate(*movers);
        } else {
            pool.assist(*helpers);
        }
    }
}

impl Machine for TcpMachine {
    type Buffer = LocalBuffer;
    type Copy = LocalCopy;

    fn staged(&self, at: u32, len: u32) -> Result<u64> {
        self.link.copies.staged_address(at, len)
    }

    fn stage(&mut self, buffer: &LocalBuffer, offset: u64, at: u32, len: u32) -> Result<Option<LocalCopy>> {
        let direction = if self.side == Side::Sender { Direction::Out } else { Direction::In };
        // SAFETY: the buffer's request stays open until the copy is done, and severing waits for the copy.
        unsafe { self.link.copies.stage(direction, buffer, offset, at, len.into()) }
    }

    fn is_copied(&mut self, copy: LocalCopy) -> Result<bool> {
        self.link.copies.is_done(copy)
    }

    fn copy_words(&mut self, to: u64, from: Span) {
        let copy = HostCopy {
            to: to as *mut u8,
            from: from.base as *const u8,
            len: from.len as usize,
            stores: Stores::WholeWords,
        };
        // SAFETY: it copies from a ring into the buffer of an open receive, or into the staging ring.
        unsafe { copy.run() }
    }
}

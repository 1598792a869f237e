//! The machine on which an end of ours runs: simulated sockets, threads that take their time, and a GPU that does too.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use fastrand::Rng;
use putlane_core::Error;
use putlane_core::base::time::{Duration, Instant};
use putlane_core::compress::Effort;
use putlane_core::link::control::{ListenHandle, Secret};
use putlane_core::link::silence::Signs;
use putlane_core::memory::region::Span;
use putlane_core::put::stream::{
    BLOCKS, Buffer, ControlIo, DataIo, MAX_DATA_SOCKETS, MOVER_BYTES, Machine, Opening, PieceMover,
    PieceSocket, Socket, SocketSet, Step,
};

use crate::cipher::{SealedStream, sealed_stream};
use crate::kernel::{Broken, Kernel};
use crate::memory::Memory;
use crate::scenario::Setup;

pub type SharedKernel = Rc<RefCell<Kernel>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    Socket(Broken),
    Core(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Core(error)
    }
}

#[derive(Clone, Copy)]
pub struct SimBuffer {
    pub span: Span,
    pub is_on_gpu: bool,
}

impl Buffer for SimBuffer {
    fn span(&self) -> Span {
        self.span
    }

    fn is_staged(&self) -> bool {
        self.is_on_gpu
    }
}

struct SimSocket {
    id: usize,
    kernel: SharedKernel,
    sealed: Option<SealedStream>,
}

impl SimSocket {
    fn new(id: usize, kernel: &SharedKernel, setup: Setup) -> Self {
        Self { id, kernel: kernel.clone(), sealed: setup.encrypts.then(sealed_stream) }
    }

    fn holds_input(&self) -> bool {
        self.sealed.as_ref().is_some_and(SealedStream::holds_input)
    }
}

impl PieceSocket for SimSocket {
    type Error = Failure;

    fn write(&mut self, parts: [&[u8]; 2]) -> Result<usize, Failure> {
        let write =
            |parts: [&[u8]; 2]| self.kernel.borrow_mut().write(self.id, parts).map_err(Failure::Socket);
        let Some(sealed) = &mut self.sealed else { return write(parts) };
        sealed.write(parts, |record| write([record, &[]]))
    }

    fn read(&mut self, parts: [&mut [u8]; 2]) -> Result<usize, Failure> {
        let read =
            |parts: [&mut [u8]; 2]| self.kernel.borrow_mut().read(self.id, parts).map_err(Failure::Socket);
        let Some(sealed) = &mut self.sealed else { return read(parts) };
        let got = sealed.read(parts, |record| read([record, &mut []]))?;
        self.kernel.borrow_mut().activity += u64::from(got > 0);
        Ok(got)
    }
}

struct DataSocket {
    socket: SimSocket,
    mover: PieceMover<Vec<u8>>,
    pieces: VecDeque<Span>,
    finished: u32,
    fault: Option<Failure>,
}

pub struct SimMachine {
    pub memory: Memory,
    /// The bytes of control messages.
    pub leaving: Vec<u8>,
    pub arrived: Vec<u8>,
    control: SimSocket,
    data: [Option<DataSocket>; MAX_DATA_SOCKETS],
    staging: Span,
    /// Each copy's destination and source, until it has been made.
    copies: Vec<Option<(u64, Span)>>,
    setup: Setup,
    keepalive: Duration,
    random: Rng,
}

impl SimMachine {
    /// Opens its end of a control socket.
    pub fn new(kernel: &SharedKernel, id: usize, setup: Setup, keepalive: Duration, seed: u64) -> Self {
        let memory = Memory::default();
        kernel.borrow_mut().open(id, Some(keepalive));
        if id % 2 == 1 {
            kernel.borrow_mut().limit_segments(id, 1024);
        }
        let staging =
            memory.add(vec![0; if setup.is_on_gpu[id % 2] { setup.staging_bytes as usize } else { 0 }]);
        let (control, random) = (SimSocket::new(id, kernel, setup), Rng::with_seed(seed));
        let (leaving, arrived, data, copies) = Default::default();
        Self { memory, leaving, arrived, control, data, staging, copies, setup, keepalive, random }
    }

    /// Closes every socket, as the end of a process does.
    pub fn close_all(&mut self) {
        (0..MAX_DATA_SOCKETS).for_each(|index| self.close(index));
        self.kernel().close(self.control.id);
    }

    /// The kernel's numbers of the data sockets.
    pub fn data_sockets(&self) -> impl Iterator<Item = usize> {
        self.data.iter().flatten().map(|data| data.socket.id)
    }

    fn is_sender(&self) -> bool {
        self.control.id.is_multiple_of(2)
    }

    fn kernel(&self) -> std::cell::RefMut<'_, Kernel> {
        self.control.kernel.borrow_mut()
    }

    fn id(&self, socket: Socket) -> usize {
        if let Socket::Data(index) = socket {
            self.data[index].as_ref().unwrap().socket.id
        } else {
            self.control.id
        }
    }

    fn open_data_socket(&mut self, index: usize, id: usize) -> &mut SimSocket {
        assert!(self.data[index].is_none());
        self.kernel().open(id, Some(self.keepalive));
        let mover = PieceMover::new(vec![0; MOVER_BYTES]).unwrap();
        let socket = SimSocket::new(id, &self.control.kernel, self.setup);
        &mut self.data[index]
            .insert(DataSocket { socket, mover, pieces: VecDeque::new(), finished: 0, fault: None })
            .socket
    }

    fn step(&mut self, index: usize) {
        let (is_sender, most) = (self.is_sender(), self.random.choice([40_000, usize::MAX]).unwrap());
        let effort =
            [None, Some(Effort::Thorough)].get(self.random.usize(..8)).unwrap_or(&Some(Effort::Fast));
        let Some(DataSocket { socket, mover, pieces, finished, fault: fault @ None }) = &mut self.data[index]
        else {
            return;
        };
        let Some(&piece) = pieces.front() else { return };
        let piece = &mut self.memory.bytes(piece);
        if is_sender {
            mover.begin(piece, effort.filter(|_| self.setup.compresses));
        }
        match if is_sender { mover.send(socket, piece, most) } else { mover.receive(socket, piece, most) } {
            Ok(Step::Finished(_)) => {
                (_, *finished) = (pieces.pop_front(), *finished + 1);
                if pieces.is_empty() {
                    socket.kernel.borrow_mut().acknowledge(socket.id);
                }
            }
            Ok(_) => {}
            Err(failure) => *fault = Some(failure),
        }
    }
}

impl ControlIo for SimMachine {
    type Error = Failure;

    fn now(&self) -> Instant {
        self.kernel().now
    }

    fn write(&mut self, frames: &[u8], payload: Span) -> Result<usize, Failure> {
        self.control.write([frames, &self.memory.bytes(payload)])
    }

    fn read(&mut self, payload: Span, ahead: &mut [u8]) -> Result<usize, Failure> {
        self.control.read([&mut self.memory.bytes(payload), ahead])
    }

    fn holds_input(&self) -> bool {
        self.control.holds_input()
    }

    fn store(&mut self, to: u64, bytes: &[u8]) {
        self.memory.bytes(Span { base: to, len: bytes.len() as u64 }).copy_from_slice(bytes);
    }

    fn acknowledge(&mut self) {
        self.kernel().acknowledge(self.control.id);
    }

    fn reset(&mut self) {
        self.kernel().reset(self.control.id);
    }

    fn unacknowledged(&self, socket: Socket) -> u64 {
        let bytes = self.kernel().unacknowledged(self.id(socket));
        let sealed = self.control.sealed.as_ref().filter(|_| socket == Socket::Control);
        sealed.map_or(bytes, |sealed| sealed.plaintext_behind(bytes))
    }

    fn signs(&self, socket: Socket) -> Signs {
        self.kernel().signs(self.id(socket))
    }

    fn take_in(&mut self, bytes: &[u8]) {
        self.arrived.extend(bytes);
    }

    fn outgoing(&self) -> &[u8] {
        &self.leaving
    }

    fn consume(&mut self, len: usize) {
        self.leaving.drain(..len);
    }
}

impl DataIo for SimMachine {
    fn reserve(&mut self, most: u8) -> u8 {
        most.min(self.setup.data_sockets)
    }

    /// One byte stands for the handshake and the connect request.
    fn dial(&mut self, index: usize, offer: ListenHandle) -> bool {
        let id = usize::from(offer.remote[0].unwrap().port());
        self.random.u8(..16) > 0 && self.open_data_socket(index, id).write([&[0], &[]]).is_ok()
    }

    fn offer(&mut self, index: usize) -> Option<ListenHandle> {
        let id = self.kernel().pair();
        self.open_data_socket(index, id + 1);
        Some(ListenHandle::new(Secret([0; 16]), None, [([10, 0, 0, 1], id as u16).into()]))
    }

    fn poll_opening(&mut self, index: usize) -> Opening {
        let is_sender = self.is_sender();
        let socket = &mut self.data[index].as_mut().unwrap().socket;
        match socket.read([&mut [0], &mut []]) {
            Ok(0) => Opening::Pending,
            Ok(_) if is_sender || socket.write([&[0], &[]]).is_ok() => Opening::Open,
            _ => {
                self.close(index);
                Opening::Failed
            }
        }
    }

    fn close(&mut self, index: usize) {
        if let Some(data) = self.data[index].take() {
            self.kernel().close(data.socket.id);
        }
    }

    fn ended(&self, among: SocketSet) -> SocketSet {
        among.filter(|index| {
            let socket = &self.data[index].as_ref().unwrap().socket;
            self.kernel().is_at_end(socket.id) && !socket.holds_input()
        })
    }

    fn shortest_piece(&self) -> u32 {
        32 << 10
    }

    fn queue(&mut self, index: usize, piece: Span) {
        let pieces = &mut self.data[index].as_mut().unwrap().pieces;
        pieces.push_back(piece);
        assert!(pieces.len() <= BLOCKS);
        self.kernel().activity += 1;
    }

    fn finished(&self, index: usize) -> u32 {
        self.data[index].as_ref().unwrap().finished
    }

    fn fault(&self, index: usize) -> Option<Failure> {
        self.data[index].as_ref()?.fault
    }

    fn schedule(&mut self, among: SocketSet) {
        let lucky = SocketSet(among.0 & self.random.u8(..));
        lucky.iter().for_each(|index| self.step(index));
    }

    fn assist(&mut self) {
        (0..MAX_DATA_SOCKETS).for_each(|index| self.step(index));
    }
}

impl Machine for SimMachine {
    type Buffer = SimBuffer;
    type Copy = usize;

    fn staged(&self, at: u32, _: u32) -> Result<u64, Failure> {
        Ok(self.staging.base + u64::from(at))
    }

    fn stage(
        &mut self,
        buffer: &SimBuffer,
        offset: u64,
        at: u32,
        len: u32,
    ) -> Result<Option<usize>, Failure> {
        self.kernel().activity += 1;
        let (in_buffer, staged) = (buffer.span.base + offset, self.staged(at, len)?);
        let (to, base) = if self.is_sender() { (staged, in_buffer) } else { (in_buffer, staged) };
        Ok((self.random.u8(..8) > 0).then(|| {
            self.copies.push(Some((to, Span { base, len: len.into() })));
            self.copies.len() - 1
        }))
    }

    fn is_copied(&mut self, copy: usize) -> Result<bool, Failure> {
        self.kernel().activity += u64::from(self.copies[copy].is_some());
        if let Some((to, from)) = self.copies[copy].take_if(|_| self.random.bool()) {
            self.memory.copy(to, from);
        }
        Ok(self.copies[copy].is_none())
    }

    fn copy_words(&mut self, to: u64, from: Span) {
        self.kernel().bytes_copied_again += from.len;
        self.memory.copy(to, from);
    }
}

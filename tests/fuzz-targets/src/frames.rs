//! Both ends of a connection on `tcp`, whose peer may write anything.

use putlane_core::Error;
use putlane_core::base::time::{Duration, Instant};
use putlane_core::link::control::{ListenHandle, Secret};
use putlane_core::link::silence::Signs;
use putlane_core::memory::region::Span;
use putlane_core::put::stream::{
    Buffer, ControlIo, DataIo, End, Frame, Header, MAX_DATA_SOCKETS, Machine, Matching, Opening, Question,
    Reading, Receiver, ReceiverRings, SHORT, Sender, Socket, SocketSet, StreamBlock,
};

const STAGING: u32 = 512 << 10;
const RINGS: ReceiverRings = ReceiverRings { staging_bytes: STAGING, polled_up_to: SHORT as u64 };
/// Lengths on either side of each limit.
const LENGTHS: [u32; 10] =
    [0, 1, 64, SHORT, SHORT + 1, STAGING / 4, STAGING / 4 + 1, STAGING / 2, STAGING, 8 * STAGING];
const OFFER: ListenHandle =
    ListenHandle { secret: Secret([0; 16]), local: None, remote: [None; 3], encrypts: false };

/// The input as a control socket's bytes, and as one step for every four, which takes it past the parser.
pub fn from_a_lying_peer(input: &[u8]) {
    let mut rest = input;
    while let Ok(Some((frame, len @ 1..))) = Frame::decode(rest) {
        assert_eq!(Frame::decode(&frame.encode()), Ok(Some((frame, len))));
        rest = &rest[len..];
    }
    let request = Frame::Ready { receive: 0, tag: 0, len: STAGING.into() };
    let message =
        Frame::Message(Header { total: STAGING.into(), ..Header::default() }, StreamBlock::default());
    let frames: Vec<_> = input.as_chunks().0.iter().map(make_frame).collect();
    for (frames, bytes) in [(&[request, message][..], input), (&frames, &[])] {
        let _ = (receive(frames, bytes), send(frames, bytes));
    }
}

fn make_frame(&[kind, small, first, second]: &[u8; 4]) -> Frame {
    let length = |byte: u8| LENGTHS[usize::from(byte) % LENGTHS.len()];
    let (block, tag) =
        (StreamBlock { len: length(first), data_sockets: SocketSet(small) }, i32::from(kind >> 7));
    let [flag, is_early] = [16, 32].map(|bit| kind & bit != 0);
    let (order, total) = (if flag { Matching::Next } else { Matching::ByTag }, length(second).into());
    match kind % 16 {
        0..=4 => Frame::Message(Header { tag, total, order, is_early }, block),
        5 => Frame::More(block),
        6..=7 => Frame::Ask(Question { wants_ready: flag, data_sockets: small % 9 }),
        8..=9 => Frame::Credit { absorbed: (first % 4).into(), freed: length(second % 3), is_answer: flag },
        10..=11 => Frame::Offer { data_socket: small % 8, listen_handle: OFFER },
        _ => Frame::Ready { receive: first.into(), tag, len: total },
    }
}

/// A ready record among the frames posts such a buffer, and credit takes a receive. The others come on the socket.
fn receive(frames: &[Frame], bytes: &[u8]) -> Result<(), Error> {
    let (io, mut open) = (&mut Checked::new(), Vec::new());
    let mut receiver =
        Receiver::new(RINGS, io.allocate(RINGS.host_bytes() as u64, false).span.base, u32::MAX);
    for &frame in frames {
        match frame {
            Frame::Ready { tag, len, receive } => {
                let sink = io.allocate(len, receive % 2 == 1);
                open.extend(receiver.post([(sink, tag)].into_iter())?.map(|id| (id, sink)));
            }
            Frame::Credit { .. } => open.retain(|&(id, sink)| {
                let sizes = receiver.take(id).unwrap();
                sizes.inspect(|sizes| assert!(sizes[0] <= io.free(sink))).is_none()
            }),
            _ if bytes.is_empty() => io.arrive(frame),
            _ => io.input.extend(bytes),
        }
        receiver.listen(io, Reading::Everything)?;
    }
    Ok(())
}

/// A message among the frames is one to send. The others come on the socket.
fn send(frames: &[Frame], bytes: &[u8]) -> Result<(), Error> {
    let (io, mut open, mut sender) = (&mut Checked::new(), Vec::new(), Sender::new([STAGING; 2], u32::MAX));
    for &frame in frames {
        match frame {
            Frame::Message(Header { tag, total, order, is_early }, _) => {
                let source = io.allocate(total, is_early);
                open.extend(sender.send(io, source, tag, order)?.map(|id| (id, source)));
                io.input.extend(bytes);
            }
            Frame::More(_) | Frame::Ask(_) => sender.progress(io)?,
            _ if bytes.is_empty() => io.arrive(frame),
            _ => {}
        }
        sender.listen(io, Reading::Everything)?;
        open.extract_if(.., |&mut (id, _)| sender.is_done(id)).for_each(|(_, source)| _ = io.free(source));
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Allocation {
    span: Span,
    is_staged: bool,
}

impl Buffer for Allocation {
    fn span(&self) -> Span {
        self.span
    }

    fn is_staged(&self) -> bool {
        self.is_staged
    }
}

/// A machine whose sockets take and give any payload at once. It panics if an end names memory that it has not been lent.
#[derive(Default)]
struct Checked {
    /// The length of each allocation, which the high half of an address numbers. The first is the staging ring.
    lengths: Vec<u64>,
    input: Vec<u8>,
    finished: [u32; MAX_DATA_SOCKETS],
    now: Instant,
}

impl Checked {
    fn new() -> Self {
        Self { lengths: vec![STAGING.into()], ..Self::default() }
    }

    fn allocate(&mut self, len: u64, is_staged: bool) -> Allocation {
        self.lengths.push(len);
        Allocation {
            span: Span { base: (self.lengths.len() as u64 - 1) << 32, len },
            is_staged: is_staged && len > 0,
        }
    }

    /// Returns its length.
    fn free(&mut self, allocation: Allocation) -> u64 {
        std::mem::take(&mut self.lengths[(allocation.span.base >> 32) as usize])
    }

    /// A frame without its payload, which reading makes up.
    fn arrive(&mut self, frame: Frame) {
        self.now = self.now + Duration::from_secs(1);
        self.input.extend(frame.encode());
    }

    fn check(&self, base: u64, len: u64) {
        assert!(len == 0 || u64::from(base as u32) + len <= self.lengths[(base >> 32) as usize]);
    }
}

impl ControlIo for Checked {
    type Error = Error;

    fn now(&self) -> Instant {
        self.now
    }

    fn write(&mut self, frames: &[u8], payload: Span) -> Result<usize, Error> {
        self.check(payload.base, payload.len);
        Ok(frames.len() + payload.len as usize)
    }

    fn read(&mut self, payload: Span, ahead: &mut [u8]) -> Result<usize, Error> {
        self.check(payload.base, payload.len);
        let len = ahead.len().min(self.input.len());
        ahead[..len].copy_from_slice(self.input.drain(..len).as_slice());
        Ok(payload.len as usize + len)
    }

    fn store(&mut self, to: u64, bytes: &[u8]) {
        self.check(to, bytes.len() as u64);
    }

    fn holds_input(&self) -> bool {
        false
    }

    fn acknowledge(&mut self) {}

    fn reset(&mut self) {}

    fn unacknowledged(&self, _: Socket) -> u64 {
        0
    }

    fn signs(&self, _: Socket) -> Signs {
        Signs::default()
    }

    fn take_in(&mut self, _: &[u8]) {}

    fn outgoing(&self) -> &[u8] {
        &[]
    }

    fn consume(&mut self, _: usize) {}
}

impl DataIo for Checked {
    fn reserve(&mut self, most: u8) -> u8 {
        most
    }

    fn dial(&mut self, _: usize, _: ListenHandle) -> bool {
        true
    }

    fn offer(&mut self, _: usize) -> Option<ListenHandle> {
        Some(OFFER)
    }

    fn poll_opening(&mut self, _: usize) -> Opening {
        Opening::Open
    }

    fn close(&mut self, index: usize) {
        self.finished[index] = 0;
    }

    /// Now and then they all have.
    fn ended(&self, among: SocketSet) -> SocketSet {
        among.filter(|_| (self.now - Instant::default()).as_secs().is_multiple_of(13))
    }

    fn shortest_piece(&self) -> u32 {
        4096
    }

    fn queue(&mut self, index: usize, piece: Span) {
        self.check(piece.base, piece.len);
        self.finished[index] += 1;
    }

    fn finished(&self, index: usize) -> u32 {
        self.finished[index]
    }

    fn fault(&self, _: usize) -> Option<Error> {
        None
    }

    fn schedule(&mut self, _: SocketSet) {}

    fn assist(&mut self) {}
}

impl Machine for Checked {
    type Buffer = Allocation;
    type Copy = ();

    fn staged(&self, at: u32, len: u32) -> Result<u64, Error> {
        self.check(at.into(), len.into());
        Ok(at.into())
    }

    fn stage(&mut self, buffer: &Allocation, offset: u64, at: u32, len: u32) -> Result<Option<()>, Error> {
        self.check(buffer.span.base + offset, len.into());
        self.staged(at, len).map(|_| Some(()))
    }

    fn is_copied(&mut self, (): ()) -> Result<bool, Error> {
        Ok(true)
    }

    fn copy_words(&mut self, to: u64, from: Span) {
        self.check(to, from.len);
        self.check(from.base, from.len);
    }
}

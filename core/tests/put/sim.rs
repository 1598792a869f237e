//! A simulated lane that delays, reorders and tears writes, and refuses work at random.
//!
//! Time passes only when an end is called, so one seed always gives the same run.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fastrand::Rng;
use putlane_core::Error;
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_core::put::ring::channel::{LINE_WORDS, Wire, join, split};
use putlane_core::put::ring::{
    Destination, PostedBuffer, PutState, ReceiveLane, Receiver, RingTerms, Route, SendLane, Sender, Transport,
};

/// What fresh buffers hold.
pub const UNTOUCHED: u8 = 0xEE;
const STAGING: usize = 0;

/// The shape of one simulated connection.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub seed: u64,
    pub terms: RingTerms,
    pub ring_lines: usize,
    /// After so many parts of messages, the system refuses the next pull.
    pub pulls_allowed: usize,
}

/// Part of a buffer, with its tag.
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    buffer: usize,
    offset: usize,
    pub len: usize,
    tag: i32,
}

impl Slice {
    pub fn part(self, offset: usize, len: usize) -> Self {
        Self { offset: self.offset + offset, len, ..self }
    }

    pub fn tagged(self, tag: usize) -> Self {
        Self { tag: tag as i32, ..self }
    }
}

/// Whether a receive must wait for its data, or is done once its ready record has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    Required,
    Optional,
}

/// How many messages took each route.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub direct: usize,
    pub flushes: usize,
    pub staged: usize,
    pub pulled: usize,
    pub refusals: usize,
    pub inline: usize,
    /// Those of the inline ones that needed no ready record.
    pub inline_before_post: usize,
}

/// Some bytes of one word of a ring, on their way.
struct Fragment {
    ring: usize,
    word: usize,
    mask: u64,
    value: u64,
}

struct World {
    rng: Rng,
    rings: [Rc<[AtomicU64]>; 2],
    fragments: Vec<Fragment>,
    /// The staging ring, then the buffers of both ends.
    memory: Vec<Vec<u8>>,
    pulls_allowed: usize,
    tally: Tally,
}

impl World {
    fn bytes(&mut self, slice: Slice) -> &mut [u8] {
        &mut self.memory[slice.buffer][slice.offset..][..slice.len]
    }

    fn land(&mut self, index: usize) {
        let Fragment { ring, word, mask, value } = self.fragments.swap_remove(index);
        let word = &self.rings[ring][word];
        word.store(word.load(Relaxed) & !mask | value & mask, Relaxed);
    }

    fn pass_time(&mut self) {
        let most = if self.rng.u8(..8) == 0 { self.fragments.len() } else { self.fragments.len().min(6) };
        for _ in 0..self.rng.usize(..=most) {
            let index = self.rng.usize(..self.fragments.len());
            self.land(index);
        }
    }
}

/// A copy that reads its source only when it lands.
struct Transfer {
    from: Slice,
    to: Slice,
    has_landed: bool,
}

struct Lane {
    world: Rc<RefCell<World>>,
    inbox: Rc<[AtomicU64]>,
    peer_ring: usize,
    /// Written, but not yet flushed: lost for good if the end stops calling.
    held: Vec<Fragment>,
}

impl Lane {
    fn world(&self) -> RefMut<'_, World> {
        self.world.borrow_mut()
    }

    fn chance(&self, one_in: u8) -> bool {
        self.world().rng.u8(..one_in) == 0
    }

    fn begin(&self, from: Slice, to: Slice) -> Result<Option<Transfer>, Error> {
        Ok((!self.chance(5)).then_some(Transfer { from, to, has_landed: false }))
    }

    fn advance(&self, copy: &mut Transfer) -> bool {
        if !copy.has_landed && self.chance(2) {
            let mut world = self.world();
            let [from, to] = world.memory.get_disjoint_mut([copy.from.buffer, copy.to.buffer]).unwrap();
            to[copy.to.offset..][..copy.to.len].copy_from_slice(&from[copy.from.offset..][..copy.from.len]);
            copy.has_landed = true;
        }
        copy.has_landed
    }
}

fn staging(offset: u32, len: u64) -> Slice {
    Slice { buffer: STAGING, offset: offset as usize, len: len as usize, tag: 0 }
}

impl Wire for Lane {
    fn inbox(&self) -> &[AtomicU64] {
        &self.inbox
    }

    fn write(&mut self, at: usize, record: &[u64]) -> bool {
        if self.chance(6) {
            return false;
        }
        for (index, &value) in record.iter().enumerate() {
            let (ring, word) = (self.peer_ring, (at + index) % self.inbox.len());
            let low = u64::MAX >> (8 * self.world().rng.u32(..8));
            self.held.extend([low, !low].map(|mask| Fragment { ring, word, mask, value }));
        }
        true
    }
}

impl Transport for Lane {
    type Error = Error;
    type Ticket = Transfer;

    fn flush(&mut self) -> Result<bool, Error> {
        if !self.chance(3) {
            let mut world = self.world.borrow_mut();
            // No wire lets a write overtake one made to the same word a whole lap earlier.
            let is_rewritten =
                |old: &Fragment| self.held.iter().any(|new| (new.ring, new.word) == (old.ring, old.word));
            while let Some(index) = world.fragments.iter().position(is_rewritten) {
                world.land(index);
            }
            world.fragments.append(&mut self.held);
        }
        Ok(self.held.is_empty())
    }
}

impl SendLane for Lane {
    type Source = Slice;
    type Place = Slice;

    fn route(
        &mut self,
        source: &Slice,
        target: &PostedBuffer,
        len: u64,
    ) -> Result<Option<Route<Slice>>, Error> {
        let place = Slice {
            buffer: target.region as usize,
            offset: target.span.base as usize,
            len: len as usize,
            tag: 0,
        };
        let piece = 1 << self.world().rng.u32(12..18);
        let route = match target.region {
            0 if self.chance(3) => Route::Pulled(join(source.offset as u32, source.buffer as u32)),
            0 => Route::Staged { piece },
            _ => Route::Direct(place),
        };
        if self.chance(4) {
            return Ok(None);
        }
        match route {
            Route::Direct(_) => self.world().tally.direct += 1,
            Route::Staged { .. } => self.world().tally.staged += 1,
            // A pull is counted when the receiver makes it.
            _ => {}
        }
        Ok(Some(route))
    }

    fn start(
        &mut self,
        source: &Slice,
        offset: u64,
        len: u64,
        to: Destination<Slice>,
    ) -> Result<Option<Transfer>, Error> {
        let to = match to {
            Destination::Direct(place) => place,
            Destination::Staging(at) => staging(at, len),
        };
        self.begin(source.part(offset as usize, len as usize), to)
    }

    fn poll(&mut self, copy: &mut Transfer) -> Result<PutState, Error> {
        Ok(match (self.advance(copy), self.chance(2)) {
            (false, _) => PutState::Pending,
            (true, false) => PutState::Ordered,
            (true, true) => PutState::Done,
        })
    }
}

impl ReceiveLane for Lane {
    type Sink = Slice;

    fn start(
        &mut self,
        staged_at: u32,
        len: u32,
        sink: &Slice,
        offset: u64,
    ) -> Result<Option<Transfer>, Error> {
        self.begin(staging(staged_at, len.into()), sink.part(offset as usize, len as usize))
    }

    fn poll(&mut self, copy: &mut Transfer) -> Result<bool, Error> {
        Ok(self.advance(copy))
    }

    /// Half of all buffers, so that flushes mix with copies and with puts that need none.
    fn needs_flush(sink: &Slice) -> bool {
        sink.buffer % 4 < 2
    }

    fn start_flush(&mut self, sink: &Slice) -> Result<Option<Transfer>, Error> {
        self.world().tally.flushes += 1;
        self.begin(staging(0, 0), sink.part(0, 0))
    }

    fn fill(&mut self, sink: &Slice, message: &[u8]) -> Result<(), Error> {
        let mut world = self.world();
        world.bytes(*sink)[..message.len()].copy_from_slice(message);
        world.tally.inline += 1;
        Ok(())
    }

    fn pull(&mut self, sink: &Slice, address: u64, done: u64, len: u64) -> Result<u64, Error> {
        if self.world().pulls_allowed == 0 {
            self.world().tally.refusals += 1;
            return Ok(0);
        }
        self.world().pulls_allowed -= 1;
        let ((offset, buffer), done, left) = (split(address), done as usize, (len - done) as usize);
        let part = if self.chance(2) { left } else { self.world().rng.usize(1..=left) };
        let from = Slice { buffer: buffer as usize, offset: offset as usize + done, len: part, tag: 0 };
        let mut copy = Transfer { from, to: sink.part(done, part), has_landed: false };
        while !self.advance(&mut copy) {}
        self.world().tally.pulled += usize::from(part == left);
        Ok(part as u64)
    }
}

/// Both ends of a simulated connection, and their memory.
pub struct Pair {
    world: Rc<RefCell<World>>,
    sender: Box<Sender<Lane, 256, 4>>,
    send_lane: Lane,
    receiver: Box<Receiver<Lane, 4>>,
    receive_lane: Lane,
}

impl Pair {
    pub fn new(shape: Shape) -> Self {
        let ring = || (0..shape.ring_lines * LINE_WORDS).map(|_| AtomicU64::new(0)).collect();
        let rings: [Rc<[AtomicU64]>; 2] = [ring(), ring()];
        let world = Rc::new(RefCell::new(World {
            rng: Rng::with_seed(shape.seed),
            rings: rings.clone(),
            fragments: Vec::new(),
            memory: vec![vec![0; shape.terms.staging_bytes as usize]],
            pulls_allowed: shape.pulls_allowed,
            tally: Tally::default(),
        }));
        let lane = |ring: usize| Lane {
            world: world.clone(),
            inbox: rings[ring].clone(),
            peer_ring: 1 - ring,
            held: Vec::new(),
        };
        Self {
            sender: Box::new(Sender::new(shape.terms)),
            send_lane: lane(0),
            receiver: Box::new(Receiver::new(shape.terms)),
            receive_lane: lane(1),
            world,
        }
    }

    /// A new buffer, full of [`UNTOUCHED`].
    pub fn buffer(&self, len: usize) -> Slice {
        let memory = &mut self.world.borrow_mut().memory;
        memory.push(vec![UNTOUCHED; len]);
        Slice { buffer: memory.len() - 1, offset: 0, len, tag: 0 }
    }

    /// Frees the buffer around this slice, so that any later copy from it or to it panics.
    pub fn release(&self, slice: Slice) {
        self.world.borrow_mut().memory[slice.buffer] = Vec::new();
    }

    /// Fills a slice with bytes that differ with the seed, and returns them.
    pub fn write_pattern(&self, slice: Slice, seed: u64) -> Vec<u8> {
        let mut world = self.world.borrow_mut();
        let bytes = world.bytes(slice);
        Rng::with_seed(seed).fill(bytes);
        bytes.to_vec()
    }

    /// Names the first difference instead of printing megabytes.
    #[track_caller]
    pub fn assert_holds(&self, slice: Slice, expected: &[u8]) {
        let mut world = self.world.borrow_mut();
        let actual = &*world.bytes(slice);
        let first_difference = || actual.iter().zip(expected).position(|(a, b)| a != b);
        assert!(actual == expected, "{slice:?} differs, first at {:?}", first_difference());
    }

    pub fn tally(&self) -> Tally {
        self.world.borrow().tally
    }

    pub fn send(&mut self, source: Slice) -> Result<Option<u32>, Error> {
        self.pass_time();
        self.sender.send(&mut self.send_lane, source, source.len as u64, source.tag)
    }

    pub fn send_inline(&mut self, source: Slice) -> Result<Option<u32>, Error> {
        self.pass_time();
        let message = self.world.borrow_mut().bytes(source).to_vec();
        self.sender.send_inline(&mut self.send_lane, &message, source.tag)
    }

    /// Drives the sender, and tells whether this send is done.
    pub fn test_send(&mut self, id: u32) -> Result<bool, Error> {
        self.pass_time();
        self.sender.progress(&mut self.send_lane)?;
        Ok(self.sender.is_done(id))
    }

    /// Posts a receive. A third of the buffers are exported, and so are all that want no acknowledgement.
    pub fn post(&mut self, sinks: &[Slice], completion: Completion) -> Result<Option<u32>, Error> {
        self.pass_time();
        let silent = completion == Completion::Optional;
        let posted = |&sink: &Slice| {
            let region = if silent || self.receive_lane.chance(3) { sink.buffer as u64 } else { 0 };
            let span = Span { base: sink.offset as u64, len: sink.len as u64 };
            (sink, PostedBuffer { tag: sink.tag, span, kind: MemoryKind::Host, region })
        };
        let buffers: Vec<_> = sinks.iter().map(posted).collect();
        self.receiver.post(&mut self.receive_lane, &buffers, silent)
    }

    /// The length of the next message, if it has come inline before its receive was posted.
    pub fn take_inline(&mut self, sink: Slice) -> Result<Option<u64>, Error> {
        self.pass_time();
        let len = self.receiver.take_inline(&mut self.receive_lane, &sink, sink.len as u64, sink.tag)?;
        self.world.borrow_mut().tally.inline_before_post += usize::from(len.is_some());
        Ok(len)
    }

    /// Drives the receiver, and returns the sizes of this receive once it is done.
    pub fn test_receive(&mut self, id: u32) -> Result<Option<Vec<usize>>, Error> {
        self.pass_time();
        self.receiver.progress(&mut self.receive_lane)?;
        Ok(self.receiver.take(id)?.map(|sizes| sizes.iter().map(|&size| size as usize).collect()))
    }

    /// Drives the receiver without taking any result.
    pub fn drive_receiver(&mut self) {
        self.pass_time();
        self.receiver.progress(&mut self.receive_lane).unwrap();
    }

    fn pass_time(&self) {
        self.world.borrow_mut().pass_time();
    }
}

//! A simulated lane that delays, reorders and tears writes, and refuses work at random.
//!
//! Time passes only when an end is called, so one thread and one seed always give the same run.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Mutex, MutexGuard};

use fastrand::Rng;
use nccl_sys::host::Outcome;
use nccl_sys::{INVALID_USAGE, REMOTE_ERROR};
use putlane_core::Error;
use putlane_core::channel::{LINE_WORDS, Wire, join, split};
use putlane_core::put::{
    Destination, PutState, ReceiveLane, Receiver, Route, SendLane, Sender, Target, Terms, Transport,
};
use putlane_core::region::{MemoryKind, Span};

use crate::conformance::{End, Slice, UNTOUCHED};

const STAGING: usize = 0;

/// The shape of one simulated connection.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub seed: u64,
    pub terms: Terms,
    pub ring_lines: usize,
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
    rings: [Arc<[AtomicU64]>; 2],
    fragments: Vec<Fragment>,
    /// The staging ring, then the buffers of both ends.
    memory: Vec<Vec<u8>>,
    has_failed: bool,
}

impl World {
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
    world: Arc<Mutex<World>>,
    inbox: Arc<[AtomicU64]>,
    peer_ring: usize,
    /// Written, but not yet flushed: lost for good if the end stops calling.
    held: Vec<Fragment>,
}

impl Lane {
    fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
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
            let mut world = self.world.lock().unwrap();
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

    fn route(&mut self, source: &Slice, target: &Target, len: u64) -> Result<Option<Route<Slice>>, Error> {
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
        Ok((!self.chance(4)).then_some(route))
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

    fn pull(&mut self, sink: &Slice, address: u64, len: u64) -> Result<(), Error> {
        let ((offset, buffer), len) = (split(address), len as usize);
        let from = Slice { buffer: buffer as usize, offset: offset as usize, len, tag: 0 };
        let mut copy = Transfer { from, to: sink.part(0, len), has_landed: false };
        while !self.advance(&mut copy) {}
        Ok(())
    }
}

enum Machine {
    Sender(Box<Sender<Lane, 256, 4>>, std::collections::HashMap<u32, usize>),
    Receiver(Box<Receiver<Lane, 4>>),
}

/// One end of a simulated connection.
pub struct SimEnd {
    lane: Lane,
    machine: Machine,
    barrier: Arc<Barrier>,
}

/// The sender's end and the receiver's.
pub fn connect(shape: Shape) -> (SimEnd, SimEnd) {
    let rings: [Arc<[AtomicU64]>; 2] =
        [(); 2].map(|()| (0..shape.ring_lines * LINE_WORDS).map(|_| 0.into()).collect());
    let world = Arc::new(Mutex::new(World {
        rng: Rng::with_seed(shape.seed),
        rings: rings.clone(),
        fragments: Vec::new(),
        memory: vec![vec![0; shape.terms.staging_bytes as usize]],
        has_failed: false,
    }));
    let barrier = Arc::new(Barrier::new(2));
    let end = |ring: usize, machine| SimEnd {
        lane: Lane {
            world: world.clone(),
            inbox: rings[ring].clone(),
            peer_ring: 1 - ring,
            held: Vec::new(),
        },
        machine,
        barrier: barrier.clone(),
    };
    let sender = Machine::Sender(Box::new(Sender::new(shape.terms)), Default::default());
    (end(0, sender), end(1, Machine::Receiver(Box::new(Receiver::new(shape.terms)))))
}

impl SimEnd {
    fn call<T>(&mut self, call: impl FnOnce(&mut Machine, &mut Lane) -> Result<T, Error>) -> Outcome<T> {
        self.lane.world().pass_time();
        if self.lane.world().has_failed {
            return Err(REMOTE_ERROR);
        }
        call(&mut self.machine, &mut self.lane).map_err(|error| {
            assert!(matches!(error, Error::SendTooLarge { .. }), "{error}");
            self.lane.world().has_failed = true;
            INVALID_USAGE
        })
    }
}

impl End for SimEnd {
    fn buffer(&mut self, len: usize) -> Slice {
        let memory = &mut self.lane.world().memory;
        memory.push(vec![UNTOUCHED; len]);
        Slice { buffer: memory.len() - 1, offset: 0, len, tag: 0 }
    }

    fn release(&mut self, buffer: Slice) {
        self.lane.world().memory[buffer.buffer] = Vec::new();
    }

    fn write(&mut self, slice: Slice, bytes: &[u8]) {
        self.lane.world().memory[slice.buffer][slice.offset..][..slice.len].copy_from_slice(bytes);
    }

    fn read(&mut self, slice: Slice) -> Vec<u8> {
        self.lane.world().memory[slice.buffer][slice.offset..][..slice.len].to_vec()
    }

    fn try_send(&mut self, slice: Slice) -> Outcome<Option<usize>> {
        self.call(|machine, lane| {
            let Machine::Sender(sender, sizes) = machine else { panic!("not a sender") };
            let id = sender.send(lane, slice, slice.len as u64, slice.tag)?;
            Ok(id.inspect(|&id| _ = sizes.insert(id, slice.len)).map(|id| id as usize))
        })
    }

    fn try_receive(&mut self, slices: &[Slice], completion_optional: bool) -> Outcome<Option<usize>> {
        self.call(|machine, lane| {
            let Machine::Receiver(receiver) = machine else { panic!("not a receiver") };
            let posted = |&slice: &Slice| {
                let region = if completion_optional || lane.chance(3) { slice.buffer as u64 } else { 0 };
                let span = Span { base: slice.offset as u64, len: slice.len as u64 };
                (slice, Target { tag: slice.tag, span, kind: MemoryKind::Host, region })
            };
            let buffers: Vec<_> = slices.iter().map(posted).collect();
            Ok(receiver.post(lane, &buffers, completion_optional)?.map(|id| id as usize))
        })
    }

    fn test(&mut self, request: usize) -> Outcome<Option<Vec<usize>>> {
        let id = request as u32;
        self.call(|machine, lane| match machine {
            Machine::Sender(sender, sizes) => {
                sender.progress(lane).map(|()| sender.is_done(id).then(|| vec![sizes[&id]]))
            }
            Machine::Receiver(receiver) => {
                receiver.progress(lane)?;
                Ok(receiver.take(id)?.map(|sizes| sizes.iter().map(|&size| size as usize).collect()))
            }
        })
    }

    fn meet(&mut self) {
        self.barrier.wait();
    }
}

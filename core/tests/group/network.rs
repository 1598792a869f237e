//! A simulated network on a virtual clock. Each pair of ranks has seeded delays of its own for control messages and
//! for data, so that either may overtake the other.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use putlane_core::Error;
use putlane_core::base::table::TableKey;
use putlane_core::base::time::{Duration, Instant};
use putlane_core::group::rma::{BATCH_BYTES, BufferKey, GpuWrite, RelayRx, RelayTx, Signal};
use putlane_core::group::{GroupMessage, GroupNetwork, MemberLink, Settling};
use putlane_core::link::liveness::Liveness;
use putlane_core::memory::region::{RegionKey, Span};

pub const LOST: Error = Error::Protocol("its socket has closed");
const LONGEST_DELAY_MICROS: u64 = 300;

/// The key of a buffer is its offset and its length in its owner's window.
pub fn buffer(offsets: Span) -> BufferKey {
    BufferKey::from_bits(offsets.base << 32 | offsets.len)
}

fn offsets_of(buffer: BufferKey) -> Span {
    Span { base: buffer.to_bits() >> 32, len: buffer.to_bits() & u64::from(u32::MAX) }
}

/// What arrives on a control socket.
#[derive(Clone, Copy)]
pub enum Arrival {
    Message(GroupMessage),
    End,
}

enum Sink {
    Batch,
    Window(Span),
    Reply(usize),
}

/// The data that goes one way between two ranks. As in the put protocol, a send needs a posted receive.
#[derive(Default)]
struct Stream {
    posted: VecDeque<Sink>,
    travelling: VecDeque<(Instant, Vec<u8>)>,
    /// The length of each message that has landed.
    landed: Vec<u64>,
    leaving: [Vec<u8>; 2],
    arrived: Vec<u8>,
}

#[derive(Default)]
pub struct Node {
    pub window: RefCell<Vec<u8>>,
    pub region: u64,
    /// The ranks that it has exported its window to.
    pub importers: BTreeSet<usize>,
    travelling: Vec<(Instant, usize, Arrival)>,
    /// By sender, newest first.
    unread: Vec<Vec<Arrival>>,
    /// The copies of its GPU, of which few run at once: when each ends, its offsets in the window, and any bytes for those.
    on_gpu: [Option<(Instant, Span, Vec<u8>)>; 5],
    losses: BTreeMap<usize, Liveness<Error>>,
}

impl Node {
    pub fn word(&self, offset: usize) -> u64 {
        u64::from_le_bytes(*self.window.borrow()[offset..].first_chunk().unwrap())
    }
}

pub struct World {
    pub now: Instant,
    pub nodes: Vec<Node>,
    pub messages_sent: usize,
    /// How long after it shows an addition is known to have taken effect.
    pub addition_time: Duration,
    additions_due: Vec<Instant>,
    /// How long a copy of a GPU takes, if puts are loaded into their batches.
    pub gpu_time: Option<Duration>,
    pub data_messages_sent: usize,
    seed: u64,
    streams: BTreeMap<(usize, usize), Stream>,
}

impl World {
    pub fn new(seed: u64, ranks: usize) -> Self {
        let nodes = (0..ranks).map(|_| Node { unread: vec![Vec::new(); ranks], ..Node::default() }).collect();
        let (addition_time, additions_due, streams) = Default::default();
        Self {
            now: Instant::from_nanos(1),
            nodes,
            messages_sent: 0,
            addition_time,
            additions_due,
            gpu_time: None,
            data_messages_sent: 0,
            seed,
            streams,
        }
    }

    /// Hands over the senders of what has arrived for a rank.
    pub fn deliver(&mut self, rank: usize, mut note: impl FnMut(usize)) {
        let Node { travelling, unread, .. } = &mut self.nodes[rank];
        for (_, sender, arrival) in travelling.extract_if(.., |(due, ..)| *due <= self.now) {
            unread[sender].insert(0, arrival);
            note(sender);
        }
    }

    /// Closes a rank's sockets, as the kernel does when it exits.
    pub fn hang_up(&mut self, rank: usize) {
        for other in (0..self.nodes.len()).filter(|&other| other != rank) {
            self.send(rank, other, Arrival::End);
        }
    }

    pub fn open_receives(&self) -> usize {
        self.streams.values().map(|stream| stream.posted.len()).sum()
    }

    fn send(&mut self, from: usize, to: usize, arrival: Arrival) {
        let due = self.due(from, to, 0);
        self.nodes[to].travelling.push((due, from, arrival));
    }

    fn due(&self, from: usize, to: usize, path: u64) -> Instant {
        let name = self.seed ^ (from as u64) << 40 ^ (to as u64) << 20 ^ path << 60;
        self.now + Duration::from_micros(fastrand::Rng::with_seed(name).u64(..LONGEST_DELAY_MICROS))
    }
}

/// The world as one rank sees it.
pub struct View<'a> {
    pub world: &'a mut World,
    pub rank: usize,
}

impl GroupNetwork for View<'_> {
    type Error = Error;
    type Link<'a>
        = SimulatedLink<'a>
    where
        Self: 'a;

    fn link(&mut self, peer: usize) -> Result<SimulatedLink<'_>, Error> {
        assert_ne!(peer, self.rank);
        Ok(SimulatedLink { world: self.world, rank: self.rank, peer })
    }

    fn close(&mut self, _: usize) {}
}

pub struct SimulatedLink<'a> {
    world: &'a mut World,
    rank: usize,
    peer: usize,
}

impl SimulatedLink<'_> {
    fn outward(&mut self) -> &mut Stream {
        self.world.streams.entry((self.rank, self.peer)).or_default()
    }

    fn inward(&mut self) -> &mut Stream {
        self.world.streams.entry((self.peer, self.rank)).or_default()
    }

    fn transmit(&mut self, bytes: Vec<u8>) -> Option<u32> {
        let due = self.world.due(self.rank, self.peer, 1);
        let stream = self.outward();
        (stream.posted.len() > stream.travelling.len()).then(|| stream.travelling.push_back((due, bytes)))?;
        self.world.data_messages_sent += 1;
        Some(0)
    }

    fn start_on_gpu(&mut self, place: Span, bytes: Vec<u8>) -> Option<u32> {
        let (due, copies) =
            (self.world.now + self.world.gpu_time.unwrap(), &mut self.world.nodes[self.rank].on_gpu);
        let slot = copies.iter().position(Option::is_none)?;
        copies[slot] = Some((due, place, bytes));
        Some(slot as u32)
    }

    fn finish_on_gpu(&mut self, id: u32) -> Option<(Span, Vec<u8>)> {
        let copy = &mut self.world.nodes[self.rank].on_gpu[id as usize];
        assert!(copy.is_some(), "a stale id");
        copy.take_if(|(due, ..)| *due <= self.world.now).map(|(_, place, bytes)| (place, bytes))
    }

    fn post(&mut self, sink: Sink) -> Option<u32> {
        let stream = self.inward();
        stream.posted.push_back(sink);
        Some((stream.landed.len() + stream.posted.len() - 1) as u32)
    }
}

fn range(span: Span) -> Range<usize> {
    span.base as usize..(span.base + span.len) as usize
}

impl MemberLink<Error> for SimulatedLink<'_> {
    fn tell(&mut self, message: GroupMessage) {
        self.world.messages_sent += 1;
        self.world.send(self.rank, self.peer, Arrival::Message(message));
    }

    fn next_message(&mut self) -> Result<Option<GroupMessage>, Error> {
        let (node, now) = (&mut self.world.nodes[self.rank], self.world.now);
        match node.unread[self.peer].pop() {
            Some(Arrival::Message(message)) => return Ok(Some(message)),
            Some(Arrival::End) => node.losses.entry(self.peer).or_insert(Liveness::new(now)).lose(now, LOST),
            None => {}
        }
        Ok(None)
    }

    fn settle(&mut self) -> Result<Settling, Error> {
        let Some(liveness) = self.world.nodes[self.rank].losses.get(&self.peer) else {
            return Ok(Settling::Settled);
        };
        liveness.final_loss(|| self.world.now).map_or(Ok(Settling::InGrace), |&cause| Err(cause))
    }

    fn export(&mut self, region: RegionKey) -> Result<(), Error> {
        let node = &mut self.world.nodes[self.rank];
        if region.to_bits() == node.region {
            node.importers.insert(self.peer);
        }
        Ok(())
    }
}

impl RelayTx for SimulatedLink<'_> {
    type Error = Error;

    fn batch(&mut self, index: usize) -> &mut [u8] {
        let batch = &mut self.outward().leaving[index];
        batch.resize(BATCH_BYTES, 0);
        batch
    }

    fn is_loadable(&self, _: BufferKey) -> bool {
        self.world.gpu_time.is_some()
    }

    fn load(&mut self, source: BufferKey) -> Result<Option<u32>, Error> {
        Ok(self.start_on_gpu(offsets_of(source), Vec::new()))
    }

    fn finish_load(&mut self, id: u32, index: usize, part: Range<usize>) -> Result<bool, Error> {
        let Some((source, _)) = self.finish_on_gpu(id) else { return Ok(false) };
        let bytes = self.world.nodes[self.rank].window.borrow()[range(source)].to_vec();
        self.batch(index)[part].copy_from_slice(&bytes);
        Ok(true)
    }

    fn send_batch(&mut self, index: usize, len: usize) -> Result<Option<u32>, Error> {
        let bytes = self.outward().leaving[index][..len].to_vec();
        Ok(self.transmit(bytes))
    }

    fn send(&mut self, source: BufferKey) -> Result<Option<u32>, Error> {
        let bytes = self.world.nodes[self.rank].window.borrow()[range(offsets_of(source))].to_vec();
        Ok(self.transmit(bytes))
    }

    fn is_sent(&mut self, _: u32) -> Result<bool, Error> {
        Ok(true)
    }

    fn release(&mut self, _: BufferKey) {}

    fn reply_from(&mut self, region: RegionKey, place: Span) -> Result<Option<BufferKey>, Error> {
        assert_eq!(region.to_bits(), self.world.nodes[self.rank].region);
        Ok(Some(buffer(place)))
    }
}

impl RelayRx for SimulatedLink<'_> {
    type Error = Error;

    fn receive_batch(&mut self) -> Result<Option<u32>, Error> {
        Ok(self.post(Sink::Batch))
    }

    fn batch(&self) -> &[u8] {
        &self.world.streams[&(self.peer, self.rank)].arrived
    }

    fn receive(&mut self, region: RegionKey, place: Span) -> Result<Option<u32>, Error> {
        assert_eq!(region.to_bits(), self.world.nodes[self.rank].region);
        Ok(self.post(Sink::Window(place)))
    }

    fn received(&mut self, id: u32) -> Result<Option<u64>, Error> {
        let World { streams, nodes, now, .. } = &mut *self.world;
        let stream = streams.entry((self.peer, self.rank)).or_default();
        while stream.travelling.front().is_some_and(|(due, _)| due <= now) {
            let (_, bytes) = stream.travelling.pop_front().unwrap();
            stream.landed.push(bytes.len() as u64);
            match stream.posted.pop_front().unwrap() {
                Sink::Batch => stream.arrived = bytes,
                Sink::Reply(at) => {
                    nodes[self.rank].window.borrow_mut()[at..][..bytes.len()].copy_from_slice(&bytes)
                }
                Sink::Window(place) => {
                    nodes[self.rank].window.borrow_mut()[range(place)].copy_from_slice(&bytes)
                }
            }
        }
        Ok(stream.landed.get(id as usize).copied())
    }

    fn write(&self, region: RegionKey, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        let node = &self.world.nodes[self.rank];
        assert_eq!(region.to_bits(), node.region);
        node.window.borrow_mut()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn write_on_gpu(
        &mut self,
        _: RegionKey,
        offset: u64,
        part: Range<usize>,
    ) -> Result<Option<GpuWrite>, Error> {
        let (place, bytes) =
            (Span { base: offset, len: part.len() as u64 }, self.inward().arrived[part].to_vec());
        Ok(self.start_on_gpu(place, bytes).map(|id| GpuWrite { id, is_ordered: false }))
    }

    fn is_written(&mut self, id: u32) -> Result<bool, Error> {
        let Some((place, bytes)) = self.finish_on_gpu(id) else { return Ok(false) };
        self.world.nodes[self.rank].window.borrow_mut()[range(place)].copy_from_slice(&bytes);
        Ok(true)
    }

    fn signal(&self, region: RegionKey, signal: Signal) -> Result<(), Error> {
        self.write(region, signal.offset, &signal.value.to_le_bytes())
    }

    fn add(&mut self, region: RegionKey, Signal { offset, value }: Signal) -> Result<Option<u32>, Error> {
        let held = self.world.nodes[self.rank].word(offset as usize);
        self.signal(region, Signal { offset, value: held + value })?;
        self.world.additions_due.push(self.world.now + self.world.addition_time);
        Ok(Some(self.world.additions_due.len() as u32 - 1))
    }

    fn store_on_gpu(&mut self, _: RegionKey, _: Signal) -> Result<Option<u32>, Error> {
        unreachable!("the puts to a GPU are followed by additions")
    }

    fn is_added(&mut self, _: RegionKey, id: u32) -> Result<bool, Error> {
        Ok(self.world.additions_due[id as usize] <= self.world.now)
    }

    fn receive_reply(&mut self, destination: BufferKey) -> Result<Option<u32>, Error> {
        Ok(self.post(Sink::Reply(offsets_of(destination).base as usize)))
    }

    fn release_destination(&mut self, _: BufferKey) {}
}

//! The core's event queues, on a driver whose streams finish work only when told to.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};

use putlane_core::Error;
use putlane_core::base::table::{Slot, Storage};
use putlane_core::gpu::events::{Driver, EventQueues, Mark, QUEUE_DEPTH, Queue, QueueKey};

/// Storage on the heap, without a fixed capacity.
struct Growing<T>(Vec<T>);

impl<T> Default for Growing<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Deref for Growing<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Growing<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T> Storage<T> for Growing<T> {
    fn append(&mut self, item: T) -> Result<(), T> {
        self.0.push(item);
        Ok(())
    }
}

#[derive(Default)]
struct Stream {
    recorded: usize,
    finished: usize,
    fault: Option<u32>,
}

/// It panics where the real driver would crash: on a resource of a destroyed or different context.
#[derive(Default)]
struct Fake {
    /// Ids by handle.
    contexts: HashMap<u8, u64>,
    /// The context's id for each live stream and event.
    owners: HashMap<usize, u64>,
    streams: HashMap<usize, Stream>,
    /// The stream and position of each recorded event.
    records: HashMap<usize, (usize, usize)>,
    made: usize,
    queries: usize,
}

impl Fake {
    fn make(&mut self, context: u8) -> usize {
        self.made += 1;
        self.owners.insert(self.made, self.contexts[&context]);
        self.made
    }

    fn destroy_context(&mut self, context: u8) {
        let id = self.contexts.remove(&context).unwrap();
        self.owners.retain(|_, owner| *owner != id);
    }
}

impl Driver for Fake {
    type Context = u8;
    type Stream = usize;
    type Event = usize;

    fn context_id(&mut self, context: u8) -> Option<u64> {
        self.contexts.get(&context).copied()
    }

    fn create_stream(&mut self, context: u8) -> Result<usize, u32> {
        let stream = self.make(context);
        self.streams.insert(stream, Stream::default());
        Ok(stream)
    }

    fn create_event(&mut self, context: u8) -> Result<usize, u32> {
        Ok(self.make(context))
    }

    fn record(&mut self, event: usize, stream: usize) -> Result<(), u32> {
        assert_eq!(self.owners[&event], self.owners[&stream]);
        let recorded = &mut self.streams.get_mut(&stream).unwrap().recorded;
        *recorded += 1;
        self.records.insert(event, (stream, *recorded));
        Ok(())
    }

    fn query(&mut self, event: usize) -> Result<bool, u32> {
        assert!(self.owners.contains_key(&event));
        self.queries += 1;
        let (stream, position) = self.records[&event];
        let Stream { finished, fault, .. } = self.streams[&stream];
        if position <= finished { Ok(true) } else { fault.map_or(Ok(false), Err) }
    }

    fn destroy_stream(&mut self, stream: usize) {
        self.owners.remove(&stream).unwrap();
    }

    fn destroy_event(&mut self, event: usize) {
        self.owners.remove(&event).unwrap();
    }
}

/// Two contexts, with handles 0 and 1.
struct Rig {
    fake: Fake,
    queues: EventQueues<Fake, Growing<Slot<Queue<Fake>>>>,
}

impl Rig {
    fn new() -> Self {
        Self {
            fake: Fake { contexts: [(0, 100), (1, 101)].into(), ..Fake::default() },
            queues: Default::default(),
        }
    }

    fn open(&mut self, context: u8) -> QueueKey {
        self.queues.open(&mut self.fake, context).unwrap()
    }

    fn try_submit(&mut self, queue: QueueKey) -> Result<Option<(Mark, usize)>, Error> {
        let mut used = 0;
        let note_stream = |stream| {
            used = stream;
            Ok(())
        };
        Ok(self.queues.submit(&mut self.fake, queue, note_stream)?.map(|mark| (mark, used)))
    }

    fn submit(&mut self, queue: QueueKey) -> (Mark, usize) {
        self.try_submit(queue).unwrap().unwrap()
    }

    fn stream(&mut self, stream: usize) -> &mut Stream {
        self.fake.streams.get_mut(&stream).unwrap()
    }

    /// Returns the number of queries made.
    fn poll(&mut self, budget: usize) -> usize {
        self.queues.poll(&mut self.fake, budget);
        std::mem::take(&mut self.fake.queries)
    }
}

#[test]
fn two_contexts_share_no_resources_and_leave_none() {
    let mut rig = Rig::new();
    let queues = [rig.open(0), rig.open(1)];
    assert_eq!(rig.fake.made, 0, "streams are lazy");
    for turn in 0..100 {
        let (mark, stream) = rig.submit(queues[turn % 2]);
        rig.poll(4);
        assert_eq!(rig.queues.is_done(mark), Ok(false));
        rig.stream(stream).finished += 1;
        rig.poll(4);
        assert_eq!(rig.queues.is_done(mark), Ok(true));
    }
    assert_eq!(rig.fake.made, 4, "one stream and one reused event in each context");
    rig.submit(queues[0]);
    queues.into_iter().for_each(|queue| rig.queues.close(&mut rig.fake, queue));
    assert_eq!((rig.fake.owners.len(), rig.poll(4)), (0, 0));
}

#[test]
fn a_destroyed_context_fails_its_own_work_even_if_its_handle_comes_back() {
    let mut rig = Rig::new();
    let (doomed, other) = (rig.open(0), rig.open(1));
    let ((lost, _), (kept, stream)) = (rig.submit(doomed), rig.submit(other));
    rig.fake.destroy_context(0);
    rig.fake.contexts.insert(0, 102);
    rig.stream(stream).finished = 1;
    rig.poll(4);
    assert_eq!(
        (rig.queues.is_done(lost), rig.queues.is_done(kept)),
        (Err(Error::ContextDestroyed), Ok(true))
    );
    assert_eq!(rig.try_submit(doomed).err(), Some(Error::ContextDestroyed));
    let successor = rig.open(0);
    rig.submit(successor);
    rig.queues.close(&mut rig.fake, doomed);
}

#[test]
fn a_failed_event_fails_what_follows_it_and_nothing_else() {
    let mut rig = Rig::new();
    let (faulty, other) = (rig.open(0), rig.open(0));
    let [(first, stream), (second, _), (third, _), (elsewhere, _)] =
        [faulty, faulty, faulty, other].map(|queue| rig.submit(queue));
    *rig.stream(stream) = Stream { recorded: 3, finished: 1, fault: Some(700) };
    rig.poll(8);
    let failed = Err(Error::Driver(700));
    assert_eq!(
        [first, second, third, elsewhere].map(|mark| rig.queues.is_done(mark)),
        [Ok(true), failed, failed, Ok(false)]
    );
    assert_eq!(rig.try_submit(faulty).err(), Some(Error::Driver(700)));
}

#[test]
fn a_thousand_peers_are_polled_only_while_they_have_work() {
    let mut rig = Rig::new();
    let queues: Vec<QueueKey> = (0..1000).map(|peer| rig.open(peer as u8 % 2)).collect();
    let work: Vec<_> = queues.iter().map(|&queue| rig.submit(queue)).collect();
    work.iter().for_each(|&(_, stream)| rig.stream(stream).finished = 1);
    assert!((0..100).all(|_| rig.poll(10) == 10));
    assert!(work.iter().all(|&(mark, _)| rig.queues.is_done(mark) == Ok(true)));
    assert_eq!(rig.poll(10), 0);
    rig.submit(queues[500]);
    assert_eq!(rig.poll(10), 1);
}

#[test]
fn a_stalled_queue_fills_up_and_starves_no_other() {
    let mut rig = Rig::new();
    let (stalled, lively) = (rig.open(0), rig.open(0));
    (0..QUEUE_DEPTH).for_each(|_| _ = rig.submit(stalled));
    assert!(rig.try_submit(stalled).unwrap().is_none());
    for _ in 0..100 {
        let (mark, stream) = rig.submit(lively);
        rig.stream(stream).finished += 1;
        assert_eq!(rig.poll(1) + rig.poll(1), 2);
        assert_eq!(rig.queues.is_done(mark), Ok(true));
    }
}

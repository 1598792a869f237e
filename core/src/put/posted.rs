//! The receives that have been posted and whose result has not been taken, for both protocols.

use heapless::Vec;

use crate::Error;
use crate::base::limits::MAX_GROUP;

/// The most receives that may be open, or posted and not yet matched.
pub const WINDOW: usize = 64;

/// The real size of each message of a receive.
pub type Sizes = Vec<u64, MAX_GROUP>;

/// One buffer of a receive.
pub(super) struct Posted<S, P> {
    pub sink: S,
    pub tag: i32,
    /// The posted size until a message states the real one.
    pub size: u64,
    /// How far the protocol has come with this buffer.
    pub progress: P,
}

struct Receive<S, P> {
    id: u32,
    buffers: Vec<Posted<S, P>, MAX_GROUP>,
    /// Buffers whose last byte has not landed.
    unfilled: usize,
}

/// Holds up to [`WINDOW`] receives, whose ids follow each other and wrap.
pub(super) struct Receives<S, P> {
    /// Indexed by id modulo the window.
    slots: [Option<Receive<S, P>>; WINDOW],
    pub next_id: u32,
    /// Receives with a buffer unfilled.
    open: usize,
}

impl<S, P: Default> Receives<S, P> {
    pub fn new(first_id: u32) -> Self {
        Self { slots: [const { None }; WINDOW], next_id: first_id, open: 0 }
    }

    /// Whether a receive of so many buffers can be posted now. It is an error if none ever can.
    pub fn has_room(&self, buffers: usize) -> Result<bool, Error> {
        if !(1..=MAX_GROUP).contains(&buffers) {
            return Err(Error::GroupSize(buffers));
        }
        Ok(self.slots[slot(self.next_id)].is_none())
    }

    /// Posts sinks with their tags and sizes, for which there must be room, and returns the receive's id. One that
    /// `is_done` waits for no message.
    pub fn post(&mut self, buffers: impl Iterator<Item = (S, i32, u64)>, is_done: bool) -> u32 {
        let posted = |(sink, tag, size)| Posted { sink, tag, size, progress: P::default() };
        let (id, buffers): (_, Vec<_, MAX_GROUP>) = (self.next_id, buffers.map(posted).collect());
        let unfilled = if is_done { 0 } else { buffers.len() };
        self.slots[slot(id)] = Some(Receive { id, buffers, unfilled });
        self.open += usize::from(!is_done);
        self.next_id = id.wrapping_add(1);
        id
    }

    /// The buffers of a receive that is open. Any other has none.
    pub fn buffers(&self, id: u32) -> &[Posted<S, P>] {
        self.slots[slot(id)].as_ref().filter(|receive| receive.is_open(id)).map_or(&[], |open| &open.buffers)
    }

    /// The buffers of a receive that is open, to be changed. Any other has none.
    pub fn buffers_mut(&mut self, id: u32) -> &mut [Posted<S, P>] {
        self.open_receive(id).map_or(&mut [], |open| &mut open.buffers)
    }

    /// Notes that the last byte of one of a receive's buffers has landed.
    pub fn fill_one(&mut self, id: u32) {
        if let Some(receive) = self.open_receive(id) {
            receive.unfilled -= 1;
            self.open -= usize::from(receive.unfilled == 0);
        }
    }

    /// The sizes of a receive once it is filled and `may_end`. That ends it: its id is stale afterwards.
    pub fn take(&mut self, id: u32, may_end: bool) -> Result<Option<Sizes>, Error> {
        let slot = &mut self.slots[slot(id)];
        let receive =
            slot.as_ref().filter(|receive| receive.id == id).ok_or(Error::Stale("receive request"))?;
        if receive.unfilled > 0 || !may_end {
            return Ok(None);
        }
        let sizes = receive.buffers.iter().map(|buffer| buffer.size).collect();
        *slot = None;
        Ok(Some(sizes))
    }

    /// Whether no receive is open.
    pub fn is_idle(&self) -> bool {
        self.open == 0
    }

    /// The sinks of all open receives.
    pub fn open_sinks(&self) -> impl Iterator<Item = &S> {
        let open = self.slots.iter().flatten().filter(|receive| receive.unfilled > 0).take(self.open);
        open.flat_map(|receive| receive.buffers.iter().map(|buffer| &buffer.sink))
    }

    fn open_receive(&mut self, id: u32) -> Option<&mut Receive<S, P>> {
        self.slots[slot(id)].as_mut().filter(|receive| receive.is_open(id))
    }
}

impl<S, P> Receive<S, P> {
    fn is_open(&self, id: u32) -> bool {
        self.id == id && self.unfilled > 0
    }
}

fn slot(id: u32) -> usize {
    id as usize % WINDOW
}

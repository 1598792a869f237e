//! A group whose members are all connected to each other, and exchanges of one block between every pair.
//!
//! Every member must post the same exchanges in the same order, and they finish in that order. The first error
//! ends the mesh, for the other members too.

pub(crate) mod joining;
mod lifeline;
mod own_block;
pub(crate) mod peer;

use std::collections::VecDeque;
use std::sync::Arc;

use joining::Joining;
pub use lifeline::Lifeline;
use own_block::OwnBlock;
use peer::Peer;
use putlane_core::exchange::Layout;
use putlane_core::greeting::{Invitation, Note};
use putlane_core::region::{MemoryKind, Span};
use rustix::time::{ClockId, Timespec, clock_gettime};

use crate::{Error, ErrorKind, Result, Runtime};

/// Members use the first network device that the settings select.
const DEVICE: usize = 0;

/// Memory that is registered at its first use and stays so.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mapped {
    /// The caller's name for it, which no other mapping of any member may have.
    pub id: u64,
    /// Its addresses.
    pub span: Span,
}

/// What is known about one buffer of an exchange.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    /// Where it lives.
    pub kind: MemoryKind,
    /// The mapping around it, which stays registered until [`Mesh::unmap`]. A target must have one; a source
    /// without one is registered for each exchange.
    pub mapping: Option<Mapped>,
}

/// One member's part in an exchange.
#[derive(Clone, Copy, Debug, Default)]
pub struct Exchange {
    /// The same on every member, so that posts in different orders are noticed.
    pub tag: i32,
    /// The blocks.
    pub layout: Layout,
    /// The memory that is read.
    pub source: Memory,
    /// The memory that is written.
    pub target: Memory,
}

/// The exchanges that have not finished, numbered from the mesh's first.
pub(crate) struct Backlog {
    finished: u64,
    open: VecDeque<Exchange>,
}

impl Backlog {
    fn get(&self, number: u64) -> Option<&Exchange> {
        self.open.get(number.checked_sub(self.finished)? as usize)
    }
}

/// One member's connections.
pub struct Mesh {
    rank: usize,
    joining: Option<Joining>,
    /// Empty until all are connected, and after a failure.
    peers: Vec<Peer>,
    own_block: OwnBlock,
    backlog: Backlog,
    /// Notes from before all were connected.
    untold: Vec<Note>,
    /// The tick of the coarse clock in which the sockets were last read for notes.
    listened: Timespec,
    failure: Option<Error>,
}

impl Mesh {
    /// Starts to listen. The members must then learn each other's invitation, and call [`Self::join`].
    pub fn new(runtime: &Arc<Runtime>, rank: usize) -> Result<(Self, Invitation)> {
        let joining = Joining::new(runtime, rank)?;
        let invitation = joining.invitation();
        let mesh = Self {
            rank,
            joining: Some(joining),
            peers: Vec::new(),
            own_block: OwnBlock::new(runtime.clone()),
            backlog: Backlog { finished: 0, open: VecDeque::with_capacity(peer::DEPTH) },
            untold: Vec::new(),
            listened: Timespec::default(),
            failure: None,
        };
        Ok((mesh, invitation))
    }

    /// Gives the group's size before [`Self::join`] does, since the others may call sooner.
    #[doc(hidden)]
    pub fn expect(&mut self, ranks: usize) {
        if let Some(joining) = &mut self.joining {
            joining.expect(ranks);
        }
    }

    /// Until [`Self::join`], the end of any of these [`Lifeline`]s fails the mesh. Each comes with its rank.
    pub fn watch(&mut self, lifelines: impl Iterator<Item = (usize, Invitation)>) {
        if let Some(joining) = &mut self.joining {
            joining.watch(lifelines);
        }
    }

    /// Starts to connect, given every member's invitation by rank.
    pub fn join(&mut self, invitations: &[Invitation]) -> Result<()> {
        let joined = self.joining.as_mut().map_or(Ok(()), |joining| joining.dial(invitations));
        joined.map_err(|error| self.fail(error))
    }

    /// Whether connections are still being made.
    pub fn is_joining(&self) -> bool {
        self.joining.is_some()
    }

    /// The error that ended the mesh, if one has.
    pub fn failure(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Queues an exchange and returns its number. Nothing moves before the next [`Self::progress`].
    ///
    /// # Safety
    /// Its memory must be as described, and stay valid until it has finished or the mesh has ended.
    pub unsafe fn post(&mut self, exchange: Exchange) -> u64 {
        self.backlog.open.push_back(exchange);
        self.posted() - 1
    }

    /// How many exchanges have finished: their source is free, and all their blocks have arrived.
    pub fn finished(&self) -> u64 {
        self.backlog.finished
    }

    /// Does what can be done without waiting.
    pub fn progress(&mut self) -> Result<()> {
        self.failure()?;
        self.advance().map_err(|error| self.fail(error))
    }

    /// Ends the mesh and tells the others why. No local copy touches an exchange's memory afterwards.
    pub fn fail(&mut self, error: Error) -> Error {
        self.peers.drain(..).for_each(|peer| peer.abort(&error));
        self.own_block.abandon();
        self.joining.take().into_iter().for_each(|joining| joining.abort(&error));
        self.failure.get_or_insert(error).clone()
    }

    /// Tells the others that this member will not post what it calls `label`, now or later.
    pub fn decline(&mut self, label: u64) {
        self.tell(Note::Declined { label, posted: self.posted() });
    }

    /// Ends a mapping's registrations, and tells the others. If an open exchange uses it, the mesh fails.
    pub fn unmap(&mut self, mapping: u64) {
        let is_in = |memory: Memory| memory.mapping.is_some_and(|around| around.id == mapping);
        if self.backlog.open.iter().any(|exchange| is_in(exchange.source) || is_in(exchange.target)) {
            self.fail(Error::new(ErrorKind::Usage, "memory was unmapped while a collective was using it"));
        }
        if self.peers.iter_mut().fold(false, |was_used, peer| peer.unmap(mapping) | was_used) {
            self.tell(Note::Unmapped { mapping, posted: self.posted() });
        }
    }

    /// The next note from another member, with its rank. It also closes the imports of memory that the others
    /// have unmapped. Most calls cost only a look at the clock.
    pub fn next_note(&mut self) -> Option<(usize, Note)> {
        let now = clock_gettime(ClockId::MonotonicCoarse);
        if now == self.listened {
            return None;
        }
        let note = self.peers.iter().find_map(|peer| Some((peer.rank, peer.next_note()?)));
        if note.is_none() {
            self.peers.iter().for_each(Peer::close_revoked_imports);
            self.listened = now;
        }
        note
    }

    fn posted(&self) -> u64 {
        self.backlog.finished + self.backlog.open.len() as u64
    }

    fn tell(&mut self, note: Note) {
        if self.is_joining() {
            self.untold.push(note);
        }
        self.peers.iter().for_each(|peer| peer.tell(note));
    }

    fn advance(&mut self) -> Result<()> {
        if let Some(joining) = &mut self.joining {
            let Some(peers) = joining.poll()? else { return Ok(()) };
            (self.peers, self.joining) = (peers, None);
            std::mem::take(&mut self.untold).into_iter().for_each(|note| self.tell(note));
        }
        // What the others are waiting for goes first, and our own block hides the wait for them.
        for peer in &mut self.peers {
            peer.announce(&self.backlog).map_err(|error| peer.blame(error))?;
        }
        if self.own_block.is_due(&self.backlog) {
            for peer in &mut self.peers {
                peer.send(&self.backlog).map_err(|error| peer.blame(error))?;
            }
        }
        let finished = loop {
            let mut finished = self.own_block.advance(&self.backlog, self.rank)?;
            for peer in &mut self.peers {
                finished = finished.min(peer.send(&self.backlog).map_err(|error| peer.blame(error))?);
            }
            for peer in &mut self.peers {
                finished = finished.min(peer.receive().map_err(|error| peer.blame(error))?);
            }
            if !self.own_block.is_part_way() {
                break finished;
            }
        };
        self.backlog.open.drain(..(finished - self.backlog.finished) as usize);
        self.backlog.finished = finished;
        Ok(())
    }
}

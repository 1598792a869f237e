//! What a group's lock guards, and one step of progress over it.

use std::collections::{HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use putlane_core::Error as CoreError;
use putlane_core::table::Key;
use putlane_core::window::{Ballot, Parcel};

use super::gates::Gates;
use super::gpu::Words;
use super::local::Locals;
use super::member::Member;
use crate::{Error, ErrorKind, Result};
use putlane_platform::os::socket::Frame;

/// How often the sockets are read while no call waits for a parcel.
const LISTEN_PERIOD: Duration = Duration::from_millis(1);
/// No member can be more than one step of a collective call ahead of another.
const BALLOTS_AHEAD: usize = 2;

/// An owner's answer to an import.
pub struct Lent {
    /// Empty if the region is gone.
    pub handle: Vec<u8>,
    pub descriptor: Option<OwnedFd>,
    pub is_gone: Arc<AtomicBool>,
}

pub struct State {
    /// What our exported handles call us.
    id: u64,
    /// By rank. `None` for ourselves, for one that has left, and after a failure.
    pub members: Vec<Option<Member>>,
    /// By rank. They outlast their sender.
    pub ballots: Vec<VecDeque<Ballot>>,
    pub locals: Locals,
    pub gates: Gates,
    /// The imports that are being waited for, by ticket.
    pub asks: HashMap<u64, (Key, Option<Lent>)>,
    pub next_ticket: u64,
    pub failure: Option<Error>,
    /// Set by a call that is waiting and makes progress, so that the thread keeps out of its way.
    pub is_driven: bool,
    /// Whether the thread is in a long sleep.
    pub is_dozing: bool,
    next_listen: Instant,
}

impl State {
    pub fn new(id: u64, members: Vec<Option<Member>>) -> Self {
        let (locals, gates, asks, next_ticket, failure, is_driven, is_dozing) = Default::default();
        let (ballots, next_listen) = (members.iter().map(|_| VecDeque::new()).collect(), Instant::now());
        Self {
            id,
            members,
            ballots,
            locals,
            gates,
            asks,
            next_ticket,
            failure,
            is_driven,
            is_dozing,
            next_listen,
        }
    }

    pub fn failure(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Another member. It is an error if that has left, or the group has failed.
    pub fn member(&mut self, rank: usize) -> Result<&mut Member> {
        self.failure()?;
        self.members[rank].as_mut().ok_or_else(|| has_left(rank))
    }

    /// Whether something is under way that will soon need progress.
    pub fn is_busy(&self) -> bool {
        let is_busy = |member: &Member| member.inbox.is_busy() || member.outbox.is_busy();
        self.gates.is_waiting() || self.members.iter().flatten().any(is_busy)
    }

    /// Whether a member is known to relay its puts to us.
    pub fn expects_puts(&self) -> bool {
        self.members.iter().flatten().any(|member| !member.sinks.is_empty())
    }

    /// Sends what the sockets take, and returns how many parcels still wait.
    pub fn flush_parcels(&self) -> usize {
        self.members.iter().flatten().map(|member| member.wires.sending.flush_notices()).sum()
    }

    /// Does what can be done without waiting. True if anything moved. An error must end the group.
    pub fn progress(&mut self, words: Option<&Words>, awaits_parcel: bool) -> Result<bool> {
        let mut has_moved = false;
        if let Some(words) = words.filter(|_| self.failure.is_none()) {
            has_moved = self.gates.progress(words, |order| {
                Ok(self.members[order.rank].as_mut().ok_or_else(|| has_left(order.rank))?.queue(order, &[]))
            })?;
        }
        let now = Instant::now();
        let listens = awaits_parcel || now >= self.next_listen;
        if listens {
            self.next_listen = now + LISTEN_PERIOD;
        }
        for rank in 0..self.members.len() {
            has_moved |= self.progress_with(rank, words, listens)?;
        }
        Ok(has_moved)
    }

    /// The same with one member.
    pub fn progress_with(&mut self, rank: usize, words: Option<&Words>, listens: bool) -> Result<bool> {
        let mut step = || {
            let has_heard = listens && self.listen(rank)?;
            let Some(member) = &mut self.members[rank] else { return Ok(has_heard) };
            let moved = if listens { member.wires.sending.check_peer() } else { Ok(()) };
            match moved.and_then(|()| member.progress(&self.locals, words)) {
                // Its farewell may have come since we last listened.
                Err(_) if self.listen(rank).is_ok() && self.members[rank].is_none() => Ok(true),
                moved => moved.map(|has_moved| has_moved | has_heard),
            }
        };
        step().map_err(|error| error.during(format_args!("rank {rank}")))
    }

    fn listen(&mut self, rank: usize) -> Result<bool> {
        let mut has_heard = false;
        while let Some(frame) =
            self.members[rank].as_ref().and_then(|member| member.wires.receiving.next_parcel())
        {
            self.take_parcel(rank, frame)?;
            has_heard = true;
        }
        Ok(has_heard)
    }

    fn take_parcel(&mut self, rank: usize, Frame { bytes, descriptor }: Frame) -> Result<()> {
        let Some(member) = &mut self.members[rank] else { return Ok(()) };
        match Parcel::decode(&bytes)? {
            Parcel::Ballot(_) if self.ballots[rank].len() == BALLOTS_AHEAD => {
                return Err(CoreError::Protocol("it ran ahead in its collective calls").into());
            }
            Parcel::Ballot(ballot) => self.ballots[rank].push_back(ballot),
            Parcel::Ask { ticket, region } => {
                let mut room = [0; Parcel::BYTES];
                let exported =
                    self.locals.get(region).map(|local| local.export(self.id, region, member.wires.is_near));
                let (handle, descriptor) = match exported {
                    Some((handle, descriptor)) => (handle.encode(&mut room)?, descriptor),
                    None => (&[][..], None),
                };
                member.wires.tell(Parcel::Lend { ticket, handle }, descriptor)?;
            }
            Parcel::Lend { ticket, handle } => {
                if let Some((region, answer)) = self.asks.get_mut(&ticket) {
                    let is_gone = match handle {
                        [] => Arc::default(),
                        _ => member.imports.entry(*region).or_default().clone(),
                    };
                    *answer = Some(Lent { handle: handle.into(), descriptor, is_gone });
                }
            }
            Parcel::Revoke(region) => {
                member
                    .imports
                    .remove(&region)
                    .iter()
                    .for_each(|is_gone| is_gone.store(true, Ordering::Relaxed));
            }
            Parcel::Farewell(landed) => {
                member.outbox.note_landed(landed)?;
                if !member.outbox.is_confirmed() {
                    return Err(Error::new(ErrorKind::Remote, "it left before all puts to it had landed"));
                }
                member.wires.abort(&has_left(rank));
                self.members[rank] = None;
            }
        }
        Ok(())
    }
}

pub fn has_left(rank: usize) -> Error {
    Error::new(ErrorKind::Remote, format_args!("rank {rank} has left the group"))
}

//! Connects one member to all others, in both directions.

use std::sync::Arc;

use putlane_core::group::join::{JoinOutcome, Roster, RosterEntry};
use putlane_core::link::control::{ListenHandle, MeshMessage};
use putlane_platform::os::clock;
use putlane_platform::{Error, ErrorKind, Result};

use crate::connection::{Connector, Listener, ReceiveConnection, Runtime, SendConnection, UserMessage};
use crate::memory::Exporter;

/// The lost members that one error names.
const MOST_NAMED: usize = 8;

/// The two connections to one other member.
pub struct Pair {
    pub rank: usize,
    pub sending: SendConnection,
    pub receiving: ReceiveConnection,
}

impl Pair {
    /// Fails both connections. Nothing is read from the caller's memory afterwards, and nothing lands in it.
    pub fn abort(&self, error: &Error) {
        self.sending.abort(error);
        self.receiving.abort(error);
    }

    /// The fabrics on which these members send to us, each once.
    pub fn fabrics(pairs: &[Self]) -> Vec<Arc<dyn Exporter>> {
        let mut fabrics: Vec<Arc<dyn Exporter>> = Vec::new();
        for fabric in pairs.iter().flat_map(|pair| &pair.receiving.exporter) {
            if fabrics.iter().all(|known| known.id() != fabric.id()) {
                fabrics.push(fabric.clone());
            }
        }
        fabrics
    }
}

/// A member that we call.
struct Callee {
    rank: usize,
    connector: Connector,
    sending: Option<SendConnection>,
    loss: Option<Error>,
}

/// What a member has once it knows the others' listen handles.
struct Dialling {
    rank: usize,
    roster: Roster<Vec<RosterEntry>>,
    /// In the order of calling.
    others: Vec<Callee>,
    /// By rank.
    callers: Vec<Option<ReceiveConnection>>,
}

/// A member that listens, and then calls all the others.
pub struct Joining {
    runtime: Arc<Runtime>,
    listener: Listener,
    /// Connections whose sender has not said its rank yet.
    nameless: Vec<ReceiveConnection>,
    dialling: Option<Dialling>,
}

impl Joining {
    /// Starts to listen, with room for so many members, which may call before we know their listen handles.
    pub fn new(runtime: &Arc<Runtime>, ranks: usize) -> Result<Self> {
        let mut listener = Listener::on_best_device(runtime)?;
        listener.expect(ranks);
        Ok(Self { runtime: runtime.clone(), listener, nameless: Vec::new(), dialling: None })
    }

    pub fn listen_handle(&self) -> ListenHandle {
        self.listener.listen_handle()
    }

    /// Starts to call the others as `rank`, given every member's listen handle by rank.
    pub fn dial(&mut self, rank: usize, listen_handles: &[ListenHandle]) -> Result<()> {
        self.listener.expect(listen_handles.len());
        let roster = Roster::new(rank, vec![RosterEntry::default(); listen_handles.len()]);
        let pending = |rank| {
            let connector = Connector::new(&self.runtime, self.runtime.best_device, listen_handles[rank])?;
            Ok(Callee { rank, connector, sending: None, loss: None })
        };
        let others = roster.others().map(pending).collect::<Result<_>>()?;
        let callers = listen_handles.iter().map(|_| None).collect();
        self.dialling = Some(Dialling { rank, roster, others, callers });
        Ok(())
    }

    /// Makes progress, and returns the connections to all the others once they have been made.
    pub fn poll(&mut self) -> Result<Option<Vec<Pair>>> {
        self.accept()?;
        let Some(dialling) = &mut self.dialling else { return Ok(None) };
        dialling.call()?;
        for connection in std::mem::take(&mut self.nameless) {
            let rank = match connection.next_note() {
                Some(MeshMessage::Rank(rank)) => dialling.roster.called_by(rank)?,
                Some(_) => return Err(putlane_core::Error::Protocol("it did not say its rank first").into()),
                None => {
                    self.nameless.push(connection);
                    continue;
                }
            };
            dialling.callers[rank] = Some(connection);
        }
        match dialling.roster.outcome(clock::now()) {
            JoinOutcome::Joined => Ok(dialling.take_pairs()),
            JoinOutcome::Failed => Err(dialling.report()),
            JoinOutcome::Pending => Ok(None),
        }
    }

    /// Tells the members that are already connected why we give up.
    pub fn abort(self, error: &Error) {
        self.nameless.iter().for_each(|receiving| receiving.abort(error));
        if let Some(Dialling { others, callers, .. }) = &self.dialling {
            others.iter().filter_map(|other| other.sending.as_ref()).for_each(|sending| sending.abort(error));
            callers.iter().flatten().for_each(|receiving| receiving.abort(error));
        }
    }

    /// It runs from the start, or strangers could fill the kernel's queue before the members call.
    fn accept(&mut self) -> Result<()> {
        loop {
            match self.listener.accept() {
                Ok(Some(connection)) => self.nameless.push(connection),
                Ok(None) => return Ok(()),
                // Our own call to that member fails too, and knows its rank.
                Err(error) if error.kind == ErrorKind::Remote => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    }
}

impl Dialling {
    fn call(&mut self) -> Result<()> {
        for other in self.others.iter_mut().filter(|other| other.loss.is_none()) {
            let polled = other.poll(self.rank);
            match polled.map_err(|error| error.during(format_args!("reaching rank {}", other.rank))) {
                Ok(()) if other.sending.is_some() => self.roster.reached(other.rank),
                Ok(()) => {}
                Err(error) if error.kind == ErrorKind::Remote => {
                    other.loss = Some(error);
                    self.roster.lose(other.rank, clock::now());
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn take_pairs(&mut self) -> Option<Vec<Pair>> {
        let pair = |Callee { rank, sending, .. }| {
            Some(Pair { rank, sending: sending?, receiving: self.callers[rank].take()? })
        };
        let pairs: Vec<Pair> = self.others.drain(..).map(pair).collect::<Option<_>>()?;
        let on_machine = 1 + pairs.iter().filter(|pair| pair.sending.lane().is_local()).count();
        pairs.iter().for_each(|pair| pair.sending.note_neighbours(on_machine));
        Some(pairs)
    }

    fn report(&self) -> Error {
        let mut losses = self.others.iter().filter_map(|other| other.loss.as_ref());
        let mut named: Vec<_> = losses.by_ref().take(MOST_NAMED).map(Error::to_string).collect();
        let more = losses.count();
        if more > 0 {
            named.push(format!("and {more} more"));
        }
        Error::new(ErrorKind::Remote, named.join("; "))
    }
}

impl Callee {
    fn poll(&mut self, our_rank: usize) -> Result<()> {
        // A member that dies before it has called us shows only here.
        if let Some(sending) = &self.sending {
            return sending.check_peer();
        }
        if let Some(sending) = self.connector.poll()? {
            sending.name_ranks(our_rank, Some(self.rank));
            sending.allow_pulls()?;
            sending.tell(UserMessage::Mesh(MeshMessage::Rank(our_rank as u64)));
            self.sending = Some(sending);
        }
        Ok(())
    }
}

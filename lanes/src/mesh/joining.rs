//! Connects one member to all others, in both directions.

use std::sync::Arc;
use std::time::{Duration, Instant};

use putlane_core::Error as CoreError;
use putlane_core::greeting::{Invitation, Note};

use super::DEVICE;
use super::lifeline::Watch;
use super::peer::Peer;
use crate::{Connector, Error, ErrorKind, Listener, ReceiveConnection, Result, Runtime, SendConnection};

/// One member's end takes others with it, and theirs may show first. So the report waits until a connection
/// that was lost at the same time would have said so, and names them together.
const REPORT_AFTER: Duration = Duration::from_millis(300);
const MOST_NAMED: usize = 8;

struct Pending {
    rank: usize,
    connector: Connector,
    sending: Option<SendConnection>,
    receiving: Option<ReceiveConnection>,
    loss: Option<Error>,
}

pub struct Joining {
    runtime: Arc<Runtime>,
    rank: usize,
    listener: Listener,
    /// `None` until the invitations are known.
    others: Option<Vec<Pending>>,
    /// Connections whose sender has not said its rank yet.
    nameless: Vec<ReceiveConnection>,
    /// Until the invitations are known.
    watch: Option<Watch>,
    first_loss: Option<Instant>,
}

impl Joining {
    pub fn new(runtime: &Arc<Runtime>, rank: usize) -> Result<Self> {
        let listener = Listener::new(runtime, DEVICE)?;
        Ok(Self {
            runtime: runtime.clone(),
            rank,
            listener,
            others: None,
            nameless: Vec::new(),
            watch: None,
            first_loss: None,
        })
    }

    /// Makes room for all members of a group of this size, which may call before we know their invitations.
    pub fn expect(&mut self, ranks: usize) {
        self.listener.expect(ranks);
    }

    pub fn watch(&mut self, lifelines: impl Iterator<Item = (usize, Invitation)>) {
        self.watch = Some(Watch::new(lifelines.filter(|&(rank, _)| rank != self.rank)));
    }

    pub fn invitation(&self) -> Invitation {
        self.listener.invitation()
    }

    pub fn dial(&mut self, invitations: &[Invitation]) -> Result<()> {
        self.watch = None;
        self.expect(invitations.len());
        // Each member starts with its right-hand neighbour, so that they do not all write to rank 0 at once.
        let ranks = (1..invitations.len()).map(|step| (self.rank + step) % invitations.len());
        let pending = |rank| {
            let connector = Connector::new(&self.runtime, DEVICE, invitations[rank])?;
            Ok(Pending { rank, connector, sending: None, receiving: None, loss: None })
        };
        self.others = Some(ranks.map(pending).collect::<Result<_>>()?);
        Ok(())
    }

    /// All the others, once all are connected.
    pub fn poll(&mut self) -> Result<Option<Vec<Peer>>> {
        // From the start, or strangers could fill the kernel's queue before the members call.
        loop {
            match self.listener.accept() {
                Ok(Some(connection)) => self.nameless.push(connection),
                Ok(None) => break,
                // Our own call to that member fails too, and knows its rank.
                Err(error) if error.kind == ErrorKind::Remote => break,
                Err(error) => return Err(error),
            }
        }
        let Some(others) = &mut self.others else {
            return self.watch.as_mut().map_or(Ok(()), |watch| watch.check(&self.runtime)).map(|()| None);
        };
        for other in others.iter_mut().filter(|other| other.loss.is_none()) {
            let Err(error) = other.poll(self.rank) else { continue };
            let error = error.during(format_args!("reaching rank {}", other.rank));
            if error.kind != ErrorKind::Remote {
                return Err(error);
            }
            other.loss = Some(error);
            self.first_loss.get_or_insert_with(Instant::now);
        }
        if let Some(since) = self.first_loss {
            let is_due = since.elapsed() > REPORT_AFTER || others.iter().all(|other| other.loss.is_some());
            return if is_due { Err(report(others)) } else { Ok(None) };
        }
        for connection in std::mem::take(&mut self.nameless) {
            let Some(note) = connection.next_note() else {
                self.nameless.push(connection);
                continue;
            };
            let is_sender = |other: &&mut Pending| note == Note::Rank(other.rank as u64);
            let sender = others.iter_mut().find(is_sender).filter(|other| other.receiving.is_none());
            sender.ok_or(CoreError::Protocol("it did not say a rank of its own"))?.receiving =
                Some(connection);
        }
        if others.iter().any(|other| other.sending.is_none() || other.receiving.is_none()) {
            return Ok(None);
        }
        Ok(others
            .drain(..)
            .map(|other| Some(Peer::new(other.rank, other.sending?, other.receiving?)))
            .collect())
    }

    /// Tells the members that are already connected why we give up.
    pub fn abort(self, error: &Error) {
        self.nameless.iter().for_each(|receiving| receiving.abort(error));
        for other in self.others.iter().flatten() {
            other.sending.iter().for_each(|sending| sending.abort(error));
            other.receiving.iter().for_each(|receiving| receiving.abort(error));
        }
    }
}

fn report(others: &[Pending]) -> Error {
    let mut losses = others.iter().filter_map(|other| other.loss.as_ref());
    let mut named: Vec<_> = losses.by_ref().take(MOST_NAMED).map(Error::to_string).collect();
    named.extend(Some(losses.count()).filter(|&more| more > 0).map(|more| format!("and {more} more")));
    Error::new(ErrorKind::Remote, named.join("; "))
}

impl Pending {
    fn poll(&mut self, our_rank: usize) -> Result<()> {
        // A member that dies before it has called us shows only here.
        if let Some(sending) = &self.sending {
            return sending.check_peer();
        }
        if let Some(sending) = self.connector.poll()? {
            sending.allow_pulls()?;
            sending.tell(Note::Rank(our_rank as u64));
            self.sending = Some(sending);
        }
        Ok(())
    }
}

//! Connects one member to all others, in both directions.

use std::sync::Arc;

use putlane_core::Error as CoreError;
use putlane_core::greeting::{Invitation, Note};

use super::peer::Peer;
use crate::{Connector, Listener, ReceiveConnection, Result, Runtime, SendConnection};

/// Members use the first network device that the settings select.
const DEVICE: usize = 0;

struct Pending {
    rank: usize,
    connector: Connector,
    sending: Option<SendConnection>,
    receiving: Option<ReceiveConnection>,
}

pub struct Joining {
    runtime: Arc<Runtime>,
    rank: usize,
    listener: Listener,
    /// `None` until the invitations are known.
    others: Option<Vec<Pending>>,
    /// Connections whose sender has not said its rank yet.
    nameless: Vec<ReceiveConnection>,
}

impl Joining {
    pub fn new(runtime: &Arc<Runtime>, rank: usize) -> Result<Self> {
        let listener = Listener::new(runtime, DEVICE)?;
        Ok(Self { runtime: runtime.clone(), rank, listener, others: None, nameless: Vec::new() })
    }

    pub fn invitation(&self) -> Invitation {
        self.listener.invitation()
    }

    pub fn dial(&mut self, invitations: &[Invitation]) -> Result<()> {
        // Each member starts with its right-hand neighbour, so that they do not all write to rank 0 at once.
        let ranks = (1..invitations.len()).map(|step| (self.rank + step) % invitations.len());
        let pending = |rank| {
            let connector = Connector::new(&self.runtime, DEVICE, invitations[rank])?;
            Ok(Pending { rank, connector, sending: None, receiving: None })
        };
        self.others = Some(ranks.map(pending).collect::<Result<_>>()?);
        Ok(())
    }

    /// All the others, once all are connected.
    pub fn poll(&mut self) -> Result<Option<Vec<Peer>>> {
        let Some(others) = &mut self.others else { return Ok(None) };
        for other in others.iter_mut() {
            other
                .poll(self.rank)
                .map_err(|error| error.during(format_args!("reaching rank {}", other.rank)))?;
        }
        self.nameless.extend(self.listener.accept()?);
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

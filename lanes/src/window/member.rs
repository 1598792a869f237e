//! What a member keeps for one other.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use putlane_core::region::MemoryKind;
use putlane_core::table::Key;
use putlane_core::window::{Inbox, Outbox, Parcel, Payload, Put};

use super::gpu::Words;
use super::local::Locals;
use super::wires::{Inward, Outward, Source, Wires};
use crate::Result;

/// A put to relay.
#[derive(Clone, Copy)]
pub struct Order {
    pub rank: usize,
    pub region: Key,
    pub kind: MemoryKind,
    pub put: Put,
    /// `None` if the data is copied into the batch, or there is none.
    pub source: Option<Source>,
}

pub struct Member {
    pub wires: Arc<Wires>,
    pub outbox: Box<Outbox<Source>>,
    pub inbox: Inbox,
    /// Each connection's key for those of our regions that it knows.
    pub sources: HashMap<Key, Key>,
    pub sinks: HashMap<Key, Key>,
    /// For each of its regions that we have imported, the flag that says when it is gone.
    pub imports: HashMap<Key, Arc<AtomicBool>>,
}

impl Member {
    pub fn new(wires: Wires) -> Self {
        let (outbox, inbox, sources, sinks, imports) = Default::default();
        Self { wires: Arc::new(wires), outbox, inbox, sources, sinks, imports }
    }

    /// False means "not yet".
    pub fn queue(&mut self, order: &Order, copied: &[u8]) -> bool {
        let payload = order.source.map_or(Payload::Copied(copied), Payload::Lent);
        let mut outward = Outward { wires: &self.wires, words: None };
        self.outbox.push(&mut outward, (order.region.to_bits(), order.kind), order.put, payload)
    }

    /// True if anything moved.
    pub fn progress(&mut self, locals: &Locals, words: Option<&Words>) -> Result<bool> {
        let mut inward = Inward { wires: &self.wires, locals, sinks: &mut self.sinks };
        let has_landed = self.inbox.progress(&mut inward, &mut self.outbox)?;
        Ok(self.outbox.progress(&mut Outward { wires: &self.wires, words })? | has_landed)
    }

    /// Ends the connections' use of one of our regions. A connection with a message open in it fails.
    pub fn forget(&mut self, region: Key) {
        let _ = self.sources.remove(&region).map(|key| self.wires.sending.deregister(key));
        let _ = self.sinks.remove(&region).map(|key| self.wires.receiving.deregister(key));
        let _ = self.wires.tell(Parcel::Revoke(region), None);
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.imports.values().for_each(|is_gone| is_gone.store(true, Ordering::Relaxed));
    }
}

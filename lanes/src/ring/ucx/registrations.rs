//! The memory that is registered with a fabric, on every rail.
//!
//! A put looks its source up by address, so that it needs neither UCX's cache nor to know its region.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use putlane_core::memory::region::{MemoryKind, Span};
use putlane_core::put::ring::rdma::keys;
use putlane_platform::ucx::{UcxContext, UcxMemory};
use putlane_platform::{Result, lock};

pub struct Registration {
    span: Span,
    kind: MemoryKind,
    /// By rail. An operation keeps the one that it uses.
    pub memory: Vec<Arc<UcxMemory>>,
}

impl Registration {
    pub fn new(contexts: &[Arc<UcxContext>], span: Span, kind: MemoryKind) -> Result<Self> {
        let memory = contexts.iter().map(|context| context.register(span, kind).map(Arc::new));
        Ok(Self { span, kind, memory: memory.collect::<Result<_>>()? })
    }

    /// What a peer on shared workers needs to put into it.
    pub fn keys(&self) -> Vec<u8> {
        self.memory.iter().flat_map(|memory| keys::entry(&memory.key)).collect()
    }
}

/// A registration's first address, and a number that tells it from others there.
type Position = (u64, u64);

#[derive(Default)]
struct Table {
    entries: BTreeMap<Position, Arc<Registration>>,
    added: u64,
    longest: u64,
}

#[derive(Clone, Default)]
pub struct Registrations(Arc<Mutex<Table>>);

/// A registration can be found until this is dropped, which is before its memory may be freed.
pub struct Listing(Registrations, Position);

impl Registrations {
    pub fn list(&self, registration: Registration) -> Listing {
        let mut table = lock(&self.0);
        table.added += 1;
        table.longest = table.longest.max(registration.span.len);
        let position = (registration.span.base, table.added);
        table.entries.insert(position, Arc::new(registration));
        Listing(self.clone(), position)
    }

    pub fn around(&self, span: Span, kind: MemoryKind) -> Option<Arc<Registration>> {
        let table = lock(&self.0);
        let candidates =
            table.entries.range((span.base.saturating_sub(table.longest), 0)..=(span.base, u64::MAX));
        candidates
            .rev()
            .map(|(_, found)| found)
            .find(|found| found.kind == kind && found.span.contains(span))
            .cloned()
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        // Deregistering is slow, so the table is unlocked first.
        let removed = lock(&self.0.0).entries.remove(&self.1);
        drop(removed);
    }
}

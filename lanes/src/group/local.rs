//! The memory of this member's that its links read and write.

use std::collections::HashMap;
use std::sync::Arc;

use putlane_core::Error as CoreError;
use putlane_core::base::table::Key;
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_platform::storage::GrowingTable;
use putlane_platform::{Error, ErrorKind, Result};

use super::doorbell::Doorbell;
use super::gates::Gate;
use crate::memory::{GpuAccess, Region};
use putlane_platform::cuda::ordered::PinnedWords;

/// Memory that a link may use for one message: a put's source, a get's destination, or the data of a reply.
#[derive(Clone)]
pub struct Loan {
    /// The member at the link's other end.
    pub rank: usize,
    pub span: Span,
    pub gpu: Option<Arc<GpuAccess>>,
    /// It opens once the memory has been sent.
    pub gate: Option<Gate>,
    /// Whether the other member has asked for it, and not our caller.
    pub is_reply: bool,
}

impl Loan {
    pub fn new(rank: usize, span: Span, gpu: Option<Arc<GpuAccess>>) -> Self {
        Self { rank, span, gpu, gate: None, is_reply: false }
    }
}

/// What all links share.
pub struct Local {
    /// The windows and maps of this member, by id.
    pub regions: HashMap<Key, Arc<Region>>,
    pub loans: GrowingTable<Key, Loan>,
    /// A region that a relayed operation is waiting for. Preparing it is slow, and so left to the thread.
    pub unprepared: Option<Arc<Region>>,
    pub words: Option<Arc<PinnedWords>>,
    pub doorbell: Doorbell,
}

impl Local {
    pub fn new(doorbell: Doorbell) -> Self {
        Self {
            regions: HashMap::new(),
            loans: GrowingTable::default(),
            unprepared: None,
            words: None,
            doorbell,
        }
    }

    pub fn lend(&mut self, loan: Loan) -> Result<Key> {
        Ok(self.loans.insert(loan).map_err(|_| CoreError::Full("table of open transfers"))?)
    }

    pub fn end_loan(&mut self, loan: Key) {
        if let Some(Loan { gate: Some(gate), .. }) = self.loans.remove(loan)
            && let Some(words) = &self.words
        {
            gate.open(words);
        }
    }

    /// A region, and the addresses of these offsets in it.
    pub fn locate(&self, region: u64, offsets: Span) -> Result<(&Arc<Region>, Span)> {
        let unmapped = || Error::new(ErrorKind::Usage, "it used memory that has been unmapped");
        let region = self.regions.get(&Key::from_bits(region)).ok_or_else(unmapped)?;
        Span { base: 0, len: region.span().len }.offset_of(offsets)?;
        Ok((region, Span { base: region.span().base + offsets.base, len: offsets.len }))
    }

    /// The same for a copy. `None` until the thread has prepared the region.
    pub fn locate_prepared(&mut self, region: u64, offsets: Span) -> Result<Option<(&Arc<Region>, Span)>> {
        let (found, _) = self.locate(region, offsets)?;
        if !found.is_prepared() {
            self.unprepared = Some(found.clone());
            return Ok(None);
        }
        self.locate(region, offsets).map(Some)
    }

    /// The same for the CPU.
    pub fn in_host(&self, region: u64, offsets: Span) -> Result<*mut u8> {
        match self.locate(region, offsets)? {
            (region, span) if region.kind() == MemoryKind::Host => Ok(span.base as *mut u8),
            _ => Err(CoreError::Protocol("it took GPU memory for host memory").into()),
        }
    }
}

//! The core's group on our links, and the relayed operations that it is handed.

use putlane_core::base::table::Key;
use putlane_core::group::rma::{Addition, Effect, Payload, Put, Receipt, Relay};
use putlane_core::group::{self, Member};
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_platform::Result;

use super::local::Loan;
use super::peer::Links;

pub type Protocol = group::Group<Vec<Member<Box<Relay<Key>>>>>;

/// A put to relay.
#[derive(Clone, Copy)]
pub struct Order {
    pub rank: usize,
    pub region: Key,
    pub kind: MemoryKind,
    pub put: Put,
    pub effect: Effect,
    /// Its entry among the loans. `None` if the data is copied into the batch, or there is none.
    pub source: Option<Key>,
}

/// Queues a put. False means "not yet".
pub fn put(protocol: &mut Protocol, links: &mut Links, order: &Order, copied: &[u8]) -> Result<bool> {
    let (mut put, region) = (order.put, order.region.to_bits());
    let addition =
        put.signal.take_if(|_| order.effect == Effect::Add).map(|signal| Addition { region, signal });
    let payload = order.source.map_or(Payload::Copied(copied), Payload::Lent);
    Ok(protocol.put(links, order.rank, (region, order.kind), (put, payload), addition)?.is_some())
}

/// Queues a get of offsets in a region. `None` means "not yet".
pub fn get(
    protocol: &mut Protocol,
    links: &mut Links,
    wanted: (u64, Span),
    destination: &Loan,
) -> Result<Option<Receipt>> {
    let loan = links.local.lend(destination.clone())?;
    let receipt = protocol.get(links, destination.rank, wanted, loan.to_bits());
    if !matches!(receipt, Ok(Some(_))) {
        links.local.end_loan(loan);
    }
    receipt
}

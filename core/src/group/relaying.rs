//! The operations that a member relays, and how it learns of their end. Each leaves at the next progress.

use core::ops::DerefMut;

use super::member::{Member, Network};
use super::state::Group;
use crate::Error;
use crate::group::rma::{Addition, Payload, Put, Receipt, Relay};
use crate::memory::region::{MemoryKind, Span};

impl<R, M: DerefMut<Target = [Member<R>]>> Group<M> {
    /// Queues a put, which may have a signal or be followed by an addition. `None` means "not yet".
    pub fn put<N: Network>(
        &mut self,
        network: &mut N,
        rank: usize,
        region: (u64, MemoryKind),
        (put, payload): (Put, Payload<N::Source>),
        addition: Option<Addition>,
    ) -> Result<Option<Receipt>, N::Error>
    where
        R: AsMut<Relay<N::Source>>,
    {
        self.require(rank)?;
        let (mut link, outbox) = (network.link(rank)?, &mut self.use_relay(rank).outbox);
        let is_queued = outbox.push_then_add(&mut link, region, put, payload, addition);
        Ok(is_queued.then(|| outbox.receipt_for_sending()))
    }

    /// Queues a get of offsets in a region. `destination` is the link's name for where they go. `None` means "not yet".
    pub fn get<N: Network>(
        &mut self,
        network: &mut N,
        rank: usize,
        wanted: (u64, Span),
        destination: u64,
    ) -> Result<Option<Receipt>, N::Error>
    where
        R: AsMut<Relay<N::Source>>,
    {
        self.require(rank)?;
        let mut link = network.link(rank)?;
        Ok(self.use_relay(rank).outbox.get(&mut link, wanted, destination))
    }

    /// Asks a member to confirm all the writes that we have queued for it, and returns their receipt.
    pub fn mark<S: Copy>(&mut self, rank: usize) -> Receipt
    where
        R: AsMut<Relay<S>>,
    {
        let member = &mut self.members[rank];
        if !member.has_relayed {
            return Receipt::Done;
        }
        let outbox = &mut member.relay.as_mut().outbox;
        let mark = outbox.mark();
        if outbox.has_news() {
            self.use_relay(rank);
        }
        if mark == 0 { Receipt::Done } else { Receipt::Landed(mark) }
    }

    /// The receipt for all the gets that we have made from a member.
    pub fn mark_gets<S: Copy>(&mut self, rank: usize) -> Receipt
    where
        R: AsMut<Relay<S>>,
    {
        let member = &mut self.members[rank];
        if member.has_relayed { member.relay.as_mut().outbox.receipt_for_gets() } else { Receipt::Done }
    }

    /// Whether the operations with this receipt are over. It is an error if the member was given no such receipt.
    pub fn is_over<S: Copy>(&mut self, rank: usize, receipt: Receipt) -> Result<bool, Error>
    where
        R: AsMut<Relay<S>>,
    {
        if receipt == Receipt::Done {
            return Ok(true);
        }
        let member = self.members.get_mut(rank).ok_or(Error::Stale("ticket"))?;
        // A member that leaves in good order has confirmed everything.
        Ok(member.relay.as_mut().outbox.is_over(receipt)? || member.has_left)
    }
}

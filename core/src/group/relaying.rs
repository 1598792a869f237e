//! The operations that a member relays, and how it learns of their end. Each leaves at the next progress.

use core::ops::DerefMut;

use super::member::{GroupNetwork, PeerState};
use super::rma::{BufferKey, Payload, PeerRelay, Receipt, RelayedPut};
use super::state::GroupProtocol;
use crate::Error;
use crate::memory::region::{RegionKey, Span};

impl<R: AsMut<PeerRelay>, M: DerefMut<Target = [PeerState<R>]>> GroupProtocol<M> {
    /// Queues a put, which may have a signal or be followed by an addition. `None` means "not yet".
    pub fn put<N: GroupNetwork>(
        &mut self,
        network: &mut N,
        rank: usize,
        put: &RelayedPut,
        payload: Payload,
    ) -> Result<Option<Receipt>, N::Error> {
        self.require(rank)?;
        let mut link = network.link(rank)?;
        Ok(self.use_relay(rank).outbox.push(&mut link, put, payload))
    }

    /// Queues a get of offsets in a region. `None` means "not yet".
    pub fn get<N: GroupNetwork>(
        &mut self,
        network: &mut N,
        rank: usize,
        region: RegionKey,
        offsets: Span,
        destination: BufferKey,
    ) -> Result<Option<Receipt>, N::Error> {
        self.require(rank)?;
        let mut link = network.link(rank)?;
        Ok(self.use_relay(rank).outbox.get(&mut link, region, offsets, destination))
    }

    /// Asks a member to confirm all the writes that we have queued for it, and returns their receipt.
    pub fn mark(&mut self, rank: usize) -> Receipt {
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
    pub fn mark_gets(&mut self, rank: usize) -> Receipt {
        let member = &mut self.members[rank];
        if member.has_relayed { member.relay.as_mut().outbox.receipt_for_gets() } else { Receipt::Done }
    }

    /// Whether the operations with this receipt are over. It is an error if the member was given no such receipt.
    pub fn is_over(&mut self, rank: usize, receipt: Receipt) -> Result<bool, Error> {
        if receipt == Receipt::Done {
            return Ok(true);
        }
        let member = self.members.get_mut(rank).ok_or(Error::Stale("ticket"))?;
        // A member that leaves in good order has confirmed everything.
        Ok(member.relay.as_mut().outbox.is_over(receipt)? || member.has_left)
    }
}

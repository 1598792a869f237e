//! Where the mailboxes lie in each rank's part of the window, and its state in its own GPU memory.

use putlane_kernels::collective::{EPOCH_BYTES, MAILBOX_BYTES_PER_WARP, Mailboxes, Seat, WARP, most_threads};
use putlane_kernels::gate::REPORTING_BLOCKS;

use crate::memory::region::MemoryKind;

/// The mailboxes that one shot uses. Each set has epochs of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MailboxSet {
    /// One in the reader's part for each of its peers.
    First,
    /// The same again.
    Second,
    /// One in the sender's part, which all its peers read. Only host memory has it.
    Common,
}

/// The memory of one rank.
#[derive(Clone, Copy, Debug)]
pub struct Layout(pub Seat);

impl Layout {
    /// The blocks for whose threads there is room. A gate must see them all.
    pub(super) const BLOCKS: u32 = REPORTING_BLOCKS;

    fn threads(self) -> u64 {
        (Self::BLOCKS * most_threads(self.0.ranks as usize)).into()
    }

    /// The offset of a mailbox in a part of the window.
    fn mailbox(self, set: MailboxSet, peer: u32) -> u64 {
        let number = set as u32 * (self.0.ranks - 1) + peer;
        u64::from(number) * self.threads() / u64::from(WARP) * MAILBOX_BYTES_PER_WARP
    }

    /// The bytes of a part of the window.
    pub fn window_len(self, medium: MemoryKind) -> u64 {
        self.mailbox(MailboxSet::Common, (medium == MemoryKind::Host).into())
    }

    /// The offset, behind the epochs, of the word that a released kernel sets.
    pub fn spoiled(self) -> u64 {
        (MailboxSet::Common as u64 + 1) * self.threads() * EPOCH_BYTES
    }

    /// The offset of the word that relays a gate's verdict.
    pub fn gate_relay(self) -> u64 {
        self.spoiled() + 64
    }

    /// The bytes of the epochs and those words, rounded up to a cache line.
    pub fn state_len(self) -> u64 {
        self.spoiled() + 128
    }

    /// A set as this rank's kernels find it, given their addresses of each rank's part and of its state.
    pub fn mailboxes<const PEERS: usize>(
        self,
        set: MailboxSet,
        parts: &[u64],
        state: u64,
    ) -> Mailboxes<PEERS> {
        let (seat, mut to, mut from) = (self.0, [0; PEERS], [0; PEERS]);
        for peer in 0..seat.ranks - 1 {
            let rank = seat.rank_of(peer);
            let (ours, theirs) = (parts[seat.rank as usize], parts[rank as usize]);
            (to[peer as usize], from[peer as usize]) = match set {
                MailboxSet::Common if peer == 0 => {
                    (ours + self.mailbox(set, 0), theirs + self.mailbox(set, 0))
                }
                MailboxSet::Common => (0, theirs + self.mailbox(set, 0)),
                _ => {
                    let among_its_peers = Seat { rank, ..seat }.peer_of(seat.rank);
                    (theirs + self.mailbox(set, among_its_peers), ours + self.mailbox(set, peer))
                }
            };
        }
        Mailboxes { epochs: state + set as u64 * self.threads() * EPOCH_BYTES, to, from }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_takes_at_most_8_mib_on_its_gpu_and_pins_at_most_64() {
        const GRANULE: u64 = 2 << 20;
        for ranks in 2..=8 {
            let layout = Layout(Seat { rank: 0, ranks });
            let on_gpu = [layout.window_len(MemoryKind::Gpu), layout.state_len()];
            assert!(on_gpu.map(|len| len.next_multiple_of(GRANULE)).iter().sum::<u64>() <= 6 << 20);
            assert!(layout.window_len(MemoryKind::Host) * u64::from(ranks) <= 32 << 20);
        }
    }
}

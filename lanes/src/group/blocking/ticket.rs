//! Names one put or get, so that it can be tested alone.

use putlane_core::Error;
use putlane_core::group::rma::Receipt;

const KIND_SHIFT: u32 = 62;
const RANK_SHIFT: u32 = 52;
const COUNT_MASK: u64 = (1 << RANK_SHIFT) - 1;
const _: () = assert!(putlane_core::group::MAX_RANKS <= 1 << (KIND_SHIFT - RANK_SHIFT));

/// Names one put or get. It means something only to the group that gave it, and needs no freeing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ticket {
    /// The put landed before its call returned.
    Landed,
    /// It is relayed to this rank, and comes before this mark of the outbox.
    Relayed {
        /// Its target.
        rank: usize,
        /// Counts writes.
        mark: u64,
    },
    /// It has this number among the ticketed puts on the group's stream.
    OnGpu(u64),
    /// It is a relayed get.
    Fetched {
        /// Its target.
        rank: usize,
        /// Counts the gets from there, this one included.
        count: u64,
    },
}

impl Ticket {
    /// The ticket of a relayed put's landing, or of a relayed get.
    pub(super) fn of(rank: usize, receipt: Receipt) -> Self {
        match receipt {
            Receipt::Landed(mark) => Self::Relayed { rank, mark },
            Receipt::Fetched(count) => Self::Fetched { rank, count },
            _ => Self::Landed,
        }
    }

    /// The ticket as one word.
    pub fn to_bits(self) -> u64 {
        match self {
            Self::Landed => 0,
            Self::Relayed { rank, mark } => 1 << KIND_SHIFT | (rank as u64) << RANK_SHIFT | mark,
            Self::OnGpu(number) => 2 << KIND_SHIFT | number,
            Self::Fetched { rank, count } => 3 << KIND_SHIFT | (rank as u64) << RANK_SHIFT | count,
        }
    }

    /// It is an error if no ticket has these bits.
    pub fn from_bits(bits: u64) -> Result<Self, Error> {
        let (rank, count) = ((bits << 2 >> 2 >> RANK_SHIFT) as usize, bits & COUNT_MASK);
        match bits >> KIND_SHIFT {
            0 if bits == 0 => Ok(Self::Landed),
            1 if count > 0 => Ok(Self::Relayed { rank, mark: count }),
            2 if count > 0 && rank == 0 => Ok(Self::OnGpu(count)),
            3 if count > 0 => Ok(Self::Fetched { rank, count }),
            _ => Err(Error::Stale("ticket")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_tickets_survive_as_words() {
        for ticket in [
            Ticket::Landed,
            Ticket::Relayed { rank: 1023, mark: COUNT_MASK },
            Ticket::OnGpu(COUNT_MASK),
            Ticket::Fetched { rank: 1023, count: COUNT_MASK },
        ] {
            assert_eq!(Ticket::from_bits(ticket.to_bits()), Ok(ticket));
        }
        assert!(
            [1, 1 << KIND_SHIFT, 3 << KIND_SHIFT].into_iter().all(|bits| Ticket::from_bits(bits).is_err())
        );
    }
}

//! What the members of a group say to each other outside the data path.

use super::{Ballot, Motion};
use crate::Error;
use crate::codec::Format;
use crate::greeting::Invitation;
use crate::region::MemoryKind;
use crate::table::Key;

/// Covers the cards, the parcels and the records of a batch.
const VERSION: u16 = 1;
/// The envelope of a [`Card`].
pub const CARD: Format = Format { name: "group member's card", magic: *b"PLgc", version: VERSION };
/// The envelope of a [`Parcel`].
pub const PARCEL: Format = Format { name: "group message", magic: *b"PLgp", version: VERSION };

/// What each member gives to the caller's allgather.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    /// Its rank.
    pub rank: u64,
    /// How many members it expects.
    pub ranks: u64,
    /// A random number, by which its exported handles are known.
    pub id: u64,
    /// How to reach it. `None` if it could not start.
    pub invitation: Option<Invitation>,
}

impl Card {
    /// The room for a card. Every version must use the same, since it is the allgather's size.
    pub const BYTES: usize = 256;

    /// The form that travels.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut out = [0; Self::BYTES];
        // Every field has a fixed size, so this cannot overflow.
        let _ = CARD.seal(&mut out, |body| {
            body.u64(self.rank).u64(self.ranks).u64(self.id);
            self.invitation.iter().for_each(|invitation| _ = body.put(&invitation.encode()));
        });
        out
    }

    /// Parses the card that the allgather has put in the place of `rank`.
    pub fn decode(bytes: &[u8], rank: usize, ranks: usize) -> Result<Self, Error> {
        let mut body = CARD.open(bytes)?;
        let mut card = Self { rank: body.u64()?, ranks: body.u64()?, id: body.u64()?, invitation: None };
        if !body.is_empty() {
            card.invitation = Some(Invitation::decode(body.take(Invitation::BYTES)?)?);
        }
        if (card.rank, card.ranks) != (rank as u64, ranks as u64) {
            return Err(Error::Invalid(
                "the ranks disagree on their numbers, or the allgather mixed them up",
            ));
        }
        Ok(card)
    }
}

/// One message on the socket between two members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parcel<'a> {
    /// The sender's word in the next step of a collective call.
    Ballot(Ballot),
    /// The sender wants to import a region of the receiver's.
    Ask {
        /// Comes back in the answer.
        ticket: u64,
        /// The region.
        region: Key,
    },
    /// The answer. A descriptor may come with it.
    Lend {
        /// From the question.
        ticket: u64,
        /// An encoded [`Exported`](crate::handle::Exported) region; empty if it is gone.
        handle: &'a [u8],
    },
    /// A region of the sender's is gone.
    Revoke(Key),
    /// The sender leaves in good order, and this many of the receiver's writes have landed there.
    Farewell(u64),
}

impl<'a> Parcel<'a> {
    /// Room for any parcel.
    pub const BYTES: usize = 512;

    /// Writes the parcel at the start of `out` and returns it.
    pub fn encode<'o>(&self, out: &'o mut [u8]) -> Result<&'o [u8], Error> {
        PARCEL.seal(out, |body| {
            match *self {
                Self::Ballot(Ballot { motion, detail }) => {
                    let (tag, number) = match motion {
                        Motion::Barrier => (0, 0),
                        Motion::Register(None) => (1, 0),
                        Motion::Register(Some((size, MemoryKind::Host))) => (2, size),
                        Motion::Register(Some((size, MemoryKind::Gpu))) => (3, size),
                        Motion::Routed => (4, 0),
                        Motion::Deregister(window) => (5, window),
                    };
                    body.put(&[0, tag]).u64(number).u64(detail)
                }
                Self::Ask { ticket, region } => body.put(&[1]).u64(ticket).u64(region.to_bits()),
                Self::Lend { ticket, handle } => body.put(&[2]).u64(ticket).blob(handle),
                Self::Revoke(region) => body.put(&[3]).u64(region.to_bits()),
                Self::Farewell(landed) => body.put(&[4]).u64(landed),
            };
        })
    }

    /// Parses the parcel at the start of `bytes`.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Error> {
        let mut body = PARCEL.open(bytes)?;
        Ok(match body.u8()? {
            0 => {
                let motion = match (body.u8()?, body.u64()?) {
                    (0, _) => Motion::Barrier,
                    (1, _) => Motion::Register(None),
                    (2, size) => Motion::Register(Some((size, MemoryKind::Host))),
                    (3, size) => Motion::Register(Some((size, MemoryKind::Gpu))),
                    (4, _) => Motion::Routed,
                    (5, window) => Motion::Deregister(window),
                    _ => return Err(body.damaged()),
                };
                Self::Ballot(Ballot { motion, detail: body.u64()? })
            }
            1 => Self::Ask { ticket: body.u64()?, region: Key::from_bits(body.u64()?) },
            2 => Self::Lend { ticket: body.u64()?, handle: body.blob()? },
            3 => Self::Revoke(Key::from_bits(body.u64()?)),
            4 => Self::Farewell(body.u64()?),
            _ => return Err(body.damaged()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_is_taken_only_in_its_own_place() {
        let card = Card { rank: 1, ranks: 3, id: 7, invitation: None };
        assert_eq!(Card::decode(&card.encode(), 1, 3), Ok(card));
        assert!(Card::decode(&card.encode(), 2, 3).is_err() && Card::decode(&card.encode(), 1, 4).is_err());
        assert!(matches!(Card::decode(&[0; Card::BYTES], 1, 3), Err(Error::Foreign(_))));
    }
}

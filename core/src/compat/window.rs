//! The first release's names for one-sided puts, and version 1 of a group's messages.

use crate::Error;
use crate::codec::Format;
use crate::control::Invitation;
pub use crate::group::Disagreement;
use crate::group::{CollectiveOp, MemberInfo, Vote};
use crate::region::MemoryKind;
pub use crate::rma::{
    BATCH_BYTES, Inbox, MAX_COPIED, Outbox, Payload, Put, RelayRx as Porter, RelayTx as Courier,
    SIGNAL_BYTES, Signal,
};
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
        let Self { rank, ranks, id, invitation } = *self;
        MemberInfo { rank, ranks, id, invitation }.encode_as(&CARD)
    }

    /// Parses the card that the allgather has put in the place of `rank`.
    pub fn decode(bytes: &[u8], rank: usize, ranks: usize) -> Result<Self, Error> {
        let MemberInfo { rank, ranks, id, invitation } = MemberInfo::decode_as(&CARD, bytes, rank, ranks)?;
        Ok(Self { rank, ranks, id, invitation })
    }
}

/// The step of a collective call that a member has come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Motion {
    /// It waits for the others.
    Barrier,
    /// It offers memory for a window, or cannot.
    Register(Option<(u64, MemoryKind)>),
    /// It has found its way to every member's part of the new window.
    Routed,
    /// It has stopped putting into the window with this number.
    Deregister(u64),
}

/// One member's word in one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ballot {
    /// What all members must have in common.
    pub motion: Motion,
    /// What may differ among them.
    pub detail: u64,
}

impl Ballot {
    fn to_vote(self) -> Vote {
        let op = match self.motion {
            Motion::Barrier => CollectiveOp::Barrier,
            Motion::Register(offer) => CollectiveOp::Register(offer),
            Motion::Routed => CollectiveOp::Routed,
            Motion::Deregister(window) => CollectiveOp::Deregister(window),
        };
        Vote { op, detail: self.detail }
    }

    fn from_vote(vote: Vote) -> Self {
        let motion = match vote.op {
            CollectiveOp::Barrier => Motion::Barrier,
            CollectiveOp::Register(offer) => Motion::Register(offer),
            CollectiveOp::Routed => Motion::Routed,
            CollectiveOp::Deregister(window) => Motion::Deregister(window),
        };
        Self { motion, detail: vote.detail }
    }
}

/// The verdict on every member's ballot, by rank.
pub fn agree(ballots: &[Ballot]) -> Result<(), Disagreement> {
    crate::group::agree(ballots.iter().map(|ballot| ballot.to_vote().op))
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
                Self::Ballot(ballot) => ballot.to_vote().write(body.put(&[0])),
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
            0 => Self::Ballot(Ballot::from_vote(Vote::read(&mut body)?)),
            1 => Self::Ask { ticket: body.u64()?, region: Key::from_bits(body.u64()?) },
            2 => Self::Lend { ticket: body.u64()?, handle: body.blob()? },
            3 => Self::Revoke(Key::from_bits(body.u64()?)),
            4 => Self::Farewell(body.u64()?),
            _ => return Err(body.damaged()),
        })
    }
}

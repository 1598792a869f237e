//! What the members of a group say to each other outside the data path.

use super::vote::{CollectiveOp, Vote};
use crate::Error;
use crate::base::codec::{Format, Reader, Writer};
use crate::base::table::Key;
use crate::link::control::Invitation;
use crate::memory::region::MemoryKind;

/// Covers the three envelopes and the commands of a batch.
const VERSION: u16 = 4;
/// The envelope of a [`MemberInfo`].
pub const MEMBER_INFO: Format = Format { name: "group member's address", magic: *b"PLgc", version: VERSION };
/// The envelope of a [`Message`].
pub const MESSAGE: Format = Format { name: "group message", magic: *b"PLgp", version: VERSION };

/// The envelope of a [`Contact`].
pub const CONTACT: Format = Format { name: "handle of NCCL's RMA plugin", magic: *b"PLgh", version: VERSION };

/// How to reach a member that does not know its rank yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contact {
    /// As in [`MemberInfo`].
    pub id: u64,
    pub invitation: Invitation,
}

impl Contact {
    /// The room for it, which is that of NCCL's handle.
    pub const BYTES: usize = 128;

    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut out = [0; Self::BYTES];
        // Every field has a fixed size, so this cannot overflow.
        let _ = CONTACT.seal(&mut out, |body| _ = body.u64(self.id).put(&self.invitation.encode()));
        out
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let mut body = CONTACT.open(bytes)?;
        Ok(Self { id: body.u64()?, invitation: Invitation::decode(body.take(Invitation::BYTES)?)? })
    }
}

/// What each member gives to the caller's allgather.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemberInfo {
    /// Its rank.
    pub rank: u64,
    /// How many members it expects.
    pub ranks: u64,
    /// A random number, by which its exported handles are known.
    pub id: u64,
    /// How to reach it. `None` if it could not start.
    pub invitation: Option<Invitation>,
}

impl MemberInfo {
    /// The room for it. Every version must use the same, since it is the allgather's size.
    pub const BYTES: usize = 256;

    /// The form that travels.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        self.encode_as(&MEMBER_INFO)
    }

    /// Parses what the allgather has put in the place of `rank`.
    pub fn decode(bytes: &[u8], rank: usize, ranks: usize) -> Result<Self, Error> {
        Self::decode_as(&MEMBER_INFO, bytes, rank, ranks)
    }

    pub(crate) fn encode_as(&self, format: &Format) -> [u8; Self::BYTES] {
        let mut out = [0; Self::BYTES];
        // Every field has a fixed size, so this cannot overflow.
        let _ = format.seal(&mut out, |body| {
            body.u64(self.rank).u64(self.ranks).u64(self.id);
            if let Some(invitation) = self.invitation {
                body.put(&invitation.encode());
            }
        });
        out
    }

    pub(crate) fn decode_as(format: &Format, bytes: &[u8], rank: usize, ranks: usize) -> Result<Self, Error> {
        let mut body = format.open(bytes)?;
        let mut info = Self { rank: body.u64()?, ranks: body.u64()?, id: body.u64()?, invitation: None };
        if !body.is_empty() {
            info.invitation = Some(Invitation::decode(body.take(Invitation::BYTES)?)?);
        }
        if (info.rank, info.ranks) != (rank as u64, ranks as u64) {
            return Err(Error::Invalid(
                "the ranks disagree on their numbers, or the allgather mixed them up",
            ));
        }
        Ok(info)
    }
}

/// One message between two members. They arrive in order with the sender's exports and revocations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// The sender's word in the next step of a collective call.
    Vote(Vote),
    /// The sender wants this region of the receiver's to be exported to it.
    ImportRequest(Key),
    /// The sender has revoked a region, and wants to know when the receiver's copies no longer touch it.
    DrainRequest,
    /// The oldest request has been served. If it was for an import and no export came before this, the region is gone.
    Reply,
    /// The sender has begun a burst of relayed puts.
    Wake,
    /// The sender leaves in good order, and this many of the receiver's writes have landed there.
    Farewell(u64),
}

impl Message {
    /// Room for any message.
    pub const BYTES: usize = 64;

    /// Writes the message at the start of `out` and returns it.
    pub fn encode<'o>(&self, out: &'o mut [u8]) -> Result<&'o [u8], Error> {
        MESSAGE.seal(out, |body| {
            match *self {
                Self::Vote(vote) => vote.write(body.put(&[0])),
                Self::ImportRequest(region) => body.put(&[1]).u64(region.to_bits()),
                Self::Reply => body.put(&[2]),
                Self::Wake => body.put(&[3]),
                Self::Farewell(landed) => body.put(&[4]).u64(landed),
                Self::DrainRequest => body.put(&[5]),
            };
        })
    }

    /// Parses the message at the start of `bytes`.
    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let mut body = MESSAGE.open(bytes)?;
        Ok(match body.u8()? {
            0 => Self::Vote(Vote::read(&mut body)?),
            1 => Self::ImportRequest(Key::from_bits(body.u64()?)),
            2 => Self::Reply,
            3 => Self::Wake,
            4 => Self::Farewell(body.u64()?),
            5 => Self::DrainRequest,
            _ => return Err(body.damaged()),
        })
    }
}

impl Vote {
    pub(crate) fn write<'w, 'a>(self, body: &'w mut Writer<'a>) -> &'w mut Writer<'a> {
        let (tag, number) = match self.op {
            CollectiveOp::Barrier => (0, 0),
            CollectiveOp::Register(None) => (1, 0),
            CollectiveOp::Register(Some((size, MemoryKind::Host))) => (2, size),
            CollectiveOp::Register(Some((size, MemoryKind::Gpu))) => (3, size),
            CollectiveOp::Routed => (4, 0),
            CollectiveOp::Deregister(window) => (5, window),
        };
        body.put(&[tag]).u64(number).u64(self.detail)
    }

    pub(crate) fn read(body: &mut Reader) -> Result<Self, Error> {
        let op = match (body.u8()?, body.u64()?) {
            (0, _) => CollectiveOp::Barrier,
            (1, _) => CollectiveOp::Register(None),
            (2, size) => CollectiveOp::Register(Some((size, MemoryKind::Host))),
            (3, size) => CollectiveOp::Register(Some((size, MemoryKind::Gpu))),
            (4, _) => CollectiveOp::Routed,
            (5, window) => CollectiveOp::Deregister(window),
            _ => return Err(body.damaged()),
        };
        Ok(Self { op, detail: body.u64()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_members_info_is_taken_only_in_its_own_place() {
        let info = MemberInfo { rank: 1, ranks: 3, id: 7, invitation: None };
        let decode = |rank, ranks| MemberInfo::decode(&info.encode(), rank, ranks);
        assert_eq!(decode(1, 3), Ok(info));
        assert!(decode(2, 3).is_err() && decode(1, 4).is_err());
        assert!(matches!(MemberInfo::decode(&[0; MemberInfo::BYTES], 1, 3), Err(Error::Foreign(_))));
    }
}

//! What the members of a group say to each other outside the data path.

use serde::{Deserialize, Serialize};

use super::vote::Vote;
use crate::Error;
use crate::base::codec::{Format, Reader, Writer};
use crate::link::control::ListenHandle;
use crate::memory::region::RegionKey;

/// Covers the three envelopes and the commands of a batch.
const VERSION: u16 = 6;
/// The envelope of a [`MemberInfo`].
pub const MEMBER_INFO: Format = Format { name: "group member's address", magic: *b"PLgc", version: VERSION };
/// The envelope of a [`GroupMessage`].
pub const MESSAGE: Format = Format { name: "group message", magic: *b"PLgp", version: VERSION };
/// The envelope of a [`Contact`].
pub const CONTACT: Format = Format { name: "handle of NCCL's RMA plugin", magic: *b"PLgh", version: VERSION };

/// How to reach a member, which need not know its rank yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contact {
    /// A random number, by which its exported handles are known.
    pub id: u64,
    pub listen_handle: ListenHandle,
}

impl Contact {
    /// The room for a contact, which is that of NCCL's handle.
    pub const BYTES: usize = 128;

    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut out = [0; Self::BYTES];
        // Every field has a fixed size, so this cannot overflow.
        let _ = CONTACT.seal(&mut out, |body| self.write(body));
        out
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        Self::read(&mut CONTACT.open(bytes)?)
    }

    fn write(&self, body: &mut Writer) {
        body.u64(self.id).put(&self.listen_handle.encode());
    }

    fn read(body: &mut Reader) -> Result<Self, Error> {
        Ok(Self { id: body.u64()?, listen_handle: ListenHandle::decode(body.take(ListenHandle::BYTES)?)? })
    }
}

/// What each member gives to the caller's allgather.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemberInfo {
    pub rank: usize,
    /// How many members it expects.
    pub ranks: usize,
    /// `None` if it could not start.
    pub contact: Option<Contact>,
}

impl MemberInfo {
    /// The allgather's size for each member. Every version must use the same, or none could refuse another by name.
    pub const BYTES: usize = 256;

    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut out = [0; Self::BYTES];
        // Every field has a fixed size, so this cannot overflow.
        let _ = MEMBER_INFO.seal(&mut out, |body| {
            body.u64(self.rank as u64).u64(self.ranks as u64);
            self.contact.iter().for_each(|contact| contact.write(body));
        });
        out
    }

    /// Parses what the allgather has put in the place of `rank`.
    pub fn decode(bytes: &[u8], rank: usize, ranks: usize) -> Result<Self, Error> {
        let mut body = MEMBER_INFO.open(bytes)?;
        if (body.u64()?, body.u64()?) != (rank as u64, ranks as u64) {
            return Err(Error::Invalid(
                "the ranks disagree on their numbers, or the allgather mixed them up",
            ));
        }
        let contact = if body.is_empty() { None } else { Some(Contact::read(&mut body)?) };
        Ok(Self { rank, ranks, contact })
    }
}

/// One message between two members. They arrive in order with the sender's exports and revocations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GroupMessage {
    /// The sender's word in the next step of a collective call.
    Vote(Vote),
    /// The sender wants this region of the receiver's to be exported to it.
    ImportRequest(RegionKey),
    /// The sender has revoked a region, and wants to know when the receiver's copies no longer touch it.
    DrainRequest,
    /// The oldest request has been served. If it was for an import and no export came before this, the region is gone.
    Reply,
    /// The sender has begun a burst of relayed puts.
    Wake,
    /// The sender leaves in good order, and this many of the receiver's writes have landed there.
    Farewell(u64),
}

impl GroupMessage {
    /// Room for any message.
    pub const BYTES: usize = 64;

    /// Writes the message at the start of `out` and returns it.
    pub fn encode<'o>(&self, out: &'o mut [u8]) -> Result<&'o [u8], Error> {
        MESSAGE.encode(self, out)
    }

    /// Parses the message at the start of `bytes`.
    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        MESSAGE.decode(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_members_info_is_taken_only_in_its_own_place() {
        let info = MemberInfo { rank: 1, ranks: 3, contact: None };
        let decode = |rank, ranks| MemberInfo::decode(&info.encode(), rank, ranks);
        assert_eq!(decode(1, 3), Ok(info));
        assert!(decode(2, 3).is_err() && decode(1, 4).is_err());
        assert!(matches!(MemberInfo::decode(&[0; MemberInfo::BYTES], 1, 3), Err(Error::Foreign(_))));
    }
}

//! How one end of a connection on shared workers is reached.

use heapless::Vec;
use serde::{Deserialize, Serialize};

use super::MAX_RAILS;
use crate::Error;
use crate::base::codec::Format;

/// The envelope of an [`RdmaAddress`]. Its version also covers the list of [keys](super::keys), and the header of a
/// packet.
pub const FORMAT: Format = Format { name: "RDMA address", magic: *b"PLra", version: 2 };

/// One end's worker on one rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RailAddress<'a> {
    /// The worker's random id.
    pub worker: u64,
    /// From a sender, how many endpoints its worker had made to the receiver's before this one. UCX pairs the
    /// endpoints of two workers in that order.
    pub ordinal: u32,
    /// The worker's address, as UCX packs it.
    pub packed: &'a [u8],
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RdmaAddress<'a> {
    /// The header of each packet for this end.
    pub mailbox: u64,
    /// There is at least one.
    #[serde(borrow)]
    pub rails: Vec<RailAddress<'a>, MAX_RAILS>,
}

impl<'a> RdmaAddress<'a> {
    /// Writes the address at the start of `out` and returns it.
    pub fn encode<'o>(&self, out: &'o mut [u8]) -> Result<&'o [u8], Error> {
        FORMAT.encode(self, out)
    }

    /// Parses the address at the start of `bytes`.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Error> {
        let address: Self = FORMAT.decode(bytes)?;
        if address.rails.is_empty() { Err(Error::Damaged(FORMAT.name)) } else { Ok(address) }
    }
}

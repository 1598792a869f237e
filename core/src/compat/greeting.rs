//! The first release's names for control messages.

use crate::Error;
pub use crate::control::{
    CONTROL as NOTICE, INVITATION, Invitation, MeshMessage as Note, PullProbe as Beacon, Secret,
};
use crate::control::{ControlMessage, PeerInfo};
use crate::table::Key;

/// What each side says about itself when a connection is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Introduction<'a> {
    /// Host and process, for log lines.
    pub name: &'a str,
    /// Its UCX worker address; empty on one machine.
    pub ucx_address: &'a [u8],
}

/// One message on a connection's socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice<'a> {
    /// The connecting side's first words. It waits to be admitted before it spends anything.
    Knock(Secret),
    /// The listener's answer, with the size of its staging ring. On one machine the segment comes with it.
    Welcome(Introduction<'a>, u32),
    /// The connecting side's reply.
    Hello(Introduction<'a>),
    /// The connection has failed on the other side, for this reason.
    Failure(&'a str),
    /// An encoded [`Exported`](crate::handle::Exported) region. VMM memory brings a descriptor.
    Export(&'a [u8]),
    /// The sender has mapped this region and will write it directly.
    Imported(Key),
    /// This region is gone.
    Revoke(Key),
    /// From the sender's user to the receiver's.
    Note(Note),
    /// The sender lets the receiver pull. The receiver repeats this if it can.
    Pulls(Beacon),
    /// An encoded [`Parcel`](crate::window::Parcel), from the sender's user to the receiver's.
    Parcel(&'a [u8]),
}

impl<'a> Notice<'a> {
    /// Writes the notice at the start of `out` and returns it.
    pub fn encode<'o>(&self, out: &'o mut [u8]) -> Result<&'o [u8], Error> {
        let info = |side: Introduction<'a>| PeerInfo { name: side.name, lane_address: side.ucx_address };
        let message = match *self {
            Self::Knock(secret) => ControlMessage::Knock(secret),
            Self::Welcome(side, staging_bytes) => ControlMessage::Welcome(info(side), staging_bytes),
            Self::Hello(side) => ControlMessage::Hello(info(side)),
            Self::Failure(reason) => ControlMessage::Failure(reason),
            Self::Export(handle) => ControlMessage::Export(handle),
            Self::Imported(region) => ControlMessage::Imported(region),
            Self::Revoke(region) => ControlMessage::Revoke(region),
            Self::Note(note) => ControlMessage::Mesh(note),
            Self::Pulls(beacon) => ControlMessage::Pulls(beacon),
            Self::Parcel(parcel) => ControlMessage::Group(parcel),
        };
        message.encode(out)
    }

    /// Parses the notice at the start of `bytes`.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Error> {
        let side = |info: PeerInfo<'a>| Introduction { name: info.name, ucx_address: info.lane_address };
        Ok(match ControlMessage::decode(bytes)? {
            ControlMessage::Knock(secret) | ControlMessage::RemoteKnock(secret, _) => Self::Knock(secret),
            ControlMessage::TcpWelcome(..)
            | ControlMessage::RdmaWelcome(..)
            | ControlMessage::StagingWanted
            | ControlMessage::Staging(..) => return Err(Error::Damaged(NOTICE.name)),
            ControlMessage::Welcome(info, staging_bytes) => Self::Welcome(side(info), staging_bytes),
            ControlMessage::Hello(info) => Self::Hello(side(info)),
            ControlMessage::Failure(reason) => Self::Failure(reason),
            ControlMessage::Export(handle) => Self::Export(handle),
            ControlMessage::Imported(region) => Self::Imported(region),
            ControlMessage::Revoke(region) => Self::Revoke(region),
            ControlMessage::Mesh(note) => Self::Note(note),
            ControlMessage::Pulls(beacon) => Self::Pulls(beacon),
            ControlMessage::Group(parcel) => Self::Parcel(parcel),
        })
    }
}

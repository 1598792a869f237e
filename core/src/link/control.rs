//! What peers exchange outside the data path: the listener's invitation, and the control messages on their socket.

use core::net::{Ipv6Addr, SocketAddr, SocketAddrV6};

use crate::Error;
use crate::base::codec::Format;
use crate::base::lanes::Reach;
use crate::base::table::Key;

/// Covers the control messages, the layout of the shared segment and the put protocol's records.
const VERSION: u16 = 2;
/// The envelope of an [`Invitation`].
pub const INVITATION: Format = Format { name: "connection handle", magic: *b"PLch", version: VERSION };
/// The envelope of a [`ControlMessage`].
pub const CONTROL: Format = Format { name: "connection greeting", magic: *b"PLgr", version: VERSION };

/// Admits its holder to one listener.
#[derive(Clone, Copy, Debug, Eq)]
pub struct Secret(pub [u8; 16]);

impl PartialEq for Secret {
    /// Takes the same time wherever the first difference lies.
    fn eq(&self, other: &Self) -> bool {
        u128::from_le_bytes(self.0) ^ u128::from_le_bytes(other.0) == 0
    }
}

/// How to reach a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Invitation {
    /// Proves that the connecting side was given this invitation.
    pub secret: Secret,
    /// Names the listener's socket in the shared directory, if it has one.
    pub local: Option<u64>,
    /// Its TCP address, if it has one.
    pub remote: Option<SocketAddr>,
}

impl Invitation {
    /// The length of the encoded form.
    pub const BYTES: usize = 58;

    /// The form that travels in the host's handle.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let (ip, port) = match self.remote {
            Some(SocketAddr::V4(address)) => (address.ip().to_ipv6_mapped(), address.port()),
            Some(SocketAddr::V6(address)) => (*address.ip(), address.port()),
            None => (Ipv6Addr::UNSPECIFIED, 0),
        };
        let mut out = [0; Self::BYTES];
        // Every field has a fixed size, so this cannot overflow.
        let _ = INVITATION.seal(&mut out, |body| {
            body.put(&self.secret.0).u64(self.local.unwrap_or(0)).put(&ip.octets()).put(&port.to_le_bytes());
        });
        out
    }

    /// Parses the invitation at the start of `bytes`.
    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let mut body = INVITATION.open(bytes)?;
        let (secret, local) = (Secret(body.array()?), body.u64()?);
        let (ip, port) = (Ipv6Addr::from(body.array::<16>()?), body.u16()?);
        let remote = match ip.to_ipv4_mapped() {
            Some(ip) => SocketAddr::from((ip, port)),
            None => SocketAddrV6::new(ip, port, 0, 0).into(),
        };
        Ok(Self { secret, local: (local != 0).then_some(local), remote: (port != 0).then_some(remote) })
    }
}

/// What each side says about itself when a connection is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerInfo<'a> {
    /// Host and process, for log lines.
    pub name: &'a str,
    /// What the lane needs to reach it, such as a UCX worker's address. It is empty on one machine.
    pub lane_address: &'a [u8],
}

/// A random word in the sender's private memory, by which the receiver tries whether it can read there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PullProbe {
    /// The sender's process id, as it sees it.
    pub process: u32,
    /// Where the word is.
    pub address: u64,
    /// What it holds.
    pub value: u64,
}

/// What one member of a mesh tells another, outside the data path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MeshMessage {
    /// Its rank. This comes first.
    Rank(u64),
    /// It takes no further part in an operation.
    Declined {
        /// The operation's label.
        label: u64,
        /// How many exchanges it had posted before.
        posted: u64,
    },
    /// One of its mappings is gone.
    Unmapped {
        /// The mapping's id.
        mapping: u64,
        /// How many exchanges it had posted before.
        posted: u64,
    },
}

/// One message on a connection's socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ControlMessage<'a> {
    /// The connecting side's first words. It waits to be admitted before it spends anything.
    Knock(Secret),
    /// The listener's answer, with the size of its staging ring. On one machine the segment comes with it.
    Welcome(PeerInfo<'a>, u32),
    /// The connecting side's reply.
    Hello(PeerInfo<'a>),
    /// The connection has failed on the other side, for this reason.
    Failure(&'a str),
    /// An encoded [`MemoryHandle`](crate::memory::export::MemoryHandle). Shareable host memory and VMM memory bring a descriptor.
    Export(&'a [u8]),
    /// The sender has mapped this region and will write it directly.
    Imported(Key),
    /// This region is gone.
    Revoke(Key),
    /// For the user of the other end.
    Mesh(MeshMessage),
    /// The sender lets the receiver pull. The receiver repeats this if it can.
    Pulls(PullProbe),
    /// An encoded [group message](crate::group::Message), for the user of the other end.
    Group(&'a [u8]),
    /// A knock from another machine, which says what lanes the caller has. The first release reads it as a plain one.
    RemoteKnock(Secret, Reach),
    /// The welcome of a listener that has chosen `tcp`, which it does only if the knock named that lane.
    TcpWelcome(PeerInfo<'a>, u32),
    /// The welcome of a listener that shares its RDMA workers, which it does only if the knock said that the caller can.
    RdmaWelcome(PeerInfo<'a>, u32),
    /// On such a connection, the sender wants to put into the staging ring.
    StagingWanted,
    /// The answer: that ring's address, and its remote keys.
    Staging(u64, &'a [u8]),
}

impl<'a> ControlMessage<'a> {
    /// Writes the message at the start of `out` and returns it.
    pub fn encode<'o>(&self, out: &'o mut [u8]) -> Result<&'o [u8], Error> {
        CONTROL.seal(out, |body| {
            match *self {
                Self::Knock(secret) => body.put(&[0]).put(&secret.0),
                Self::Welcome(_, staging_bytes) => body.put(&[1]).put(&staging_bytes.to_le_bytes()),
                Self::RemoteKnock(secret, reach) => {
                    reach.write(body.put(&[0]).put(&secret.0));
                    &mut *body
                }
                Self::RdmaWelcome(_, staging_bytes) => body.put(&[12]).put(&staging_bytes.to_le_bytes()),
                Self::StagingWanted => body.put(&[13]),
                Self::Staging(address, keys) => body.put(&[14]).u64(address).blob(keys),
                Self::TcpWelcome(_, staging_bytes) => body.put(&[11]).put(&staging_bytes.to_le_bytes()),
                Self::Hello(_) => body.put(&[2]),
                Self::Failure(reason) => body.put(&[3]).blob(reason.as_bytes()),
                Self::Export(handle) => body.put(&[4]).blob(handle),
                Self::Group(message) => body.put(&[32]).blob(message),
                Self::Imported(region) => body.put(&[5]).u64(region.to_bits()),
                Self::Revoke(region) => body.put(&[6]).u64(region.to_bits()),
                Self::Mesh(MeshMessage::Rank(rank)) => body.put(&[7]).u64(rank),
                Self::Mesh(MeshMessage::Declined { label, posted }) => body.put(&[8]).u64(label).u64(posted),
                Self::Mesh(MeshMessage::Unmapped { mapping, posted }) => {
                    body.put(&[9]).u64(mapping).u64(posted)
                }
                Self::Pulls(PullProbe { process, address, value }) => {
                    body.put(&[10]).put(&process.to_le_bytes()).u64(address).u64(value)
                }
            };
            if let Self::Welcome(side, _)
            | Self::TcpWelcome(side, _)
            | Self::RdmaWelcome(side, _)
            | Self::Hello(side) = self
            {
                body.blob(side.name.as_bytes()).blob(side.lane_address);
            }
        })
    }

    /// Parses the message at the start of `bytes`.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Error> {
        let mut body = CONTROL.open(bytes)?;
        let peer_info = |body: &mut crate::base::codec::Reader<'a>| {
            Ok(PeerInfo { name: body.text()?, lane_address: body.blob()? })
        };
        Ok(match body.u8()? {
            0 => match Secret(body.array()?) {
                secret if body.is_empty() => Self::Knock(secret),
                secret => Self::RemoteKnock(secret, Reach::read(&mut body)?),
            },
            1 => {
                let staging_bytes = body.u32()?;
                Self::Welcome(peer_info(&mut body)?, staging_bytes)
            }
            2 => Self::Hello(peer_info(&mut body)?),
            3 => Self::Failure(body.text()?),
            4 => Self::Export(body.blob()?),
            5 => Self::Imported(Key::from_bits(body.u64()?)),
            6 => Self::Revoke(Key::from_bits(body.u64()?)),
            7 => Self::Mesh(MeshMessage::Rank(body.u64()?)),
            8 => Self::Mesh(MeshMessage::Declined { label: body.u64()?, posted: body.u64()? }),
            9 => Self::Mesh(MeshMessage::Unmapped { mapping: body.u64()?, posted: body.u64()? }),
            10 => Self::Pulls(PullProbe { process: body.u32()?, address: body.u64()?, value: body.u64()? }),
            11 => {
                let staging_bytes = body.u32()?;
                Self::TcpWelcome(peer_info(&mut body)?, staging_bytes)
            }
            12 => {
                let staging_bytes = body.u32()?;
                Self::RdmaWelcome(peer_info(&mut body)?, staging_bytes)
            }
            13 => Self::StagingWanted,
            14 => Self::Staging(body.u64()?, body.blob()?),
            32 => Self::Group(body.blob()?),
            _ => return Err(body.damaged()),
        })
    }
}

//! What peers exchange outside the data path: the listen handle, and the control messages on their socket.

use core::net::{Ipv6Addr, SocketAddr, SocketAddrV6};

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::base::codec::Format;
use crate::base::lanes::Reach;
use crate::memory::region::RegionKey;

/// Covers the control messages, the layout of the shared segment, and the records and frames of both put protocols.
const VERSION: u16 = 3;
/// The envelope of a [`ListenHandle`].
pub const LISTEN_HANDLE: Format = Format { name: "connection handle", magic: *b"PLch", version: VERSION };
/// The envelope of a [`ControlMessage`].
pub const CONTROL: Format = Format { name: "control message", magic: *b"PLgr", version: VERSION };

/// Admits its holder to one listener.
#[derive(Clone, Copy, Debug, Eq, Serialize, Deserialize)]
pub struct Secret(pub [u8; 16]);

impl PartialEq for Secret {
    /// Takes the same time wherever the first difference lies.
    fn eq(&self, other: &Self) -> bool {
        u128::from_le_bytes(self.0) ^ u128::from_le_bytes(other.0) == 0
    }
}

/// How to reach a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListenHandle {
    /// Proves that the connecting side was given this listen handle.
    pub secret: Secret,
    /// Names the listener's socket in the shared directory, if it has one.
    pub local: Option<u64>,
    /// Its TCP address, if it has one.
    pub remote: Option<SocketAddr>,
}

impl ListenHandle {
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
        let _ = LISTEN_HANDLE.seal(&mut out, |body| {
            body.put(&self.secret.0).u64(self.local.unwrap_or(0)).put(&ip.octets()).put(&port.to_le_bytes());
        });
        out
    }

    /// Parses the listen handle at the start of `bytes`.
    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let mut body = LISTEN_HANDLE.open(bytes)?;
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerInfo<'a> {
    /// Host and process, for log lines.
    pub name: &'a str,
    /// What the lane needs to reach it, such as a UCX worker's address. It is empty on one machine.
    pub lane_address: &'a [u8],
}

/// A random word in the sender's private memory, by which the receiver tries whether it can read there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PullProbe {
    /// The sender's process id, as it sees it.
    pub process: u32,
    /// Where the word is.
    pub address: u64,
    /// What it holds.
    pub value: u64,
}

/// What one member of a mesh tells another, outside the data path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ControlMessage<'a> {
    /// The connecting side's first message, with its lanes to other machines if it calls from one. It waits to be
    /// admitted before it spends anything.
    ConnectRequest(Secret, Reach),
    /// The listener's answer. On one machine the segment's descriptor comes with it.
    ConnectReply {
        #[serde(borrow)]
        peer: PeerInfo<'a>,
        /// The listener's lanes to other machines. From these and the caller's, both sides choose the same.
        reach: Reach,
        staging_bytes: u32,
    },
    /// The connecting side's last message of the set-up.
    Hello(PeerInfo<'a>),
    /// The connection has failed on the other side, for this reason.
    Failure(&'a str),
    /// An encoded [`MemoryHandle`](crate::memory::export::MemoryHandle). Shareable host memory and VMM memory bring a
    /// descriptor.
    Export(&'a [u8]),
    /// The sender has mapped this region and will write it directly.
    Imported(RegionKey),
    /// This region is gone.
    Revoke(RegionKey),
    /// A message for the mesh that uses the other end.
    Mesh(MeshMessage),
    /// An encoded [`GroupMessage`](crate::group::GroupMessage) for the group that uses the other end.
    Group(&'a [u8]),
    /// On `shm`, the sender lets the receiver pull. The receiver repeats this if it can.
    Pulls(PullProbe),
    /// On shared RDMA workers, the sender wants to put into the staging ring.
    StagingWanted,
    /// The address of the receiver's staging ring, and its remote keys.
    Staging(u64, &'a [u8]),
}

impl<'a> ControlMessage<'a> {
    /// Writes the message at the start of `out` and returns it.
    pub fn encode<'o>(&self, out: &'o mut [u8]) -> Result<&'o [u8], Error> {
        CONTROL.encode(self, out)
    }

    /// Parses the message at the start of `bytes`.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Error> {
        CONTROL.decode(bytes)
    }
}

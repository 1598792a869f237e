//! What peers exchange outside the data path: the listen handle, and the control messages on their socket.

use core::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::base::codec::Format;
use crate::base::lanes::Reach;
use crate::memory::region::RegionKey;

/// Covers the control messages, the layout of the shared segment, and the records and frames of both put protocols.
const VERSION: u16 = 6;
/// The envelope of a [`ListenHandle`].
pub const LISTEN_HANDLE: Format = Format { name: "connection handle", magic: *b"PLch", version: VERSION };
/// The envelope of a [`ControlMessage`].
pub const CONTROL: Format = Format { name: "control message", magic: *b"PLgr", version: VERSION };

/// The length of a [`ControlMessage::Greeting`]. No first message on a socket is longer.
pub const LONGEST_GREETING: usize = 82;

/// Admits its holder to one listener.
#[derive(Clone, Copy, Debug, Eq, Serialize, Deserialize)]
pub struct Secret(pub [u8; 16]);

impl PartialEq for Secret {
    /// Takes the same time wherever the first difference lies.
    fn eq(&self, other: &Self) -> bool {
        u128::from_le_bytes(self.0) ^ u128::from_le_bytes(other.0) == 0
    }
}

/// Names a [`Secret`], and tells nothing about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Label(pub [u8; 16]);

/// How to reach a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListenHandle {
    /// Proves that the connecting side was given this listen handle.
    pub secret: Secret,
    /// Names the listener's socket in the shared directory, if it has one. Its lowest two bits are set, and another.
    pub local: Option<u64>,
    /// Its TCP addresses, best first and with no gap. One of IPv6 stands alone.
    pub remote: [Option<SocketAddr>; Self::MAX_ADDRESSES],
    /// Whether it wants encryption. A caller has to know that before it shows the secret.
    pub encrypts: bool,
}

impl ListenHandle {
    /// The length of the encoded form.
    pub const BYTES: usize = 58;

    /// Three addresses of IPv4 take the room of one of IPv6. The handle cannot grow, since it sets the size of an allgather
    /// in which other versions must be recognised.
    pub const MAX_ADDRESSES: usize = 3;

    /// A handle with the first of these addresses, and as many of the others as [fit](Self::fitting).
    pub fn new(secret: Secret, local: Option<u64>, addresses: impl IntoIterator<Item = SocketAddr>) -> Self {
        let mut fitting = Self::fitting(addresses, SocketAddr::is_ipv4);
        Self { secret, local, remote: core::array::from_fn(|_| fitting.next()), encrypts: false }
    }

    /// The addresses that one handle can name.
    pub fn fitting<T>(
        addresses: impl IntoIterator<Item = T>,
        is_ipv4: fn(&T) -> bool,
    ) -> impl Iterator<Item = T> {
        let mut addresses = addresses.into_iter();
        let first = addresses.next();
        let room = if first.as_ref().is_some_and(is_ipv4) { Self::MAX_ADDRESSES - 1 } else { 0 };
        first.into_iter().chain(addresses.filter(is_ipv4).take(room))
    }

    /// The form that travels in the host's handle. The lowest bits of the local name, which are always set, say instead
    /// whether the address is of IPv6, and whether calls are encrypted.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let is_ipv6 = self.remote[0].is_some_and(|address| address.is_ipv6());
        let mut out = [0; Self::BYTES];
        // Every field has a fixed size, so this cannot overflow.
        let _ = LISTEN_HANDLE.seal(&mut out, |body| {
            let flags = u64::from(is_ipv6) | u64::from(self.encrypts) << 1;
            body.put(&self.secret.0).u64(self.local.unwrap_or(0) & !3 | flags);
            for address in &self.remote[..if is_ipv6 { 1 } else { Self::MAX_ADDRESSES }] {
                match address {
                    Some(SocketAddr::V4(address)) => body.put(&address.ip().octets()),
                    Some(SocketAddr::V6(address)) => body.put(&address.ip().octets()),
                    None => body.put(&[0; 4]),
                }
                .put(&address.map_or(0, |address| address.port()).to_le_bytes());
            }
        });
        out
    }

    /// Parses the listen handle at the start of `bytes`.
    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let mut body = LISTEN_HANDLE.open(bytes)?;
        let (secret, local) = (Secret(body.array()?), body.u64()?);
        let mut addresses = heapless::Vec::<SocketAddr, { Self::MAX_ADDRESSES }>::new();
        while !body.is_empty() {
            let address = match local & 1 {
                0 => (body.array::<4>()?, body.u16()?).into(),
                _ => (body.array::<16>()?, body.u16()?).into(),
            };
            addresses.push(address).map_err(|_| body.damaged())?;
        }
        let addresses = addresses.into_iter().filter(|address| address.port() != 0);
        Ok(Self {
            encrypts: local & 2 != 0,
            ..Self::new(secret, (local > 3).then_some(local | 3), addresses)
        })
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
    /// Stands for a connect request that is to be encrypted, and the listener answers with another. Each holds a message
    /// of the handshake for the secret with this label. All that follows them is [sealed](super::sealed).
    Greeting(Label, &'a [u8]),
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

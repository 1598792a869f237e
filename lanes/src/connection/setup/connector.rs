//! The sending side of making a connection.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use putlane_core::Error as CoreError;
use putlane_core::base::lanes::{LaneId, Reach};
use putlane_core::link::control::{CONTROL, ControlMessage, ListenHandle};
use putlane_core::memory::region::MemoryKind;
use putlane_core::put::ring::rdma::Rails;
use putlane_platform::os::limits::{is_shortage, no_free_port};
use putlane_platform::os::socket::EnvelopeSocket;
use putlane_platform::os::{directory, tcp};
use putlane_platform::settings::is_staging_size;
use putlane_platform::{Error, ErrorKind, Result, log};
use rustix::io::Errno;

use super::handshake::Handshake;
use crate::connection::SendConnection;
use crate::connection::runtime::Runtime;
use crate::memory::FabricId;

/// The way by which a listener is called.
#[derive(Clone, Copy)]
enum Approach {
    Local,
    Remote(SocketAddr, Reach),
}

/// One attempt to reach a listener.
pub struct Connector {
    runtime: Arc<Runtime>,
    rails: Rails,
    traffic_class: Option<u8>,
    listen_handle: ListenHandle,
    requested: Option<(EnvelopeSocket, Approach)>,
    expected: MemoryKind,
}

impl Connector {
    /// An attempt that has done nothing yet.
    pub fn new(runtime: &Arc<Runtime>, device: usize, listen_handle: ListenHandle) -> Result<Self> {
        runtime.device(device)?;
        Ok(Self {
            runtime: runtime.clone(),
            rails: Rails::single(device),
            traffic_class: None,
            listen_handle,
            requested: None,
            expected: MemoryKind::Host,
        })
    }

    /// Says what kind of buffer the connection is likely to carry. Those for GPU buffers share a budget of pinned
    /// memory.
    #[must_use]
    pub fn for_buffers(self, expected: MemoryKind) -> Self {
        Self { expected, ..self }
    }

    /// Lets a connection on RDMA use all these devices, of which the first must be its own.
    #[must_use]
    pub fn over(self, rails: Rails) -> Self {
        Self { rails, ..self }
    }

    /// Gives both directions of a connection on RDMA a traffic class, or on InfiniBand a service level.
    #[must_use]
    pub fn in_class(self, traffic_class: Option<u8>) -> Self {
        Self { traffic_class, ..self }
    }

    /// The connection, once it is made. After that, or after an error, the attempt is over.
    pub fn poll(&mut self) -> Result<Option<SendConnection>> {
        if self.requested.is_none() {
            self.requested = self.request()?;
        }
        let Some((mut socket, approach)) = self.requested.take() else { return Ok(None) };
        let answer = match socket.flush() {
            Ok(()) => socket.receive(),
            Err(error) => Err(error),
        };
        match answer.map_err(|error| approach.unreachable(error))? {
            Some(frame) => {
                let (answer, descriptor) = (frame.bytes.to_vec(), frame.descriptor);
                self.finish(socket, approach, &answer, descriptor).map(Some)
            }
            None => {
                self.requested = Some((socket, approach));
                Ok(None)
            }
        }
    }

    fn request(&self) -> Result<Option<(EnvelopeSocket, Approach)>> {
        let Some((socket, approach)) = self.dial()? else { return Ok(None) };
        let request = ControlMessage::ConnectRequest(self.listen_handle.secret, approach.reach());
        let mut socket = EnvelopeSocket::new(socket, &CONTROL);
        socket.send(request.encode(&mut [0; 64])?, None).map_err(|error| approach.unreachable(error))?;
        Ok(Some((socket, approach)))
    }

    fn dial(&self) -> Result<Option<(OwnedFd, Approach)>> {
        let settings = &self.runtime.settings;
        let why_not_local = match self.listen_handle.local {
            None => "the peer does not listen in a shared directory".into(),
            Some(_) if !settings.lanes.has_local() => "PUTLANE_LANES has no lane for one machine".into(),
            Some(id) => match directory::connect(&settings.directory, id) {
                Ok(socket) => return Ok(Some((socket, Approach::Local))),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Err(cause @ (Errno::MFILE | Errno::NFILE)) => {
                    return Err(Error::system("making a socket", cause));
                }
                Err(cause) => {
                    format!("no socket of the peer in PUTLANE_DIR={}: {cause}", settings.directory.display())
                }
            },
        };
        let Some(address) = self.listen_handle.remote.filter(|_| settings.lanes.network().is_some()) else {
            let reason = format!(
                "no lane reaches the peer: {why_not_local}; and no network lane is enabled on both sides, or the \
                 peer's NCCL_SOCKET_IFNAME selects no interface"
            );
            return Err(Error::new(ErrorKind::Remote, reason));
        };
        let ours = self.runtime.device(self.rails.first())?.address;
        let address = self.runtime.tcp.acceptors.network.locate(address.ip(), address.port(), ours);
        let approach = Approach::Remote(address, self.runtime.reach(self.rails, self.traffic_class)?);
        log::info(format_args!("reaching {address} through {}: {why_not_local}", approach.lane().name()));
        match tcp::dial(address, settings.link_timeout) {
            Ok(socket) => Ok(Some((socket, approach))),
            // With IPv6 it may also mean that we have no such address ourselves.
            Err(Errno::ADDRNOTAVAIL) if address.is_ipv4() => Err(no_free_port(approach.describe())),
            Err(cause) if is_shortage(&cause.into()) => Err(Error::system("making a socket", cause)),
            Err(cause) => Err(approach.unreachable(Error::new(ErrorKind::Remote, cause))),
        }
    }

    fn finish(
        &self,
        socket: EnvelopeSocket,
        approach: Approach,
        answer: &[u8],
        descriptor: Option<OwnedFd>,
    ) -> Result<SendConnection> {
        let (peer, reach, staging_bytes) = match ControlMessage::decode(answer)? {
            ControlMessage::ConnectReply { peer, reach, staging_bytes } => (peer, reach, staging_bytes),
            ControlMessage::Failure(reason) => {
                return Err(Error::new(ErrorKind::Remote, reason).during(approach.describe()));
            }
            _ => return Err(CoreError::Protocol("it did not answer with a connect reply").into()),
        };
        let fabric = match approach {
            Approach::Local => FabricId::LOCAL,
            Approach::Remote(_, ours) => FabricId::between(self.rails, ours, reach)
                .ok_or(CoreError::Protocol("it accepted without a lane in common"))?,
        };
        if !is_staging_size(staging_bytes) {
            return Err(CoreError::Protocol("a staging ring of an impossible size").into());
        }
        Handshake::say_hello(
            &self.runtime,
            socket,
            (fabric, self.expected),
            (peer, staging_bytes),
            descriptor,
        )
    }
}

impl Approach {
    fn reach(self) -> Reach {
        if let Self::Remote(_, reach) = self { reach } else { Reach::default() }
    }

    /// The lane that a listener like us would choose.
    fn lane(self) -> LaneId {
        match self {
            Self::Local => LaneId::Shm,
            Self::Remote(_, reach) => reach.lane_with(reach).unwrap_or(LaneId::Tcp),
        }
    }

    fn describe(self) -> String {
        let at = if let Self::Remote(address, _) = self { format!(" at {address}") } else { String::new() };
        format!("connecting to the peer{at} on lane {}", self.lane().name())
    }

    fn unreachable(self, error: Error) -> Error {
        let advice = match self {
            Self::Local => "",
            Self::Remote(..) => {
                "; if it lives, its NCCL_SOCKET_IFNAME chooses that address and its PUTLANE_PORT_RANGE the port"
            }
        };
        Error::new(error.kind, format_args!("{}: {error}{advice}", self.describe()))
    }
}

//! One end of a connection between the knock and the hello.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use putlane_core::Error as CoreError;
use putlane_core::base::lanes::LaneId;
use putlane_core::link::control::{ControlMessage, PeerInfo};
use putlane_core::memory::region::MemoryKind;
use putlane_platform::host::{Segment, Side};
use putlane_platform::os::socket::FrameSocket;
use putlane_platform::{Error, Result};
use rustix::io::Errno;

use crate::connection::receiving::ReceiveConnection;
use crate::connection::runtime::Runtime;
use crate::connection::sending::SendConnection;
use crate::link::control::Control;
use crate::link::path::{ReceivePath, SendPath};
use crate::link::{Link, RingLease};
use crate::memory::copies::Copies;
use crate::memory::{Exporter, FabricId};
use crate::ring::Lane;
use crate::ring::{RingLink, RingReceiver, RingSender};
use crate::runtime::stats::Tally;
use crate::tcp::TcpFabric;
use crate::tcp::{TcpReceivePath, TcpSendPath};

/// If any step fails, the peer is told why.
pub struct Handshake {
    /// `None` on `tcp`, which has no record rings.
    rings: Option<(Box<dyn Lane>, Arc<Segment>)>,
    link: Link,
    staging_bytes: u32,
}

impl Handshake {
    /// The listener's answer to a knock. `expected` is the kind of buffer that the connection is likely to carry.
    pub fn welcome(
        runtime: &Arc<Runtime>,
        socket: FrameSocket,
        id: FabricId,
        expected: MemoryKind,
    ) -> Result<Self> {
        let lease = (expected == MemoryKind::Gpu).then(|| RingLease::take(&runtime.resources));
        let wanted = lease.as_ref().map_or(runtime.settings.staging_bytes, RingLease::bytes);
        let staging_bytes = Segment::staging_within_limit(wanted);
        let mut us = Self::open(runtime, socket, id, Side::Receiver, staging_bytes, None)?;
        us.link._lease = lease;
        let prepared = us.rings.as_mut().map(|(lane, segment)| -> Result<_> {
            Ok((lane.address()?, id.lane.is_local().then(|| segment.share()).transpose()?))
        });
        let (address, descriptor) = prepared.transpose().map_err(|error| us.fail(error))?.unwrap_or_default();
        let welcome = match us.rings {
            Some(_) if id.shares_workers => ControlMessage::RdmaWelcome,
            Some(_) => ControlMessage::Welcome,
            None => ControlMessage::TcpWelcome,
        };
        let info = PeerInfo { name: &runtime.name, lane_address: &address };
        us.link.control.tell(welcome(info, staging_bytes), descriptor);
        Ok(us)
    }

    /// The connecting side's answer to a welcome. On one machine, `descriptor` is that of the segment.
    pub fn say_hello(
        runtime: &Arc<Runtime>,
        socket: FrameSocket,
        (id, expected): (FabricId, MemoryKind),
        (peer, staging_bytes): (PeerInfo, u32),
        descriptor: Option<OwnedFd>,
    ) -> Result<SendConnection> {
        if id.lane.is_local() && descriptor.is_none() {
            return Err(Error::system("receiving shared memory", Errno::MFILE));
        }
        // Only on `tcp` does a sender have a ring of its own.
        let lease = (expected == MemoryKind::Gpu && id.lane == LaneId::Tcp)
            .then(|| RingLease::take(&runtime.resources));
        let own_bytes = lease.as_ref().map_or(staging_bytes, |lease| lease.bytes().min(staging_bytes));
        let mut us = Self::open(runtime, socket, id, Side::Sender, own_bytes, descriptor)?;
        us.link._lease = lease;
        us.link.control.peer = peer.name.into();
        us.link.tally.name_peer(peer.name);
        let connected =
            us.rings.as_mut().map(|(lane, _)| lane.connect(peer.lane_address).and_then(|()| lane.address()));
        let address = connected.transpose().map_err(|error| us.fail(error))?.unwrap_or_default();
        us.link
            .control
            .tell(ControlMessage::Hello(PeerInfo { name: &runtime.name, lane_address: &address }), None);
        let path: Box<dyn SendPath> = match us.rings {
            Some((lane, segment)) => {
                Box::new(RingSender::new(RingLink::new(us.link, lane, segment, Side::Sender)))
            }
            None => Box::new(TcpSendPath::new(us.link, runtime.tcp.clone(), staging_bytes, own_bytes)),
        };
        SendConnection::new(runtime, path)
    }

    /// True once the hello has come.
    pub fn await_hello(&mut self) -> Result<bool> {
        self.read_hello().map_err(|error| self.fail(error))
    }

    /// The listener's end, after the hello. On `tcp` it offers streams at `addresses`.
    pub fn into_receiver(self, runtime: &Arc<Runtime>, addresses: Vec<IpAddr>) -> Result<ReceiveConnection> {
        let path: Box<dyn ReceivePath> = match self.rings {
            Some((lane, segment)) => {
                Box::new(RingReceiver::new(RingLink::new(self.link, lane, segment, Side::Receiver)))
            }
            None => {
                Box::new(TcpReceivePath::new(self.link, runtime.tcp.clone(), self.staging_bytes, addresses)?)
            }
        };
        ReceiveConnection::new(runtime, path)
    }

    fn open(
        runtime: &Arc<Runtime>,
        socket: FrameSocket,
        id: FabricId,
        side: Side,
        staging_bytes: u32,
        shared: Option<OwnedFd>,
    ) -> Result<Self> {
        let mut control = Control::new(socket, id.lane, runtime.settings.link_timeout);
        runtime.admit_lane(id.lane).map_err(|error| control.fail(error))?;
        let open_rings = || -> Result<_> {
            let segment = shared
                .map_or_else(|| Segment::create(staging_bytes), |file| Segment::open(file, staging_bytes));
            let (segment, fabric) = (Arc::new(segment?), runtime.fabric(id)?);
            Ok((Some((fabric.open(segment.clone(), side)?, segment)), fabric as Arc<dyn Exporter>))
        };
        let (rings, fabric) = match id.lane {
            LaneId::Tcp => (None, Arc::new(TcpFabric(id)) as _),
            _ => open_rings().map_err(|error| control.fail(error))?,
        };
        let segment = rings.as_ref().map(|(_, segment)| segment.clone());
        let copies = Copies::new(runtime.resources.clone(), segment, staging_bytes);
        let (tally, janitor) = (Tally::new(&runtime.stats), runtime.janitor.clone());
        let (registry, resources) = (runtime.registry.clone(), runtime.resources.clone());
        Ok(Self {
            rings,
            link: Link { copies, control, fabric, tally, _lease: None, registry, resources, janitor },
            staging_bytes,
        })
    }

    fn read_hello(&mut self) -> Result<bool> {
        let (control, mut hello) = (&mut self.link.control, None);
        let has_read = control.read_one(|message, _| {
            if let ControlMessage::Hello(peer) = message {
                let connected =
                    self.rings.as_mut().map_or(Ok(()), |(lane, _)| lane.connect(peer.lane_address));
                hello = Some((peer.name.to_owned(), connected));
            }
            Ok(None)
        });
        if let Some((name, connected)) = hello {
            control.peer = name;
            return connected.map(|()| true);
        }
        control.check_silence(putlane_platform::os::clock::now());
        control.settle()?;
        control.require_peer()?;
        if has_read { Err(CoreError::Protocol("it did not answer with a hello").into()) } else { Ok(false) }
    }

    fn fail(&mut self, error: Error) -> Error {
        self.link.control.fail(error)
    }
}

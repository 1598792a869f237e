//! One end of a connection between the connect request and the hello.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use putlane_core::Error as CoreError;
use putlane_core::base::lanes::{LaneId, Reach};
use putlane_core::link::control::{ControlMessage, PeerInfo};
use putlane_core::link::silence::Waiting;
use putlane_core::memory::region::MemoryKind;
use putlane_platform::host::{Segment, Side};
use putlane_platform::os::clock;
use putlane_platform::os::socket::EnvelopeSocket;
use putlane_platform::{Error, Result};
use rustix::io::Errno;

use crate::connection::end::AnyPath;
use crate::connection::receiving::ReceiveConnection;
use crate::connection::runtime::Runtime;
use crate::connection::sending::SendConnection;
use crate::link::control::Control;
use crate::link::exports::Exports;
use crate::link::imports::Imports;
use crate::link::{Link, RingLease};
use crate::memory::FabricId;
use crate::memory::copies::Copies;
use crate::ring::{Lane, RingEnd, RingReceiver, RingSender, ShmLane, UcxLane};
use crate::runtime::stats::Tally;
use crate::tcp::{TcpReceiver, TcpSender};

/// An end that is being set up. If any step fails, the peer is told why.
pub struct Handshake {
    /// `None` on `tcp`, which has no record rings.
    rings: Option<(Lane, Arc<Segment>)>,
    link: Link,
    staging_bytes: u32,
    runtime: Arc<Runtime>,
}

impl Handshake {
    /// The listener's reply to a connect request. `expected` is the kind of buffer that the connection is likely to
    /// carry.
    pub fn reply(
        runtime: &Arc<Runtime>,
        socket: EnvelopeSocket,
        (id, reach): (FabricId, Reach),
        expected: MemoryKind,
    ) -> Result<Self> {
        let lease = (expected == MemoryKind::Gpu).then(|| RingLease::take(&runtime.resources));
        let wanted = lease.as_ref().map_or(runtime.settings.staging_bytes, RingLease::bytes);
        let staging_bytes = Segment::staging_within_limit(wanted);
        let mut us = Self::open(runtime, socket, id, Side::Receiver, (staging_bytes, lease), None)?;
        let shared = us.rings.as_ref().filter(|_| id.lane.is_local()).map(|(_, segment)| segment.share());
        let descriptor = shared.transpose().map_err(|error| us.link.control.fail(error))?;
        let address = us.address()?;
        let peer = PeerInfo { name: &runtime.name, lane_address: &address };
        us.link.control.tell(ControlMessage::ConnectReply { peer, reach, staging_bytes }, descriptor);
        Ok(us)
    }

    /// The connecting side's answer to that reply. On one machine, `descriptor` is that of the segment.
    pub fn say_hello(
        runtime: &Arc<Runtime>,
        socket: EnvelopeSocket,
        (id, expected): (FabricId, MemoryKind),
        (peer, reach, staging_bytes): (PeerInfo, Reach, u32),
        descriptor: Option<OwnedFd>,
    ) -> Result<SendConnection> {
        if id.lane.is_local() && descriptor.is_none() {
            return Err(Error::system("receiving shared memory", Errno::MFILE));
        }
        // Only on `tcp` does a sender have a ring of its own.
        let lease = (expected == MemoryKind::Gpu && id.lane == LaneId::Tcp)
            .then(|| RingLease::take(&runtime.resources));
        let own_bytes = lease.as_ref().map_or(staging_bytes, |lease| lease.bytes().min(staging_bytes));
        let mut us = Self::open(runtime, socket, id, Side::Sender, (own_bytes, lease), descriptor)?;
        us.link.tally.name_peer(peer.name);
        us.link.tally.start_timing();
        us.meet(peer.name.into(), peer.lane_address)?;
        let address = us.address()?;
        us.link
            .control
            .tell(ControlMessage::Hello(PeerInfo { name: &runtime.name, lane_address: &address }), None);
        let Self { rings, link, .. } = us;
        let path = match rings {
            Some((lane, segment)) => {
                let end = RingEnd::new(link, lane, segment, Side::Sender, runtime.janitor.clone());
                AnyPath::Ring(Box::new(RingSender::new(end)))
            }
            None => {
                let (resources, staging_bytes) = (runtime.tcp.clone(), [staging_bytes, own_bytes]);
                AnyPath::Tcp(Box::new(TcpSender::new(link, resources, staging_bytes, reach.coding_threads)?))
            }
        };
        SendConnection::sending(runtime, path)
    }

    /// Reads on at the listener's end. True once the hello has come.
    pub fn await_hello(&mut self) -> Result<bool> {
        let (control, mut hello) = (&mut self.link.control, None);
        let has_read = control.read_one(|message, _| {
            if let ControlMessage::Hello(peer) = message {
                hello = Some((peer.name.to_owned(), peer.lane_address.to_vec()));
            }
            Ok(None)
        });
        if let Some((name, address)) = hello {
            control.waiting = Waiting::Nothing;
            return self.meet(name, &address).map(|()| true);
        }
        control.waiting = Waiting::ToSend;
        control.check_silence(clock::now());
        control.send_queued();
        let outcome = match control.require_peer() {
            Ok(()) if has_read => Err(CoreError::Protocol("it did not answer with a hello").into()),
            outcome => outcome.map(|()| false),
        };
        outcome.map_err(|error| control.fail(error))
    }

    /// The listener's end, after the hello. On `tcp` it offers data sockets at `addresses`.
    pub fn into_receiver(self, addresses: Vec<IpAddr>) -> Result<ReceiveConnection> {
        let Self { rings, link, staging_bytes, runtime } = self;
        let path = match rings {
            Some((lane, segment)) => {
                let end = RingEnd::new(link, lane, segment, Side::Receiver, runtime.janitor.clone());
                AnyPath::Ring(Box::new(RingReceiver::new(end)))
            }
            None => {
                AnyPath::Tcp(Box::new(TcpReceiver::new(link, runtime.tcp.clone(), staging_bytes, addresses)?))
            }
        };
        ReceiveConnection::new(&runtime, path)
    }

    fn open(
        runtime: &Arc<Runtime>,
        socket: EnvelopeSocket,
        fabric: FabricId,
        side: Side,
        (staging_bytes, _lease): (u32, Option<RingLease>),
        shared: Option<OwnedFd>,
    ) -> Result<Self> {
        let mut control = Control::new(socket, fabric.lane, runtime.tcp.acceptors.patience);
        let open_rings = || -> Result<_> {
            let segment = shared
                .map_or_else(|| Segment::create(staging_bytes), |file| Segment::open(file, staging_bytes));
            let segment = Arc::new(segment?);
            let lane = match fabric.lane {
                LaneId::Ucx => {
                    Lane::Ucx(Box::new(UcxLane::new(runtime.ucx(fabric)?, segment.clone(), side)?))
                }
                _ => Lane::Shm(ShmLane::new(runtime.resources.clone())),
            };
            Ok((lane, segment))
        };
        let rings =
            (fabric.lane != LaneId::Tcp).then(open_rings).transpose().map_err(|error| control.fail(error))?;
        let (resources, segment) =
            (runtime.resources.clone(), rings.as_ref().map(|(_, segment)| segment.clone()));
        let link = Link {
            imports: Imports::new(runtime.registry.clone()),
            exports: Exports::new(fabric),
            copies: Copies::new(resources.clone(), segment, staging_bytes),
            control,
            fabric,
            tally: Tally::new(&runtime.stats),
            has_gpu_work: false,
            _lease,
            resources,
        };
        Ok(Self { rings, link, staging_bytes, runtime: runtime.clone() })
    }

    /// What the peer's lane needs to reach ours. Only `ucx` needs anything.
    fn address(&mut self) -> Result<Vec<u8>> {
        let Some((Lane::Ucx(ucx), _)) = &mut self.rings else { return Ok(Vec::new()) };
        ucx.address().map_err(|error| self.link.control.fail(error))
    }

    /// Takes in what the peer has said of itself.
    fn meet(&mut self, name: String, address: &[u8]) -> Result<()> {
        self.link.control.peer = name;
        let Some((Lane::Ucx(ucx), _)) = &mut self.rings else { return Ok(()) };
        ucx.connect(address).map_err(|error| self.link.control.fail(error))
    }
}

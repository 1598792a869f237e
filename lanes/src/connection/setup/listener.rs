//! The receiving side of making a connection.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use putlane_core::base::lanes::Reach;
use putlane_core::link::control::{ControlMessage, Label, ListenHandle, Secret};
use putlane_core::memory::region::MemoryKind;
use putlane_core::put::ring::rdma::Rails;
use putlane_platform::os::directory::{self, LocalListener};
use putlane_platform::os::{noise, random};
use putlane_platform::{Error, ErrorKind, Result, log};

use super::handshake::Handshake;
use crate::connection::ReceiveConnection;
use crate::connection::runtime::{ONLY_TCP_ENCRYPTS, Runtime};
use crate::link::acceptor::{AcceptRegistration, Acceptor, Incoming};
use crate::memory::FabricId;

/// Where callers from other machines arrive.
enum Entrance {
    Shared(AcceptRegistration),
    /// The kernel takes the calls, and nothing answers them.
    Unanswered {
        _acceptor: Acceptor,
    },
}

impl Entrance {
    fn registration(&self) -> Option<&AcceptRegistration> {
        if let Self::Shared(registration) = self { Some(registration) } else { None }
    }
}

/// Waits for the holders of one listen handle.
pub struct Listener {
    runtime: Arc<Runtime>,
    rails: Rails,
    listen_handle: ListenHandle,
    local: Option<(Acceptor, Label)>,
    /// One for each address of the listen handle.
    remote: Vec<Entrance>,
    /// Where its connections on `tcp` offer their data sockets.
    addresses: Vec<IpAddr>,
    /// The callers whose hello is due, each with the address that it has called. A slow one holds up no other.
    replied: VecDeque<(Handshake, Option<IpAddr>)>,
    expected: MemoryKind,
}

impl Listener {
    /// Listens in every way that the settings allow and the machine can.
    pub fn new(runtime: &Arc<Runtime>, device: usize) -> Result<Self> {
        Self::answering(runtime, device, runtime.device(device)?.address.as_slice())
    }

    fn answering(runtime: &Arc<Runtime>, device: usize, ips: &[IpAddr]) -> Result<Self> {
        Self::bind(runtime, device, ips, |ip, secret| {
            runtime.janitor.start()?;
            let registration = runtime.tcp.acceptors.register(ip, secret)?;
            Ok((registration.address, Entrance::Shared(registration)))
        })
    }

    /// Listens for a program that chooses no device, at several addresses in case the best leads nowhere. Long messages are
    /// spread over all the best interfaces.
    pub(crate) fn on_best_device(runtime: &Arc<Runtime>) -> Result<Self> {
        let network = &runtime.tcp.acceptors.network;
        let listener = Self::answering(runtime, runtime.best_device, &network.addresses_to_try())?;
        Ok(Self { addresses: network.best.clone(), ..listener })
    }

    /// A listener that will never accept, and whose callers take none of our descriptors.
    pub(crate) fn unanswered(runtime: &Arc<Runtime>) -> Result<Self> {
        Self::bind(
            runtime,
            runtime.best_device,
            runtime.tcp.acceptors.network.addresses_to_try().as_slice(),
            |ip, _| {
                let (_acceptor, address) = runtime.tcp.acceptors.open_alone(ip)?;
                Ok((address, Entrance::Unanswered { _acceptor }))
            },
        )
    }

    fn bind(
        runtime: &Arc<Runtime>,
        device: usize,
        ips: &[IpAddr],
        open: impl Fn(IpAddr, Secret) -> Result<(SocketAddr, Entrance)>,
    ) -> Result<Self> {
        let (settings, id, secret) =
            (&runtime.settings, u64::from_ne_bytes(random()?) | 7, Secret(random()?));
        let ips = ips.iter().copied().filter(|_| settings.lanes.network().is_some());
        let mut opened = ListenHandle::fitting(ips, IpAddr::is_ipv4).map(|ip| open(ip, secret));
        // Only the first address is needed.
        let (addresses, remote): (Vec<_>, Vec<_>) =
            opened.next().transpose()?.into_iter().chain(opened.flatten()).unzip();
        let local = settings
            .lanes
            .has_local()
            .then(|| LocalListener::bind(&settings.directory, directory::name(id)))
            .transpose();
        let local = local.or_else(|cause| {
            let error = Error::system(
                format_args!("listening in PUTLANE_DIR={}", settings.directory.display()),
                cause,
            );
            if remote.is_empty() {
                return Err(error);
            }
            let warn = || log::warn(format_args!("{error}; peers on this machine will use the network"));
            runtime.directory_warning.call_once(warn);
            Ok(None)
        })?;
        if local.is_none() && remote.is_empty() {
            return Err(Error::new(
                ErrorKind::Usage,
                "a network lane needs an interface; check NCCL_SOCKET_IFNAME",
            ));
        }
        let listen_handle = ListenHandle::new(secret, local.as_ref().map(|_| id), addresses.iter().copied());
        let listen_handle = ListenHandle { encrypts: runtime.encrypts(), ..listen_handle };
        let mut local = local.map(|socket| (Acceptor::new(socket), noise::label(secret)));
        if let Some((acceptor, _)) = &mut local {
            acceptor.expect(secret, 1);
        }
        let (runtime, addresses) = (runtime.clone(), addresses.iter().map(SocketAddr::ip).collect());
        Ok(Self {
            runtime,
            rails: Rails::single(device),
            listen_handle,
            local,
            remote,
            addresses,
            replied: VecDeque::new(),
            expected: MemoryKind::Host,
        })
    }

    /// Says what kind of buffer its connections are likely to carry. Those for GPU buffers share a budget of pinned memory.
    #[must_use]
    pub fn for_buffers(self, expected: MemoryKind) -> Self {
        Self { expected, ..self }
    }

    /// Lets its connections on RDMA use all these devices, of which the first must be its own.
    #[must_use]
    pub fn over(self, rails: Rails) -> Self {
        Self { rails, ..self }
    }

    /// Makes room for so many peers to call at the same time.
    pub fn expect(&mut self, peers: usize) {
        if let Some((acceptor, _)) = &mut self.local {
            acceptor.expect(self.listen_handle.secret, peers);
        }
        self.remote
            .iter()
            .filter_map(Entrance::registration)
            .for_each(|registration| registration.expect(peers));
    }

    /// What the other side needs to connect.
    pub fn listen_handle(&self) -> ListenHandle {
        self.listen_handle
    }

    /// The next connection, once it is made. It does not depend on this listener.
    pub fn accept(&mut self) -> Result<Option<ReceiveConnection>> {
        while let Some((acceptor, label)) = &mut self.local
            && let Some(caller) = acceptor.next(*label)?
        {
            let local = (FabricId::LOCAL, Reach::default());
            self.replied
                .push_back((Handshake::reply(&self.runtime, caller.socket, local, self.expected)?, None));
        }
        for registration in self.remote.iter().filter_map(Entrance::registration) {
            while let Some(caller) = registration.next()? {
                self.replied.push_back((self.reply_to_remote(caller)?, Some(registration.address.ip())));
            }
        }
        for _ in 0..self.replied.len() {
            let Some((mut handshake, called_at)) = self.replied.pop_front() else { break };
            if handshake.await_hello()? {
                // Each connection starts on another interface, in case it gets few data sockets.
                let turn = self.addresses.len().min(1);
                self.addresses.rotate_left(turn);
                // A caller that came by a lesser interface could not reach the best.
                let lesser = called_at.filter(|ip| !self.addresses.contains(ip));
                return handshake
                    .into_receiver(lesser.map_or_else(|| self.addresses.clone(), |ip| vec![ip]))
                    .map(Some);
            }
            self.replied.push_back((handshake, called_at));
        }
        Ok(None)
    }

    fn reply_to_remote(&self, Incoming { mut socket, reach, .. }: Incoming) -> Result<Handshake> {
        let ours = self.runtime.reach(self.rails, reach.traffic_class, socket.is_sealed())?;
        let reason = match FabricId::between(self.rails, reach, ours) {
            // Only a program that turns encryption on after it has begun to listen comes here.
            _ if self.runtime.encrypts() && !socket.is_sealed() => {
                "encryption was turned on while this connection was being made without it"
            }
            Some(fabric) => return Handshake::reply(&self.runtime, socket, (fabric, ours), self.expected),
            None if socket.is_sealed() => ONLY_TCP_ENCRYPTS,
            None => {
                "the two sides have no network lane in common: PUTLANE_LANES must list tcp on both, or ucx on both"
            }
        };
        let _ = socket.send(ControlMessage::Failure(reason).encode(&mut [0; 256])?, None);
        Err(Error::new(ErrorKind::Usage, reason))
    }
}

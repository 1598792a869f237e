//! The receiving side of making a connection.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use putlane_core::admission::{self, Heard, Lobby};
use putlane_core::control::{CONTROL, ControlMessage, Invitation, Secret};
use putlane_platform::host::{Segment, Side};
use putlane_platform::os::close_on_fork::CloseOnFork;
use putlane_platform::os::directory::LocalListener;
use putlane_platform::os::limits::no_free_port;
use putlane_platform::os::socket::FrameSocket;
use putlane_platform::os::stream::{BACKLOG, FLAGS, tcp_socket};
use putlane_platform::os::{random, standard_streams};
use putlane_platform::storage::GrowingFifo;
use putlane_platform::{Error, ErrorKind, Result, log};
use rustix::io::Errno;
use rustix::net;

use crate::connection::{Link, ReceiveConnection};
use crate::lane::LOCAL;
use crate::memory::FabricId;
use crate::runtime::Runtime;

/// Callers taken from one socket at a time. They are few, so that a flood cannot hold the program's thread, or push a
/// peer out between its call and its knock.
const CALLERS_AT_ONCE: usize = 8;

struct Caller {
    socket: FrameSocket,
    fabric: FabricId,
}

impl admission::Caller for Caller {
    fn hear(&mut self) -> Heard {
        match self.socket.receive().map(|frame| frame.map(|frame| ControlMessage::decode(frame.bytes))) {
            Ok(None) => Heard::Nothing,
            Ok(Some(Ok(ControlMessage::Knock(secret)))) => Heard::Knock(secret),
            _ => Heard::Junk,
        }
    }
}

/// Waits for the holders of one invitation.
pub struct Listener {
    runtime: Arc<Runtime>,
    invitation: Invitation,
    local: Option<LocalListener>,
    remote: Option<(CloseOnFork, FabricId)>,
    lobby: Lobby<Caller, GrowingFifo<Caller>>,
    /// The callers whose hello is due. A slow one holds up no other.
    welcomed: VecDeque<Link>,
}

impl Listener {
    /// Listens in every way that the settings allow and the machine can.
    pub fn new(runtime: &Arc<Runtime>, device: usize) -> Result<Self> {
        let (settings, id) = (&runtime.settings, u64::from_ne_bytes(random()?) | 1);
        let (mut remote, mut address) = (None, None);
        if let Some((ip, lane)) = runtime.device(device)?.address.zip(settings.lanes.network()) {
            let (socket, bound) = listen_on(ip, runtime)?;
            (remote, address) = (Some((socket, (lane, device))), Some(bound));
        }
        let local =
            settings.lanes.has_local().then(|| LocalListener::bind(&settings.directory, id)).transpose();
        let local = local.or_else(|cause| {
            let error = Error::system(
                format_args!("listening in PUTLANE_DIR={}", settings.directory.display()),
                cause,
            );
            let Some((_, (lane, _))) = &remote else { return Err(error) };
            log::warn(format_args!("{error}; peers on this machine will use {}", lane.name()));
            Ok(None)
        })?;
        if local.is_none() && remote.is_none() {
            return Err(Error::new(
                ErrorKind::Usage,
                "a network lane needs an interface; check NCCL_SOCKET_IFNAME",
            ));
        }
        let invitation =
            Invitation { secret: Secret(random()?), local: local.as_ref().map(|_| id), remote: address };
        let (runtime, lobby) = (runtime.clone(), Lobby::new(invitation.secret));
        Ok(Self { runtime, invitation, local, remote, lobby, welcomed: VecDeque::new() })
    }

    /// Makes room for so many peers to call at the same time.
    #[doc(hidden)]
    pub fn expect(&mut self, peers: usize) {
        self.lobby.expect(peers);
        let backlog = i32::try_from(peers).unwrap_or(i32::MAX).saturating_add(BACKLOG);
        for socket in
            self.local.iter().map(|local| &local.socket).chain(self.remote.iter().map(|(socket, _)| socket))
        {
            // A caller that finds the kernel's queue full only has to try again.
            let _ = net::listen(socket, backlog);
        }
    }

    /// What the other side needs to connect.
    pub fn invitation(&self) -> Invitation {
        self.invitation
    }

    /// The next connection, once it is made. It does not depend on this listener.
    pub fn accept(&mut self) -> Result<Option<ReceiveConnection>> {
        self.take_callers()?;
        self.lobby.listen()?;
        while let Some(caller) = self.lobby.next_admitted() {
            let link = self.welcome(caller)?;
            self.welcomed.push_back(link);
        }
        for _ in 0..self.welcomed.len() {
            let Some(mut link) = self.welcomed.pop_front() else { break };
            match link.await_hello() {
                Ok(true) => return ReceiveConnection::new(link).map(Some),
                Ok(false) => self.welcomed.push_back(link),
                Err(error) => return Err(link.fail(error)),
            }
        }
        Ok(None)
    }

    fn take_callers(&mut self) -> Result<()> {
        let local = self.local.iter().map(|local| (&local.socket, LOCAL));
        let remote = self.remote.iter().map(|(socket, fabric)| (socket, *fabric));
        for (listener, fabric) in local.chain(remote) {
            for _ in 0..CALLERS_AT_ONCE {
                let accepted = match net::accept_with(listener, FLAGS) {
                    Err(Errno::AGAIN) => break,
                    Err(Errno::INTR | Errno::CONNABORTED) => continue,
                    accepted => accepted.map_err(Into::into).and_then(standard_streams::avoid),
                };
                let socket = accepted.map_err(|cause| Error::system("accepting a connection", cause))?;
                self.lobby.enter(Caller { socket: FrameSocket::new(socket, &CONTROL), fabric })?;
            }
        }
        Ok(())
    }

    fn welcome(&self, Caller { socket, fabric }: Caller) -> Result<Link> {
        let segment = Segment::create_within_limit(self.runtime.settings.staging_bytes)?;
        let mut link = Link::open(&self.runtime, socket, fabric, segment, Side::Receiver)?;
        link.welcome().map_err(|error| link.fail(error))?;
        Ok(link)
    }
}

fn listen_on(ip: IpAddr, runtime: &Runtime) -> Result<(CloseOnFork, SocketAddr)> {
    let listen = || {
        let socket = tcp_socket((ip, 0).into(), runtime.settings.link_timeout)?;
        net::bind(&socket, &SocketAddr::from((ip, 0)))?;
        net::listen(&socket, BACKLOG)?;
        let address = net::getsockname(&socket)?.try_into()?;
        rustix::io::Result::Ok((CloseOnFork::new(socket), address))
    };
    listen().map_err(|cause| match cause {
        Errno::ADDRINUSE => no_free_port(format_args!("listening on {ip}")),
        _ => Error::system(format_args!("listening on {ip}"), cause),
    })
}

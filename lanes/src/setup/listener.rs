//! The receiving side of making a connection.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use putlane_core::greeting::{Invitation, NOTICE, Notice, Secret};
use putlane_core::lane::Lane;
use rustix::io::Errno;
use rustix::net;

use super::directory::LocalListener;
use super::{FLAGS, tcp_socket};
use crate::connection::{ControlPath, Link};
use crate::host::{Segment, Side};
use crate::runtime::random;
use crate::scarcity::no_free_port;
use crate::socket::FrameSocket;
use crate::unforked::Unforked;
use crate::{Error, ErrorKind, ReceiveConnection, Result, Runtime, log};

/// Callers that have not yet shown the secret. One more pushes the oldest out.
const MAX_STRANGERS: usize = 64;

/// Waits for the holders of one invitation.
pub struct Listener {
    runtime: Arc<Runtime>,
    device: usize,
    invitation: Invitation,
    local: Option<LocalListener>,
    remote: Option<Unforked>,
    strangers: VecDeque<(FrameSocket, ControlPath)>,
    /// A caller that has been welcomed, and whose hello is due.
    admitted: Option<Link>,
}

impl Listener {
    /// Listens in every way that the settings allow and the machine can.
    pub fn new(runtime: &Arc<Runtime>, device: usize) -> Result<Self> {
        let (settings, id) = (&runtime.settings, u64::from_ne_bytes(random()?) | 1);
        let ip = runtime.device(device)?.address.filter(|_| settings.lanes.has(Lane::Ucx));
        let remote = ip.map(|ip| listen_on(ip, runtime)).transpose()?;
        let local =
            settings.lanes.has_local().then(|| LocalListener::bind(&settings.directory, id)).transpose();
        let local = local.or_else(|cause| {
            let error = Error::system(
                format_args!("listening in PUTLANE_DIR={}", settings.directory.display()),
                cause,
            );
            if remote.is_none() {
                return Err(error);
            }
            log::warn(format_args!("{error}; peers on this machine will use ucx"));
            Ok(None)
        })?;
        if local.is_none() && remote.is_none() {
            return Err(Error::new(
                ErrorKind::Usage,
                "the ucx lane needs an interface; check NCCL_SOCKET_IFNAME",
            ));
        }
        let (remote, address) = remote.unzip();
        let invitation =
            Invitation { secret: Secret(random()?), local: local.as_ref().map(|_| id), remote: address };
        let runtime = runtime.clone();
        Ok(Self { runtime, device, invitation, local, remote, strangers: VecDeque::new(), admitted: None })
    }

    /// What the other side needs to connect.
    pub fn invitation(&self) -> Invitation {
        self.invitation
    }

    /// The next connection, once it is made. It does not depend on this listener.
    pub fn accept(&mut self) -> Result<Option<ReceiveConnection>> {
        if self.admitted.is_none() {
            self.take_callers()?;
            self.admitted =
                self.find_invited().map(|(socket, path)| self.welcome(socket, path)).transpose()?;
        }
        let Some(mut link) = self.admitted.take() else { return Ok(None) };
        match link.await_hello() {
            Ok(true) => ReceiveConnection::new(link).map(Some),
            Ok(false) => {
                self.admitted = Some(link);
                Ok(None)
            }
            Err(error) => Err(link.fail(error)),
        }
    }

    fn take_callers(&mut self) -> Result<()> {
        let local = self.local.iter().map(|local| (&local.socket, ControlPath::SharedMemory));
        for (listener, path) in
            local.chain(self.remote.iter().map(|socket| (socket, ControlPath::Ucx(self.device))))
        {
            // Few at a time, so that a crowd cannot push the real peer out before it is heard.
            for _ in 0..MAX_STRANGERS / 8 {
                match net::accept_with(listener, FLAGS) {
                    Ok(socket) => self.strangers.push_back((FrameSocket::new(socket, &NOTICE), path)),
                    Err(Errno::AGAIN) => break,
                    Err(Errno::INTR | Errno::CONNABORTED) => {}
                    Err(cause) => return Err(Error::system("accepting a connection", cause)),
                }
                if self.strangers.len() > MAX_STRANGERS {
                    self.strangers.pop_front();
                }
            }
        }
        Ok(())
    }

    fn find_invited(&mut self) -> Option<(FrameSocket, ControlPath)> {
        for _ in 0..self.strangers.len() {
            let (mut socket, path) = self.strangers.pop_front()?;
            match socket.receive() {
                Ok(None) => self.strangers.push_back((socket, path)),
                Ok(Some(frame))
                    if Notice::decode(&frame.bytes) == Ok(Notice::Knock(self.invitation.secret)) =>
                {
                    return Some((socket, path));
                }
                Ok(Some(_)) | Err(_) => {}
            }
        }
        None
    }

    fn welcome(&self, socket: FrameSocket, path: ControlPath) -> Result<Link> {
        let segment = Segment::create(self.runtime.settings.staging_bytes)?;
        let mut link = Link::new(self.runtime.clone(), socket, segment, Side::Receiver);
        link.welcome(path).map_err(|error| link.fail(error))?;
        Ok(link)
    }
}

fn listen_on(ip: IpAddr, runtime: &Runtime) -> Result<(Unforked, SocketAddr)> {
    let listen = || {
        let socket = tcp_socket((ip, 0).into(), runtime.settings.link_timeout)?;
        net::bind(&socket, &SocketAddr::from((ip, 0)))?;
        net::listen(&socket, 128)?;
        let address = net::getsockname(&socket)?.try_into()?;
        rustix::io::Result::Ok((Unforked::new(socket), address))
    };
    listen().map_err(|cause| match cause {
        Errno::ADDRINUSE => no_free_port(format_args!("listening on {ip}")),
        _ => Error::system(format_args!("listening on {ip}"), cause),
    })
}

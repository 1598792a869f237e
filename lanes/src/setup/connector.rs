//! The sending side of making a connection.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use putlane_core::greeting::{Invitation, NOTICE, Notice};
use putlane_core::lane::Lane;
use rustix::io::Errno;

use crate::connection::{ControlPath, Link};
use crate::host::{Segment, Side};
use crate::settings::is_staging_size;
use crate::{Error, ErrorKind, Result, Runtime, SendConnection, log};
use putlane_platform::os::directory;
use putlane_platform::os::limits::no_free_port;
use putlane_platform::os::socket::{Frame, FrameSocket};
use putlane_platform::os::stream::tcp_socket;

/// One attempt to reach a listener.
pub struct Connector {
    runtime: Arc<Runtime>,
    device: usize,
    invitation: Invitation,
    knocked: Option<(FrameSocket, ControlPath)>,
}

impl Connector {
    /// An attempt that has done nothing yet.
    pub fn new(runtime: &Arc<Runtime>, device: usize, invitation: Invitation) -> Result<Self> {
        runtime.device(device)?;
        Ok(Self { runtime: runtime.clone(), device, invitation, knocked: None })
    }

    /// The connection, once it is made. After that, or after an error, the attempt is over.
    pub fn poll(&mut self) -> Result<Option<SendConnection>> {
        if self.knocked.is_none() {
            self.knocked = self.knock()?;
        }
        let Some((mut socket, path)) = self.knocked.take() else { return Ok(None) };
        let answer = socket.flush().and_then(|()| socket.receive());
        match answer.map_err(|error| error.during(self.describe(path)))? {
            Some(frame) => self.finish(socket, path, frame).map(Some),
            None => {
                self.knocked = Some((socket, path));
                Ok(None)
            }
        }
    }

    fn knock(&self) -> Result<Option<(FrameSocket, ControlPath)>> {
        let Some((socket, path)) = self.dial()? else { return Ok(None) };
        let mut socket = FrameSocket::new(socket, &NOTICE);
        let sent = socket.send(Notice::Knock(self.invitation.secret).encode(&mut [0; 64])?, None);
        sent.map_err(|error| error.during(self.describe(path)))?;
        Ok(Some((socket, path)))
    }

    fn dial(&self) -> Result<Option<(OwnedFd, ControlPath)>> {
        let settings = &self.runtime.settings;
        let why_not_local = match self.invitation.local {
            None => "the peer does not listen in a shared directory".into(),
            Some(_) if !settings.lanes.has_local() => "PUTLANE_LANES has only ucx".into(),
            Some(id) => match directory::connect(&settings.directory, id) {
                Ok(socket) => return Ok(Some((socket, ControlPath::SharedMemory))),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Err(cause @ (Errno::MFILE | Errno::NFILE)) => {
                    return Err(Error::system("making a socket", cause));
                }
                Err(cause) => {
                    format!("no socket of the peer in PUTLANE_DIR={}: {cause}", settings.directory.display())
                }
            },
        };
        let Some(address) = self.invitation.remote.filter(|_| settings.lanes.has(Lane::Ucx)) else {
            let reason =
                format!("no lane reaches the peer: {why_not_local}; and ucx is not enabled on both sides");
            return Err(Error::new(ErrorKind::Remote, reason));
        };
        log::info(format_args!("reaching {address} through ucx: {why_not_local}"));
        let path = ControlPath::Ucx(self.device);
        let socket = tcp_socket(address, settings.link_timeout)
            .map_err(|cause| Error::system("making a socket", cause))?;
        match rustix::net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(Some((socket, path))),
            // With IPv6 it may also mean that we have no such address ourselves.
            Err(Errno::ADDRNOTAVAIL) if address.is_ipv4() => Err(no_free_port(self.describe(path))),
            Err(cause) => Err(Error::new(ErrorKind::Remote, cause).during(self.describe(path))),
        }
    }

    fn finish(&self, socket: FrameSocket, path: ControlPath, answer: Frame) -> Result<SendConnection> {
        let (peer, staging_bytes) = match Notice::decode(&answer.bytes)? {
            Notice::Welcome(peer, staging_bytes) if is_staging_size(staging_bytes) => (peer, staging_bytes),
            Notice::Failure(reason) => {
                return Err(Error::new(ErrorKind::Remote, reason).during(self.describe(path)));
            }
            _ => return Err(putlane_core::Error::Protocol("it did not answer with a welcome").into()),
        };
        let segment = match (path, answer.descriptor) {
            (ControlPath::Ucx(_), _) => Segment::create(staging_bytes)?,
            (ControlPath::SharedMemory, Some(file)) => Segment::open(file, staging_bytes)?,
            (ControlPath::SharedMemory, None) => {
                return Err(Error::system("receiving shared memory", Errno::MFILE));
            }
        };
        let mut link = Link::new(self.runtime.clone(), socket, segment, Side::Sender);
        link.say_hello(path, peer).map_err(|error| link.fail(error))?;
        SendConnection::new(link)
    }

    fn describe(&self, path: ControlPath) -> String {
        match (path, self.invitation.remote) {
            (ControlPath::Ucx(_), Some(address)) => {
                format!("connecting to the peer at {address} on lane ucx")
            }
            _ => "connecting to the peer on lane shm".into(),
        }
    }
}

//! The sending side of making a connection.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use putlane_core::control::{CONTROL, ControlMessage, Invitation};
use putlane_platform::host::{Segment, Side};
use putlane_platform::os::directory;
use putlane_platform::os::limits::no_free_port;
use putlane_platform::os::socket::FrameSocket;
use putlane_platform::os::stream::tcp_socket;
use putlane_platform::settings::is_staging_size;
use putlane_platform::{Error, ErrorKind, Result, log};
use rustix::io::Errno;

use crate::connection::{Link, SendConnection};
use crate::lane::LOCAL;
use crate::memory::FabricId;
use crate::runtime::Runtime;

/// One attempt to reach a listener.
pub struct Connector {
    runtime: Arc<Runtime>,
    device: usize,
    invitation: Invitation,
    knocked: Option<(FrameSocket, FabricId)>,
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
        let Some((mut socket, fabric)) = self.knocked.take() else { return Ok(None) };
        let answer = match socket.flush() {
            Ok(()) => socket.receive(),
            Err(error) => Err(error),
        };
        match answer.map_err(|error| error.during(self.describe(fabric)))? {
            Some(frame) => {
                let (answer, descriptor) = (frame.bytes.to_vec(), frame.descriptor);
                self.finish(socket, fabric, &answer, descriptor).map(Some)
            }
            None => {
                self.knocked = Some((socket, fabric));
                Ok(None)
            }
        }
    }

    fn knock(&self) -> Result<Option<(FrameSocket, FabricId)>> {
        let Some((socket, fabric)) = self.dial()? else { return Ok(None) };
        let mut socket = FrameSocket::new(socket, &CONTROL);
        let sent = socket.send(ControlMessage::Knock(self.invitation.secret).encode(&mut [0; 64])?, None);
        sent.map_err(|error| error.during(self.describe(fabric)))?;
        Ok(Some((socket, fabric)))
    }

    fn dial(&self) -> Result<Option<(OwnedFd, FabricId)>> {
        let settings = &self.runtime.settings;
        let why_not_local = match self.invitation.local {
            None => "the peer does not listen in a shared directory".into(),
            Some(_) if !settings.lanes.has_local() => "PUTLANE_LANES has no lane for one machine".into(),
            Some(id) => match directory::connect(&settings.directory, id) {
                Ok(socket) => return Ok(Some((socket, LOCAL))),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Err(cause @ (Errno::MFILE | Errno::NFILE)) => {
                    return Err(Error::system("making a socket", cause));
                }
                Err(cause) => {
                    format!("no socket of the peer in PUTLANE_DIR={}: {cause}", settings.directory.display())
                }
            },
        };
        let Some((address, lane)) = self.invitation.remote.zip(settings.lanes.network()) else {
            let reason = format!(
                "no lane reaches the peer: {why_not_local}; and no network lane is enabled on both sides"
            );
            return Err(Error::new(ErrorKind::Remote, reason));
        };
        log::info(format_args!("reaching {address} through {}: {why_not_local}", lane.name()));
        let fabric = (lane, self.device);
        let socket = tcp_socket(address, settings.link_timeout)
            .map_err(|cause| Error::system("making a socket", cause))?;
        match rustix::net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(Some((socket, fabric))),
            // With IPv6 it may also mean that we have no such address ourselves.
            Err(Errno::ADDRNOTAVAIL) if address.is_ipv4() => Err(no_free_port(self.describe(fabric))),
            Err(cause) => Err(Error::new(ErrorKind::Remote, cause).during(self.describe(fabric))),
        }
    }

    fn finish(
        &self,
        socket: FrameSocket,
        fabric: FabricId,
        answer: &[u8],
        descriptor: Option<OwnedFd>,
    ) -> Result<SendConnection> {
        let (peer, staging_bytes) = match ControlMessage::decode(answer)? {
            ControlMessage::Welcome(peer, staging_bytes) if is_staging_size(staging_bytes) => {
                (peer, staging_bytes)
            }
            ControlMessage::Failure(reason) => {
                return Err(Error::new(ErrorKind::Remote, reason).during(self.describe(fabric)));
            }
            _ => return Err(putlane_core::Error::Protocol("it did not answer with a welcome").into()),
        };
        let segment = match descriptor {
            _ if fabric != LOCAL => Segment::create(staging_bytes)?,
            Some(file) => Segment::open(file, staging_bytes)?,
            None => return Err(Error::system("receiving shared memory", Errno::MFILE)),
        };
        let mut link = Link::open(&self.runtime, socket, fabric, segment, Side::Sender)?;
        link.say_hello(peer).map_err(|error| link.fail(error))?;
        SendConnection::new(link)
    }

    fn describe(&self, fabric: FabricId) -> String {
        let address =
            self.invitation.remote.filter(|_| fabric != LOCAL).map(|address| format!(" at {address}"));
        format!("connecting to the peer{} on lane {}", address.unwrap_or_default(), fabric.0.name())
    }
}

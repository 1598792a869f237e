//! The sending side of making a connection.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use putlane_core::Error as CoreError;
use putlane_core::base::lanes::{LaneId, Reach};
use putlane_core::link::control::{ControlMessage, ListenHandle};
use putlane_core::link::redial::{CallFailure, Redial, Retries};
use putlane_core::link::silence::{SilenceWatch, Waiting};
use putlane_core::memory::region::MemoryKind;
use putlane_core::put::ring::rdma::Rails;
use putlane_platform::os::limits::{is_shortage, no_free_port};
use putlane_platform::os::socket::{EnvelopeSocket, broken};
use putlane_platform::os::{clock, directory, tcp};
use putlane_platform::settings::is_staging_size;
use putlane_platform::{Error, ErrorKind, Result, log};
use rustix::io::Errno;

use super::handshake::Handshake;
use crate::connection::SendConnection;
use crate::connection::runtime::{ONLY_TCP_ENCRYPTS, Runtime};
use crate::link::call::Call;
use crate::memory::FabricId;

/// NCCL's default for `NCCL_SOCKET_RETRY_CNT`.
const SOCKET_RETRIES: u64 = 34;

/// The way by which a listener is called.
#[derive(Clone, Copy)]
enum Approach {
    Local,
    /// With the index of the address in the listen handle.
    Remote(usize, SocketAddr, Reach),
}

/// One attempt to reach a listener.
pub struct Connector {
    runtime: Arc<Runtime>,
    rails: Rails,
    traffic_class: Option<u8>,
    listen_handle: ListenHandle,
    requested: Option<(Call, Approach)>,
    retries: Retries,
    /// `None` until the listener is known to be on another machine.
    redial: Option<Redial>,
    /// Follows the current call once it has gone through.
    watch: SilenceWatch,
    /// Why the latest call to each of its addresses has failed.
    failures: [Option<Error>; ListenHandle::MAX_ADDRESSES],
    expected: MemoryKind,
}

impl Connector {
    /// An attempt that has done nothing yet.
    pub fn new(runtime: &Arc<Runtime>, device: usize, listen_handle: ListenHandle) -> Result<Self> {
        runtime.device(device)?;
        let settings = &runtime.settings;
        // No outage that is shorter than the user's limit may end it, unless the user has counted the calls too.
        let default_count = if settings.link_timeout.is_some() { u64::MAX } else { SOCKET_RETRIES };
        Ok(Self {
            runtime: runtime.clone(),
            rails: Rails::single(device),
            traffic_class: None,
            listen_handle,
            requested: None,
            retries: Retries {
                count: settings.retry_count.unwrap_or(default_count).try_into().unwrap_or(u32::MAX),
                pause: Duration::from_millis(settings.retry_pause),
                limit: settings.link_timeout,
                outlasts_refusals: runtime.resources.profile.stands_in_for_socket,
            },
            redial: None,
            watch: SilenceWatch::default(),
            failures: Default::default(),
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

    /// Calls each address only once.
    #[must_use]
    pub fn without_retries(self) -> Self {
        Self { retries: Retries::default(), ..self }
    }

    /// The connection, once it is made. After that, or after an error, the attempt is over.
    pub fn poll(&mut self) -> Result<Option<SendConnection>> {
        let Some((mut call, approach)) =
            self.requested.take().map_or_else(|| self.dial(), |call| Ok(Some(call)))?
        else {
            return Ok(None);
        };
        // The request is written once the call has gone through.
        if let Approach::Remote(..) = approach
            && call.socket.unwritten() > 0
        {
            let is_overdue = self.redial.as_ref().is_some_and(|redial| redial.is_overdue(clock::now()));
            match tcp::has_connected(call.socket.as_fd()) {
                Ok(true) => {
                    tcp::lift_limit(call.socket.as_fd());
                    self.watch = SilenceWatch::default();
                }
                Ok(false) if is_overdue => return self.fail_call(approach, Errno::TIMEDOUT).map(|()| None),
                Ok(false) => {
                    self.requested = Some((call, approach));
                    return Ok(None);
                }
                Err(cause) => return self.fail_call(approach, cause).map(|()| None),
            }
        }
        match call.advance().and_then(|is_ready| if is_ready { call.socket.receive() } else { Ok(None) }) {
            Ok(Some(frame)) => {
                let (answer, descriptor) = (frame.bytes.to_vec(), frame.descriptor);
                return self.finish(call.socket, approach, &answer, descriptor).map(Some);
            }
            Ok(None) => {
                if let Approach::Remote(..) = approach {
                    let (patience, signs) =
                        (self.runtime.tcp.acceptors.patience, || tcp::signs(call.socket.as_fd()));
                    let checked = self.watch.check(clock::now(), patience, Waiting::ToSend, signs);
                    checked.map_err(|cause| Error::from(cause).during(approach.describe()))?;
                }
                self.requested = Some((call, approach));
            }
            Err(error) if error.kind == ErrorKind::Remote => {
                self.call_again(approach, CallFailure::Dropped, error)?
            }
            Err(error) => return Err(error.during(approach.describe())),
        }
        Ok(None)
    }

    /// Starts a call, with its connect request queued. `None` means "not yet".
    fn dial(&mut self) -> Result<Option<(Call, Approach)>> {
        let dialled = if self.redial.is_some() { self.dial_remote() } else { self.dial_first() };
        let Some((socket, approach)) = dialled? else { return Ok(None) };
        Ok(Some((Call::new(socket, self.listen_handle.secret, approach.reach(), self.encrypts())?, approach)))
    }

    fn dial_first(&mut self) -> Result<Option<(OwnedFd, Approach)>> {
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
        let Some(address) = self.listen_handle.remote[0].filter(|_| settings.lanes.network().is_some())
        else {
            let reason = format!(
                "no lane reaches the peer: {why_not_local}; and no network lane is enabled on both sides, or the \
                 peer's NCCL_SOCKET_IFNAME selects no interface"
            );
            return Err(Error::new(ErrorKind::Remote, reason));
        };
        let lane = Approach::Remote(0, address, self.reach()?).lane();
        log::info(format_args!("reaching {address} through {}: {why_not_local}", lane.name()));
        self.redial =
            Some(Redial::new(self.retries, self.listen_handle.remote.iter().flatten().count(), clock::now()));
        self.dial_remote()
    }

    fn dial_remote(&mut self) -> Result<Option<(OwnedFd, Approach)>> {
        let index = self.redial.as_mut().and_then(|redial| redial.next_call(clock::now()));
        let Some((index, address)) = index.and_then(|index| Some((index, self.listen_handle.remote[index]?)))
        else {
            return Ok(None);
        };
        let ours = self.runtime.device(self.rails.first())?.address;
        let address = self.runtime.tcp.acceptors.network.locate(address.ip(), address.port(), ours);
        let approach = Approach::Remote(index, address, self.reach()?);
        match tcp::dial(address, self.runtime.tcp.acceptors.patience) {
            Ok(socket) => Ok(Some((socket, approach))),
            // With IPv6 it may also mean that we have no such address ourselves.
            Err(Errno::ADDRNOTAVAIL) if address.is_ipv4() => Err(no_free_port(approach.describe())),
            Err(cause) if is_shortage(&cause.into()) => Err(Error::system("making a socket", cause)),
            Err(cause) => self.fail_call(approach, cause).map(|()| None),
        }
    }

    fn reach(&self) -> Result<Reach> {
        let reach = self.runtime.reach(self.rails, self.traffic_class, self.encrypts())?;
        if self.encrypts() && !reach.tcp {
            return Err(Error::new(ErrorKind::Usage, ONLY_TCP_ENCRYPTS));
        }
        Ok(reach)
    }

    /// Whether either side wants encryption.
    fn encrypts(&self) -> bool {
        self.runtime.encrypts() || self.listen_handle.encrypts
    }

    /// Notes a call that did not go through. The causes that are worth another are those of NCCL's Socket transport.
    fn fail_call(&mut self, approach: Approach, cause: Errno) -> Result<()> {
        let failure = match cause {
            Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::AGAIN => CallFailure::NoAnswer,
            Errno::CONNREFUSED => CallFailure::Refused,
            Errno::CONNRESET | Errno::PIPE => CallFailure::Dropped,
            _ => CallFailure::Hopeless,
        };
        self.call_again(approach, failure, broken(cause))
    }

    /// It is an error, which names every address, if no other call follows.
    fn call_again(&mut self, approach: Approach, failure: CallFailure, error: Error) -> Result<()> {
        let (Approach::Remote(index, ..), Some(redial)) = (approach, &mut self.redial) else {
            return Err(error.during(approach.describe()));
        };
        let error = self.failures[index].insert(error.during(approach.describe()));
        if redial.fail(clock::now(), failure) {
            log::info(format_args!("{error}; calling again"));
            return Ok(());
        }
        let failures: Vec<_> = self.failures.iter().flatten().map(Error::to_string).collect();
        let advice =
            "if it lives, its NCCL_SOCKET_IFNAME chooses that address and its PUTLANE_PORT_RANGE the port";
        Err(Error::new(ErrorKind::Remote, format_args!("{}; {advice}", failures.join("; "))))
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
            Approach::Remote(.., ours) => FabricId::between(self.rails, ours, reach)
                .ok_or(CoreError::Protocol("it accepted without a lane in common"))?,
        };
        if !is_staging_size(staging_bytes) {
            return Err(CoreError::Protocol("a staging ring of an impossible size").into());
        }
        Handshake::say_hello(
            &self.runtime,
            socket,
            (fabric, self.expected),
            (peer, reach, staging_bytes),
            descriptor,
        )
    }
}

impl Approach {
    fn reach(self) -> Reach {
        if let Self::Remote(.., reach) = self { reach } else { Reach::default() }
    }

    /// The lane that a listener like us would choose.
    fn lane(self) -> LaneId {
        match self {
            Self::Local => LaneId::Shm,
            Self::Remote(.., reach) => reach.lane_with(reach).unwrap_or(LaneId::Tcp),
        }
    }

    fn describe(self) -> String {
        let at =
            if let Self::Remote(_, address, _) = self { format!(" at {address}") } else { String::new() };
        format!("connecting to the peer{at} on lane {}", self.lane().name())
    }
}

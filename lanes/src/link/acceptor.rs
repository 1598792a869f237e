//! Listening sockets, which sort their callers by the secret that each shows.
//!
//! All of a runtime's listeners on one address share a socket, so a process needs one port however many peers it has.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use putlane_core::base::lanes::Reach;
use putlane_core::link::admission::{self, Heard, PendingCallers};
use putlane_core::link::control::{CONTROL, ControlMessage, LONGEST_GREETING, Label, Secret};
use putlane_core::link::silence::Patience;
use putlane_platform::devices::Network;
use putlane_platform::os::close_on_fork::CloseOnFork;
use putlane_platform::os::limits::no_free_port;
use putlane_platform::os::noise::{self, Greeting, Handshake};
use putlane_platform::os::socket::EnvelopeSocket;
use putlane_platform::os::stream::FLAGS;
use putlane_platform::os::{standard_streams, tcp};
use putlane_platform::settings::Settings;
use putlane_platform::storage::GrowingFifo;
use putlane_platform::{Error, ErrorKind, Result, lock};
use rustix::io::Errno;
use rustix::net;

use crate::runtime::janitor::Tended;

/// Callers taken from one socket at a time. They are few, so that a flood cannot hold the program's thread, or push a
/// peer out between its call and its connect request.
const CALLERS_AT_ONCE: usize = 8;

pub struct Incoming {
    pub socket: EnvelopeSocket,
    /// What its connect request has said.
    pub reach: Reach,
    /// The first message of its handshake, if it wants encryption. It has then shown only the label of a secret.
    greeting: Option<Greeting>,
}

impl Incoming {
    /// Ends any handshake. `None` if the caller does not hold the secret after all, or has gone.
    fn admitted(mut self, secret: Secret) -> Option<Self> {
        if let Some(greeting) = self.greeting {
            let (sealed, answer) = Handshake::answer(secret, &greeting).ok()?;
            let answer = ControlMessage::Greeting(noise::label(secret), &answer);
            self.socket.send(answer.encode(&mut [0; LONGEST_GREETING]).ok()?, None).ok()?;
            (self.socket.unwritten() == 0).then(|| self.socket.seal(sealed))?;
        }
        Some(self)
    }
}

impl admission::Caller for Incoming {
    fn hear(&mut self) -> Heard {
        let received = self.socket.receive_up_to(LONGEST_GREETING);
        match received.map(|frame| frame.map(|frame| ControlMessage::decode(frame.bytes))) {
            Ok(None) => Heard::Nothing,
            Ok(Some(Ok(ControlMessage::ConnectRequest(secret, reach)))) => {
                self.reach = reach;
                Heard::Request(noise::label(secret))
            }
            Ok(Some(Ok(ControlMessage::Greeting(label, greeting)))) => {
                (self.reach, self.greeting) =
                    (Reach { tcp: true, ..Reach::default() }, greeting.try_into().ok());
                self.greeting.map_or(Heard::Junk, |_| Heard::Request(label))
            }
            _ => Heard::Junk,
        }
    }
}

/// The holders of one secret.
struct ExpectedPeers {
    secret: Secret,
    expected: usize,
    /// They have proved that, and are never turned away.
    admitted: VecDeque<Incoming>,
}

/// One listening socket.
pub struct Acceptor {
    socket: Box<dyn AsFd + Send + Sync>,
    pending: PendingCallers<Incoming, GrowingFifo<Incoming>>,
    peers_by_secret: HashMap<Label, ExpectedPeers>,
    /// The peers of all secrets.
    expected: usize,
}

impl Acceptor {
    pub fn new(socket: impl AsFd + Send + Sync + 'static) -> Self {
        Self {
            socket: Box::new(socket),
            pending: PendingCallers::default(),
            peers_by_secret: HashMap::new(),
            expected: 0,
        }
    }

    /// Admits the holders of a secret, and makes room for so many of them to call at the same time.
    pub fn expect(&mut self, secret: Secret, peers: usize) {
        let holders = self.peers_by_secret.entry(noise::label(secret));
        let holders = holders.or_insert(ExpectedPeers { secret, expected: 0, admitted: VecDeque::new() });
        self.expected += peers.saturating_sub(holders.expected);
        holders.expected = holders.expected.max(peers);
        self.pending.expect(self.expected);
        // A caller that finds the kernel's queue full loses a second, so it is as long as the kernel allows.
        let _ = net::listen(&self.socket, i32::MAX);
    }

    /// The next caller that holds the secret with this label.
    pub fn next(&mut self, label: Label) -> Result<Option<Incoming>> {
        if self.peers_by_secret.get(&label).is_some_and(|holders| holders.admitted.is_empty()) {
            self.answer()?;
        }
        Ok(self.peers_by_secret.get_mut(&label).and_then(|holders| holders.admitted.pop_front()))
    }

    fn turn_away(&mut self, label: Label) {
        self.expected -= self.peers_by_secret.remove(&label).map_or(0, |holders| holders.expected);
        self.pending.expect(self.expected);
    }

    fn answer(&mut self) -> Result<()> {
        let admit = &mut |label: Label, caller: Incoming| {
            if let Some(holders) = self.peers_by_secret.get_mut(&label) {
                holders.admitted.extend(caller.admitted(holders.secret));
            }
        };
        for _ in 0..CALLERS_AT_ONCE {
            let accepted = match net::accept_with(&self.socket, FLAGS) {
                Err(Errno::AGAIN) => break,
                Err(Errno::INTR | Errno::CONNABORTED) => continue,
                accepted => accepted.map_err(Into::into).and_then(standard_streams::avoid),
            };
            let socket = accepted.map_err(|cause| Error::system("accepting a connection", cause))?;
            let socket = EnvelopeSocket::new(socket, &CONTROL);
            self.pending.enter(Incoming { socket, reach: Reach::default(), greeting: None }, admit)?;
        }
        Ok(self.pending.listen(admit)?)
    }
}

/// A runtime's acceptors to other machines. Each is open while it has an [`AcceptRegistration`].
pub struct Acceptors {
    pub network: Network,
    pub settings: Settings,
    pub patience: Patience,
    open: Mutex<HashMap<IpAddr, (Acceptor, SocketAddr)>>,
}

impl Acceptors {
    /// `watches_idle` says that silence counts although no request is open.
    pub fn new(network: Network, settings: Settings, watches_idle: bool) -> Self {
        let (limit, is_set) =
            (settings.link_timeout.unwrap_or_else(tcp::kernel_limit), settings.link_timeout.is_some());
        Self { network, settings, patience: Patience { limit, is_set, watches_idle }, open: Mutex::default() }
    }

    /// Admits the holders of a secret at one of our addresses.
    pub fn register(self: &Arc<Self>, ip: IpAddr, secret: Secret) -> Result<AcceptRegistration> {
        let mut open = lock(&self.open);
        let (acceptor, address) = match open.entry(ip) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.open_alone(ip)?),
        };
        acceptor.expect(secret, 1);
        Ok(AcceptRegistration {
            acceptors: self.clone(),
            secret,
            label: noise::label(secret),
            address: *address,
        })
    }

    /// An acceptor that nobody else has, and that the janitor does not answer.
    pub fn open_alone(&self, ip: IpAddr) -> Result<(Acceptor, SocketAddr)> {
        let (action, ports) = (format!("listening on {ip}"), &self.settings.ports);
        match (tcp::listen(self.network.locate(ip, 0, Some(ip)), ports.clone(), self.patience), ports) {
            (Ok((socket, address)), _) => Ok((Acceptor::new(CloseOnFork::new(socket)), address)),
            (Err(Errno::ADDRINUSE), None) => Err(no_free_port(action)),
            (Err(Errno::ADDRINUSE), Some(ports)) => {
                let reason = format!(
                    "no port from {} to {} is free; widen PUTLANE_PORT_RANGE",
                    ports.start(),
                    ports.end()
                );
                Err(Error::new(ErrorKind::System, reason).during(action))
            }
            (Err(Errno::ACCESS), Some(_)) => {
                Err(Error::system(action + " in PUTLANE_PORT_RANGE", Errno::ACCESS))
            }
            (Err(cause), _) => Err(Error::system(action + ", which NCCL_SOCKET_IFNAME chooses", cause)),
        }
    }
}

impl Tended for Acceptors {
    /// A caller whose listener has closed must be turned away even if no other is being polled.
    fn tend(&self) -> Option<Duration> {
        for (acceptor, _) in lock(&self.open).values_mut() {
            // The next listener to be polled meets the same error, and reports it.
            let _ = acceptor.answer();
        }
        None
    }
}

/// One secret's place at a shared acceptor.
pub struct AcceptRegistration {
    acceptors: Arc<Acceptors>,
    secret: Secret,
    label: Label,
    pub address: SocketAddr,
}

impl AcceptRegistration {
    /// Makes room for so many holders of the secret to call at the same time.
    pub fn expect(&self, peers: usize) {
        if let Some((acceptor, _)) = lock(&self.acceptors.open).get_mut(&self.address.ip()) {
            acceptor.expect(self.secret, peers);
        }
    }

    /// The next caller that has shown the secret.
    pub fn next(&self) -> Result<Option<Incoming>> {
        lock(&self.acceptors.open)
            .get_mut(&self.address.ip())
            .map_or(Ok(None), |(acceptor, _)| acceptor.next(self.label))
    }
}

impl Drop for AcceptRegistration {
    fn drop(&mut self) {
        if let Entry::Occupied(mut entry) = lock(&self.acceptors.open).entry(self.address.ip()) {
            entry.get_mut().0.turn_away(self.label);
            if entry.get().0.peers_by_secret.is_empty() {
                entry.remove();
            }
        }
    }
}

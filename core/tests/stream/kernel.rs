//! Linux's TCP between two machines, as far as it decides what arrives and when a socket fails.
//!
//! It has windows, delayed acknowledgements, resending with back-off, probes of closed windows and of idle sockets, and
//! the rules for a socket whose process has closed it. Segments that come out of order are dropped.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use fastrand::Rng;
use putlane_core::base::time::{Duration, Instant};
use putlane_core::link::silence::Signs;

/// The most that passes a path which drops full-sized packets.
const SHORT_PACKET: usize = 1400;
const SEGMENT: usize = 48 << 10;
const FIRST_RESEND: Duration = Duration::from_millis(200);
const LONGEST_RESEND: Duration = Duration::from_secs(120);
const DELAYED_ACK: Duration = Duration::from_millis(40);
const ORPHAN_RETRIES: u8 = 8;

/// What one direction of the network lets through.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    Open,
    ShortOnly,
    Cut,
}

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// `net.ipv4.tcp_retries2`.
    pub retries: u8,
    pub send_buffer: usize,
    pub receive_buffer: usize,
    pub delay: Duration,
    pub loss_percent: u8,
}

/// Why a socket moves no more bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Broken {
    Closed,
    Reset,
    TimedOut,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    #[default]
    Bytes,
    Probe,
    Reset,
}

/// An end of stream takes one place in the sequence, behind the bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Packet {
    to: usize,
    kind: Kind,
    start: usize,
    end: usize,
    acknowledged: usize,
    window_end: usize,
}

#[derive(Default)]
struct Socket {
    /// Whether the kernel still knows it, and whether its process has closed it.
    is_known: bool,
    is_orphan: bool,
    broken: Option<Broken>,
    /// The time between keepalive probes. A socket that has them is not held to the limit on resending.
    keepalive: Option<Duration>,
    longest_segment: usize,
    written: Vec<u8>,
    acknowledged: usize,
    sent: usize,
    window_end: usize,
    received: usize,
    read: usize,
    advertised_end: usize,
    resend_at: Option<Instant>,
    acknowledge_at: Option<Instant>,
    keepalive_at: Option<Instant>,
    backoff: u32,
    resends: u8,
    probes: u8,
    segments: u32,
}

/// Sockets come in pairs. The even one of each is on the sender's machine.
pub struct Kernel {
    pub now: Instant,
    /// From the sender's machine, and to it.
    pub paths: [Path; 2],
    /// Counts everything that a process may be waiting for.
    pub activity: u64,
    /// When a socket first gave up by itself, if one has.
    pub gave_up_at: Option<Instant>,
    pub bytes_to_sender: usize,
    /// What the receiver has copied from its rings in host memory.
    pub bytes_copied_again: u64,
    tuning: Tuning,
    sockets: Vec<Socket>,
    in_flight: BinaryHeap<Reverse<(Instant, u64, Packet)>>,
    packets: u64,
    random: Rng,
}

impl Kernel {
    pub fn new(tuning: Tuning, seed: u64) -> Self {
        let (now, gave_up_at, sockets, in_flight) = Default::default();
        let (paths, random) = ([Path::Open; 2], Rng::with_seed(seed));
        Self {
            now,
            paths,
            activity: 0,
            gave_up_at,
            bytes_to_sender: 0,
            bytes_copied_again: 0,
            tuning,
            sockets,
            in_flight,
            packets: 0,
            random,
        }
    }

    /// Makes two sockets, neither of them open, and returns the sender's.
    pub fn pair(&mut self) -> usize {
        let window_end = self.tuning.receive_buffer;
        let socket = || Socket {
            window_end,
            advertised_end: window_end,
            longest_segment: SEGMENT,
            ..Socket::default()
        };
        self.sockets.extend([socket(), socket()]);
        self.sockets.len() - 2
    }

    pub fn open(&mut self, id: usize, keepalive: Option<Duration>) {
        let socket = &mut self.sockets[id];
        (socket.is_known, socket.segments, socket.keepalive) = (true, 1, keepalive);
        socket.keepalive_at = keepalive.map(|period| self.now + period);
    }

    /// Keeps a socket's writes apart, as `MSG_EOR` does, given that none is longer than this.
    pub fn limit_segments(&mut self, id: usize, len: usize) {
        self.sockets[id].longest_segment = len;
    }

    pub fn write(&mut self, id: usize, parts: [&[u8]; 2]) -> Result<usize, Broken> {
        let socket = &mut self.sockets[id];
        socket.broken.map_or(Ok(()), Err)?;
        let before = socket.written.len();
        for part in parts {
            let room = self.tuning.send_buffer - (socket.written.len() - socket.acknowledged);
            socket.written.extend_from_slice(&part[..part.len().min(room)]);
        }
        let taken = socket.written.len() - before;
        self.activity += taken as u64;
        self.bytes_to_sender += taken * (id % 2);
        self.transmit(id);
        Ok(taken)
    }

    /// What has come stays readable after a reset.
    pub fn read(&mut self, id: usize, parts: [&mut [u8]; 2]) -> Result<usize, Broken> {
        let Socket { read: before, received, broken, .. } = self.sockets[id];
        let (stream, mut read) = (&self.sockets[id ^ 1].written, before);
        if before == received.min(stream.len()) {
            return if received > stream.len() { Err(Broken::Closed) } else { broken.map_or(Ok(0), Err) };
        }
        for part in parts {
            let len = part.len().min(received.min(stream.len()) - read);
            part[..len].copy_from_slice(&stream[read..][..len]);
            read += len;
        }
        (self.sockets[id].read, self.activity) = (read, self.activity + 1);
        let buffer = self.tuning.receive_buffer;
        if read + buffer - self.sockets[id].advertised_end >= buffer / 2 {
            self.send(id, Kind::Bytes, 0..0);
        }
        Ok(read - before)
    }

    pub fn acknowledge(&mut self, id: usize) {
        if self.sockets[id].acknowledge_at.is_some() {
            self.send(id, Kind::Bytes, 0..0);
        }
    }

    /// A socket with input unread is reset. Any other goes on sending.
    pub fn close(&mut self, id: usize) {
        if self.has_unread(id) {
            self.reset(id);
        }
        self.sockets[id].is_orphan = true;
        self.transmit(id);
    }

    pub fn reset(&mut self, id: usize) {
        self.send(id, Kind::Reset, 0..0);
        self.forget(id, Broken::Reset);
    }

    /// Ends a socket without a word to its peer.
    pub fn forget(&mut self, id: usize, cause: Broken) {
        let socket = &mut self.sockets[id];
        if std::mem::take(&mut socket.is_known) {
            (socket.broken, socket.resend_at, socket.acknowledge_at, socket.keepalive_at) =
                (Some(cause), None, None, None);
            self.activity += 1;
        }
    }

    pub fn socket_count(&self) -> usize {
        self.sockets.len()
    }

    pub fn has_ended(&self, id: usize) -> bool {
        self.sockets[id].broken.is_some() || self.sockets[id].received > self.sockets[id ^ 1].written.len()
    }

    /// Whether it has ended, with nothing left to read.
    pub fn is_at_end(&self, id: usize) -> bool {
        self.has_ended(id) && !self.has_unread(id)
    }

    fn has_unread(&self, id: usize) -> bool {
        self.sockets[id].read < self.sockets[id].received.min(self.sockets[id ^ 1].written.len())
    }

    pub fn unacknowledged(&self, id: usize) -> u64 {
        self.sockets[id].written.len().saturating_sub(self.sockets[id].acknowledged) as u64
    }

    /// Whether every socket has had all its bytes acknowledged, or is gone.
    pub fn is_settled(&self) -> bool {
        (0..self.sockets.len()).all(|id| !self.sockets[id].is_known || self.unacknowledged(id) == 0)
    }

    pub fn signs(&self, id: usize) -> Signs {
        let Socket { segments, acknowledged, sent, probes, resends, is_known, .. } = self.sockets[id];
        let has_bytes_in_flight = is_known && acknowledged < sent;
        Signs {
            segments,
            acknowledged: acknowledged as u64,
            has_bytes_in_flight,
            is_idle: self.unacknowledged(id) == 0,
            probes,
            resends,
        }
    }

    /// Lets time pass until a process may have something to do, and at most until `limit`.
    pub fn advance(&mut self, limit: Instant) {
        let activity = self.activity;
        loop {
            let arrival = self.in_flight.peek().map(|Reverse((at, ..))| *at);
            let timers =
                self.sockets.iter().flat_map(|it| [it.resend_at, it.acknowledge_at, it.keepalive_at]);
            self.now = timers.chain([arrival]).flatten().fold(limit, Instant::min).max(self.now);
            while let Some(&Reverse((_, _, packet))) =
                self.in_flight.peek().filter(|next| next.0.0 <= self.now)
            {
                self.in_flight.pop();
                self.arrive(packet);
            }
            (0..self.sockets.len()).for_each(|id| self.run_timers(id));
            if self.now >= limit || self.activity != activity {
                return;
            }
        }
    }

    fn send(&mut self, id: usize, kind: Kind, range: std::ops::Range<usize>) {
        let socket = &mut self.sockets[id];
        if !socket.is_known {
            return;
        }
        let window_end = socket.read + self.tuning.receive_buffer;
        if kind == Kind::Bytes {
            (socket.acknowledge_at, socket.advertised_end) = (None, window_end);
        }
        let acknowledged = socket.received;
        self.launch(Packet {
            to: id ^ 1,
            kind,
            start: range.start,
            end: range.end,
            acknowledged,
            window_end,
        });
    }

    fn launch(&mut self, packet: Packet) {
        let passes = match self.paths[1 - packet.to % 2] {
            Path::Open => true,
            Path::ShortOnly => packet.end - packet.start <= SHORT_PACKET,
            Path::Cut => false,
        };
        if passes && self.random.u8(..100) >= self.tuning.loss_percent {
            // Connections take different routes, so one may overtake another.
            let delay = self.tuning.delay + self.tuning.delay * (packet.to / 2 * 7 % 5) as u32 / 2;
            self.packets += 1;
            self.in_flight.push(Reverse((self.now + delay, self.packets, packet)));
        }
    }

    fn transmit(&mut self, id: usize) {
        loop {
            let socket = &mut self.sockets[id];
            let (start, len) = (socket.sent, socket.written.len());
            let end = len.min(socket.window_end).min(start + socket.longest_segment);
            let end = end + usize::from(socket.is_orphan && end == len);
            let is_recovering = socket.resends > 0 && start > socket.acknowledged;
            if !socket.is_known {
                return;
            }
            if end <= start || is_recovering {
                let is_waiting = socket.acknowledged < len.max(start);
                socket.resend_at = socket.resend_at.or(Some(self.now + socket.wait())).filter(|_| is_waiting);
                return;
            }
            if start == socket.acknowledged && socket.resends == 0 {
                (socket.resend_at, socket.backoff) = (None, 0);
            }
            socket.sent = end;
            self.send(id, Kind::Bytes, start..end);
        }
    }

    fn arrive(&mut self, Packet { to: id, kind, start, end, acknowledged, window_end }: Packet) {
        let stream_len = self.sockets[id ^ 1].written.len();
        let socket = &mut self.sockets[id];
        socket.segments += u32::from(socket.is_known);
        match kind {
            Kind::Reset => return self.forget(id, Broken::Reset),
            _ if !socket.is_known => {
                return self.launch(Packet { to: id ^ 1, kind: Kind::Reset, ..Packet::default() });
            }
            Kind::Probe => return self.send(id, Kind::Bytes, 0..0),
            Kind::Bytes if socket.is_orphan && end.min(stream_len) > socket.received => {
                return self.reset(id);
            }
            Kind::Bytes => {}
        }
        (socket.probes, socket.keepalive_at) = (0, socket.keepalive.map(|period| self.now + period));
        socket.window_end = socket.window_end.max(window_end);
        if acknowledged > socket.acknowledged {
            (socket.acknowledged, socket.sent) = (acknowledged, socket.sent.max(acknowledged));
            (socket.resends, socket.backoff, socket.resend_at) = (0, 0, None);
            self.activity += 1;
        }
        let is_next = (start..end).contains(&socket.received);
        if is_next {
            (socket.received, self.activity) = (end, self.activity + 1);
            socket.acknowledge_at.get_or_insert(self.now + DELAYED_ACK);
        }
        if start < end && (!is_next || end - start > 2 * SHORT_PACKET || end > stream_len) {
            self.send(id, Kind::Bytes, 0..0);
        }
        self.transmit(id);
        if self.sockets[id].acknowledged > self.sockets[id].written.len() {
            self.forget(id, Broken::Closed);
        }
    }

    fn run_timers(&mut self, id: usize) {
        let (now, socket) = (self.now, &mut self.sockets[id]);
        if socket.keepalive_at.is_some_and(|at| at <= now) {
            socket.keepalive_at = socket.keepalive.map(|period| now + period);
            // A socket that has something to send makes no keepalive probe.
            if socket.resend_at.is_none() {
                socket.probes = socket.probes.wrapping_add(1);
                self.send(id, Kind::Probe, 0..0);
            }
        }
        if self.sockets[id].acknowledge_at.is_some_and(|at| at <= now) {
            self.acknowledge(id);
        }
        let socket = &mut self.sockets[id];
        if socket.resend_at.take_if(|at| *at <= now).is_none() {
            return;
        }
        let is_window_closed = socket.sent == socket.acknowledged;
        let retries =
            if socket.is_orphan { self.tuning.retries.min(ORPHAN_RETRIES) } else { self.tuning.retries };
        let gives_up = match is_window_closed {
            true => socket.probes >= retries || (socket.is_orphan && socket.wait() == LONGEST_RESEND),
            false => socket.keepalive.is_none() && socket.resends >= retries,
        };
        if gives_up {
            self.gave_up_at.get_or_insert(now);
            return self.forget(id, Broken::TimedOut);
        }
        socket.backoff += 1;
        if is_window_closed {
            socket.probes += 1;
            self.send(id, Kind::Probe, 0..0);
        } else {
            (socket.resends, socket.sent) = (socket.resends.saturating_add(1), socket.acknowledged);
        }
        self.transmit(id);
    }
}

impl Socket {
    fn wait(&self) -> Duration {
        (FIRST_RESEND * (1 << self.backoff.min(16))).min(LONGEST_RESEND)
    }
}

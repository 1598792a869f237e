//! Tells a machine that no longer answers, or a path that no longer carries, from a peer that only does not read.
//!
//! The kernel's own limits cannot. `TCP_USER_TIMEOUT` also ends a connection whose window has stayed closed that long,
//! which is what a stopped peer's does. The default one ends an idle connection in an outage, as soon as it sends a
//! probe or a frame of ours. So a socket has those lifted, and these rules stand in for them.

use crate::Error;
use crate::base::time::{Duration, Instant};

/// The kernel's first wait before it sends a segment again.
const FIRST_RESEND: Duration = Duration::from_millis(200);

/// How long a plain socket sends a segment again before it gives up, from `net.ipv4.tcp_retries2` and the longest wait
/// between two tries.
pub fn plain_socket_limit(retries: u8, longest_wait: Duration) -> Duration {
    (0..=retries).map(|tries| (FIRST_RESEND * (1 << tries.min(16))).min(longest_wait)).sum()
}

/// What an end needs from the other machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiting {
    Nothing,
    /// A receive is open.
    ToReceive,
    /// A send is open, or the bytes of one that is done have not been acknowledged.
    ToSend,
}

/// How long an end bears with silence, and when silence counts.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    pub limit: Duration,
    /// Whether the user has set the limit, so that no shorter outage may lose a peer. Otherwise it is that of a plain
    /// socket, and we must fail no later than one.
    pub is_set: bool,
    /// Whether silence counts although no request is open.
    pub watches_idle: bool,
}

impl Patience {
    /// The time between two keepalive probes, in whole seconds.
    pub fn probe_period(self) -> Duration {
        Duration::from_secs((self.limit.as_secs() / 16).clamp(1, 10))
    }

    /// A plain socket that only waits for bytes never fails, so by default an open receive does not either.
    pub fn counts(self, waiting: Waiting) -> bool {
        self.watches_idle || waiting == Waiting::ToSend || (waiting == Waiting::ToReceive && self.is_set)
    }

    fn look_period(self) -> Duration {
        (self.limit / 32).clamp(Duration::from_millis(100), Duration::from_secs(1))
    }
}

/// What the kernel knows about one socket.
#[derive(Clone, Copy, Debug, Default)]
pub struct Signs {
    /// A count of all that has come from the other machine, its probes too.
    pub segments: u32,
    /// A count of the bytes that it has acknowledged.
    pub acknowledged: u64,
    /// Whether bytes for which it has room are on their way.
    pub has_bytes_in_flight: bool,
    /// Whether it has acknowledged all that was written.
    pub is_idle: bool,
    /// Our probes that it has not answered, of a closed window or of an idle socket.
    pub probes: u8,
    /// How often the oldest bytes have been sent again.
    pub resends: u8,
}

/// Spaces out the looks at an end's sockets, each of which is a system call.
#[derive(Default)]
pub struct Looks {
    next: Instant,
}

impl Looks {
    #[inline]
    pub fn is_due(&mut self, now: Instant, patience: Patience) -> bool {
        let is_due = now >= self.next;
        if is_due {
            self.next = now + patience.look_period();
        }
        is_due
    }
}

/// Holds an end that has only one socket to the limit.
#[derive(Default)]
pub struct SilenceWatch {
    looks: Looks,
    silence: Silence,
}

impl SilenceWatch {
    /// It is an error if the peer is lost. Most calls do not ask for the signs.
    #[inline]
    pub fn check(
        &mut self,
        now: Instant,
        patience: Patience,
        waiting: Waiting,
        signs: impl FnOnce() -> Signs,
    ) -> Result<(), Error> {
        if !self.looks.is_due(now, patience) {
            return Ok(());
        }
        self.silence.look(now, patience, patience.counts(waiting).then(signs))
    }
}

/// Follows one socket that sends keepalive probes.
#[derive(Clone, Copy, Default)]
pub struct Silence(Option<Spell>);

/// A time in which nothing of ours is known to have arrived.
#[derive(Clone, Copy)]
struct Spell {
    since: Instant,
    signs: Signs,
    looked_at: Instant,
    heard_at: Instant,
    /// When something of ours was first seen to be unanswered. An outage began no later.
    unanswered_since: Option<Instant>,
    /// When the kernel was seen to have tried again, a whole limit after that.
    tried_late_at: Option<Instant>,
}

impl Silence {
    /// Takes one look. The signs are `None` while silence does not count. It is an error if the peer is lost.
    pub fn look(&mut self, now: Instant, patience: Patience, signs: Option<Signs>) -> Result<(), Error> {
        // A process that was stopped does not know what happened meanwhile.
        let last = self.0.take().filter(|spell| now - spell.looked_at <= 4 * patience.probe_period());
        let Some(signs) = signs else { return Ok(()) };
        let spell = self.0.insert(last.filter(|spell| !spell.is_ended_by(signs)).unwrap_or(Spell {
            since: now,
            signs,
            looked_at: now,
            heard_at: now,
            unanswered_since: None,
            tried_late_at: None,
        }));
        spell.note(now, patience, signs);
        if !spell.has_lasted(now, patience) {
            return Ok(());
        }
        let is_heard = now - spell.heard_at < (now - spell.since) / 2;
        Err(if is_heard { Error::Undelivered(now - spell.since) } else { Error::Silent(now - spell.since) })
    }
}

impl Spell {
    /// The other machine's own probes do not end it, since they show nothing about the way there.
    fn is_ended_by(&self, signs: Signs) -> bool {
        let is_stuck = signs.probes > 0 || (signs.has_bytes_in_flight && self.signs.has_bytes_in_flight);
        signs.acknowledged != self.signs.acknowledged || (signs.segments != self.signs.segments && !is_stuck)
    }

    fn note(&mut self, now: Instant, patience: Patience, signs: Signs) {
        if signs.segments != self.signs.segments {
            self.heard_at = now;
        }
        let has_tried = (signs.probes, signs.resends) != (self.signs.probes, self.signs.resends);
        // Keepalive probes are evenly spaced, so their number tells the time better than the looks do.
        let keepalives = if signs.is_idle { u32::from(signs.probes.saturating_sub(1)) } else { 0 };
        let is_late = (patience.probe_period() * keepalives >= patience.limit
            && now - self.since >= patience.limit)
            || self.unanswered_since.is_some_and(|since| self.looked_at - since >= patience.limit);
        if has_tried && is_late {
            self.tried_late_at.get_or_insert(now);
        }
        if signs.has_bytes_in_flight || signs.probes > 0 {
            self.unanswered_since.get_or_insert(now);
        }
        (self.signs, self.looked_at) = (signs, now);
    }

    fn has_lasted(&self, now: Instant, patience: Patience) -> bool {
        if patience.is_set {
            // The kernel's tries grow rare, so only a late one shows that the outage has lasted the limit.
            let time_to_answer = (patience.limit / 4).min(Duration::from_secs(2));
            return self.tried_late_at.is_some_and(|tried_at| now - tried_at >= time_to_answer);
        }
        // A spell is seen to begin and to end only at a look, and on an idle socket it begins only with a probe.
        let delay = 2 * patience.look_period() + patience.probe_period();
        self.unanswered_since.is_some() && now - self.since + delay >= patience.limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_defaults_give_its_documented_limit() {
        assert_eq!(plain_socket_limit(15, Duration::from_secs(120)), Duration::from_millis(924_600));
        assert_eq!(plain_socket_limit(u8::MAX, Duration::from_secs(1)), Duration::from_millis(254_400));
    }
}

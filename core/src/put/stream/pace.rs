//! Decides how hard a sender compresses, from what its data sockets show.
//!
//! A card's stated speed says nothing of a tunnel or a cloud's cap. So the sender looks at its sockets every few hundred
//! microseconds, and notes whether bytes wait there for the wire. All that was delivered, over the time for which some
//! waited, is the wire's rate. That holds whether or not the wire is the limit: where it is not, bytes seldom wait, and
//! the rate comes out high.
//!
//! The *load* is the share of their time that the threads would need to compress as many bytes as the wire takes. Well
//! below 1, compressing everything is faster than sending it raw. Above, a piece is compressed only while the wire has
//! enough else to do.

use super::block::MAX_DATA_SOCKETS;
use super::dialler::ROUND_LIMIT;
use crate::base::time::{Duration, Instant};
use crate::compress::Effort;

const LOOK_PERIOD: Duration = Duration::from_micros(200);
/// A look costs system calls, which a wire that is far from the limit must not feel.
const IDLE_LOOK_PERIOD: Duration = Duration::from_micros(1500);
/// What happened between two looks that are further apart is known only if bytes waited at both.
const LONGEST_GAP: Duration = Duration::from_millis(2);
/// A [`Gauge`] halves its counts at either of these, so that it follows a link whose rate changes.
const REMEMBERED_BYTES: f32 = 128e6;
const REMEMBERED_NANOS: f32 = 128e6;
/// A [`Gauge`] starts as if so many bytes had taken no time, since a new socket is slow on any link.
const FIRST_BYTES: f32 = 4e6;
/// The nanoseconds that the fast encoder is taken to need for a byte, until it has been timed.
const FIRST_COST: f32 = 0.25;
/// Threads that encode a byte also decode one, which takes about as long, and need so long to move both through the kernel.
const KERNEL_COST: f32 = 0.3;
/// The loads below which everything is compressed with each effort. The thorough one takes ten times as long, and the
/// wire then takes more than twice the raw bytes.
const THOROUGH_BELOW: f32 = 0.04;
const FAST_BELOW: f32 = 0.7;
/// A connection with a higher load of its own never compresses, and so does not compete for the threads.
const HOPELESS_FROM: f32 = 2.0;
/// The most raw bytes that the threads are given between two looks.
const BATCH_BYTES: f32 = 1e6;

/// What the kernel shows of one data socket.
#[derive(Clone, Copy, Debug, Default)]
pub struct Flow {
    /// The bytes that it has taken and the other machine has not acknowledged.
    pub unacknowledged: u64,
    /// The length of a full segment, whose acknowledgement may be put off.
    pub segment: u32,
    /// The room that the receiver offers, or 0 if that is not known.
    pub window: u32,
}

/// What a connection's data sockets show.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sight {
    pub flows: [Flow; MAX_DATA_SOCKETS],
    /// How many of them are open. One thread at a time works on each.
    pub open: u8,
    /// All the bytes that they have ever taken.
    pub written: u64,
    /// The raw bytes that the fast encoder has shortened since the last look, and the time that it took.
    pub encoded: (u64, Duration),
}

/// Measures a wire's rate. Each connection has one, and those of a process share another, as they share its threads.
#[derive(Debug)]
pub struct Gauge {
    bytes: f32,
    nanos: f32,
    /// Several connections may wait at once, and that time counts once.
    counted_until: Instant,
}

impl Default for Gauge {
    fn default() -> Self {
        Self { bytes: FIRST_BYTES, nanos: 0.0, counted_until: Instant::default() }
    }
}

impl Gauge {
    fn count(&mut self, bytes: u64, waited: Duration, now: Instant) {
        self.bytes += bytes as f32;
        if !waited.is_zero() && now > self.counted_until {
            self.nanos += waited.min(now - self.counted_until).as_nanos() as f32;
            self.counted_until = now;
        }
        let excess = (self.bytes / REMEMBERED_BYTES).max(self.nanos / REMEMBERED_NANOS);
        if excess > 1.0 {
            (self.bytes, self.nanos) = (self.bytes / (2.0 * excess), self.nanos / (2.0 * excess));
        }
    }

    /// In bytes a nanosecond.
    fn rate(&self) -> f32 {
        self.bytes / self.nanos.max(1.0)
    }
}

/// One connection's decision.
pub struct Pace {
    /// The fewer of the two ends'.
    threads: u8,
    /// The nanoseconds that the fast encoder needs for a byte.
    cost: f32,
    gauge: Gauge,
    looked_at: Instant,
    next_look: Instant,
    /// What the last look found: the bytes that had been delivered, and whether any waited for the wire.
    delivered: u64,
    was_waiting: bool,
    /// Of the sockets that have been in use up to that time.
    widest_windows: ([u32; MAX_DATA_SOCKETS], Instant),
}

impl Pace {
    /// For a connection on which so many threads can work at each end.
    pub fn new(threads: u8) -> Self {
        let (gauge, looked_at, next_look, delivered, was_waiting, widest_windows) = Default::default();
        Self {
            threads,
            cost: FIRST_COST,
            gauge,
            looked_at,
            next_look,
            delivered,
            was_waiting,
            widest_windows,
        }
    }

    #[inline]
    pub fn is_due(&self, now: Instant) -> bool {
        now >= self.next_look
    }

    /// The effort for the pieces that begin before the next look. `shared` is the process's gauge.
    pub fn look(&mut self, now: Instant, sight: &Sight, shared: &mut Gauge) -> Option<Effort> {
        if let (bytes @ 1.., time) = sight.encoded {
            // One thread that was preempted says little.
            self.cost += ((time.as_nanos() as f32 / bytes as f32).min(2.0 * self.cost) - self.cost) / 16.0;
        }
        let waiting = self.waiting_for_wire(now, &sight.flows);
        let unacknowledged: u64 = sight.flows.iter().map(|flow| flow.unacknowledged).sum();
        let delivered = sight.written.saturating_sub(unacknowledged).max(self.delivered);
        let (gap, ends_waiting) =
            (now - self.looked_at, u32::from(self.was_waiting) + u32::from(waiting > 0));
        let known = (gap <= LONGEST_GAP || ends_waiting == 2)
            .then(|| (delivered - self.delivered, gap * ends_waiting / 2));
        (self.looked_at, self.delivered, self.was_waiting) = (now, delivered, waiting > 0);

        let work = 2.0 * self.cost + KERNEL_COST;
        let load_by = |gauge: &mut Gauge, threads: u8| {
            known.into_iter().for_each(|(bytes, waited)| gauge.count(bytes, waited, now));
            gauge.rate() * work / f32::from(threads.max(1))
        };
        let own =
            Some(load_by(&mut self.gauge, self.threads.min(sight.open))).filter(|&own| own < HOPELESS_FROM);
        self.next_look = now + if own.is_none() && waiting == 0 { IDLE_LOOK_PERIOD } else { LOOK_PERIOD };
        let load = own?.max(load_by(shared, self.threads));
        if load < THOROUGH_BELOW {
            return Some(Effort::Thorough);
        }
        (load < FAST_BELOW || waiting as f32 >= load * BATCH_BYTES).then_some(Effort::Fast)
    }

    /// A window that has shrunk shows that the bytes wait for the receiver, which decoding would slow further.
    fn waiting_for_wire(&mut self, now: Instant, flows: &[Flow]) -> u64 {
        let (widest_windows, used_at) = &mut self.widest_windows;
        if flows.iter().any(|flow| flow.unacknowledged > 0) {
            // After a pause they may be other sockets, whose windows have yet to grow.
            if now - core::mem::replace(used_at, now) > ROUND_LIMIT / 2 {
                widest_windows.fill(0);
            }
        }
        let waiting = flows.iter().zip(widest_windows).filter_map(|(flow, widest)| {
            *widest = flow.window.max(*widest);
            (flow.unacknowledged > flow.segment.into() && flow.window > *widest / 2)
                .then_some(flow.unacknowledged)
        });
        waiting.sum()
    }
}

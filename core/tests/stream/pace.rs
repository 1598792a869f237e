//! The decision to compress, on a wire that drains at a steady rate.

use putlane_core::base::time::{Duration, Instant};
use putlane_core::compress::Effort::{self, Fast, Thorough};
use putlane_core::put::stream::{Flow, Gauge, Pace, Sight};

const TICK: Duration = Duration::from_micros(200);
const WINDOW: u32 = 4 << 20;

struct Connection {
    pace: Pace,
    sight: Sight,
    effort: Option<Effort>,
}

impl Connection {
    fn new(threads: u8) -> Self {
        Self { pace: Pace::new(threads), sight: Sight { open: 4, ..Sight::default() }, effort: None }
    }

    /// The effort after a tick in which so many gigabits a second were delivered, and so many bytes were left over.
    fn tick(
        &mut self,
        now: Instant,
        gbps: u64,
        left: u64,
        window: u32,
        shared: &mut Gauge,
    ) -> Option<Effort> {
        let before = self.sight.flows[0].unacknowledged;
        self.sight.written = self.sight.written + gbps * TICK.as_nanos() as u64 / 8 + left - before;
        self.sight.flows[0] = Flow { unacknowledged: left, segment: 1448, window };
        if self.pace.is_due(now) {
            self.effort = self.pace.look(now, &self.sight, shared);
        }
        self.effort
    }
}

/// The effort after each of these stretches of 200 ms: a rate, the bytes that wait, and the receiver's window.
fn efforts<const N: usize>(threads: u8, stretches: [(u64, u64, u32); N]) -> [Option<Effort>; N] {
    let (mut connection, mut shared, mut now) =
        (Connection::new(threads), Gauge::default(), Instant::default());
    stretches.map(|(gbps, left, window)| {
        let ticks = (0..1000).map(|_| {
            now = now + TICK;
            connection.tick(now, gbps, left, window, &mut shared)
        });
        ticks.fold(None, |_, effort| effort)
    })
}

#[test]
fn a_slower_wire_and_more_threads_buy_more_effort() {
    let effort = |threads, gbps| efforts(threads, [(gbps, 200_000, WINDOW)])[0];
    assert_eq!([1, 10, 25, 100].map(|gbps| effort(8, gbps)), [Some(Thorough), Some(Fast), Some(Fast), None]);
    assert_eq!([1, 10].map(|gbps| effort(1, gbps)), [Some(Fast), None]);
}

#[test]
fn too_few_threads_compress_only_behind_a_backlog() {
    assert_eq!(efforts(1, [(10, 4_000_000, WINDOW), (10, 200_000, WINDOW)]), [Some(Fast), None]);
}

#[test]
fn nothing_is_compressed_while_the_program_or_the_receiver_is_the_limit() {
    assert_eq!(efforts(8, [(1, 0, WINDOW), (1, 1448, WINDOW), (1, 4_000_000, WINDOW / 4)]), [None; 3]);
}

#[test]
fn it_follows_a_link_that_changes() {
    let (slow, fast, cut) = ((1, 200_000, WINDOW), (100, 0, WINDOW), (0, 200_000, WINDOW));
    let efforts = efforts(8, [slow, fast, slow, slow, slow, slow, cut, fast]);
    assert_eq!(
        [efforts[0], efforts[1], efforts[5], efforts[7]],
        [Some(Thorough), None, Some(Thorough), None]
    );
}

#[test]
fn connections_share_the_threads_unless_one_has_no_use_for_them() {
    let last_efforts = |flows: &[(u64, u64)]| {
        let mut connections = Vec::from_iter(flows.iter().map(|_| Connection::new(4)));
        let (mut shared, mut now, mut efforts) = (Gauge::default(), Instant::default(), Vec::new());
        for _ in 0..1000 {
            now = now + TICK;
            let each = connections.iter_mut().zip(flows);
            efforts =
                each.map(|(each, &(gbps, left))| each.tick(now, gbps, left, WINDOW, &mut shared)).collect();
        }
        efforts
    };
    assert_eq!(last_efforts(&[(1, 200_000); 10]), [Some(Fast); 10]);
    assert_eq!(last_efforts(&[(1, 200_000), (40, 0)]), [Some(Thorough), None]);
}

#[test]
fn a_slow_encoder_is_used_less() {
    let (mut connection, mut shared, mut now) = (Connection::new(4), Gauge::default(), Instant::default());
    let mut effort_at = |micros| {
        connection.sight.encoded = (250_000, Duration::from_micros(micros));
        let ticks = (0..200).map(|_| {
            now = now + TICK;
            connection.tick(now, 10, 200_000, WINDOW, &mut shared)
        });
        ticks.fold(None, |_, effort| effort)
    };
    assert_eq!([60, 600].map(&mut effort_at), [Some(Fast), None]);
}

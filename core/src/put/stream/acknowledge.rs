//! Decides when the receiver has its kernel acknowledge what the control socket has brought.
//!
//! An acknowledgement for each short message adds a third to its latency. But a kernel that puts them off waits up to
//! 40 ms, and a sender stalls once ten segments are unacknowledged. So they are put off, and the receiver sends one when
//! it has nothing else to do.

use crate::base::time::{Duration, Instant};

/// Fewer than a sender's first congestion window holds.
const MOST_FRAMES: u32 = 8;
/// The longest that frames stay unacknowledged, for a sender whose window has shrunk below that.
const LONGEST_WAIT: Duration = Duration::from_micros(200);

/// The frames that have been read since the last acknowledgement.
#[derive(Default)]
pub struct Unacknowledged {
    frames: u32,
    /// When the control socket was first found empty after them.
    since: Option<Instant>,
}

impl Unacknowledged {
    pub fn add_frames(&mut self, frames: u32) {
        self.frames = self.frames.saturating_add(frames);
    }

    /// Whether a reader that has found the control socket empty must acknowledge now. One that `may_sleep` always must.
    pub fn is_due(&mut self, may_sleep: bool, now: Instant) -> bool {
        self.frames > 0
            && (may_sleep
                || self.frames >= MOST_FRAMES
                || now - *self.since.get_or_insert(now) >= LONGEST_WAIT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The answers to a reader that finds the control socket empty at these microseconds.
    fn due<const N: usize>(frames: u32, may_sleep: bool, times: [u64; N]) -> [bool; N] {
        let mut owed = Unacknowledged::default();
        owed.add_frames(frames);
        times.map(|time| owed.is_due(may_sleep, Instant::default() + Duration::from_micros(time)))
    }

    #[test]
    fn frames_are_acknowledged_when_they_are_many_or_old_or_the_reader_may_sleep() {
        assert_eq!(due(0, true, [0, 900]), [false, false]);
        assert_eq!(due(7, false, [10, 209, 210]), [false, false, true]);
        assert_eq!(due(8, false, [0]), [true]);
        assert_eq!(due(1, true, [0]), [true]);
    }
}

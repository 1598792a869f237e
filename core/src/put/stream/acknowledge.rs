//! Decides when the receiver has its kernel acknowledge what the control socket has brought.
//!
//! An acknowledgement for each short message would add a tenth to its latency, so the kernel is told to put them off. It
//! then sends one for every second message, and waits 40 ms for a second. The receiver ends that wait when it is idle.

use crate::base::time::{Duration, Instant};

/// The longest that frames stay unacknowledged, for a sender whose congestion window holds only one.
const IDLE_AFTER: Duration = Duration::from_micros(200);

/// Whether frames have been read since the last acknowledgement.
#[derive(Clone, Copy, Default)]
pub enum Unacknowledged {
    #[default]
    None,
    JustRead,
    /// The control socket was first found empty after them at this time.
    IdleSince(Instant),
}

impl Unacknowledged {
    /// Whether a reader that has found the control socket empty must acknowledge now. One that `may_sleep` always must.
    pub fn is_due(&mut self, may_sleep: bool, now: Instant) -> bool {
        match *self {
            Self::None => false,
            Self::JustRead => {
                *self = Self::IdleSince(now);
                may_sleep
            }
            Self::IdleSince(since) => may_sleep || now - since >= IDLE_AFTER,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The answers to a reader that finds the control socket empty at these microseconds.
    fn due<const N: usize>(mut owed: Unacknowledged, may_sleep: bool, times: [u64; N]) -> [bool; N] {
        times.map(|time| owed.is_due(may_sleep, Instant::from_nanos(1000 * time)))
    }

    #[test]
    fn frames_are_acknowledged_once_the_reader_is_idle_or_may_sleep() {
        assert_eq!(due(Unacknowledged::None, true, [0, 9000]), [false, false]);
        assert_eq!(due(Unacknowledged::JustRead, false, [900, 1099, 1100]), [false, false, true]);
        assert_eq!(due(Unacknowledged::JustRead, true, [0]), [true]);
    }
}

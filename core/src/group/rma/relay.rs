//! Both directions of relayed puts between two members, and when each must be polled.
//!
//! Nothing tells a sleeping member that a batch has come. So batches travel in *bursts*: the origin announces each
//! with a wake-up on the control socket, and ends it with a pause in its last batch. The target polls in between.
//! After a longer silence the origin also closes the relay, so that no receive stays open and the staging ring can
//! give its pages back.

use super::command::Lull;
use super::inbox::{Inbox, RelayRx};
use super::outbox::{Outbox, RelayTx};
use crate::base::time::{Duration, Instant};

/// The silence that ends a burst. It is long enough for a program that puts in every step to need no wake-ups.
pub const PAUSE_AFTER: Duration = Duration::from_millis(5);
/// The silence that closes the relay. The next put then waits one more round trip, for the target's receive.
pub const CLOSE_AFTER: Duration = Duration::from_millis(500);

/// What the target knows of our batches.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    InBurst,
    Paused,
    Closed,
}

/// When a relay next needs progress, unless a put or a wake-up comes first. The most urgent is the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// Something is under way.
    Now,
    /// The other member is in a burst, and may send at any moment.
    Soon,
    At(Instant),
    Never,
}

/// One member's side of the relay to another.
pub struct PeerRelay {
    pub inbox: Inbox,
    pub outbox: Outbox,
    phase: Phase,
    last_sent: Instant,
}

impl Default for PeerRelay {
    fn default() -> Self {
        let last_sent = Instant::default();
        Self { inbox: Inbox::closed(), outbox: Outbox::default(), phase: Phase::Closed, last_sent }
    }
}

impl PeerRelay {
    /// Lands what has come and sends what can be sent. `wake` must send a wake-up. True if anything moved.
    pub fn progress<L, E>(&mut self, link: &mut L, now: Instant, wake: impl FnOnce(&mut L)) -> Result<bool, E>
    where
        L: RelayRx<Error = E> + RelayTx<Error = E>,
    {
        let (was_in_burst, mut sends) = (self.phase == Phase::InBurst, self.outbox.has_news());
        // A look at the inbox may cost system calls, for which no put is to wait.
        let has_sent_first = sends && self.outbox.progress(link)?;
        let has_landed = self.inbox.progress(link, &mut self.outbox)?;
        sends |= self.outbox.has_news();
        if sends {
            (self.phase, self.last_sent) = (Phase::InBurst, now);
        } else if !self.outbox.is_busy() && self.deadline().is_some_and(|deadline| now >= deadline) {
            let (silence, phase) =
                if was_in_burst { (Lull::Short, Phase::Paused) } else { (Lull::Long, Phase::Closed) };
            self.outbox.pause(link, silence);
            (self.phase, sends) = (phase, true);
        }
        let has_sent = self.outbox.progress(link)?;
        // The wake-up follows the batch, which a target that is polling anyway need then not wait for.
        if sends && !was_in_burst {
            wake(link);
        }
        Ok(has_sent_first || has_landed || has_sent)
    }

    pub fn need(&self) -> Need {
        if self.inbox.is_busy() || self.outbox.is_busy() || self.outbox.has_news() {
            Need::Now
        } else if self.inbox.is_in_burst() {
            Need::Soon
        } else {
            self.deadline().map_or(Need::Never, Need::At)
        }
    }

    fn deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::InBurst => Some(self.last_sent + PAUSE_AFTER),
            Phase::Paused => Some(self.last_sent + CLOSE_AFTER),
            Phase::Closed => None,
        }
    }
}

//! Both directions of relayed puts between two members, and when each must be polled.
//!
//! Nothing tells a sleeping member that a batch has come. So batches travel in *bursts*: the origin announces each
//! with a wake-up on the control socket, and ends it with a pause in its last batch. The target polls in between.
//! After a longer silence the origin also closes the stream, so that no receive stays open and the staging ring can
//! give its pages back.

use super::command::Pause;
use super::inbox::{Inbox, RelayRx};
use super::outbox::{Outbox, RelayTx};
use crate::base::time::{Duration, Instant};

/// The silence that ends a burst. It is long enough for a program that puts in every step to need no wake-ups.
pub const PAUSE_AFTER: Duration = Duration::from_millis(5);
/// The silence that closes the stream. The next put then waits one more round trip, for the target's receive.
pub const CLOSE_AFTER: Duration = Duration::from_millis(500);

/// What the target knows of our batches.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stream {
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

/// One member's side.
pub struct Relay<S> {
    pub inbox: Inbox,
    pub outbox: Outbox<S>,
    stream: Stream,
    last_sent: Instant,
}

impl<S: Copy> Default for Relay<S> {
    fn default() -> Self {
        let last_sent = Instant::default();
        Self { inbox: Inbox::closed(), outbox: Outbox::default(), stream: Stream::Closed, last_sent }
    }
}

impl<S: Copy> Relay<S> {
    /// Lands what has come and sends what can be sent. `wake` must send a wake-up. True if anything moved.
    pub fn progress<L, E>(&mut self, link: &mut L, now: Instant, wake: impl FnOnce(&mut L)) -> Result<bool, E>
    where
        L: RelayRx<Error = E> + RelayTx<Error = E, Source = S>,
    {
        let has_landed = self.inbox.progress(link, &mut self.outbox)?;
        let was_in_burst = self.stream == Stream::InBurst;
        let mut sends = self.outbox.has_news();
        if sends {
            (self.stream, self.last_sent) = (Stream::InBurst, now);
        } else if !self.outbox.is_busy() && self.deadline().is_some_and(|deadline| now >= deadline) {
            let (pause, stream) =
                if was_in_burst { (Pause::Short, Stream::Paused) } else { (Pause::Long, Stream::Closed) };
            self.outbox.pause(link, pause);
            (self.stream, sends) = (stream, true);
        }
        let has_sent = self.outbox.progress(link)?;
        // The wake-up follows the batch, which a target that is polling anyway need then not wait for.
        if sends && !was_in_burst {
            wake(link);
        }
        Ok(has_landed || has_sent)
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
        match self.stream {
            Stream::InBurst => Some(self.last_sent + PAUSE_AFTER),
            Stream::Paused => Some(self.last_sent + CLOSE_AFTER),
            Stream::Closed => None,
        }
    }
}

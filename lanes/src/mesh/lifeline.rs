//! Tells a dead member from a slow one while the members do not know each other's invitations yet.
//!
//! A lifeline is a listener that never accepts. The kernel takes calls for it while its process lives, even a
//! stopped one, and refuses them afterwards.

use std::sync::Arc;
use std::time::{Duration, Instant};

use putlane_core::greeting::Invitation;

use super::DEVICE;
use crate::{Connector, ErrorKind, Listener, Result, Runtime};

/// Between two looks at the calls. Members that start together are introduced before the first.
const PERIOD: Duration = Duration::from_millis(200);
/// A full queue leaves a call unanswered, so each is replaced before the shortest link timeout could end it.
const CALL_LIMIT: Duration = Duration::from_millis(1500);

/// Shows that this process lives, until it is dropped.
pub struct Lifeline(Listener);

impl Lifeline {
    /// Starts to listen.
    pub fn new(runtime: &Arc<Runtime>) -> Result<Self> {
        Listener::new(runtime, DEVICE).map(Self)
    }

    /// What others need to watch it.
    pub fn invitation(&self) -> Invitation {
        self.0.invitation()
    }
}

struct Watched {
    rank: usize,
    lifeline: Invitation,
    call: Option<(Connector, Instant)>,
    /// A busy kernel may reset one call, so it takes two in a row.
    was_refused: bool,
}

/// The calls to the other members' lifelines.
pub struct Watch {
    others: Vec<Watched>,
    next_look: Instant,
}

impl Watch {
    pub fn new(lifelines: impl Iterator<Item = (usize, Invitation)>) -> Self {
        let watched = |(rank, lifeline)| Watched { rank, lifeline, call: None, was_refused: false };
        Self { others: lifelines.map(watched).collect(), next_look: Instant::now() + PERIOD }
    }

    /// It is an error if a member is gone.
    pub fn check(&mut self, runtime: &Arc<Runtime>) -> Result<()> {
        let now = Instant::now();
        if now < self.next_look {
            return Ok(());
        }
        self.next_look = now + PERIOD;
        self.others.iter_mut().try_for_each(|other| other.check(runtime, now))
    }
}

impl Watched {
    fn check(&mut self, runtime: &Arc<Runtime>, now: Instant) -> Result<()> {
        let (mut call, since) = match self.call.take() {
            Some((call, since)) if now < since + CALL_LIMIT => (call, since),
            old => {
                drop(old);
                (Connector::new(runtime, DEVICE, self.lifeline)?, now)
            }
        };
        match call.poll() {
            Err(error) if error.kind == ErrorKind::Remote && self.was_refused => {
                return Err(error.during(format_args!("reaching rank {}", self.rank)));
            }
            Err(error) if error.kind == ErrorKind::Remote => self.was_refused = true,
            Ok(None) => {
                self.was_refused &= since == now;
                self.call = Some((call, since));
            }
            // Our own shortage says nothing about the other member.
            _ => {}
        }
        Ok(())
    }
}

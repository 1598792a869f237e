//! Tells a dead member from a slow one while the members do not know each other's listen handles yet.

use std::sync::Arc;

use putlane_core::base::time::Instant;
use putlane_core::link::control::ListenHandle;
use putlane_core::ucc::lifeline::{LifelineProbe, PROBE_PERIOD};
use putlane_platform::os::clock;
use putlane_platform::{ErrorKind, Result};

use crate::connection::{Connector, Listener, Runtime};

/// A listener that never accepts. It shows that this process lives, until it is dropped.
pub struct Lifeline(Listener);

impl Lifeline {
    pub fn new(runtime: &Arc<Runtime>) -> Result<Self> {
        Listener::unanswered(runtime).map(Self)
    }

    /// What others need to watch it.
    pub fn listen_handle(&self) -> ListenHandle {
        self.0.listen_handle()
    }
}

struct Watched {
    rank: usize,
    lifeline: ListenHandle,
    call: Option<Connector>,
    probe: LifelineProbe,
}

/// The calls to the other members' lifelines.
pub struct LifelineWatch {
    others: Vec<Watched>,
    next_look: Instant,
}

impl LifelineWatch {
    pub fn new(lifelines: impl Iterator<Item = (usize, ListenHandle)>) -> Self {
        let watched =
            |(rank, lifeline)| Watched { rank, lifeline, call: None, probe: LifelineProbe::default() };
        Self { others: lifelines.map(watched).collect(), next_look: clock::now() + PROBE_PERIOD }
    }

    /// It is an error if a member is gone.
    pub fn check(&mut self, runtime: &Arc<Runtime>) -> Result<()> {
        let now = clock::now();
        if now < self.next_look {
            return Ok(());
        }
        self.next_look = now + PROBE_PERIOD;
        self.others.iter_mut().try_for_each(|other| other.check(runtime, now))
    }
}

impl Watched {
    fn check(&mut self, runtime: &Arc<Runtime>, now: Instant) -> Result<()> {
        if self.probe.needs_call(now) {
            self.call = Some(Connector::new(runtime, runtime.best_device, self.lifeline)?.without_retries());
        }
        match self.call.as_mut().map(Connector::poll) {
            Some(Ok(None)) => self.probe.note_standing(now),
            Some(Err(error)) if error.kind == ErrorKind::Remote => {
                if self.probe.note_refused() {
                    return Err(error.during(format_args!("reaching rank {}", self.rank)));
                }
            }
            _ => self.probe.note_inconclusive(),
        }
        Ok(())
    }
}

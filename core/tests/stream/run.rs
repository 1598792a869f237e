//! Runs one scenario on the virtual clock, with either pair of programs.

use std::cell::RefCell;
use std::rc::Rc;

use putlane_core::base::time::{Duration, Instant};

use crate::kernel::{Broken, Kernel, Path};
use crate::machine::{Failure, SharedKernel};
use crate::ours::{OurReceiver, OurSender};
use crate::plain::Plain;
use crate::scenario::{Ending, Fault, RECEIVER, SENDER, Scenario};

/// A program polls soon after anything has moved, and then ever more seldom, down to the janitor's pace.
const SHORTEST_PAUSE: Duration = Duration::from_micros(300);
pub const LONGEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub struct Progress {
    /// For each message, whether its send or its receive is done.
    pub is_done: Vec<bool>,
    pub done: usize,
    pub is_over: bool,
    /// Whether a further request would fail.
    pub has_lost_peer: bool,
}

impl Progress {
    pub fn new(scenario: &Scenario) -> Self {
        Self { is_done: vec![false; scenario.messages.len()], done: 0, is_over: false, has_lost_peer: false }
    }

    pub fn note_done(&mut self, message: usize) {
        (self.is_done[message], self.done) = (true, self.done + 1);
    }
}

pub trait Program {
    /// Does what can be done now, beyond the warm-up only if it `has_started`. It is an error if a request has failed.
    fn poll(&mut self, has_started: bool) -> Result<(), Failure>;
    fn progress(&self) -> &Progress;
    fn leave(&mut self, ending: Ending);

    /// A sender's data sockets, unless a send is open.
    fn idle_data_sockets(&self) -> Vec<usize> {
        Vec::new()
    }
}

/// What became of one program. The times count from the end of the warm-up.
#[derive(Clone, Debug, Default)]
pub struct Fate {
    pub is_done: Vec<bool>,
    /// When its last request was done.
    pub over_at: Option<Duration>,
    pub failure: Option<Failure>,
    /// When a request failed, or from when one would have.
    pub lost_at: Option<Duration>,
    pub has_left: bool,
}

#[derive(Debug)]
pub struct Outcome {
    pub fates: [Fate; 2],
    /// When the kernel gave up on a socket, which its program may have closed before.
    pub gave_up_at: Option<Duration>,
    pub bytes_to_sender: usize,
    pub bytes_copied_again: u64,
}

pub fn ours(scenario: &Scenario) -> Outcome {
    let kernel = kernel(scenario);
    Run::new(
        scenario,
        &kernel,
        [&mut OurSender::new(scenario, &kernel), &mut OurReceiver::new(scenario, &kernel)],
    )
    .finish(LONGEST_PAUSE)
}

pub fn plain(scenario: &Scenario) -> Outcome {
    let kernel = kernel(scenario);
    let [sender, receiver] = &mut [SENDER, RECEIVER].map(|side| Plain::new(scenario, &kernel, side));
    Run::new(scenario, &kernel, [sender, receiver]).finish(Duration::MAX)
}

fn kernel(scenario: &Scenario) -> SharedKernel {
    let mut kernel = Kernel::new(scenario.tuning, scenario.seed);
    kernel.pair();
    Rc::new(RefCell::new(kernel))
}

struct Run<'a> {
    scenario: &'a Scenario,
    kernel: &'a SharedKernel,
    programs: [&'a mut dyn Program; 2],
    fates: [Fate; 2],
    warm_at: Option<Instant>,
    has_struck: bool,
}

impl<'a> Run<'a> {
    fn new(scenario: &'a Scenario, kernel: &'a SharedKernel, programs: [&'a mut dyn Program; 2]) -> Self {
        Self { scenario, kernel, programs, fates: Default::default(), warm_at: None, has_struck: false }
    }

    fn finish(mut self, longest_pause: Duration) -> Outcome {
        let Scenario { starts, fault_at, .. } = *self.scenario;
        let moments = [starts[SENDER], starts[RECEIVER], fault_at, self.fault_end()];
        // Even probes of a closed window are given up by then.
        let horizon = moments.into_iter().fold(Duration::ZERO, Duration::max) + Duration::from_secs(2500);
        let mut pause = SHORTEST_PAUSE;
        while self.time() < horizon && !self.is_decided() {
            let (now, activity) = (self.kernel.borrow().now, self.activity());
            assert!(self.warm_at.is_some() || now - Instant::default() < horizon, "the warm-up hangs");
            let is_warm = |program: &&mut dyn Program| program.progress().done == self.scenario.warm;
            if self.programs.iter().all(is_warm) && self.kernel.borrow().is_settled() {
                self.warm_at.get_or_insert(now);
            }
            self.apply_fault();
            [SENDER, RECEIVER].into_iter().for_each(|side| self.poll(side));
            if self.activity() != activity {
                pause = SHORTEST_PAUSE;
                continue;
            }
            let moments =
                moments.into_iter().chain([horizon]).map(|moment| self.warm_at.unwrap_or(now) + moment);
            let next = moments.filter(|&moment| moment > now).fold(now + pause, Instant::min);
            self.kernel.borrow_mut().advance(next);
            pause = if self.activity() == activity {
                pause.saturating_mul(8).min(longest_pause)
            } else {
                SHORTEST_PAUSE
            };
        }
        for (fate, program) in self.fates.iter_mut().zip(&self.programs) {
            fate.is_done.clone_from(&program.progress().is_done);
        }
        let Kernel { gave_up_at, bytes_to_sender, bytes_copied_again, .. } = *self.kernel.borrow();
        Outcome {
            fates: self.fates,
            gave_up_at: gave_up_at.map(|at| at - self.warm_at.unwrap()),
            bytes_to_sender,
            bytes_copied_again,
        }
    }

    fn time(&self) -> Duration {
        self.warm_at.map_or(Duration::ZERO, |warm_at| self.kernel.borrow().now - warm_at)
    }

    fn has_reached(&self, time: Duration) -> bool {
        self.warm_at.is_some() && self.time() >= time
    }

    fn fault_end(&self) -> Duration {
        match self.scenario.fault {
            Fault::Network(_, Some(time)) | Fault::Stop(_, time) => self.scenario.fault_at + time,
            _ => self.scenario.fault_at,
        }
    }

    fn activity(&self) -> u64 {
        self.kernel.borrow().activity
            + self.programs.iter().map(|program| program.progress().done as u64).sum::<u64>()
    }

    /// Whether nothing that is compared can change any more.
    fn is_decided(&self) -> bool {
        let [sender, receiver] = &self.fates;
        let is_deaf = self.kernel.borrow().paths[SENDER] == Path::Cut && self.scenario.is_fault_lasting();
        let waits_for_ever =
            is_deaf && self.scenario.setup.link_timeout.is_none() && sender.lost_at.is_some();
        let will_notice = !sender.has_left && self.scenario.is_fault_lasting() && receiver.over_at.is_none();
        let is_settled = sender.lost_at.is_some() || (!will_notice && self.kernel.borrow().is_settled());
        waits_for_ever
            || (is_settled && [sender, receiver].iter().all(|fate| fate.has_left || fate.over_at.is_some()))
    }

    fn apply_fault(&mut self) {
        if self.has_reached(self.scenario.fault_at) && !std::mem::replace(&mut self.has_struck, true) {
            match self.scenario.fault {
                Fault::Network(paths, _) => self.kernel.borrow_mut().paths = paths,
                Fault::Reset => {
                    let sockets = self.kernel.borrow().socket_count();
                    self.reset(0..sockets);
                }
                Fault::ResetOfIdleDataSockets => {
                    let mut idle = self.programs[SENDER].idle_data_sockets();
                    idle.retain(|&id| self.kernel.borrow().unacknowledged(id) == 0);
                    self.reset(idle.into_iter().skip(self.scenario.seed as usize % 2));
                }
                Fault::Kill(side) => self.leave(side, Ending::Exits),
                Fault::None | Fault::Stop(..) => {}
            }
        }
        if self.has_reached(self.fault_end()) && !self.scenario.is_fault_lasting() {
            self.kernel.borrow_mut().paths = [Path::Open; 2];
        }
    }

    fn reset(&self, sockets: impl Iterator<Item = usize>) {
        sockets.flat_map(|id| [id, id ^ 1]).for_each(|id| self.kernel.borrow_mut().forget(id, Broken::Reset));
    }

    fn poll(&mut self, side: usize) {
        let is_stopped = matches!(self.scenario.fault, Fault::Stop(stopped, _) if stopped == side)
            && self.has_struck
            && !self.has_reached(self.fault_end());
        if is_stopped || self.fates[side].has_left {
            return;
        }
        let (has_started, time) = (self.has_reached(self.scenario.starts[side]), self.time());
        let (program, fate) = (&mut self.programs[side], &mut self.fates[side]);
        fate.failure = program.poll(has_started).err();
        if fate.failure.is_some() || program.progress().has_lost_peer {
            fate.lost_at.get_or_insert(time);
        }
        if fate.failure.is_some() {
            self.leave(side, Ending::Closes);
        } else if program.progress().is_over {
            fate.over_at.get_or_insert(time);
            self.leave(side, self.scenario.endings[side]);
        }
    }

    fn leave(&mut self, side: usize, ending: Ending) {
        if ending != Ending::Stays && !std::mem::replace(&mut self.fates[side].has_left, true) {
            self.programs[side].leave(ending);
        }
    }
}

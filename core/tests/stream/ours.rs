//! The two programs on our protocol. They call it as the net plugin and its janitor do.

use std::collections::VecDeque;

use putlane_core::base::time::{Duration, Instant};
use putlane_core::link::control::ControlMessage;
use putlane_core::link::liveness::Liveness;
use putlane_core::memory::region::Span;
use putlane_core::put::stream::{ControlIo, End, Reading, Receiver, ReceiverRings, Sender};

use crate::machine::{Failure, SharedKernel, SimBuffer, SimMachine};
use crate::memory::contents;
use crate::run::{Program, Progress};
use crate::scenario::{Ending, Fault, Habit, Message, RECEIVER, SENDER, Scenario};

/// The ids wrap around.
const FIRST_ID: u32 = u32::MAX - 20;
const CONTROL_MESSAGES: usize = 3;

/// What the two programs do alike.
struct Process<'a, E> {
    scenario: &'a Scenario,
    end: E,
    machine: SimMachine,
    liveness: Liveness<()>,
    control_messages: usize,
    progress: Progress,
}

impl<'a, E: End<SimMachine>> Process<'a, E> {
    fn new(
        scenario: &'a Scenario,
        kernel: &SharedKernel,
        side: usize,
        end: impl FnOnce(&SimMachine) -> E,
    ) -> Self {
        let machine =
            SimMachine::new(kernel, side, scenario.setup, scenario.patience().probe_period(), scenario.seed);
        let (liveness, progress) = (Liveness::new(Instant::default()), Progress::new(scenario));
        Self { scenario, end: end(&machine), machine, liveness, control_messages: 0, progress }
    }

    /// Begins a call of the program's, or else makes the janitor's visit.
    fn begin(&mut self, is_call: bool) -> Result<(), Failure> {
        let now = self.machine.now();
        let listens = match is_call || self.awaits_control_messages() {
            true => self.liveness.begin_call(now) && !self.end.is_behind(),
            false => self.liveness.is_idle(now) && self.end.needs_tending(),
        };
        if listens {
            self.end.listen(&mut self.machine, Reading::Everything)?;
        }
        self.end.watch(&mut self.machine, self.scenario.patience());
        Ok(())
    }

    /// Sends one control message along with each of the first requests after the warm-up, or all that are left.
    fn send_control_messages(&mut self, most: usize) {
        for _ in 0..most.min(self.control_messages_due() - self.control_messages) {
            self.machine.leaving.extend(control_message(self.control_messages));
            self.control_messages += 1;
        }
        self.end.send_control_messages(&mut self.machine);
    }

    fn control_messages_due(&self) -> usize {
        if self.scenario.has_control_messages { CONTROL_MESSAGES } else { 0 }
    }

    fn awaits_control_messages(&self) -> bool {
        self.control_messages > 0 && !self.progress.is_over
    }

    /// Notes that the last request is done.
    fn finish(&mut self) {
        self.send_control_messages(CONTROL_MESSAGES);
        let expected: Vec<_> = (0..self.control_messages_due()).flat_map(control_message).collect();
        assert!(expected.starts_with(&self.machine.arrived));
        self.progress.is_over =
            self.machine.arrived == expected && self.end.send_control_messages(&mut self.machine) == 0;
    }

    fn leave(&mut self, ending: Ending) {
        if ending == Ending::Closes {
            self.end.sever(&mut self.machine);
        }
        self.machine.close_all();
    }
}

fn control_message(number: usize) -> Vec<u8> {
    ControlMessage::Export(contents(number, [5, 3000, 900][number])).encode(&mut [0; 4096]).unwrap().to_vec()
}

pub struct OurSender<'a> {
    process: Process<'a, Sender<SimMachine>>,
    /// For each of the two senders, the messages that it has not started, and its open sends with their messages.
    unsent: [VecDeque<usize>; 2],
    open: [Vec<(u32, usize, Span)>; 2],
    /// The source of a send that was told "not yet".
    refused: [Option<Span>; 2],
    started_at: Option<Instant>,
}

impl<'a> OurSender<'a> {
    pub fn new(scenario: &'a Scenario, kernel: &SharedKernel) -> Self {
        let mut process = Process::new(scenario, kernel, SENDER, |_| {
            Sender::new([scenario.setup.staging_bytes; 2], FIRST_ID)
        });
        if scenario.endings[SENDER] == Ending::Stays
            && scenario.fault != Fault::Kill(SENDER)
            && scenario.seed % 2 == 1
        {
            process.end.leave_confirmation_to_user();
        }
        let is_second =
            |&message: &usize| scenario.habit == Habit::TwoSenders && scenario.messages[message].tag == 1;
        let (second, first) = (0..scenario.messages.len()).partition(is_second);
        Self {
            process,
            unsent: [first, second],
            open: Default::default(),
            refused: [None; 2],
            started_at: None,
        }
    }

    fn start_sends(&mut self, sender: usize, limit: usize) -> Result<(), Failure> {
        let scenario = self.process.scenario;
        while let Some(&message) = self.unsent[sender].front().filter(|&&message| message < limit) {
            let (Process { end, machine, .. }, Message { len, tag }) =
                (&mut self.process, scenario.messages[message]);
            if self.open[sender].len() >= if message < scenario.warm { 1 } else { scenario.windows[SENDER] } {
                break;
            }
            let span = *self.refused[sender]
                .get_or_insert_with(|| machine.memory.add(contents(message, len).to_vec()));
            let source = SimBuffer { span, is_on_gpu: scenario.setup.is_on_gpu[SENDER] && len > 0 };
            let Some(id) = end.send(machine, source, tag, scenario.order())? else {
                return end.ending().map_or(Ok(()), |&failure| Err(failure));
            };
            (self.refused[sender], _) = (None, self.unsent[sender].pop_front());
            self.open[sender].push((id, message, span));
            self.process.send_control_messages(usize::from(message >= scenario.warm));
        }
        Ok(())
    }
}

impl Program for OurSender<'_> {
    fn poll(&mut self, has_started: bool) -> Result<(), Failure> {
        let (scenario, now) = (self.process.scenario, self.process.machine.now());
        let limit = if has_started { scenario.messages.len() } else { scenario.warm };
        let is_due = |unsent: &VecDeque<usize>| unsent.front().is_some_and(|&message| message < limit);
        // A program that stays goes on calling, which shows when a further send would fail.
        self.process.begin(
            self.has_open_sends() || self.unsent.iter().any(is_due) || self.process.progress.is_over,
        )?;
        self.start_sends(0, limit)?;
        if has_started && now - *self.started_at.get_or_insert(now) > Duration::from_millis(50) {
            self.start_sends(1, limit)?;
        }
        if self.has_open_sends() {
            let Process { end, machine, progress, .. } = &mut self.process;
            end.progress(machine)?;
            for open in &mut self.open {
                for (_, message, source) in open.extract_if(.., |&mut (id, ..)| end.is_done(id)) {
                    machine.memory.remove(source);
                    progress.note_done(message);
                }
            }
        }
        let ending = self.process.end.ending().copied();
        self.process.progress.has_lost_peer |= ending.is_some();
        if self.has_open_sends() {
            return ending.map_or(Ok(()), Err);
        }
        if self.unsent.iter().all(VecDeque::is_empty) && !self.process.progress.is_over {
            self.process.finish();
        }
        Ok(())
    }

    fn progress(&self) -> &Progress {
        &self.process.progress
    }

    fn leave(&mut self, ending: Ending) {
        self.process.leave(ending);
    }

    fn idle_data_sockets(&self) -> Vec<usize> {
        self.process.machine.data_sockets().filter(|_| !self.has_open_sends()).collect()
    }
}

impl OurSender<'_> {
    fn has_open_sends(&self) -> bool {
        self.open.iter().any(|open| !open.is_empty())
    }
}

pub struct OurReceiver<'a> {
    process: Process<'a, Receiver<SimMachine>>,
    posted: usize,
    /// Each receive's id, number and buffers.
    open: VecDeque<(u32, usize, Vec<Span>)>,
}

impl<'a> OurReceiver<'a> {
    pub fn new(scenario: &'a Scenario, kernel: &SharedKernel) -> Self {
        let rings = ReceiverRings {
            staging_bytes: scenario.setup.staging_bytes,
            polled_up_to: scenario.setup.polled_up_to,
        };
        let end = |machine: &SimMachine| {
            Receiver::new(rings, machine.memory.add(vec![0; rings.host_bytes()]).base, FIRST_ID)
        };
        Self { process: Process::new(scenario, kernel, RECEIVER, end), posted: 0, open: VecDeque::new() }
    }

    fn post(&mut self, limit: usize) -> Result<(), Failure> {
        let scenario = self.process.scenario;
        while self.posted < limit && self.open.len() < scenario.windows[RECEIVER] {
            let Process { end, machine, .. } = &mut self.process;
            let messages =
                || scenario.receives[self.posted].iter().map(|&message| scenario.messages[message]);
            let spans: Vec<_> =
                messages().map(|message| machine.memory.add(vec![0; message.len + 1])).collect();
            let sinks =
                spans.iter().map(|&span| SimBuffer { span, is_on_gpu: scenario.setup.is_on_gpu[RECEIVER] });
            let Some(id) = end.post(sinks.zip(messages().map(|message| message.tag)))? else { break };
            self.open.push_back((id, self.posted, spans));
            self.posted += 1;
            self.process.send_control_messages(usize::from(self.posted > scenario.warm));
        }
        Ok(())
    }

    /// Ends the open receive at this place if it is done, and checks its bytes and the one behind them.
    fn take(&mut self, place: usize) -> Result<bool, Failure> {
        let Process { scenario, end, machine, progress, .. } = &mut self.process;
        let Some(sizes) = end.take(self.open[place].0)? else { return Ok(false) };
        let (_, receive, spans) = self.open.remove(place).unwrap();
        for ((&message, span), size) in scenario.receives[receive].iter().zip(spans).zip(sizes) {
            let (bytes, len) = (machine.memory.remove(span), scenario.messages[message].len);
            assert!(
                size == len as u64 && bytes[..len] == *contents(message, len) && bytes[len] == 0,
                "message {message}"
            );
            progress.note_done(message);
        }
        Ok(true)
    }
}

impl Program for OurReceiver<'_> {
    fn poll(&mut self, has_started: bool) -> Result<(), Failure> {
        let scenario = self.process.scenario;
        self.post(if has_started { scenario.receives.len() } else { scenario.warm })?;
        self.process.begin(!self.open.is_empty())?;
        if self.open.is_empty() {
            if self.posted == scenario.receives.len() && !self.process.progress.is_over {
                self.process.finish();
            }
            return Ok(());
        }
        self.process.end.listen(&mut self.process.machine, Reading::Needed)?;
        if self.take(if scenario.tests_last_first { self.open.len() - 1 } else { 0 })? {
            return Ok(());
        }
        let Some(loss) = self.process.end.loss(&self.process.machine) else { return Ok(()) };
        // Whatever has landed by now counts as delivered.
        (0..self.open.len()).rev().try_for_each(|place| self.take(place).map(drop))?;
        Err(loss)
    }

    fn progress(&self) -> &Progress {
        &self.process.progress
    }

    fn leave(&mut self, ending: Ending) {
        self.process.leave(ending);
    }
}

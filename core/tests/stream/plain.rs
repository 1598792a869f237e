//! The two programs on one plain socket, as NCCL's Socket transport uses it: each message is its length and its bytes.

use crate::machine::{Failure, SharedKernel};
use crate::memory::contents;
use crate::run::{Program, Progress};
use crate::scenario::{Ending, SENDER, Scenario};

const LENGTH_BYTES: usize = 4;

pub struct Plain<'a> {
    scenario: &'a Scenario,
    kernel: SharedKernel,
    side: usize,
    /// The message that is being moved, and how much of it has been.
    message: usize,
    moved: usize,
    sink: Vec<u8>,
    progress: Progress,
}

impl<'a> Plain<'a> {
    pub fn new(scenario: &'a Scenario, kernel: &SharedKernel, side: usize) -> Self {
        kernel.borrow_mut().open(side, None);
        let progress = Progress::new(scenario);
        Self { scenario, kernel: kernel.clone(), side, message: 0, moved: 0, sink: Vec::new(), progress }
    }
}

impl Program for Plain<'_> {
    fn poll(&mut self, has_started: bool) -> Result<(), Failure> {
        let (kernel, messages) = (&mut *self.kernel.borrow_mut(), &self.scenario.messages);
        self.progress.has_lost_peer |= kernel.has_ended(self.side);
        while self.message < if has_started { messages.len() } else { self.scenario.warm } {
            let len = LENGTH_BYTES + messages[self.message].len;
            self.sink.resize(self.sink.len().max(len), 0);
            let moved = match self.side {
                SENDER => kernel.write(self.side, [&contents(0, len)[self.moved..], &[]]),
                _ => kernel.read(self.side, [&mut self.sink[self.moved..len], &mut []]),
            };
            self.moved += moved.map_err(Failure::Socket)?;
            if self.moved < len {
                return Ok(());
            }
            self.progress.note_done(self.message);
            (self.message, self.moved) = (self.message + 1, 0);
        }
        self.progress.is_over = self.message == messages.len();
        Ok(())
    }

    fn progress(&self) -> &Progress {
        &self.progress
    }

    fn leave(&mut self, _: Ending) {
        self.kernel.borrow_mut().close(self.side);
    }
}

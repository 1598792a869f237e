//! Relayed puts in the order of a CUDA stream.
//!
//! The stream runs into a gate: a kernel that says so in host memory, and waits. The put is then queued like any
//! other, and the gate opens once its source has been sent.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use putlane_platform::Result;

use putlane_platform::cuda::ordered::{GATES, PinnedWords};

/// One use of a gate.
#[derive(Clone, Copy)]
pub struct Gate {
    pub index: usize,
    pub turn: u64,
}

/// `T` describes a put.
pub struct Gates<T> {
    words: Arc<PinnedWords>,
    /// The latest turn of each gate; it is free once that has been opened. Turns only grow, so a kernel that looks
    /// late still finds its gate open.
    turns: Vec<u64>,
    next: usize,
    /// The puts whose stream has not come to them yet.
    ahead: Vec<(Gate, T)>,
}

impl Gate {
    pub fn open(self, words: &PinnedWords) {
        words.opened[self.index].store(self.turn, Release);
    }
}

impl<T> Gates<T> {
    pub fn new(words: Arc<PinnedWords>) -> Self {
        Self { words, turns: vec![0; GATES], next: 0, ahead: Vec::with_capacity(GATES) }
    }

    pub fn is_waiting(&self) -> bool {
        !self.ahead.is_empty()
    }

    /// Holds a put at a free gate. `None` means "not yet".
    pub fn add(&mut self, put: T) -> Option<Gate> {
        let is_free = |&index: &usize| self.words.opened[index].load(Acquire) == self.turns[index];
        let index = (self.next..GATES).chain(0..self.next).find(is_free)?;
        self.next = (index + 1) % GATES;
        self.turns[index] += 1;
        let gate = Gate { index, turn: self.turns[index] };
        self.ahead.push((gate, put));
        Some(gate)
    }

    /// Takes back a put whose kernel could not be launched.
    pub fn cancel(&mut self, gate: Gate) {
        self.ahead.retain(|(other, _)| other.index != gate.index);
        gate.open(&self.words);
    }

    /// Offers `queue` each put that its stream has come to. If it takes one, it must see to the gate's opening. True
    /// if it took any.
    pub fn progress(&mut self, mut queue: impl FnMut(Gate, &T) -> Result<bool>) -> Result<bool> {
        let before = self.ahead.len();
        for at in (0..before).rev() {
            let (gate, put) = &self.ahead[at];
            // Pairs with the kernel's fence, and brings the source's bytes with it.
            if self.words.reached[gate.index].load(Acquire) == gate.turn && queue(*gate, put)? {
                self.ahead.swap_remove(at);
            }
        }
        Ok(self.ahead.len() < before)
    }
}

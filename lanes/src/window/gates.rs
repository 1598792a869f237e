//! Relayed puts in the order of a CUDA stream.
//!
//! The stream runs into a gate: a kernel that says so in host memory, and waits. The put is then queued like any
//! other, and the gate opens once its source has been sent.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::gpu::Words;
use super::member::Order;
use crate::Result;

/// How far a caller can run ahead of its streams.
pub const GATES: usize = 256;

#[derive(Clone, Copy)]
pub struct Gate {
    pub index: usize,
    pub ticket: u64,
}

impl Gate {
    pub fn open(self, words: &Words) {
        words.opened[self.index].store(self.ticket, Release);
    }
}

#[derive(Default)]
pub struct Gates {
    /// The latest ticket of each gate; it is free once that has been opened. Tickets only grow, so a kernel that
    /// looks late still finds its gate open.
    tickets: Vec<u64>,
    next: usize,
    /// The puts whose stream has not come to them yet.
    ahead: Vec<(Gate, Order)>,
}

impl Gates {
    pub fn make_room(&mut self) {
        self.tickets.resize(GATES, 0);
        self.ahead.reserve(GATES);
    }

    pub fn is_waiting(&self) -> bool {
        !self.ahead.is_empty()
    }

    /// Holds a put behind a free gate. `None` means "not yet".
    pub fn add(&mut self, words: &Words, mut order: Order) -> Option<Gate> {
        let is_free = |&index: &usize| words.opened[index].load(Acquire) == self.tickets[index];
        let index = (self.next..GATES).chain(0..self.next).find(is_free)?;
        self.next = (index + 1) % GATES;
        self.tickets[index] += 1;
        let gate = Gate { index, ticket: self.tickets[index] };
        order.source.iter_mut().for_each(|source| source.gate = Some(gate));
        self.ahead.push((gate, order));
        Some(gate)
    }

    /// Takes back a put whose kernel could not be launched.
    pub fn cancel(&mut self, words: &Words, gate: Gate) {
        self.ahead.retain(|(other, _)| other.index != gate.index);
        gate.open(words);
    }

    /// Offers `queue` each put that its stream has come to. True if it took one.
    pub fn progress(&mut self, words: &Words, mut queue: impl FnMut(&Order) -> Result<bool>) -> Result<bool> {
        let before = self.ahead.len();
        for at in (0..before).rev() {
            let (gate, order) = &self.ahead[at];
            // Pairs with the kernel's fence, and brings the source's bytes with it.
            if words.reached[gate.index].load(Acquire) == gate.ticket && queue(order)? {
                if order.source.is_none() {
                    gate.open(words);
                }
                self.ahead.swap_remove(at);
            }
        }
        Ok(self.ahead.len() < before)
    }
}

//! Relayed puts in the order of a CUDA stream.
//!
//! The stream runs into a gate: a kernel that says so in host memory, and waits. The put is then relayed like any
//! other, and the gate opens once its source has been sent.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use putlane_core::group::rma::{BufferKey, Payload, RelayedPut};
use putlane_platform::Result;
use putlane_platform::cuda::ordered::{GATES, Gpu};

use crate::group::local::Gate;
use crate::group::relay::Relay;
use crate::group::state::Front;

/// A put that waits until its stream comes to it.
#[derive(Clone, Copy)]
pub struct GatedPut {
    pub rank: usize,
    pub put: RelayedPut,
    /// `None` if it has no data.
    pub source: Option<BufferKey>,
}

/// The gates of a group's GPU.
pub struct Gates {
    gpu: Arc<Gpu>,
    /// The latest turn of each gate; it is free once that has been opened. Turns only grow, so a kernel that looks
    /// late still finds its gate open.
    turns: Vec<u64>,
    next: usize,
    /// The puts whose stream has not come to them yet.
    ahead: Vec<(Gate, GatedPut)>,
}

impl Gates {
    pub fn new(gpu: Arc<Gpu>) -> Self {
        Self { gpu, turns: vec![0; GATES], next: 0, ahead: Vec::with_capacity(GATES) }
    }

    /// Holds a put at a free gate. `None` means "not yet".
    pub fn add(&mut self, put: GatedPut) -> Option<Gate> {
        let is_free = |&index: &usize| self.gpu.words.opened[index].load(Acquire) == self.turns[index];
        let index = (self.next..GATES).chain(0..self.next).find(is_free)?;
        self.next = (index + 1) % GATES;
        self.turns[index] += 1;
        let gate = Gate { words: self.gpu.words.clone(), index, turn: self.turns[index] };
        self.ahead.push((gate.clone(), put));
        Some(gate)
    }

    /// Takes back a put whose kernel could not be launched.
    pub fn cancel(&mut self, gate: &Gate) {
        self.ahead.retain(|(other, _)| other.index != gate.index);
        gate.open();
    }
}

impl Front for Option<Gates> {
    fn progress(&mut self, relay: &mut Relay) -> Result<bool> {
        let Some(Gates { ahead, .. }) = self else { return Ok(false) };
        let before = ahead.len();
        for at in (0..before).rev() {
            let (gate, GatedPut { rank, put, source }) = &ahead[at];
            // Pairs with the kernel's fence, and brings the source's bytes with it.
            if gate.words.reached[gate.index].load(Acquire) == gate.turn
                && relay.put(*rank, put, source.map_or(Payload::Copied(&[]), Payload::Buffer))?.is_some()
            {
                let (gate, GatedPut { source, .. }) = ahead.swap_remove(at);
                match source.and_then(|key| relay.links.local.buffers.get_mut(key)) {
                    Some(source) => source.gate = Some(gate),
                    None => gate.open(),
                }
            }
        }
        Ok(ahead.len() < before)
    }

    fn is_waiting(&self) -> bool {
        self.as_ref().is_some_and(|gates| !gates.ahead.is_empty())
    }

    fn release_streams(&self) {
        if let Some(gates) = self {
            gates.gpu.release_streams();
        }
    }
}

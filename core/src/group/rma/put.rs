//! What one put writes, and its bounds check.

use crate::Error;
use crate::base::lanes::LaneId;
use crate::memory::region::{MemoryKind, RegionKey, Span};

/// The size of a batch's buffer.
pub const BATCH_BYTES: usize = 256 << 10;
/// On `tcp`, a put of up to this size travels inside its batch. Alone there, it still needs no data socket.
pub const MAX_CARRIED: u64 = 48 << 10;
/// On any lane, a put between host memories of up to this size does.
pub const MAX_COPIED: u64 = 4096;
/// A put into GPU memory of up to this size is read at once, and travels inside its batch.
pub const MAX_COPIED_FOR_GPU: u64 = 8;
/// The size and the alignment of a signal.
pub const SIGNAL_BYTES: u64 = 8;

/// The longest puts that travel inside their batch on a lane, from this kind of memory. From host memory, that holds only
/// for a target in host memory.
///
/// A message on `tcp` costs two system calls. The other lanes spare the CPU the copies that a batch would cost.
pub fn longest_in_batch(lane: LaneId, source: MemoryKind) -> u64 {
    match (lane, source) {
        (LaneId::Tcp, _) => MAX_CARRIED,
        (_, MemoryKind::Host) => MAX_COPIED,
        (_, MemoryKind::Gpu) => 0,
    }
}

/// A word of the target that takes a value once the data before it has landed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal {
    /// Where it lies in the target.
    pub offset: u64,
    /// What it becomes, or the least value to wait for.
    pub value: u64,
}

impl Signal {
    /// Whether it is a whole, aligned word of a target of `size` bytes.
    pub fn check(self, size: u64) -> Result<(), Error> {
        if !self.offset.is_multiple_of(SIGNAL_BYTES) {
            return Err(Error::Invalid("a signal's offset must be a multiple of 8"));
        }
        Span { base: 0, len: size }.offset_of(word_of(self)).map(drop)
    }
}

/// The offsets of a signal's word. It is no method, since `putlane-api` shows those of [`Signal`].
#[inline]
pub fn word_of(signal: Signal) -> Span {
    Span { base: signal.offset, len: SIGNAL_BYTES }
}

/// What a put's signal does to its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Store,
    Add,
}

/// An addition or a store to a word in GPU memory. It lands whole, and after all earlier ones of its copier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Update {
    /// The word's address.
    pub word: u64,
    pub value: u64,
    pub effect: Effect,
}

impl Update {
    /// What a word that holds `old` becomes.
    pub fn applied_to(self, old: u64) -> u64 {
        match self.effect {
            Effect::Store => self.value,
            Effect::Add => old.wrapping_add(self.value),
        }
    }
}

/// A number that the target adds to one of its words, once all that came before has landed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addition {
    /// The word's region, which need not be that of any data.
    pub region: RegionKey,
    pub signal: Signal,
}

/// What one put writes in its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Put {
    /// Where the data goes.
    pub offset: u64,
    /// Its length, which may be 0.
    pub len: u64,
    /// What follows it.
    pub signal: Option<Signal>,
}

impl Put {
    /// Whether all of it lies in a target of `size` bytes, with the signal clear of the data.
    #[inline]
    pub fn check(&self, size: u64) -> Result<(), Error> {
        let data = Span { base: self.offset, len: self.len };
        Span { base: 0, len: size }.offset_of(data)?;
        let Some(signal) = self.signal else { return Ok(()) };
        signal.check(size)?;
        if self.len > 0 && data.overlaps(word_of(signal)) {
            return Err(Error::Invalid("the signal lies inside the data"));
        }
        Ok(())
    }
}

/// A put that its target lands, because the origin has not mapped the memory.
#[derive(Clone, Copy, Debug)]
pub struct RelayedPut {
    /// The target's region, and where that lives.
    pub region: RegionKey,
    pub kind: MemoryKind,
    pub put: Put,
    /// Only a put without a signal may be followed by an addition.
    pub addition: Option<Addition>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_put_and_its_signal_stay_inside_and_apart() {
        let check = |offset, len, at: Option<u64>| {
            Put { offset, len, signal: at.map(|offset| Signal { offset, value: 1 }) }.check(64).is_ok()
        };
        assert!(check(0, 64, None) && check(64, 0, None) && check(0, 56, Some(56)) && check(9, 0, Some(8)));
        assert!(!check(1, 64, None) && !check(65, 0, None) && !check(8, u64::MAX, None));
        assert!(!check(0, 0, Some(64)) && !check(0, 0, Some(4)) && !check(0, 0, Some(u64::MAX - 7)));
        assert!(!check(0, 57, Some(56)) && !check(15, 1, Some(8)));
    }
}

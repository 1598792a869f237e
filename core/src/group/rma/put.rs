//! What one put writes, and its bounds check.

use crate::Error;
use crate::memory::region::Span;

/// The size of a batch's buffer.
pub const BATCH_BYTES: usize = 32 << 10;
/// A put into host memory of up to this size travels inside its batch.
pub const MAX_COPIED: u64 = 4096;
/// The same for a put into GPU memory.
pub const MAX_COPIED_FOR_GPU: u64 = 8;
/// The size and the alignment of a signal.
pub const SIGNAL_BYTES: u64 = 8;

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
        Span { base: 0, len: size }.offset_of(self.place()).map(drop)
    }

    /// Its offsets in the target.
    #[inline]
    pub fn place(self) -> Span {
        Span { base: self.offset, len: SIGNAL_BYTES }
    }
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
    pub region: u64,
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
        if self.len > 0 && data.overlaps(signal.place()) {
            return Err(Error::Invalid("the signal lies inside the data"));
        }
        Ok(())
    }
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

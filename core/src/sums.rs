//! Additions to words in GPU memory, made of copies alone.
//!
//! Without MPS a kernel of ours would wait for the application's to be preempted, and a copy does not. So the words are
//! read, added to on the CPU, and written back, in rounds. That is sound only while nothing else writes them.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Release};

use heapless::{Deque, Vec};

const ROUND: usize = 64;
const WAITING: usize = 256;
const HIGH_HALF: u64 = u64::MAX << 32;

/// Pinned memory with two words for each addition of a round: its word's value before, and after.
pub type Scratch = [[AtomicU64; 2]; ROUND];

/// One stream of 8-byte copies, which run in order.
pub trait WordCopier {
    type Error;

    fn read(&mut self, word: u64, into: &AtomicU64) -> Result<(), Self::Error>;
    /// The word may change a half at a time.
    fn write(&mut self, word: u64, from: &AtomicU64) -> Result<(), Self::Error>;
    fn is_idle(&mut self) -> Result<bool, Self::Error>;
}

/// Additions take effect in the order in which they were pushed.
#[derive(Default)]
pub struct Sums {
    /// Each has a word's address and what to add.
    waiting: Deque<(u64, u64), WAITING>,
    round: Vec<(u64, u64), ROUND>,
    is_writing: bool,
    pushed: u32,
}

impl Sums {
    /// Returns the addition's ticket. `None` means "not yet".
    pub fn push(&mut self, word: u64, value: u64) -> Option<u32> {
        self.waiting.push_back((word, value)).ok()?;
        self.pushed = self.pushed.wrapping_add(1);
        Some(self.pushed)
    }

    pub fn is_done(&self, ticket: u32) -> bool {
        self.pushed.wrapping_sub(ticket) as usize >= self.waiting.len() + self.round.len()
    }

    /// Starts the next copies, if those before have ended. After an error the additions are lost.
    pub fn progress<C: WordCopier>(&mut self, scratch: &Scratch, copier: &mut C) -> Result<(), C::Error> {
        if !self.round.is_empty() {
            if !copier.is_idle()? {
                return Ok(());
            }
            self.is_writing = !self.is_writing;
            if self.is_writing {
                return self.write_round(scratch, copier);
            }
            self.round.clear();
        }
        while !self.round.is_full()
            && let Some((word, value)) = self.waiting.pop_front()
        {
            if self.latest_on(word, self.round.len()).is_none() {
                copier.read(word, &scratch[self.round.len()][0])?;
            }
            let _ = self.round.push((word, value));
        }
        Ok(())
    }

    fn write_round<C: WordCopier>(&self, scratch: &Scratch, copier: &mut C) -> Result<(), C::Error> {
        // What the GPU holds when a run of additions to one word begins. Only the run's last sum is written.
        let mut held = None;
        for (index, &(word, value)) in self.round.iter().enumerate() {
            let [before, after] = &scratch[index];
            let old =
                self.latest_on(word, index).map_or(before, |earlier| &scratch[earlier][1]).load(Acquire);
            let (first, sum) = (*held.get_or_insert(old), old.wrapping_add(value));
            after.store(sum, Release);
            if self.round.get(index + 1).is_some_and(|&(next, _)| next == word) {
                continue;
            }
            // The new high half beside the old low one could look like a later signal, so the low half goes first.
            if (first ^ sum) & HIGH_HALF != 0 {
                before.store(first & HIGH_HALF | sum & !HIGH_HALF, Release);
                copier.write(word, before)?;
            }
            copier.write(word, after)?;
            held = None;
        }
        Ok(())
    }

    /// The last addition to a word among the round's first `count`.
    fn latest_on(&self, word: u64, count: usize) -> Option<usize> {
        self.round[..count].iter().rposition(|&(other, _)| other == word)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Its copies run when it is asked for the second time, and write the high half first.
    struct LateGpu<'a> {
        scratch: &'a Scratch,
        words: [u64; 3],
        queued: std::vec::Vec<(usize, &'a AtomicU64, bool)>,
        was_asked: bool,
        /// Every state that a kernel could have seen.
        seen: std::vec::Vec<[u64; 3]>,
    }

    impl LateGpu<'_> {
        fn queue(&mut self, word: u64, place: &AtomicU64, is_write: bool) -> Result<(), ()> {
            let place =
                self.scratch.as_flattened().iter().find(|&other| core::ptr::eq(other, place)).ok_or(())?;
            self.queued.push((word as usize, place, is_write));
            Ok(())
        }
    }

    impl WordCopier for LateGpu<'_> {
        type Error = ();

        fn read(&mut self, word: u64, into: &AtomicU64) -> Result<(), ()> {
            self.queue(word, into, false)
        }

        fn write(&mut self, word: u64, from: &AtomicU64) -> Result<(), ()> {
            self.queue(word, from, true)
        }

        fn is_idle(&mut self) -> Result<bool, ()> {
            self.was_asked = !self.was_asked;
            for (word, place, is_write) in self.queued.extract_if(.., |_| !self.was_asked) {
                if !is_write {
                    place.store(self.words[word], Release);
                }
                for half in [HIGH_HALF, !HIGH_HALF] {
                    self.words[word] = self.words[word] & !half | place.load(Acquire) & half;
                    self.seen.push(self.words);
                }
            }
            Ok(!self.was_asked)
        }
    }

    #[test]
    fn no_word_ever_shows_more_than_its_turn_allows() {
        let scratch: Scratch = core::array::from_fn(|_| Default::default());
        let first = [7, u64::from(u32::MAX) - 40, 0];
        let mut gpu =
            LateGpu { scratch: &scratch, words: first, queued: vec![], was_asked: false, seen: vec![] };
        let (mut rng, mut sums, mut history) = (fastrand::Rng::with_seed(1), Sums::default(), vec![first]);
        let mut tickets = vec![];
        while history.len() < 3000 || !sums.is_done(tickets[tickets.len() - 1]) {
            for _ in 0..if history.len() < 3000 { rng.usize(..60) } else { 0 } {
                let (word, value) = (rng.usize(..3), *rng.choice(&[1, 5, 3 << 30]).unwrap());
                let Some(ticket) = sums.push(word as u64, value) else { break };
                let mut state = history[history.len() - 1];
                state[word] += value;
                history.push(state);
                tickets.push(ticket);
            }
            sums.progress(&scratch, &mut gpu).unwrap();
            let done = tickets.iter().take_while(|&&ticket| sums.is_done(ticket)).count();
            assert_eq!(gpu.words, history[done]);
        }
        assert_eq!(gpu.words, history[history.len() - 1]);
        // At most one word is between two values, and none is above the next state that is true of all three.
        let mut true_states = gpu.seen.iter().filter(|state| history.contains(state)).peekable();
        for state in &gpu.seen {
            let next = **true_states.peek().unwrap();
            assert!((0..3).all(|word| state[word] <= next[word]));
            assert!((0..3).filter(|&word| state[word] != next[word]).count() <= 1);
            true_states.next_if(|&true_state| true_state == state);
        }
    }
}

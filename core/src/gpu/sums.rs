//! Additions and stores to words in GPU memory, made of copies alone.
//!
//! Without MPS a kernel of ours would wait for the application's to be preempted, and a copy does not. So the words are
//! read, changed on the CPU, and written back, in rounds. That is sound only while nothing else writes them.
//!
//! Such a copy may land a half at a time, which does no harm while one half keeps its value. A word whose halves both
//! change is written in a slower way that is whole.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Release};

use heapless::{Deque, Vec};

use crate::group::rma::Update;

const ROUND: usize = 64;
const WAITING: usize = 256;
const HIGH_HALF: u64 = u64::MAX << 32;

/// Pinned memory with two words for each update of a round: its word's value before, and after.
pub type Scratch = [[AtomicU64; 2]; ROUND];

/// One stream of 8-byte copies, which run in order.
pub trait WordCopier {
    type Error;

    fn read(&mut self, word: u64, into: &AtomicU64) -> Result<(), Self::Error>;
    /// The word may change a half at a time.
    fn write(&mut self, word: u64, from: &AtomicU64) -> Result<(), Self::Error>;
    /// The word changes at once, but that may wait for the GPU's turn.
    fn write_whole(&mut self, word: u64, from: &AtomicU64) -> Result<(), Self::Error>;
    fn is_idle(&mut self) -> Result<bool, Self::Error>;
}

/// Updates take effect in the order in which they were pushed.
#[derive(Default)]
pub struct Sums {
    waiting: Deque<Update, WAITING>,
    round: Vec<Update, ROUND>,
    is_writing: bool,
    pushed: u32,
}

impl Sums {
    /// Returns the update's ticket. `None` means "not yet".
    pub fn push(&mut self, update: Update) -> Option<u32> {
        self.waiting.push_back(update).ok()?;
        self.pushed = self.pushed.wrapping_add(1);
        Some(self.pushed)
    }

    pub fn is_done(&self, ticket: u32) -> bool {
        self.pushed.wrapping_sub(ticket) as usize >= self.waiting.len() + self.round.len()
    }

    /// Starts the next copies, if those before have ended. After an error the updates are lost.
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
            && let Some(update) = self.waiting.pop_front()
        {
            if self.latest_on(update.word, self.round.len()).is_none() {
                copier.read(update.word, &scratch[self.round.len()][0])?;
            }
            let _ = self.round.push(update);
        }
        Ok(())
    }

    fn write_round<C: WordCopier>(&self, scratch: &Scratch, copier: &mut C) -> Result<(), C::Error> {
        // What the GPU holds when a run of updates to one word begins. Only the run's last value is written.
        let mut held = None;
        for (index, update) in self.round.iter().enumerate() {
            let (word, [before, after]) = (update.word, &scratch[index]);
            let old =
                self.latest_on(word, index).map_or(before, |earlier| &scratch[earlier][1]).load(Acquire);
            let (first, new) = (*held.get_or_insert(old), update.applied_to(old));
            after.store(new, Release);
            if self.round.get(index + 1).is_some_and(|next| next.word == word) {
                continue;
            }
            if (first ^ new) & HIGH_HALF != 0 && (first ^ new) & !HIGH_HALF != 0 {
                copier.write_whole(word, after)?;
            } else {
                copier.write(word, after)?;
            }
            held = None;
        }
        Ok(())
    }

    /// The last update of a word among the round's first `count`.
    fn latest_on(&self, word: u64, count: usize) -> Option<usize> {
        self.round[..count].iter().rposition(|other| other.word == word)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::rma::Effect;

    const READ: &[u64] = &[];
    const IN_HALVES: &[u64] = &[HIGH_HALF, !HIGH_HALF];
    const WHOLE: &[u64] = &[u64::MAX];

    /// Its copies run when it is asked for the second time.
    struct LateGpu<'a> {
        scratch: &'a Scratch,
        words: [u64; 3],
        /// Each has the bits that its steps write.
        queued: std::vec::Vec<(usize, &'a AtomicU64, &'static [u64])>,
        was_asked: bool,
        /// Every state that a kernel could have seen.
        seen: std::vec::Vec<[u64; 3]>,
    }

    impl LateGpu<'_> {
        fn queue(&mut self, word: u64, place: &AtomicU64, steps: &'static [u64]) -> Result<(), ()> {
            let place =
                self.scratch.as_flattened().iter().find(|&other| core::ptr::eq(other, place)).ok_or(())?;
            self.queued.push((word as usize, place, steps));
            Ok(())
        }
    }

    impl WordCopier for LateGpu<'_> {
        type Error = ();

        fn read(&mut self, word: u64, into: &AtomicU64) -> Result<(), ()> {
            self.queue(word, into, READ)
        }

        fn write(&mut self, word: u64, from: &AtomicU64) -> Result<(), ()> {
            self.queue(word, from, IN_HALVES)
        }

        fn write_whole(&mut self, word: u64, from: &AtomicU64) -> Result<(), ()> {
            let changed = self.words[word as usize] ^ from.load(Acquire);
            let is_first = self.queued.iter().all(|&(other, ..)| other != word as usize);
            assert!(!is_first || IN_HALVES.iter().all(|half| changed & half != 0), "it need not have waited");
            self.queue(word, from, WHOLE)
        }

        fn is_idle(&mut self) -> Result<bool, ()> {
            self.was_asked = !self.was_asked;
            for (word, place, steps) in self.queued.extract_if(.., |_| !self.was_asked) {
                if steps == READ {
                    place.store(self.words[word], Release);
                }
                for bits in steps {
                    self.words[word] = self.words[word] & !bits | place.load(Acquire) & bits;
                    self.seen.push(self.words);
                }
            }
            Ok(!self.was_asked)
        }
    }

    #[test]
    fn the_words_only_ever_show_what_the_updates_make_in_order() {
        let scratch: Scratch = core::array::from_fn(|_| Default::default());
        let first = [7, u64::from(u32::MAX) - 40, 0];
        let mut gpu =
            LateGpu { scratch: &scratch, words: first, queued: vec![], was_asked: false, seen: vec![] };
        let (mut rng, mut sums, mut history) = (fastrand::Rng::with_seed(1), Sums::default(), vec![first]);
        let mut tickets = vec![];
        while history.len() < 3000 || !sums.is_done(tickets[tickets.len() - 1]) {
            for _ in 0..if history.len() < 3000 { rng.usize(..60) } else { 0 } {
                let (word, value) = (rng.usize(..3), *rng.choice(&[1, 5, 3 << 30, 1 << 33]).unwrap());
                let effect = if rng.u8(..4) == 0 { Effect::Store } else { Effect::Add };
                let Some(ticket) = sums.push(Update { word: word as u64, value, effect }) else { break };
                let mut state = history[history.len() - 1];
                state[word] = if effect == Effect::Add { state[word] + value } else { value };
                history.push(state);
                tickets.push(ticket);
            }
            sums.progress(&scratch, &mut gpu).unwrap();
            let done = tickets.iter().take_while(|&&ticket| sums.is_done(ticket)).count();
            assert_eq!(gpu.words, history[done]);
        }
        assert_eq!(gpu.words, history[history.len() - 1]);
        let mut true_states = history.iter().peekable();
        for state in &gpu.seen {
            while true_states.next_if(|&true_state| true_state != state).is_some() {}
            assert_eq!(true_states.peek(), Some(&state));
        }
    }
}

//! The instructions in which a warp's threads meet.

use std::cell::{Cell, RefCell};
use std::task::Poll;

use putlane_kernels::Bits;
use putlane_kernels::collective::{MAX_RANKS, WARP};

/// What a meeting gives every thread.
#[derive(Clone, Copy, Default)]
pub struct Outcome {
    pub lowest_bits: [Bits; MAX_RANKS],
    pub of_first_lane: [Bits; MAX_RANKS],
}

/// A thread that leaves while the others meet makes them wait for ever.
#[derive(Default)]
pub struct Warp {
    arrived: Cell<u32>,
    meetings: Cell<u64>,
    /// That of the meeting under way, and of the one before, which some threads have yet to read.
    outcomes: RefCell<[Outcome; 2]>,
}

impl Warp {
    /// Waits for the other threads, and returns what `pick` takes of the outcome.
    pub async fn meet<const N: usize>(
        &self,
        lane: u32,
        values: [Bits; N],
        pick: impl FnOnce(&Outcome) -> &[Bits; MAX_RANKS],
    ) -> [Bits; N] {
        let meeting = self.meetings.get();
        self.arrive(lane, &values);
        std::future::poll_fn(|_| if self.meetings.get() > meeting { Poll::Ready(()) } else { Poll::Pending })
            .await;
        let outcomes = self.outcomes.borrow();
        let picked = pick(&outcomes[meeting as usize % 2]);
        std::array::from_fn(|index| picked[index])
    }

    fn arrive(&self, lane: u32, values: &[Bits]) {
        let outcome = &mut self.outcomes.borrow_mut()[self.meetings.get() as usize % 2];
        if self.arrived.get() == 0 {
            outcome.lowest_bits = Default::default();
        }
        for (index, words) in values.iter().enumerate() {
            outcome.lowest_bits[index] =
                [0, 1].map(|word| outcome.lowest_bits[index][word] | (words[word] & 1) << lane);
            if lane == 0 {
                outcome.of_first_lane[index] = words.map(|word| word & u64::from(u32::MAX));
            }
        }
        self.arrived.set((self.arrived.get() + 1) % WARP);
        self.meetings.set(self.meetings.get() + u64::from(self.arrived.get() == 0));
    }
}

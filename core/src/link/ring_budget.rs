//! Shares pinned memory out among a process's staging rings.
//!
//! A connection that carries GPU buffers may pin all of its ring. A process with few connections needs long rings to
//! keep PCIe busy, and one with many does not, so later connections get shorter ones.

/// How many rings may be of the wanted size, and how many a quarter of it. Any others are a sixteenth.
const PLACES: [u32; 2] = [24, 48];

/// One ring's place in a [`RingBudget`].
#[derive(Clone, Copy, Debug)]
pub struct Share(usize);

#[derive(Default)]
pub struct RingBudget {
    taken: [u32; PLACES.len() + 1],
}

impl RingBudget {
    /// The best place that is free.
    pub fn take(&mut self) -> Share {
        let tier = (0..PLACES.len()).find(|&tier| self.taken[tier] < PLACES[tier]).unwrap_or(PLACES.len());
        self.taken[tier] += 1;
        Share(tier)
    }

    pub fn give_back(&mut self, Share(tier): Share) {
        self.taken[tier] -= 1;
    }
}

impl Share {
    /// The size of its ring, before any lower limit.
    pub fn of(self, wanted: u32) -> u32 {
        wanted >> (2 * self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_that_is_given_back_goes_to_the_next_ring() {
        let mut budget = RingBudget::default();
        let shares: Vec<_> = (0..100).map(|_| budget.take()).collect();
        assert_eq!([0, 23, 24, 71, 72].map(|index| shares[index].of(16)), [16, 16, 4, 4, 1]);
        budget.give_back(shares[3]);
        assert_eq!([budget.take().of(16), budget.take().of(16)], [16, 1]);
    }
}

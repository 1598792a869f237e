//! When a caller that polls makes a group's progress.
//!
//! NCCL's thread goes round without a pause: it tests every open request, hands over a few new operations, and asks for
//! progress. A step of progress in each of those calls would send every operation alone, and slow a round with the square of
//! the open requests. So there is one step a round, and none while operations trickle in.

/// A step is due after so many operations, however fast they come.
const MOST_HELD: u32 = 64;

/// Follows the calls of one group.
pub struct Rounds {
    /// A round that brings no more operations than this may be one of NCCL's that take one for each rank.
    ranks: u32,
    open: u32,
    /// In this round.
    fruitless_tests: u32,
    submitted: u32,
    /// Since the last step.
    held: u32,
    /// Whether the latest operation came while another was open.
    is_bursty: bool,
}

impl Rounds {
    pub fn new(ranks: usize) -> Self {
        Self { ranks: ranks as u32, open: 0, fruitless_tests: 0, submitted: 0, held: 0, is_bursty: false }
    }

    /// Returns whether a step is due. Operations that have been coming alone do not wait for others.
    pub fn after_submission(&mut self) -> bool {
        let is_due = !core::mem::replace(&mut self.is_bursty, self.open > 0) && self.open == 0;
        self.open += 1;
        (self.held, self.submitted) = if is_due { (0, 0) } else { (self.held + 1, self.submitted + 1) };
        is_due
    }

    pub fn note_ended(&mut self) {
        self.open = self.open.saturating_sub(1);
    }

    /// A test has found its request open. Returns whether a step is due, as it must be for a caller that only tests.
    pub fn after_test(&mut self) -> bool {
        self.fruitless_tests += 1;
        self.fruitless_tests > self.open && self.after_round()
    }

    /// The caller has asked for progress. Returns whether a step is due.
    pub fn after_round(&mut self) -> bool {
        let is_due = !(1..=self.ranks).contains(&self.submitted) || self.held >= MOST_HELD;
        (self.fruitless_tests, self.submitted) = (0, 0);
        self.held = if is_due { 0 } else { self.held };
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rounds of NCCL's that have a step, if each brings so many operations.
    fn steps(rounds: &mut Rounds, operations: &[usize]) -> Vec<usize> {
        let mut has_step = |&round: &usize| {
            assert!((0..rounds.open).all(|_| !rounds.after_test()));
            (0..operations[round]).fold(false, |is_due, _| is_due | rounds.after_submission())
                | rounds.after_round()
        };
        let steps = (0..operations.len()).filter(&mut has_step).collect();
        (0..rounds.open).for_each(|_| rounds.note_ended());
        steps
    }

    #[test]
    fn a_burst_leaves_in_one_step_and_a_long_one_in_several() {
        let rounds = &mut Rounds::new(2);
        assert_eq!(steps(rounds, &[1, 1, 1, 0]), [0, 3], "the first was taken to be alone");
        assert_eq!(steps(rounds, &[1, 2, 1, 0]), [3]);
        assert_eq!(steps(rounds, &[16, 1, 0]), [0, 2]);
        assert_eq!(steps(rounds, &[1; 130]), [63, 127]);
    }

    #[test]
    fn lone_operations_leave_at_once_again_after_a_burst() {
        let rounds = &mut Rounds::new(2);
        assert_eq!([&[2, 0][..], &[1, 0], &[1, 0]].map(|operations| steps(rounds, operations)[0]), [0, 1, 0]);
    }

    #[test]
    fn a_caller_that_only_tests_makes_progress() {
        let mut rounds = Rounds::new(2);
        assert_eq!([(); 2].map(|()| rounds.after_submission()), [true, false]);
        assert_eq!([(); 6].map(|()| rounds.after_test()), [false, false, false, false, false, true]);
    }
}

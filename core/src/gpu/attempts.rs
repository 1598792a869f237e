//! When to try a set-up that must wait for the application's kernels to end.

use crate::base::time::{Duration, Instant};

/// How long one attempt waits for them, and a kernel of ours for room. A kernel that runs longer may be waiting for the very call that we are in.
pub const PATIENCE: Duration = Duration::from_millis(50);

/// Counts the calls that want the set-up. A program whose kernels never end pays for ever fewer of them.
#[derive(Default)]
pub struct Attempts {
    calls: u64,
}

impl Attempts {
    /// Counts a call, and says whether it makes an attempt. Ranks that count the same calls get the same answers.
    pub fn is_due(&mut self) -> bool {
        self.calls += 1;
        self.calls.is_power_of_two()
    }
}

/// Tells from the numbers of our own CUDA graphs whether the application makes any, and so whether it may be capturing one.
pub struct GraphWatch {
    latest: u64,
    /// When we last saw that it had made one.
    noticed: Option<Instant>,
}

impl GraphWatch {
    /// The first graph of a process has the number 1.
    pub const NEW: Self = Self { latest: 0, noticed: None };
    /// No call of the driver shows that a capture has ended, so one is taken to last no longer than this.
    pub const LONGEST_CAPTURE: Duration = Duration::from_secs(2);

    /// The number in the driver's description of a graph.
    pub fn number_in(description: &str) -> Option<u64> {
        description.split_once("\"graph_")?.1.split_once('"')?.0.parse().ok()
    }

    /// Takes the number of a graph that we have just made.
    pub fn may_be_capturing(&mut self, number: u64, now: Instant) -> bool {
        if core::mem::replace(&mut self.latest, number) + 1 != number {
            self.noticed = Some(now);
        }
        self.noticed.is_some_and(|noticed| now - noticed < Self::LONGEST_CAPTURE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_graphs_that_are_not_ours_count_and_only_for_a_while() {
        let (mut watch, at) = (GraphWatch::NEW, |seconds| Instant::default() + Duration::from_secs(seconds));
        let answers = [(1, 0), (2, 0), (4, 9), (5, 10), (6, 11), (9, 11)]
            .map(|(number, seconds)| watch.may_be_capturing(number, at(seconds)));
        assert_eq!(answers, [false, false, true, true, false, true]);
        assert_eq!(
            ["label=\"graph_12\" graph[", "digraph dot {}"].map(GraphWatch::number_in),
            [Some(12), None]
        );
    }

    #[test]
    fn the_first_call_tries_and_a_million_cost_a_second() {
        let mut attempts = Attempts::default();
        assert!(attempts.is_due());
        let later = (1..1_000_000).filter(|_| attempts.is_due()).count() as u32;
        assert_eq!(PATIENCE * (1 + later), Duration::from_secs(1));
    }
}

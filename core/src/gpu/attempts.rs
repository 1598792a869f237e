//! When to try a set-up that must wait for the application's kernels to end.

use crate::base::time::Duration;

/// How long one attempt waits for them. A kernel that runs longer may be waiting for the very call that we are in.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_call_tries_and_a_million_cost_a_second() {
        let mut attempts = Attempts::default();
        assert!(attempts.is_due());
        let later = (1..1_000_000).filter(|_| attempts.is_due()).count() as u32;
        assert_eq!(PATIENCE * (1 + later), Duration::from_secs(1));
    }
}

//! When a connect calls again, and at which of the listener's addresses.

use crate::base::time::{Duration, Instant};

/// How long a call may stay unanswered before another address gets its turn. It doubles with each round.
const FIRST_TURN: Duration = Duration::from_secs(2);
/// The rounds that follow a sign that the listener is gone, in case it only dropped our call among those of strangers.
const ROUNDS_AFTER_REFUSAL: u32 = 3;

/// How long a connect goes on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Retries {
    /// How often each address is called again.
    pub count: u32,
    /// The pause after the first round. That after the n-th is n times as long, as in NCCL's Socket transport.
    pub pause: Duration,
    /// The first call that is made after this time is the last.
    pub limit: Option<Duration>,
    /// Whether a refusal counts as an outage, as it does for Socket. A firewall refuses as a dead process does.
    pub outlasts_refusals: bool,
}

/// Why a call has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallFailure {
    /// The time ran out, or the machine could not be found.
    NoAnswer,
    /// Nothing listens there.
    Refused,
    /// The listener took the call and closed it.
    Dropped,
    /// Waiting does not mend it, as when there is no route.
    Hopeless,
}

/// Calls a listener's addresses in rounds.
pub struct Redial {
    retries: Retries,
    addresses: usize,
    /// One bit for each address that is still worth calling.
    hopeful: u32,
    current: usize,
    round: u32,
    began: Instant,
    /// When the current call is due, or was made.
    call_at: Instant,
    /// The round of the first sign that the listener is gone.
    refused_in: Option<u32>,
}

impl Redial {
    /// There must be 1 to 31 addresses.
    pub fn new(retries: Retries, addresses: usize, now: Instant) -> Self {
        let hopeful = (1 << addresses) - 1;
        Self { retries, addresses, hopeful, current: 0, round: 0, began: now, call_at: now, refused_in: None }
    }

    /// The address to call, once it is time.
    pub fn next_call(&mut self, now: Instant) -> Option<usize> {
        let is_due = now >= self.call_at;
        self.call_at = self.call_at.max(now);
        is_due.then_some(self.current)
    }

    /// Whether a call that has not gone through should fail, for the sake of another address.
    pub fn is_overdue(&self, now: Instant) -> bool {
        let doublings = if self.refused_in.is_some() { 0 } else { self.round.min(6) };
        let turn =
            if self.refused_in.is_some_and(|round| self.round > round) { FIRST_TURN / 4 } else { FIRST_TURN };
        self.hopeful.count_ones() > 1 && now - self.call_at >= turn * (1 << doublings)
    }

    /// Notes that the current call has failed. False if no other follows.
    pub fn fail(&mut self, now: Instant, failure: CallFailure) -> bool {
        let seems_gone = match failure {
            CallFailure::Refused => self.refused_in.is_some() || !self.retries.outlasts_refusals,
            other => other == CallFailure::Dropped,
        };
        if seems_gone && self.round - *self.refused_in.get_or_insert(self.round) >= ROUNDS_AFTER_REFUSAL {
            return false;
        }
        if failure == CallFailure::Hopeless {
            self.hopeful &= !(1 << self.current);
        }
        let mut in_turn = (1..=self.addresses).map(|step| (self.current + step) % self.addresses);
        let Some(next) = in_turn.find(|address| self.hopeful >> address & 1 == 1) else { return false };
        let (ends_round, called_after) = (next <= self.current, self.call_at - self.began);
        (self.current, self.call_at) = (next, now);
        if !ends_round {
            return true;
        }
        self.round = self.round.saturating_add(1);
        self.call_at = now + self.retries.pause.saturating_mul(self.round);
        self.round <= self.retries.count && self.retries.limit.is_none_or(|limit| called_after < limit)
    }
}

#[cfg(test)]
mod tests {
    use CallFailure::{Dropped, Hopeless, NoAnswer, Refused};

    use super::*;

    const SOCKET: Retries =
        Retries { count: 34, pause: Duration::from_millis(100), limit: None, outlasts_refusals: true };
    const GROUP: Retries = Retries { outlasts_refusals: false, ..SOCKET };

    /// The address and the millisecond of each call. Each address fails at once in its way, or never answers.
    fn calls(retries: Retries, failures: &[Option<CallFailure>]) -> Vec<(usize, u64)> {
        let (mut redial, mut calls) = (Redial::new(retries, failures.len(), Instant::default()), Vec::new());
        let mut open = None;
        for millisecond in (0..).step_by(50) {
            let now = Instant::default() + Duration::from_millis(millisecond);
            while let Some(address) =
                open.or_else(|| redial.next_call(now).inspect(|&address| calls.push((address, millisecond))))
            {
                let failure = failures[address].or(redial.is_overdue(now).then_some(NoAnswer));
                open = failure.is_none().then_some(address);
                match failure {
                    Some(failure) if !redial.fail(now, failure) => return calls,
                    Some(_) => {}
                    None => break,
                }
            }
        }
        unreachable!()
    }

    #[test]
    fn one_address_is_called_as_socket_calls_it() {
        for failure in [NoAnswer, Refused] {
            let calls = calls(SOCKET, &[Some(failure)]);
            assert_eq!(
                (calls.len(), &calls[..3], calls[34].1),
                (35, &[(0, 0), (0, 100), (0, 300)][..], 59_500)
            );
        }
        assert_eq!(calls(SOCKET, &[Some(Hopeless)]).len(), 1);
        assert_eq!(calls(Retries { count: 0, ..SOCKET }, &[Some(NoAnswer)]).len(), 1);
        assert_eq!(
            calls(Retries { limit: Some(Duration::from_secs(2)), ..SOCKET }, &[Some(NoAnswer)]).len(),
            7
        );
    }

    #[test]
    fn a_listener_that_is_gone_is_soon_given_up() {
        assert_eq!(calls(SOCKET, &[Some(Dropped)]).last(), Some(&(0, 600)));
        assert_eq!(calls(GROUP, &[Some(Refused)]).last(), Some(&(0, 600)));
        assert_eq!(calls(GROUP, &[Some(Refused), None]).last(), Some(&(0, 3600)));
    }

    #[test]
    fn addresses_take_turns_that_grow_longer() {
        let calls = calls(Retries { count: 1, ..GROUP }, &[None, Some(Hopeless), Some(NoAnswer)]);
        assert_eq!(calls, [(0, 0), (1, 2000), (2, 2000), (0, 2100), (2, 6100)]);
    }
}

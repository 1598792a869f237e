//! When a connection reads its socket, when it counts as idle, and when its peer counts as lost.

use crate::base::time::{Duration, Instant};

/// How often a busy connection reads its socket.
const LISTEN_PERIOD: Duration = Duration::from_millis(1);
/// A peer's last data may still be on its way when its socket closes.
pub const LOSS_GRACE: Duration = Duration::from_millis(250);
/// After this long without a call, a connection counts as idle.
const IDLE_AFTER: Duration = Duration::from_secs(1);

/// The timers of one end of a connection. `E` says why the peer went away.
pub struct Liveness<E> {
    last_call: Instant,
    next_listen: Instant,
    loss: Option<(Instant, E)>,
}

impl<E> Liveness<E> {
    pub fn new(now: Instant) -> Self {
        Self { last_call: now, next_listen: now, loss: None }
    }

    /// Starts a data-path call. True if it is time to read the socket.
    #[inline]
    pub fn begin_call(&mut self, now: Instant) -> bool {
        self.last_call = now;
        let is_due = now >= self.next_listen;
        if is_due {
            self.next_listen = now + LISTEN_PERIOD;
        }
        is_due
    }

    pub fn is_idle(&self, now: Instant) -> bool {
        now - self.last_call > IDLE_AFTER
    }

    /// Notes a sign that the peer is gone. The first one counts.
    pub fn lose(&mut self, now: Instant, cause: E) {
        self.loss.get_or_insert((now, cause));
    }

    /// Notes the peer's own account of its failure, which says more than a broken pipe that was noticed first.
    pub fn hear_failure(&mut self, now: Instant, cause: E) {
        self.loss = Some((now, cause));
    }

    /// Why the peer is gone, from the first sign on.
    #[inline]
    pub fn loss(&self) -> Option<&E> {
        self.loss.as_ref().map(|(_, cause)| cause)
    }

    /// Why the peer is gone, once nothing more can come from it. The clock is read only after a loss.
    #[inline]
    pub fn final_loss(&self, now: impl FnOnce() -> Instant) -> Option<&E> {
        self.loss.as_ref().filter(|(since, _)| now() - *since > LOSS_GRACE).map(|(_, cause)| cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Instant = Instant::from_nanos(7);
    const TICK: Duration = Duration::from_nanos(1);

    #[test]
    fn a_loss_is_final_only_after_the_grace_and_the_peers_own_account_wins() {
        let mut liveness = Liveness::new(START);
        liveness.lose(START, "pipe");
        liveness.lose(START + LOSS_GRACE, "later");
        assert_eq!((liveness.loss(), liveness.final_loss(|| START + LOSS_GRACE)), (Some(&"pipe"), None));
        assert_eq!(liveness.final_loss(|| START + LOSS_GRACE + TICK), Some(&"pipe"));
        liveness.hear_failure(START, "its reason");
        assert_eq!(liveness.loss(), Some(&"its reason"));
    }

    #[test]
    fn silence_makes_a_connection_idle_and_never_lost() {
        let mut liveness = Liveness::<()>::new(START);
        let listens = [START, START + TICK, START + LISTEN_PERIOD].map(|now| liveness.begin_call(now));
        assert_eq!(listens, [true, false, true]);
        let last = START + LISTEN_PERIOD;
        assert!(!liveness.is_idle(last + IDLE_AFTER) && liveness.is_idle(last + IDLE_AFTER + TICK));
        assert_eq!(liveness.final_loss(|| last + Duration::MAX), None);
    }
}

//! A team's collectives: their labels, which of them another rank has declined, and how each post ends.
//!
//! All ranks make their collectives in the same order, so the count of those made so far is a *label* that they share.
//! A rank that will not post one tells the others, whose requests then fail rather than wait.

use core::marker::PhantomData;

use crate::Error;
use crate::base::fifo::Fifo;
use crate::base::time::Instant;

/// One post. `T` is the caller's way of reporting its end.
pub struct Flight<T> {
    /// The number of its exchange.
    pub number: u64,
    pub label: u64,
    pub deadline: Option<Instant>,
    pub report: T,
}

/// How a post has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Done,
    /// Its own deadline ended the team's exchanges.
    TimedOut,
    /// Something else did.
    Failed,
}

/// `F` queues the posts in flight. `D` queues the labels that were declined ahead of us, each with its reason `E`.
pub struct Ledger<T, E, F, D> {
    in_flight: F,
    declined: D,
    next_label: u64,
    timed_out: Option<u64>,
    items: PhantomData<(T, E)>,
}

impl<T, E, F: Default, D: Default> Default for Ledger<T, E, F, D> {
    fn default() -> Self {
        Self {
            in_flight: F::default(),
            declined: D::default(),
            next_label: 0,
            timed_out: None,
            items: PhantomData,
        }
    }
}

impl<T, E, F: Fifo<Flight<T>>, D: Fifo<(u64, E)>> Ledger<T, E, F, D> {
    /// The next collective's label, and the reason if another rank has declined it.
    #[inline]
    pub fn take_label(&mut self) -> (u64, Option<E>) {
        let (label, mut reason) = (self.next_label, None);
        self.next_label += 1;
        for _ in 0..self.declined.count() {
            match self.declined.pop() {
                Some((declined, why)) if declined == label => reason = Some(why),
                Some(later) => drop(self.declined.push(later)),
                None => {}
            }
        }
        (label, reason)
    }

    /// Another rank posts nothing with this label from exchange `posted` on. If we are waiting for it, or cannot
    /// remember that, the reason comes back, and the team's exchanges must fail with it.
    pub fn peer_declined(&mut self, label: u64, posted: u64, reason: E) -> Result<(), E> {
        if label >= self.next_label {
            return self.declined.push((label, reason)).map_err(|(_, reason)| reason);
        }
        let is_awaited = self.flights().any(|flight| flight.label == label && flight.number >= posted);
        if is_awaited { Err(reason) } else { Ok(()) }
    }

    pub fn post(&mut self, flight: Flight<T>) -> Result<(), Error> {
        self.in_flight.push(flight).map_err(|_| Error::Full("queue of collectives"))
    }

    /// The exchange of the oldest post that has not been reported.
    #[inline]
    pub fn oldest(&self) -> Option<u64> {
        self.in_flight.get(0).map(|flight| flight.number)
    }

    /// Whether a post that has not finished is past its deadline, which must end the team's exchanges. The clock is
    /// read only for posts that have one.
    #[inline]
    pub fn is_overdue(&mut self, finished: u64, now: impl Fn() -> Instant) -> bool {
        let is_late =
            |flight: &&Flight<T>| flight.number >= finished && flight.deadline.is_some_and(|at| now() > at);
        let late = self.flights().find(is_late).map(|flight| flight.number);
        self.timed_out = self.timed_out.or(late);
        late.is_some()
    }

    /// Takes the oldest post if it has ended, given how many exchanges have finished and whether the rest have failed.
    #[inline]
    pub fn take_ended(&mut self, finished: u64, has_failed: bool) -> Option<(T, Ending)> {
        let ending = match self.oldest()? {
            number if number < finished => Ending::Done,
            _ if !has_failed => return None,
            number if self.timed_out == Some(number) => Ending::TimedOut,
            _ => Ending::Failed,
        };
        self.in_flight.pop().map(|flight| (flight.report, ending))
    }

    fn flights<'a>(&'a self) -> impl Iterator<Item = &'a Flight<T>>
    where
        T: 'a,
    {
        (0..).map_while(|index| self.in_flight.get(index))
    }
}

#[cfg(test)]
mod tests {
    use heapless::Deque;

    use super::*;

    type Small = Ledger<u64, char, Deque<Flight<u64>, 4>, Deque<(u64, char), 2>>;

    fn with_posts(deadlines: [Option<u64>; 3]) -> Small {
        let mut ledger = Small::default();
        for (number, deadline) in (0..).zip(deadlines) {
            let (label, deadline) = (ledger.take_label().0, deadline.map(Instant::from_nanos));
            ledger.post(Flight { number, label, deadline, report: number }).unwrap();
        }
        ledger
    }

    #[test]
    fn a_decline_fails_only_what_waits_for_it_or_comes_later() {
        let mut ledger = with_posts([None; 3]);
        assert_eq!(ledger.peer_declined(1, 2, 'a'), Ok(()), "it had posted that one before");
        assert_eq!(ledger.peer_declined(1, 1, 'b'), Err('b'));
        assert_eq!([5, 4, 6].map(|label| ledger.peer_declined(label, 3, 'c')), [Ok(()), Ok(()), Err('c')]);
        let labels = [(); 4].map(|()| ledger.take_label());
        assert_eq!(labels, [(3, None), (4, Some('c')), (5, Some('c')), (6, None)]);
    }

    #[test]
    fn posts_end_in_order_and_only_the_late_one_times_out() {
        let mut ledger = with_posts([Some(1), None, Some(10)]);
        assert!(!ledger.is_overdue(1, || Instant::from_nanos(10)));
        assert_eq!([(); 2].map(|()| ledger.take_ended(1, false)), [Some((0, Ending::Done)), None]);
        assert!(ledger.is_overdue(1, || Instant::from_nanos(11)));
        let endings = [(); 3].map(|()| ledger.take_ended(1, true));
        assert_eq!(endings, [Some((1, Ending::Failed)), Some((2, Ending::TimedOut)), None]);
    }
}

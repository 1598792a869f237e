//! When the host copy of a call that outlives its return is filled, copied back and given up.
//!
//! The program holds Open MPI's own requests, so MPI's rules for them are Open MPI's to keep. What is ours is to notice
//! each completion that the program can notice, and to deliver the results exactly once before that.

use super::calls::{Call, Pattern};

pub const SUCCESS: i32 = 0;
/// Stands for the code of a call that did not return, because the program's error handler threw an exception.
pub const ERR_UNKNOWN: i32 = 14;
const ERR_TRUNCATE: i32 = 15;
const ERR_IN_STATUS: i32 = 18;
const ERR_PENDING: i32 = 19;

/// Open MPI's `MPI_Status`. Fortran passes an array of `INTEGER`, so it is no more aligned than that.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, packed(4))]
pub struct MpiStatus {
    pub source: i32,
    pub tag: i32,
    pub error: i32,
    pub cancelled: i32,
    pub bytes: usize,
}

/// How an operation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallOutcome {
    /// Its results are in the host copy. A receive has this many bytes, or as many of them as fit.
    Results { received: u64 },
    /// It failed, and the program's buffers stay as they are.
    Nothing,
}

impl CallOutcome {
    /// The outcome of an operation that has no status, or whose status says nothing that we need.
    pub const WHOLE: Self = Self::Results { received: u64::MAX };

    /// The outcome of an operation that ended with this code and status.
    pub fn of(code: i32, status: MpiStatus) -> Self {
        match code {
            // Only a receive looks at these two fields, which other kinds of request need not have set.
            SUCCESS | ERR_TRUNCATE => {
                Self::Results { received: if status.cancelled == 0 { status.bytes as u64 } else { 0 } }
            }
            _ => Self::Nothing,
        }
    }

    /// The outcome of a blocking call. Only a message can be cut short and still have results.
    pub fn of_call(call: &Call, code: i32, status: MpiStatus) -> Self {
        match call.pattern {
            Pattern::Message => Self::of(code, status),
            _ if code == SUCCESS => Self::WHOLE,
            _ => Self::Nothing,
        }
    }
}

/// The life of one operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OperationState {
    /// It has not been started, or is a persistent request between two starts.
    #[default]
    Inactive,
    /// Open MPI is using the host copy.
    Active,
    /// Its results are in the program's buffers, although its request has not been completed.
    Delivered,
}

impl OperationState {
    /// Its inputs are in the host copy.
    pub fn start(&mut self) {
        *self = Self::Active;
    }

    /// Open MPI is done with the host copy. Returns whether the results are still to be delivered.
    pub fn arrive(&mut self) -> bool {
        let is_due = self.is_active();
        if is_due {
            *self = Self::Delivered;
        }
        is_due
    }

    /// Its request was completed.
    pub fn deactivate(&mut self) {
        *self = Self::Inactive;
    }

    /// Whether its host copy must outlive a request that the program frees now.
    pub fn is_active(self) -> bool {
        self == Self::Active
    }
}

/// Which requests a wait or a test reports as complete.
#[derive(Clone, Copy, Debug)]
pub enum Completed<'a> {
    None,
    /// The one at this index, with the only status. It is negative if no request was active.
    One(i32),
    /// All of them, each with the status at its own index.
    All,
    /// The requests at these indices, with the statuses in the same order.
    Some(&'a [i32]),
}

impl Completed<'_> {
    /// The code by which to read the outputs of a wait or a test that ended with `code`, or `None` if it wrote none.
    ///
    /// Most codes leave open whether it refused its arguments or a request failed. `has_ended_any` then says whether it
    /// has ended a request, and `has_statuses` whether it has a status for each.
    pub fn reported_code(code: i32, has_statuses: bool, has_ended_any: impl FnOnce() -> bool) -> Option<i32> {
        match code {
            SUCCESS | ERR_TRUNCATE | ERR_IN_STATUS => Some(code),
            _ => has_ended_any().then_some(if has_statuses { ERR_IN_STATUS } else { code }),
        }
    }

    /// The index and the outcome of each complete request. The call returned `code`.
    pub fn outcomes(self, code: i32, statuses: &[MpiStatus]) -> impl Iterator<Item = (usize, CallOutcome)> {
        statuses.iter().enumerate().filter_map(move |(place, &status)| {
            let index = match self {
                Self::None => return None,
                Self::One(index) => index,
                Self::All => place as i32,
                Self::Some(indices) => *indices.get(place)?,
            };
            // Only with that code do the statuses hold errors. After one, a wait for all may leave others pending.
            let code = if code == ERR_IN_STATUS { status.error } else { code };
            (code != ERR_PENDING).then_some((usize::try_from(index).ok()?, CallOutcome::of(code, status)))
        })
    }
}

/// A one-sided operation's place among the others.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub window: usize,
    pub target: i32,
    /// How many were issued before it, on any window.
    pub number: u64,
}

/// A call that completes one-sided operations at their origin: a fence, a flush or the end of an epoch.
#[derive(Clone, Copy, Debug)]
pub struct Synchronisation {
    pub window: usize,
    /// The one rank that it concerns, unless it concerns all.
    pub target: Option<i32>,
    /// How many operations had been issued when it began. Another thread may issue more before it returns.
    pub issued: u64,
}

impl Synchronisation {
    pub fn completes(&self, access: Access) -> bool {
        access.window == self.window
            && self.target.is_none_or(|target| target == access.target)
            && access.number < self.issued
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(error: i32, bytes: usize) -> MpiStatus {
        MpiStatus { error, bytes, ..MpiStatus::default() }
    }

    fn results(received: u64) -> CallOutcome {
        CallOutcome::Results { received }
    }

    #[test]
    fn results_are_delivered_once_for_each_start() {
        let mut state = OperationState::default();
        assert!(!state.arrive(), "a wait on an inactive request returns at once");
        for _ in 0..2 {
            state.start();
            assert!(state.is_active() && state.arrive() && !state.arrive() && !state.is_active());
            state.deactivate();
        }
    }

    #[test]
    fn a_status_has_an_error_only_if_the_code_says_so() {
        let statuses = [status(ERR_PENDING, 1), status(ERR_TRUNCATE, 2), status(75, 3), status(SUCCESS, 4)];
        let all = |code| Completed::All.outcomes(code, &statuses).collect::<Vec<_>>();
        assert_eq!(all(ERR_IN_STATUS), [(1, results(2)), (2, CallOutcome::Nothing), (3, results(4))]);
        assert_eq!(all(SUCCESS), [0, 1, 2, 3].map(|index| (index, results(index as u64 + 1))));
    }

    #[test]
    fn a_wait_that_throws_reports_only_what_it_has_ended() {
        let statuses = [status(SUCCESS, 4), status(75, 3)];
        let outcomes = |statuses: &[MpiStatus], has_ended_any| {
            let code = Completed::reported_code(ERR_UNKNOWN, statuses.len() > 1, || has_ended_any)?;
            Some(Completed::All.outcomes(code, statuses).collect::<Vec<_>>())
        };
        assert_eq!(outcomes(&statuses, true).unwrap(), [(0, results(4)), (1, CallOutcome::Nothing)]);
        assert_eq!(outcomes(&statuses[..1], true).unwrap(), [(0, CallOutcome::Nothing)]);
        assert_eq!(outcomes(&statuses, false), None);
    }

    #[test]
    fn indices_pair_requests_with_statuses() {
        let statuses = [status(0, 10), MpiStatus { cancelled: 1, ..status(0, 20) }, status(0, 30)];
        let of =
            |completed: Completed, len| completed.outcomes(SUCCESS, &statuses[..len]).collect::<Vec<_>>();
        assert_eq!(of(Completed::Some(&[2, 0]), 3), [(2, results(10)), (0, results(0))]);
        assert_eq!(of(Completed::One(7), 1), [(7, results(10))]);
        assert!(of(Completed::One(-32766), 1).is_empty() && of(Completed::None, 3).is_empty());
    }

    #[test]
    fn a_flush_completes_only_what_came_before_it_on_its_target() {
        let flush = Synchronisation { window: 8, target: Some(1), issued: 5 };
        let access = Access { window: 8, target: 1, number: 4 };
        let others =
            [Access { window: 16, ..access }, Access { target: 0, ..access }, Access { number: 5, ..access }];
        assert!(flush.completes(access) && !others.into_iter().any(|other| flush.completes(other)));
        assert!(Synchronisation { target: None, ..flush }.completes(others[1]));
    }
}

//! The waits and the tests. Open MPI completes the requests, and we deliver their results before the program learns it.

use std::ffi::c_int;
use std::slice;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use putlane_core::ompi::calls::MOST_PARAMETERS;
use putlane_core::ompi::requests::{Completed, MpiStatus};
use putlane_platform::{Result, lock};

use super::interpose::{Invocation, Served, interpose};
use super::operation::SharedOperation;
use super::stager::{Stager, is_busy};
use crate::library;

/// What a parameter of a wait or a test is. One that has no `Count` takes a single request.
#[derive(Clone, Copy, PartialEq)]
enum Parameter {
    Count,
    Requests,
    Flag,
    Index,
    CompletedCount,
    Indices,
    Status,
    Statuses,
}

macro_rules! export {
    ($($name:ident($($parameter:ident),*);)*) => { interpose! {$(
        $name($($parameter),*) if is_busy()
            // SAFETY: a handler is given the program's arguments.
            => |stager, invocation| unsafe { serve(stager, &[$(Parameter::$parameter),*], invocation) };
    )*} };
}
export! {
    MPI_Wait(Requests, Status);
    MPI_Test(Requests, Flag, Status);
    MPI_Waitany(Count, Requests, Index, Status);
    MPI_Testany(Count, Requests, Index, Flag, Status);
    MPI_Waitall(Count, Requests, Statuses);
    MPI_Testall(Count, Requests, Flag, Statuses);
    MPI_Waitsome(Count, Requests, CompletedCount, Indices, Statuses);
    MPI_Testsome(Count, Requests, CompletedCount, Indices, Statuses);
}

/// One of our requests among those of a call.
struct Claim {
    index: usize,
    request: usize,
    operation: SharedOperation,
}

/// The lists that one call needs. They are used again, so they stop growing.
#[derive(Default)]
struct Lists {
    claims: Vec<Claim>,
    /// These stand in for the statuses that the program ignores.
    statuses: Vec<MpiStatus>,
}

static IDLE_LISTS: Mutex<Vec<Lists>> = Mutex::new(Vec::new());

/// The arguments of one wait or test.
struct Arguments<'a> {
    parameters: &'a [Parameter],
    words: [usize; MOST_PARAMETERS],
}

impl Arguments<'_> {
    fn word(&self, wanted: Parameter) -> Option<usize> {
        self.parameters
            .iter()
            .zip(self.words)
            .find(|(parameter, _)| **parameter == wanted)
            .map(|(_, word)| word)
    }

    fn count(&self) -> usize {
        self.word(Parameter::Count).map_or(1, |count| (count as c_int).max(0) as usize)
    }

    fn has_statuses(&self) -> bool {
        self.parameters.contains(&Parameter::Statuses)
    }

    fn status_count(&self) -> usize {
        if self.has_statuses() { self.count() } else { 1 }
    }

    /// The handles as they are now.
    ///
    /// # Safety
    /// The arguments must be the program's, with an array that is not NULL, and the call must not be running.
    unsafe fn requests(&self) -> &[usize] {
        // SAFETY: the program passed that many, and only the call writes them.
        self.word(Parameter::Requests)
            .map_or(&[], |array| unsafe { slice::from_raw_parts(array as _, self.count()) })
    }
}

/// # Safety
/// The arguments must be the program's.
unsafe fn serve(stager: &Stager, parameters: &[Parameter], invocation: &mut Invocation) -> Served {
    // SAFETY: the arguments are the program's, and the claimed requests are among them.
    let prepared = invocation.guard(|invocation| unsafe {
        let Some(lists) = claim(stager, parameters, invocation) else { return Ok(None) };
        let is_wait_for_all = parameters == [Parameter::Count, Parameter::Requests, Parameter::Statuses];
        let early = if is_wait_for_all { deliver_as_they_arrive(stager, &lists.claims) } else { Ok(()) };
        Ok(Some((lists, early)))
    })?;
    let Some((mut lists, early)) = prepared else { return Ok(None) };
    let arguments = Arguments { parameters, words: invocation.words };
    // SAFETY: the arguments are the program's but for the statuses, which `lists` keeps, and `claim` found no NULL
    // among the outputs. The call has ended when the step reads them.
    unsafe {
        invocation.run_then(|code| {
            let delivered = deliver(stager, &arguments, &lists.claims, code);
            for Claim { index, request, operation } in lists.claims.drain(..) {
                // A request that Open MPI has freed, in success or failure, is null now.
                let now = Some(arguments.requests()[index]);
                stager.settle(
                    request,
                    operation,
                    now.filter(|&now| now != stager.context.library.null_request),
                );
            }
            lock(&IDLE_LISTS).push(lists);
            delivered.and(early)
        })
    }
}

/// Claims our requests among the call's, if there are any, and gives it statuses where the program ignores them.
///
/// # Safety
/// The arguments must be the program's.
unsafe fn claim(stager: &Stager, parameters: &[Parameter], invocation: &mut Invocation) -> Option<Lists> {
    let arguments = Arguments { parameters, words: invocation.words };
    // Open MPI reports a missing output, and completes nothing.
    let outputs = [
        Parameter::Requests,
        Parameter::Flag,
        Parameter::Index,
        Parameter::CompletedCount,
        Parameter::Indices,
    ];
    if outputs.into_iter().any(|output| arguments.word(output) == Some(0)) {
        return None;
    }
    let mut lists = lock(&IDLE_LISTS).pop().unwrap_or_default();
    // SAFETY: the array is the program's and not NULL, and the call has not begun.
    let handles = unsafe { arguments.requests() };
    stager.claim(handles, |index, operation| {
        lists.claims.push(Claim { index, request: handles[index], operation })
    });
    if lists.claims.is_empty() {
        lock(&IDLE_LISTS).push(lists);
        return None;
    }
    let statuses = &mut invocation.words[parameters.len() - 1];
    if *statuses == 0 {
        lists.statuses.resize(arguments.status_count(), MpiStatus::default());
        *statuses = lists.statuses.as_mut_ptr() as usize;
    }
    Some(lists)
}

/// Delivers the results of the claimed requests that the call has completed.
///
/// # Safety
/// The call must have ended with this code and these arguments, of which no output is NULL.
unsafe fn deliver(stager: &Stager, arguments: &Arguments, claims: &[Claim], code: c_int) -> Result<()> {
    let library = &stager.context.library;
    // SAFETY: the call has ended, and a request that it has not set to null is live.
    let has_ended = |claim: &Claim| unsafe {
        let now = arguments.requests()[claim.index];
        lock(&claim.operation).state.is_active()
            && (now == library.null_request || library.requests.is_inactive(now))
    };
    let has_ended_any = || claims.iter().any(has_ended);
    let Some(code) = Completed::reported_code(code, arguments.has_statuses(), has_ended_any) else {
        return Ok(());
    };
    let output = |wanted| arguments.word(wanted).unwrap_or(0) as *const c_int;
    // SAFETY: a call that reports has written its outputs, and its last parameter is the statuses.
    let (completed, statuses) = unsafe {
        let value = |wanted| output(wanted).as_ref().copied();
        let completed = match (value(Parameter::Flag), value(Parameter::CompletedCount)) {
            (Some(0), _) => Completed::None,
            (_, Some(len)) => {
                Completed::Some(slice::from_raw_parts(output(Parameter::Indices), len.max(0) as usize))
            }
            _ => value(Parameter::Index).map_or(Completed::All, Completed::One),
        };
        let statuses = arguments.words[arguments.parameters.len() - 1] as *const MpiStatus;
        (completed, slice::from_raw_parts(statuses, arguments.status_count()))
    };
    let mut delivered = Ok(());
    for (index, outcome) in completed.outcomes(code, statuses) {
        if let Ok(found) = claims.binary_search_by_key(&index, |claim| claim.index) {
            let mut operation = lock(&claims[found].operation);
            delivered = operation.deliver(&stager.context, outcome).and(delivered);
            operation.state.deactivate();
        }
    }
    delivered
}

/// In a wait for all, copies each result to the GPU while the later ones are still on their way.
///
/// # Safety
/// The claimed requests must be live.
unsafe fn deliver_as_they_arrive(stager: &Stager, claims: &[Claim]) -> Result<()> {
    /// After this long with nothing arriving, the wait is left to Open MPI, which also notices failures.
    const PATIENCE: Duration = Duration::from_millis(20);
    let awaited = || claims.iter().filter(|claim| lock(&claim.operation).awaits_results());
    let mut last_arrival = Instant::now();
    while awaited().nth(1).is_some() && last_arrival.elapsed() < PATIENCE {
        for claim in awaited() {
            // SAFETY: the caller keeps the claimed requests live.
            if let Some(outcome) = unsafe { library::peek(claim.request) }? {
                lock(&claim.operation).deliver(&stager.context, outcome)?;
                last_arrival = Instant::now();
            }
        }
    }
    Ok(())
}

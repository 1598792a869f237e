//! The waits and the tests. Open MPI completes the requests, and we deliver their results before the program learns it.

use std::ffi::c_int;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{ptr, slice};

use putlane_core::ompi::requests::{Completed, Status};
use putlane_platform::{Result, lock};

use super::interpose::{Invocation, interpose};
use super::library;
use super::stager::{Shared, Stager, is_busy};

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
    operation: Shared,
}

/// The lists that one call needs. They are used again, so they stop growing.
#[derive(Default)]
struct Lists {
    claims: Vec<Claim>,
    /// These stand in for the statuses that the program ignores.
    statuses: Vec<Status>,
}

static IDLE_LISTS: Mutex<Vec<Lists>> = Mutex::new(Vec::new());

/// # Safety
/// The arguments must be the program's.
unsafe fn serve(
    stager: &Stager,
    parameters: &[Parameter],
    invocation: &mut Invocation,
) -> Result<Option<c_int>> {
    let words = invocation.words;
    let word =
        |wanted| parameters.iter().position(|&parameter| parameter == wanted).map(|index| words[index]);
    let count = word(Parameter::Count).map_or(1, |count| (count as c_int).max(0) as usize);
    // Open MPI reports a missing output, and completes nothing.
    let outputs = [
        Parameter::Requests,
        Parameter::Flag,
        Parameter::Index,
        Parameter::CompletedCount,
        Parameter::Indices,
    ];
    let (Some(requests), false) = (word(Parameter::Requests), outputs.map(word).contains(&Some(0))) else {
        return Ok(None);
    };
    let requests = requests as *const usize;
    let mut lists = lock(&IDLE_LISTS).pop().unwrap_or_default();
    // SAFETY: the caller's promise.
    let handles = unsafe { slice::from_raw_parts(requests, count) };
    stager.claim(handles, |index, operation| {
        lists.claims.push(Claim { index, request: handles[index], operation })
    });
    let served = match lists.claims.is_empty() {
        true => Ok(None),
        // SAFETY: the caller's promise.
        false => unsafe { complete(stager, parameters, count, &mut lists, invocation) }.map(Some),
    };
    for Claim { index, request, operation } in lists.claims.drain(..) {
        // SAFETY: the caller's promise. A request that Open MPI has freed, in success or failure, is null now.
        let now = unsafe { requests.add(index).read() };
        stager.settle(request, operation, Some(now).filter(|&now| now != stager.shop.library.null_request));
    }
    lock(&IDLE_LISTS).push(lists);
    served
}

/// Makes the call, and delivers the results of the claimed requests that it completes.
///
/// # Safety
/// As for [`serve`], and no output but the statuses may be NULL.
unsafe fn complete(
    stager: &Stager,
    parameters: &[Parameter],
    count: usize,
    lists: &mut Lists,
    invocation: &mut Invocation,
) -> Result<c_int> {
    let last = parameters.len() - 1;
    let status_count = if parameters[last] == Parameter::Statuses { count } else { 1 };
    if invocation.words[last] == 0 {
        lists.statuses.resize(status_count, Status::default());
        invocation.words[last] = lists.statuses.as_mut_ptr() as usize;
    }
    let mut delivered = Ok(());
    if parameters == [Parameter::Count, Parameter::Requests, Parameter::Statuses] {
        // SAFETY: the requests are the program's.
        delivered = unsafe { deliver_as_they_arrive(stager, &lists.claims) };
    }
    // SAFETY: the caller's promise. The outputs are read only where the call has written them.
    unsafe {
        let code = invocation.run();
        if !Completed::is_reported(code) {
            return Ok(code);
        }
        let output = |wanted| {
            let position = parameters.iter().position(|&parameter| parameter == wanted);
            position.map_or(ptr::null(), |index| invocation.words[index] as *const c_int)
        };
        let value = |wanted| output(wanted).as_ref().copied();
        let completed = match (value(Parameter::Flag), value(Parameter::CompletedCount)) {
            (Some(0), _) => Completed::None,
            (_, Some(len)) => {
                Completed::Some(slice::from_raw_parts(output(Parameter::Indices), len.max(0) as usize))
            }
            _ => value(Parameter::Index).map_or(Completed::All, Completed::One),
        };
        let statuses = slice::from_raw_parts(invocation.words[last] as *const Status, status_count);
        for (index, outcome) in completed.outcomes(code, statuses) {
            if let Ok(found) = lists.claims.binary_search_by_key(&index, |claim| claim.index) {
                let mut operation = lock(&lists.claims[found].operation);
                delivered = operation.deliver(&stager.shop, outcome).and(delivered);
                operation.state.deactivate();
            }
        }
        delivered.map(|()| code)
    }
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
            // SAFETY: the caller's promise.
            if let Some(outcome) = unsafe { library::peek(claim.request) }? {
                lock(&claim.operation).deliver(&stager.shop, outcome)?;
                last_arrival = Instant::now();
            }
        }
    }
    Ok(())
}

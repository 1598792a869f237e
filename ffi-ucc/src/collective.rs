//! The calls that make, run and end a collective.

use std::time::{Duration, Instant};

use putlane_core::ucc::call::{Buffer, Call};
use putlane_platform::boundary::null;
use putlane_platform::{Result, log};

use crate::abi::{self, Address, CollectiveArgs, Event, Status};
use crate::forward::Forwarded;
use crate::introduction::Introduction;
use crate::native::{Ucc, ucc};
use crate::plan::Arguments;
use crate::state::{self, if_used, no_team, state};
use crate::team::{Place, Puts, Team};
use crate::{entry, refuse};

/// How long a call waits for the other ranks to connect, where they could not hear from us otherwise.
const START_LIMIT: Duration = Duration::from_secs(5);

/// Makes a request, of ours or of libucc's.
///
/// # Safety
/// As for UCC's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_collective_init(
    args: *mut CollectiveArgs,
    request: *mut Address,
    team: Address,
) -> Status {
    entry("ucc_collective_init", || {
        let ucc = ucc()?;
        for (address, name) in
            [(args as Address, "coll_args"), (request as Address, "request"), (team, "team")]
        {
            if address == 0 {
                return Err(null(name));
            }
        }
        // SAFETY: the caller's promise. Arguments from before UCC 1.5 are shorter, so no reference is made to
        // them unless they have handles.
        unsafe {
            let call = Call::new((*args).mask, (*args).kind, || (*args).flags);
            if ucc.maps.is_none() || !call.has_handles() {
                return Ok((ucc.calls.ucc_collective_init)(args, request, team));
            }
            init_with_handles(ucc, &Arguments { call, raw: &*args }, &mut *request, team)
        }
    })
}

/// # Safety
/// As for `ucc_collective_init`.
unsafe fn init_with_handles(
    ucc: &Ucc,
    given: &Arguments,
    request: &mut Address,
    team: Address,
) -> Result<Status> {
    let mut guard = state::used();
    let Team { place, forwards, ref puts, .. } = *guard.teams.get(&team).ok_or_else(no_team)?;
    if let Some(pattern) = given.pattern(place).filter(|_| !forwards) {
        if puts.is_none() {
            drop(guard);
            // SAFETY: the team lives, and the arguments are the caller's. A second call finds it introduced or set to forward.
            return match unsafe { introduce(ucc, given, team, place) }? {
                // SAFETY: the caller's promise.
                abi::OK => unsafe { init_with_handles(ucc, given, request, team) },
                status => Ok(status),
            };
        }
        // SAFETY: the caller's promise.
        match unsafe { guard.init(team, given, pattern) } {
            Ok(Some(ours)) => {
                *request = ours;
                return Ok(abi::OK);
            }
            Ok(None) => {}
            Err(error) => {
                drop(guard);
                // The caller has no reason to make progress now, and the others must hear of our refusal.
                // SAFETY: the team lives.
                unsafe { wait_for_start(ucc, team, Puts::is_starting, START_LIMIT) };
                return Err(error);
            }
        }
    }
    // SAFETY: the caller's promise, and libucc copies the arguments.
    unsafe {
        let (mut args, forwarded) = Forwarded::translate(given, place.size, &guard.handles)?;
        drop(guard);
        let status = (ucc.calls.ucc_collective_init)(&mut args, request, team);
        if status == abi::OK {
            state().forwarded.insert(*request, forwarded);
        }
        Ok(status)
    }
}

/// Has libucc pass our invitations round. Every rank comes here in the same collective, so their orders agree.
///
/// # Safety
/// The team must live, and the arguments must be as `ucc_collective_init` takes them.
unsafe fn introduce(ucc: &Ucc, given: &Arguments, team: Address, place: Place) -> Result<Status> {
    let runtime = state().runtime();
    let (mut introduction, mut mesh) = Introduction::new(runtime, place);
    if let Ok(mesh) = &mut mesh {
        // libucc would wait for a dead rank for ever.
        let (state, array) = (state(), given.raw.handles[Buffer::Target as usize]);
        // SAFETY: the caller's promise.
        mesh.watch(unsafe { state.handles.lifelines(array, place.size) });
    }
    let (mut args, calls) = (introduction.arguments(), &ucc.calls);
    // SAFETY: the caller's promise. The introduction keeps its buffers until the request has been finalized.
    let status = unsafe {
        match (calls.ucc_collective_init)(&mut args, &mut introduction.request, team) {
            abi::OK => match (calls.ucc_collective_post)(introduction.request) {
                failure @ ..abi::OK => {
                    (calls.ucc_collective_finalize)(introduction.request);
                    failure
                }
                _ => abi::OK,
            },
            failure => failure,
        }
    };
    let mut state = state();
    let team = state.teams.get_mut(&team).ok_or_else(no_team)?;
    match status {
        abi::OK => {
            log::info(format_args!(
                "rank {} of {}: collectives with global handles run as puts",
                place.rank, place.size
            ));
            team.puts = Some(Puts::new(introduction, mesh));
        }
        abi::NOT_SUPPORTED => {
            log::warn("this team has no allgather of host memory to connect with, so all goes to libucc");
            team.forwards = true;
        }
        _ => {
            return refuse("ucc_collective_init", "libucc could not start an allgather of addresses", status);
        }
    }
    Ok(abi::OK)
}

/// Makes progress while the team is starting in the given sense, at most for `limit`.
///
/// # Safety
/// The team's context must live.
pub unsafe fn wait_for_start(ucc: &Ucc, team: Address, is_starting: fn(&Puts) -> bool, limit: Duration) {
    let deadline = Instant::now() + limit;
    loop {
        let context = state().teams.get_mut(&team).and_then(|team| {
            let puts = team.puts.as_mut()?;
            puts.advance();
            is_starting(puts).then_some(team.context)
        });
        let Some(context) = context.filter(|_| Instant::now() < deadline) else { return };
        // SAFETY: the caller's promise.
        unsafe { (ucc.calls.ucc_context_progress)(context) };
        std::thread::yield_now();
    }
}

/// Starts a request.
///
/// # Safety
/// As for UCC's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_collective_post(request: Address) -> Status {
    entry("ucc_collective_post", || {
        if request == 0 {
            return Err(null("request"));
        }
        // SAFETY: the caller's promise.
        unsafe {
            let is_ours = if_used().map_or(Ok(false), |mut state| state.post(request))?;
            Ok(if is_ours { abi::OK } else { (ucc()?.calls.ucc_collective_post)(request) })
        }
    })
}

/// Starts a request of libucc's when an event comes. libucc would take one of ours for a task of its own.
///
/// # Safety
/// As for UCC's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_collective_triggered_post(engine: Address, event: *mut Event) -> Status {
    const CALL: &str = "ucc_collective_triggered_post";
    entry(CALL, || {
        // SAFETY: the caller's promise.
        let request = unsafe { event.as_ref() }.map(|event| event.request).filter(|&request| request != 0);
        let request = request.ok_or_else(|| null("the event, or its request,"))?;
        if let Some(state) = if_used() {
            if state.requests.get(request).is_some() {
                return refuse(
                    CALL,
                    "a collective with global handles needs ucc_collective_post",
                    abi::NOT_SUPPORTED,
                );
            }
            state.check_forwarded(request)?;
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { (ucc()?.calls.ucc_collective_triggered_post)(engine, event) })
    })
}

/// Advances a context's requests, ours first.
///
/// # Safety
/// As for UCC's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_context_progress(context: Address) -> Status {
    entry("ucc_context_progress", || {
        if context == 0 {
            return Err(null("context"));
        }
        let ours = state::progress(context);
        // SAFETY: the caller's promise.
        let theirs = unsafe { (ucc()?.calls.ucc_context_progress)(context) };
        Ok(if ours == abi::OK { theirs } else { ours })
    })
}

/// Ends a request that is not in flight.
///
/// # Safety
/// As for UCC's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_collective_finalize(request: Address) -> Status {
    entry("ucc_collective_finalize", || {
        if request == 0 {
            return Err(null("request"));
        }
        let mut forwarded = None;
        if let Some(mut state) = if_used() {
            if state.requests.finalize(request)? {
                return Ok(abi::OK);
            }
            // Taken out first: once libucc is done, another thread may get a request at the same address.
            forwarded = state.forwarded.remove(&request);
        }
        // SAFETY: the caller's promise.
        let status = unsafe { (ucc()?.calls.ucc_collective_finalize)(request) };
        if let Some(forwarded) = forwarded.filter(|_| status == abi::INVALID_PARAM) {
            // It is still in flight.
            state().forwarded.insert(request, forwarded);
        }
        Ok(status)
    })
}

//! The calls that make, run and end a collective.

use std::sync::MutexGuard;
use std::time::{Duration, Instant};

use putlane_core::ucc::call::{CollectiveBuffer, CollectiveCall};
use putlane_lanes::ucc::{Membership, Puts, Team, no_team};
use putlane_platform::boundary::null;
use putlane_platform::{Result, log};

use crate::abi::{self, Address, CollectiveArgs, Status};
use crate::allgather::NativeAllgather;
use crate::arguments::CollectiveArguments;
use crate::entry::{refuse, stand_in};
use crate::forward::Forwarded;
use crate::native::Ucc;
use crate::state::{self, State, if_used, state};

/// How long a call waits for the other ranks to connect, where they could not hear from us otherwise.
const START_LIMIT: Duration = Duration::from_secs(5);

/// Makes a request, of ours or of libucc's.
///
/// # Safety
/// The arguments must be what UCC's function of this name takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_collective_init(
    args: *mut CollectiveArgs,
    request: *mut Address,
    team: Address,
) -> Status {
    // SAFETY: the arguments are as UCC takes them.
    let forward = |ucc: &Ucc| unsafe { (ucc.calls.ucc_collective_init)(args, request, team) };
    stand_in("ucc_collective_init", forward, |ucc| {
        for (address, name) in
            [(args as Address, "coll_args"), (request as Address, "request"), (team, "team")]
        {
            if address == 0 {
                return Err(null(name));
            }
        }
        // SAFETY: the program passes valid arguments, as UCC asks. Arguments from before UCC 1.5 are shorter, so no
        // reference is made to them unless they have handles.
        unsafe {
            let call = CollectiveCall::new((*args).mask, (*args).kind, || (*args).flags);
            if ucc.maps.is_none() || !call.has_handles() {
                return Ok(forward(ucc));
            }
            init_with_handles(ucc, &CollectiveArguments::new(call, &*args), &mut *request, team)
        }
    })
}

/// # Safety
/// The arguments must be what `ucc_collective_init` takes.
unsafe fn init_with_handles(
    ucc: &Ucc,
    given: &CollectiveArguments,
    request: &mut Address,
    team: Address,
) -> Result<Status> {
    let mut guard = state::used();
    let Team { membership, forwards, ref puts, .. } = *guard.engine.teams.get(&team).ok_or_else(no_team)?;
    if let Some(pattern) = given.pattern(membership).filter(|_| !forwards) {
        if puts.is_none() {
            drop(guard);
            // SAFETY: the team lives, and the arguments select puts.
            return match unsafe { start_puts(ucc, given, team, membership) }? {
                // SAFETY: the caller has promised arguments that are valid for UCC. This second call finds the team
                // started, or set to forward.
                abi::OK => unsafe { init_with_handles(ucc, given, request, team) },
                status => Ok(status),
            };
        }
        let mut gpus = [None; 2];
        let made = guard.engine.init(team, |membership, label, handles, plan, targets| {
            // SAFETY: the pattern and the membership are those of these arguments and their team.
            unsafe { given.plan(pattern, membership, label, handles, plan, targets) }
                .inspect(|_| gpus = plan.gpus)
        });
        match made {
            Ok(Some(ours)) => {
                *request = ours;
                if gpus != [None; 2] {
                    start_copiers(guard, gpus);
                }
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
    // SAFETY: the caller has promised arguments that are valid for UCC, and libucc copies the arguments.
    unsafe {
        let (mut args, forwarded) = Forwarded::translate(given, membership.size, &guard.engine.handles)?;
        drop(guard);
        let status = (ucc.calls.ucc_collective_init)(&mut args, request, team);
        if status == abi::OK {
            state().forwarded.insert(*request, forwarded);
        }
        Ok(status)
    }
}

/// Lets go of the lock, since a GPU's first copier may have to make its primary context.
fn start_copiers(mut guard: MutexGuard<State>, gpus: [Option<i32>; 2]) {
    let Ok(runtime) = guard.engine.runtime() else { return };
    drop(guard);
    for gpu in gpus.into_iter().flatten() {
        // The post meets an error again, and then tells the other ranks of it too.
        let _ = runtime.start_copier(gpu);
    }
}

/// Has libucc pass our listen handles round. Every rank comes here in the same collective, so their orders agree.
///
/// # Safety
/// The team must live, and the arguments must select puts.
unsafe fn start_puts(
    ucc: &Ucc,
    given: &CollectiveArguments,
    team: Address,
    membership: Membership,
) -> Result<Status> {
    let (runtime, Membership { rank, size }) = (state().engine.runtime(), membership);
    let (mut mesh, ours) = membership.listen(runtime);
    if let Ok(mesh) = &mut mesh {
        // libucc would wait for a dead rank for ever.
        let handles = &state().engine.handles;
        // SAFETY: the caller has promised arguments that select puts, by which the destination is flagged as an array.
        mesh.watch(
            handles.lifelines(
                unsafe { given.array(CollectiveBuffer::Target, size, handles) }.unwrap_or_default(),
            ),
        );
    }
    // SAFETY: the caller keeps the team. The team keeps the allgather until that has ended.
    let posted = unsafe { NativeAllgather::post(ucc, team, ours, size) };
    let mut state = state();
    let team = state.engine.teams.get_mut(&team).ok_or_else(no_team)?;
    match posted {
        Ok(allgather) => {
            log::info(format_args!("rank {rank} of {size}: collectives with global handles run as puts"));
            team.puts = Some(Puts::new(allgather, mesh));
        }
        Err(abi::NOT_SUPPORTED) => {
            log::warn("this team has no allgather of host memory to connect with, so all goes to libucc");
            team.forwards = true;
        }
        Err(status) => {
            return refuse("ucc_collective_init", "libucc could not start an allgather of addresses", status);
        }
    }
    Ok(abi::OK)
}

/// Makes progress while the team is starting in the given sense, at most for `limit`.
///
/// # Safety
/// The team's context must live.
pub unsafe fn wait_for_start(
    ucc: &Ucc,
    team: Address,
    is_starting: fn(&Puts<NativeAllgather>) -> bool,
    limit: Duration,
) {
    let deadline = Instant::now() + limit;
    loop {
        let context = state().engine.teams.get_mut(&team).and_then(|team| {
            let puts = team.puts.as_mut()?;
            puts.advance();
            is_starting(puts).then_some(team.context)
        });
        let Some(context) = context.filter(|_| Instant::now() < deadline) else { return };
        // SAFETY: the caller keeps the team's context.
        unsafe { (ucc.calls.ucc_context_progress)(context) };
        std::thread::yield_now();
    }
}

/// Starts a request.
///
/// # Safety
/// The arguments must be what UCC's function of this name takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_collective_post(request: Address) -> Status {
    // SAFETY: the arguments are as UCC takes them.
    let forward = |ucc: &Ucc| unsafe { (ucc.calls.ucc_collective_post)(request) };
    stand_in("ucc_collective_post", forward, |ucc| {
        if request == 0 {
            return Err(null("request"));
        }
        if let Some(mut state) = if_used() {
            // SAFETY: UCC has the caller keep a request's buffers valid until it has ended.
            if unsafe { state.engine.post(request) }? {
                return Ok(abi::OK);
            }
            state.check_forwarded(request)?;
        }
        Ok(forward(ucc))
    })
}

/// Advances a context's requests, ours first.
///
/// # Safety
/// The arguments must be what UCC's function of this name takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_context_progress(context: Address) -> Status {
    // SAFETY: the arguments are as UCC takes them.
    let forward = |ucc: &Ucc| unsafe { (ucc.calls.ucc_context_progress)(context) };
    stand_in("ucc_context_progress", forward, |ucc| {
        if context == 0 {
            return Err(null("context"));
        }
        let ours = state::progress(context);
        let theirs = forward(ucc);
        Ok(ours.filter(|&ours| ours != abi::OK).unwrap_or(theirs))
    })
}

/// Ends a request that is not in flight.
///
/// # Safety
/// The arguments must be what UCC's function of this name takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_collective_finalize(request: Address) -> Status {
    // SAFETY: the arguments are as UCC takes them.
    let forward = |ucc: &Ucc| unsafe { (ucc.calls.ucc_collective_finalize)(request) };
    stand_in("ucc_collective_finalize", forward, |ucc| {
        if request == 0 {
            return Err(null("request"));
        }
        let mut forwarded = None;
        if let Some(mut state) = if_used() {
            if state.engine.finalize(request)? {
                return Ok(abi::OK);
            }
            // Taken out first: once libucc is done, another thread may get a request at the same address.
            forwarded = state.forwarded.remove(&request);
        }
        let status = forward(ucc);
        if let Some(forwarded) = forwarded.filter(|_| status == abi::INVALID_PARAM) {
            // It is still in flight.
            state().forwarded.insert(request, forwarded);
        }
        Ok(status)
    })
}

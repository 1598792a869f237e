//! Follows the lives of teams and contexts, which UCC has no getters for.

use std::time::{Duration, Instant};

use putlane_lanes::ucc::{Allgather, Membership, Puts, Team};
use putlane_platform::{Error, ErrorKind, log};

use crate::abi::{self, Address, Status, TeamAttributes, TeamParams};
use crate::collective::wait_for_start;
use crate::entry::stand_in;
use crate::native::Ucc;
use crate::state::{self, Abandoned, state};

/// How long the end of a team waits for ranks that have not come to its first collective.
const GATHERING_LIMIT: Duration = Duration::from_secs(1);
/// How long the end of a context waits for streams that have not come to requests of its teams.
const STREAM_LIMIT: Duration = Duration::from_secs(5);

/// Starts to make a team, and notes its context and our rank.
///
/// # Safety
/// The arguments must be what UCC's function of this name takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_team_create_post(
    contexts: *const Address,
    count: u32,
    params: *const TeamParams,
    team: *mut Address,
) -> Status {
    // SAFETY: the arguments are as UCC takes them.
    let forward = |ucc: &Ucc| unsafe { (ucc.calls.ucc_team_create_post)(contexts, count, params, team) };
    stand_in("ucc_team_create_post", forward, |ucc| {
        let mut attributes = TeamAttributes::rank_and_size();
        // SAFETY: the caller's promise; a success means that libucc has used all three pointers.
        unsafe {
            let status = forward(ucc);
            if status >= abi::OK
                && ucc.maps.is_some()
                && (ucc.calls.ucc_team_get_attr)(*team, &mut attributes) == abi::OK
            {
                let membership =
                    Membership { rank: attributes.rank as usize, size: attributes.size as usize };
                let forwards = (*params).is_unordered() || membership.rank >= membership.size;
                state()
                    .engine
                    .teams
                    .insert(*team, Team { context: *contexts, membership, forwards, puts: None });
            }
            Ok(status)
        }
    })
}

/// Closes a team's connections, then destroys it. Requests in flight fail.
///
/// # Safety
/// The arguments must be what UCC's function of this name takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_team_destroy(team: Address) -> Status {
    // SAFETY: the arguments are as UCC takes them.
    let forward = |ucc: &Ucc| unsafe { (ucc.calls.ucc_team_destroy)(team) };
    stand_in("ucc_team_destroy", forward, |ucc| {
        // SAFETY: the program passes a live team, as UCC asks.
        unsafe {
            wait_for_start(ucc, team, Puts::is_gathering, GATHERING_LIMIT);
            Ok(if end_team(ucc, team) { forward(ucc) } else { abi::OK })
        }
    })
}

/// Unmaps what is still mapped in a context, then destroys it.
///
/// # Safety
/// The arguments must be what UCC's function of this name takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_context_destroy(context: Address) -> Status {
    // SAFETY: the arguments are as UCC takes them.
    let forward = |ucc: &Ucc| unsafe { (ucc.calls.ucc_context_destroy)(context) };
    stand_in("ucc_context_destroy", forward, |ucc| {
        if context == 0 {
            return Err(putlane_platform::boundary::null("context"));
        }
        let teams: Vec<_> = state()
            .engine
            .teams
            .iter()
            .filter(|(_, team)| team.context == context)
            .map(|(&team, _)| team)
            .collect();
        // SAFETY: the program passes a live context, as UCC asks. The table no longer holds the handles that it
        // returns.
        unsafe {
            for team in teams {
                end_team(ucc, team);
            }
            open_last_gates(context);
            destroy_abandoned(ucc, context);
            // libucc may write their buffers to the last.
            state().abandoned.extract_if(.., |team| team.context == context).for_each(std::mem::forget);
            state().lifelines.remove(&context);
            let orphans = state().engine.handles.orphan(context);
            for handle in orphans {
                state().retire(&handle);
                ucc.release(handle.native);
            }
            Ok(forward(ucc))
        }
    })
}

/// A gate can be opened only once its stream has reached it, and nothing would do so after the context's end.
fn open_last_gates(context: Address) {
    let deadline = Instant::now() + STREAM_LIMIT;
    while state().gates.has_any(context) {
        if Instant::now() > deadline {
            log::warn(
                "ucc_context_destroy: a stream has not come to a triggered collective, and will stop there",
            );
            return state().gates.abandon(context);
        }
        state::progress(context);
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// False if libucc's team must stay for now.
///
/// # Safety
/// A team that we know must live.
unsafe fn end_team(ucc: &Ucc, team: Address) -> bool {
    let context = state().engine.teams.get_mut(&team).and_then(|team| {
        team.puts
            .as_mut()?
            .fail(Error::new(ErrorKind::Usage, "the team was destroyed with a collective in flight"));
        Some(team.context)
    });
    if let Some(context) = context {
        state::progress(context);
    }
    state().gates.forget_team(team);
    let Some(Team { context, puts, .. }) = state().engine.remove_team(team) else { return true };
    // SAFETY: a team's context lives.
    unsafe { destroy_abandoned(ucc, context) };
    let Some(allgather) = puts.map(|puts| puts.allgather) else { return true };
    if allgather.is_running() {
        state().abandoned.push(Abandoned { team, context, allgather });
        return false;
    }
    // SAFETY: the request is ours and has ended.
    unsafe { allgather.finalize(ucc) };
    true
}

/// Destroys those of a context's abandoned teams whose allgather has ended since.
///
/// # Safety
/// The context must live.
unsafe fn destroy_abandoned(ucc: &Ucc, context: Address) {
    let has_ended = |team: &mut Abandoned| team.context == context && !team.allgather.is_running();
    let ended: Vec<_> = state().abandoned.extract_if(.., has_ended).collect();
    for Abandoned { team, allgather, .. } in ended {
        // SAFETY: the request is ours and has ended, and the application has given the team up.
        unsafe {
            allgather.finalize(ucc);
            (ucc.calls.ucc_team_destroy)(team);
        }
    }
}

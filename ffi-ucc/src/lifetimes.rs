//! Follows the lives of teams and contexts, which UCC has no getters for.

use putlane_lanes::{Error, ErrorKind};

use crate::abi::{self, Address, Status, TeamAttributes, TeamParams};
use crate::collective::wait_for_start;
use crate::entry;
use crate::native::{Ucc, ucc};
use crate::state::{self, state};
use crate::team::{Place, Puts, Team};

/// Starts to make a team, and notes its context and our rank.
///
/// # Safety
/// As for UCC's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_team_create_post(
    contexts: *const Address,
    count: u32,
    params: *const TeamParams,
    team: *mut Address,
) -> Status {
    entry("ucc_team_create_post", || {
        let (ucc, mut attributes) = (ucc()?, TeamAttributes::rank_and_size());
        // SAFETY: the caller's promise; a success means that libucc has used all three pointers.
        unsafe {
            let status = (ucc.calls.ucc_team_create_post)(contexts, count, params, team);
            if status >= abi::OK
                && ucc.maps.is_some()
                && (ucc.calls.ucc_team_get_attr)(*team, &mut attributes) == abi::OK
            {
                let place = Place { rank: attributes.rank as usize, size: attributes.size as usize };
                let forwards = (*params).is_unordered() || place.rank >= place.size;
                state().teams.insert(*team, Team { context: *contexts, place, forwards, puts: None });
            }
            Ok(status)
        }
    })
}

/// Closes a team's connections, then destroys it. Requests in flight fail.
///
/// # Safety
/// As for UCC's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_team_destroy(team: Address) -> Status {
    entry("ucc_team_destroy", || {
        let ucc = ucc()?;
        // SAFETY: the caller's promise.
        unsafe {
            if !wait_for_start(ucc, team, is_being_introduced) {
                return Ok(abi::IN_PROGRESS);
            }
            end_team(ucc, team);
            Ok((ucc.calls.ucc_team_destroy)(team))
        }
    })
}

/// Unmaps what is still mapped in a context, then destroys it.
///
/// # Safety
/// As for UCC's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_context_destroy(context: Address) -> Status {
    entry("ucc_context_destroy", || {
        let ucc = ucc()?;
        if context == 0 {
            return Err(putlane_lanes::boundary::null("context"));
        }
        let teams: Vec<_> =
            state().teams.iter().filter(|(_, team)| team.context == context).map(|(&team, _)| team).collect();
        // SAFETY: the caller's promise. The table no longer holds the handles that it returns.
        unsafe {
            teams.into_iter().for_each(|team| end_team(ucc, team));
            let orphans = state().handles.orphan(context);
            for handle in orphans {
                state().retire(&handle);
                ucc.release(handle.native);
            }
            Ok((ucc.calls.ucc_context_destroy)(context))
        }
    })
}

fn is_being_introduced(puts: &Puts) -> bool {
    puts.introduction.status() > abi::OK
}

/// # Safety
/// A team that we know must live.
unsafe fn end_team(ucc: &Ucc, team: Address) {
    let context = state().teams.get_mut(&team).and_then(|team| {
        team.puts
            .as_mut()?
            .fail(Error::new(ErrorKind::Usage, "the team was destroyed with a collective in flight"));
        Some(team.context)
    });
    context.map(state::progress);
    let Some(puts) = state().remove_team(team).and_then(|team| team.puts) else { return };
    if is_being_introduced(&puts) {
        // libucc may still write the buffers.
        return std::mem::forget(puts.introduction);
    }
    // SAFETY: the request is ours and has ended.
    unsafe { (ucc.calls.ucc_collective_finalize)(puts.introduction.request) };
}

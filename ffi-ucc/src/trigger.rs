//! `ucc_collective_triggered_post`.
//!
//! A request of ours stays ours when it is triggered, and only its start is put off. So the ranks have nothing to agree
//! on: each may make an execution engine at any time or never, and post in either way.

use putlane_platform::Result;
use putlane_platform::boundary::null;

use crate::abi::{self, Address, Event, Status};
use crate::entry::{refuse, stand_in};
use crate::execution::ExecutionEngine;
use crate::native::Ucc;
use crate::state::{if_used, state};

const CALL: &str = "ucc_collective_triggered_post";

/// Starts a request when an execution engine comes to it.
///
/// # Safety
/// The arguments must be what UCC's function of this name takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_collective_triggered_post(engine: Address, event: *mut Event) -> Status {
    // SAFETY: the arguments are as UCC takes them.
    let forward = |ucc: &Ucc| unsafe { (ucc.calls.ucc_collective_triggered_post)(engine, event) };
    stand_in(CALL, forward, |ucc| {
        // SAFETY: an event that is not NULL is readable.
        let given = unsafe { event.as_ref() }.filter(|event| event.request != 0);
        let &Event { kind, request, .. } = given.ok_or_else(|| null("the event, or its request,"))?;
        if engine == 0 {
            return Err(null("ee"));
        }
        let ours = match if_used() {
            Some(state) => state.check_forwarded(request).and_then(|()| state.engine.check_post(request))?,
            None => None,
        };
        match ours {
            None => Ok(forward(ucc)),
            Some(_) if kind != abi::COMPUTE_COMPLETE => {
                refuse(CALL, "the event's type must be UCC_EVENT_COMPUTE_COMPLETE", abi::NOT_IMPLEMENTED)
            }
            // SAFETY: the arguments are as UCC takes them, and the request is of that team and context.
            Some((team, context)) => unsafe { trigger(ucc, engine, request, team, context) },
        }
    })
}

/// # Safety
/// The engine and the team must live, and the request's buffers must stay valid until it has ended.
unsafe fn trigger(
    ucc: &'static Ucc,
    engine: Address,
    request: Address,
    team: Address,
    context: Address,
) -> Result<Status> {
    // SAFETY: the caller has promised that both live.
    let Some(engine) = (unsafe { ExecutionEngine::new(ucc, engine, team) }) else {
        return refuse(CALL, "this libucc's execution engines are unknown to putlane", abi::NOT_SUPPORTED);
    };
    let gate = match engine.trigger(request) {
        Ok(gate) => gate,
        Err(status) => return refuse(CALL, "libucc cannot make the engine's stream wait", status),
    };
    let mut state = state();
    let Some(gate) = gate else {
        // SAFETY: the caller has promised the buffers.
        return unsafe { state.engine.post(request) }.map(|_| abi::OK);
    };
    // SAFETY: the caller has promised the buffers.
    let post = unsafe { state.engine.post_held(request) };
    state.gates.add(context, gate, post.as_ref().ok().copied());
    post.map(|_| abi::OK)
}

//! All that the shim knows, under one lock. libucc and callbacks re-enter us, so no call that might is made under it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard};

use putlane_core::link::control::ListenHandle;
use putlane_lanes::Runtime;
use putlane_lanes::ucc::{Handle, Lifeline, PROFILE, UccEngine};
use putlane_platform::{Error, Result, lock};

use crate::abi::{self, Address, Status};
use crate::allgather::NativeAllgather;
use crate::forward::Forwarded;
use crate::gates::TriggerGates;

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);

/// Set by the first collective that carries a handle. Until then progress, post and finalize take no lock.
static IS_USED: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
pub struct State {
    pub engine: UccEngine<NativeAllgather>,
    /// By libucc's request.
    pub forwarded: BTreeMap<Address, Forwarded>,
    /// By context, from its first export on, with the form that handles carry.
    pub lifelines: BTreeMap<Address, (Option<Lifeline>, [u8; ListenHandle::BYTES])>,
    pub abandoned: Vec<Abandoned>,
    pub gates: TriggerGates,
}

/// A team that the application has destroyed, and that libucc keeps until its allgather has ended.
pub struct Abandoned {
    pub team: Address,
    pub context: Address,
    pub allgather: NativeAllgather,
}

pub fn state() -> MutexGuard<'static, State> {
    lock(&STATE)
}

/// The state, from now on for [`if_used`] too.
pub fn used() -> MutexGuard<'static, State> {
    IS_USED.store(true, Ordering::Relaxed);
    state()
}

/// The state, unless it can hold no request.
pub fn if_used() -> Option<MutexGuard<'static, State>> {
    IS_USED.load(Ordering::Relaxed).then(state)
}

/// Advances a context's teams and reports the requests that have ended. Returns the first error among those, or
/// `None` if none has ended.
pub fn progress(context: Address) -> Option<Status> {
    let (mut guard, mut outcome) = (if_used()?, None);
    let State { engine, gates, .. } = &mut *guard;
    gates.start_reached(context, engine);
    engine.progress(context);
    // One at a time, since a callback may do anything to any request or team.
    loop {
        let ended = guard.engine.next_ended(context);
        // A callback may wait for its request's stream.
        guard = open_due_gates(guard, context);
        let Some((status, callback)) = ended else { return outcome };
        outcome = outcome.filter(|&first| first != abi::OK).or(Some(status));
        if let Some(function) = callback.function {
            drop(guard);
            // SAFETY: the application gave us this function for this data.
            unsafe { function(callback.data, status) };
            guard = state();
        }
    }
}

#[inline]
fn open_due_gates(mut guard: MutexGuard<'static, State>, context: Address) -> MutexGuard<'static, State> {
    loop {
        let State { engine, gates, .. } = &mut *guard;
        let Some(gate) = gates.take_due(context, engine) else { return guard };
        drop(guard);
        // SAFETY: a gate is due only once it has been reached, and libucc outlives the context.
        unsafe { gate.open() };
        guard = state();
    }
}

impl State {
    /// What a context's handles carry, so that a rank which waits for a team's allgather notices our death.
    pub fn lifeline(&mut self, context: Address) -> [u8; ListenHandle::BYTES] {
        let start = || {
            // The meshes' runtime would keep its threads. What fails here fails for a mesh too, which reports it.
            let lifeline = Runtime::start(PROFILE).and_then(|runtime| Lifeline::new(&runtime)).ok();
            let encoded = lifeline.as_ref().map(|lifeline| lifeline.listen_handle().encode());
            (lifeline, encoded.unwrap_or([0; ListenHandle::BYTES]))
        };
        self.lifelines.entry(context).or_insert_with(start).1
    }

    /// It is an error if a request of libucc's has lost a handle.
    pub fn check_forwarded(&self, request: Address) -> Result<()> {
        match self.forwarded.get(&request) {
            Some(Forwarded { is_stale: true, .. }) => {
                Err(Error::argument("one of the request's handles has been unmapped"))
            }
            _ => Ok(()),
        }
    }

    /// Forgets a block, and returns its handle for the caller to release.
    pub fn remove_handle(&mut self, block: Address) -> Option<Handle> {
        self.engine.handles.remove(block).inspect(|handle| self.retire(handle))
    }

    /// Ends all use of a handle, by libucc's requests and by ours.
    pub fn retire(&mut self, handle: &Handle) {
        for forwarded in self.forwarded.values_mut().filter(|_| handle.native != 0) {
            forwarded.is_stale |= forwarded.uses(handle.native);
        }
        self.engine.retire(handle);
    }
}

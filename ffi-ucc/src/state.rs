//! All that the shim knows, behind one lock. libucc and callbacks re-enter us, so neither is called under it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use putlane_core::exchange::Pattern;
use putlane_core::greeting::{Invitation, Note};
use putlane_lanes::Runtime;
use putlane_lanes::mesh::{Lifeline, Memory};
use putlane_platform::{Error, ErrorKind, Result, lock};

use crate::abi::{self, Address, Status};
use crate::forward::Forwarded;
use crate::handles::{Handle, Handles};
use crate::introduction::Introduction;
use crate::invalid;
use crate::plan::Arguments;
use crate::requests::{Request, Requests};
use crate::team::{Puts, Team};

/// Through UCX, blocks up to this size travel with their record, which saves them a round trip.
const EAGER_LIMIT: u64 = 8 << 10;

static STATE: Mutex<State> = Mutex::new(State {
    handles: Handles::new(),
    teams: BTreeMap::new(),
    requests: Requests::new(),
    forwarded: BTreeMap::new(),
    lifelines: BTreeMap::new(),
    abandoned: Vec::new(),
    runtime: Weak::new(),
});

/// Set by the first collective that carries a handle. Until then progress, post and finalize take no lock.
static IS_USED: AtomicBool = AtomicBool::new(false);

pub struct State {
    pub handles: Handles,
    pub teams: BTreeMap<Address, Team>,
    pub requests: Requests,
    /// By libucc's request.
    pub forwarded: BTreeMap<Address, Forwarded>,
    /// By context, from its first export on, with the form that handles carry.
    pub lifelines: BTreeMap<Address, (Option<Lifeline>, [u8; Invitation::BYTES])>,
    pub abandoned: Vec<Abandoned>,
    /// The meshes hold it, so its threads end with the last team.
    runtime: Weak<Runtime>,
}

/// A team that the application has destroyed, and that libucc keeps until its introduction has ended.
pub struct Abandoned {
    pub team: Address,
    pub context: Address,
    pub introduction: Introduction,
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

/// Advances a context's teams and reports the requests that have ended. Returns the first error among those.
pub fn progress(context: Address) -> Status {
    let Some(mut guard) = if_used() else { return abi::OK };
    let State { teams, handles, requests, .. } = &mut *guard;
    for (team, puts) in of_context(teams, context) {
        if !puts.advance() {
            hear(team, puts, handles, requests);
        }
    }
    let mut outcome = abi::OK;
    // One at a time, since a callback may do anything to any request or team.
    loop {
        let finished = of_context(&mut guard.teams, context).find_map(|(_, puts)| puts.next_finished());
        let Some((status, callback)) = finished else { return outcome };
        outcome = if outcome == abi::OK { status } else { outcome };
        if let Some(function) = callback.function {
            drop(guard);
            // SAFETY: the application gave us this function for this data.
            unsafe { function(callback.data, status) };
            guard = state();
        }
    }
}

impl State {
    pub fn runtime(&mut self) -> Result<Arc<Runtime>> {
        let runtime = self.runtime.upgrade().map_or_else(|| Runtime::in_primary_context(EAGER_LIMIT), Ok)?;
        self.runtime = Arc::downgrade(&runtime);
        Ok(runtime)
    }

    /// What a context's handles carry, so that a rank which waits to be introduced notices our death.
    pub fn lifeline(&mut self, context: Address) -> [u8; Invitation::BYTES] {
        let start = || {
            // The meshes' runtime would keep its threads. What fails here fails for a mesh too, which reports it.
            let runtime = Runtime::in_primary_context(EAGER_LIMIT);
            let lifeline = runtime.and_then(|runtime| Lifeline::new(&runtime)).ok();
            let encoded = lifeline.as_ref().map(|lifeline| lifeline.invitation().encode());
            (lifeline, encoded.unwrap_or([0; Invitation::BYTES]))
        };
        self.lifelines.entry(context).or_insert_with(start).1
    }

    /// Makes a request of a team's next collective. `None` leaves it to libucc. Unless it is made, the other
    /// ranks are told, so that those who did make theirs fail rather than wait.
    ///
    /// # Safety
    /// The arguments must be as `ucc_collective_init` takes them.
    pub unsafe fn init(
        &mut self,
        team: Address,
        given: &Arguments,
        pattern: Pattern,
    ) -> Result<Option<Address>> {
        let Some(Team { place, puts: Some(puts), .. }) = self.teams.get_mut(&team) else {
            return Err(no_team());
        };
        hear(team, puts, &mut self.handles, &mut self.requests);
        let (label, can_run) = puts.take_label();
        let made = self.requests.insert(|targets| {
            // SAFETY: the caller's promise.
            let plan = unsafe { given.plan(pattern, *place, label, &self.handles, targets) }?;
            plan.map(|plan| can_run.map(|()| Request { team, label, plan, doom: None })).transpose()
        });
        if !matches!(made, Ok(Some(_))) {
            puts.decline(label);
        }
        made
    }

    /// Posts a request. False if it is libucc's.
    ///
    /// # Safety
    /// Its buffers must stay valid until it has ended.
    pub unsafe fn post(&mut self, request: Address) -> Result<bool> {
        let Some(slot) = self.requests.get(request) else {
            return self.check_forwarded(request).map(|()| false);
        };
        let request = slot.postable()?;
        let puts =
            self.teams.get_mut(&request.team).and_then(|team| team.puts.as_mut()).ok_or_else(no_team)?;
        // SAFETY: the caller's promise.
        unsafe { puts.post(request, slot.status) }.map(|()| true)
    }

    /// It is an error if a request of libucc's has lost a handle.
    pub fn check_forwarded(&self, request: Address) -> Result<()> {
        match self.forwarded.get(&request) {
            Some(Forwarded { is_stale: true, .. }) => {
                Err(invalid("one of the request's handles has been unmapped"))
            }
            _ => Ok(()),
        }
    }

    /// Forgets a block, and returns its handle for the caller to release.
    pub fn remove_handle(&mut self, block: Address) -> Option<Handle> {
        self.handles.remove(block).inspect(|handle| self.retire(handle))
    }

    /// Ends all use of a handle and, if it is the export, of its mapping on every rank.
    pub fn retire(&mut self, handle: &Handle) {
        for forwarded in self.forwarded.values_mut().filter(|_| handle.native != 0) {
            forwarded.is_stale |= forwarded.uses(handle.native);
        }
        if !handle.is_export {
            return;
        }
        let id = handle.mapping.id;
        self.handles.mark_gone(id);
        self.teams.values_mut().filter_map(|team| team.puts.as_mut()).for_each(|puts| puts.unmap(id));
        for (request, _) in self.requests.live() {
            let is_in = |memory: Memory| memory.mapping.is_some_and(|mapping| mapping.id == id);
            if request.doom.is_none()
                && (is_in(request.plan.exchange.source) || is_in(request.plan.exchange.target))
            {
                request.doom = Some(invalid("the request's memory has been unmapped"));
                let puts = self.teams.get_mut(&request.team).and_then(|team| team.puts.as_mut());
                puts.into_iter().for_each(|puts| puts.decline(request.label));
            }
        }
    }

    pub fn remove_team(&mut self, team: Address) -> Option<Team> {
        for (request, _) in self.requests.live().filter(|(request, _)| request.team == team) {
            request.doom = Some(no_team());
        }
        self.teams.remove(&team)
    }
}

fn of_context(
    teams: &mut BTreeMap<Address, Team>,
    context: Address,
) -> impl Iterator<Item = (Address, &mut Puts)> {
    let teams = teams.iter_mut().filter(move |(_, team)| team.context == context);
    teams.filter_map(|(&address, team)| Some((address, team.puts.as_mut()?)))
}

/// Takes in what the other ranks of a team have declined or unmapped.
fn hear(team: Address, puts: &mut Puts, handles: &mut Handles, requests: &mut Requests) {
    while let Some((rank, note)) = puts.next_note() {
        let reason = |what| Error::new(ErrorKind::Remote, format_args!("rank {rank} {what}"));
        let requests = requests.live().filter(|(request, _)| request.team == team);
        match note {
            Note::Declined { label, posted } => {
                let reason = reason("has refused this collective, or unmapped its memory");
                puts.forsake(label, posted, &reason);
                for (request, _) in requests.filter(|(request, _)| request.label == label) {
                    request.doom.get_or_insert_with(|| reason.clone());
                }
            }
            Note::Unmapped { mapping, posted } => {
                handles.mark_gone(mapping);
                for (request, _) in requests.filter(|(_, targets)| targets.contains(&mapping)) {
                    let reason = request.doom.get_or_insert_with(|| reason("has unmapped the destination"));
                    puts.forsake(request.label, posted, reason);
                }
            }
            Note::Rank(_) => {}
        }
    }
}

pub fn no_team() -> Error {
    invalid("the team is unknown, or has been destroyed")
}

//! Ties handles, teams and requests together: what one of them does to the others.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use putlane_core::link::control::MeshMessage;
use putlane_core::ucc::status::Status;
use putlane_platform::{Error, ErrorKind, Result};

use super::handles::{Address, Handle, Handles};
use super::requests::{Callback, Plan, Requests, UccRequest};
use super::team::{Allgather, Membership, Puts, Team};
use crate::connection::Runtime;
use crate::runtime::resources::{Consumer, CopyContext, Profile};

/// Nothing reads a UCC collective's buffers before it has ended, and its copies come from the context that libucc's do.
pub const PROFILE: Profile = Profile {
    polled_up_to: 0,
    reader: Consumer::Cpu,
    context: CopyContext::Primary,
    stands_in_for_socket: false,
    stays_local: false,
};

/// Names a post that [`UccEngine::post_held`] has made, for as long as its team lives.
#[derive(Clone, Copy)]
pub struct HeldPost {
    pub team: Address,
    number: u64,
}

pub struct UccEngine<A> {
    pub handles: Handles,
    pub teams: BTreeMap<Address, Team<A>>,
    requests: Requests,
    /// The meshes hold it, so its threads end with the last team.
    runtime: Weak<Runtime>,
}

impl<A> Default for UccEngine<A> {
    fn default() -> Self {
        Self {
            handles: Handles::default(),
            teams: BTreeMap::new(),
            requests: Requests::default(),
            runtime: Weak::new(),
        }
    }
}

impl<A: Allgather> UccEngine<A> {
    pub fn runtime(&mut self) -> Result<Arc<Runtime>> {
        let runtime = self.runtime.upgrade().map_or_else(|| Runtime::start(PROFILE), Ok)?;
        self.runtime = Arc::downgrade(&runtime);
        Ok(runtime)
    }

    /// Makes a request of a team's next collective, whose plan `plan` fills in for its label. It also lists the
    /// target mappings, and answers false to leave the collective to libucc. Unless the request is made, the other
    /// ranks are told, so that those who did make theirs fail rather than wait.
    #[inline]
    pub fn init(
        &mut self,
        team: Address,
        plan: impl FnOnce(Membership, u64, &Handles, &mut Plan, &mut Vec<u64>) -> Result<bool>,
    ) -> Result<Option<Address>> {
        let Some(Team { membership, puts: Some(puts), .. }) = self.teams.get_mut(&team) else {
            return Err(no_team());
        };
        listen(team, puts, &mut self.handles, &mut self.requests);
        let (label, can_run) = puts.take_label();
        let made = self.requests.insert(|request, targets| {
            (request.team, request.label, request.poison) = (team, label, None);
            if plan(*membership, label, &self.handles, &mut request.plan, targets)? {
                can_run.map(|()| true)
            } else {
                Ok(false)
            }
        });
        if !matches!(made, Ok(Some(_))) {
            puts.decline(label);
        }
        made
    }

    pub fn is_ours(&self, request: Address) -> bool {
        self.requests.get(request).is_some()
    }

    /// The team and the context of a request that can be posted now, or `None` if it is libucc's.
    pub fn check_post(&self, request: Address) -> Result<Option<(Address, Address)>> {
        let Some(slot) = self.requests.get(request) else { return Ok(None) };
        let team = slot.postable()?.team;
        let Some(Team { context, puts: Some(puts), .. }) = self.teams.get(&team) else {
            return Err(no_team());
        };
        puts.failure().map(|()| Some((team, *context)))
    }

    /// Posts a request of ours, which neither starts nor ends before [`Self::release`] or the end of its team.
    ///
    /// # Safety
    /// The buffers must stay valid until the exchange has ended.
    pub unsafe fn post_held(&mut self, request: Address) -> Result<HeldPost> {
        let slot = self.requests.get(request).ok_or(putlane_core::Error::Stale("request"))?;
        let request @ &UccRequest { team, .. } = slot.postable()?;
        let puts = self.teams.get_mut(&team).and_then(|team| team.puts.as_mut()).ok_or_else(no_team)?;
        // SAFETY: the caller has promised the buffers.
        unsafe { puts.post_held(request, slot.status) }.map(|number| HeldPost { team, number })
    }

    /// Lets a held post start, once those before it on its team have.
    pub fn release(&mut self, post: HeldPost) {
        if let Some(puts) = self.teams.get_mut(&post.team).and_then(|team| team.puts.as_mut()) {
            puts.release(post.number);
        }
    }

    /// Whether a held post's status shows its end.
    pub fn has_ended(&self, post: HeldPost) -> bool {
        let puts = self.teams.get(&post.team).and_then(|team| team.puts.as_ref());
        puts.is_none_or(|puts| puts.has_ended(post.number))
    }

    /// Posts a request. False if it is libucc's.
    ///
    /// # Safety
    /// Its plan must describe its buffers, which must stay valid until it has ended.
    #[inline]
    pub unsafe fn post(&mut self, request: Address) -> Result<bool> {
        let Some(slot) = self.requests.get(request) else { return Ok(false) };
        let request = slot.postable()?;
        let puts =
            self.teams.get_mut(&request.team).and_then(|team| team.puts.as_mut()).ok_or_else(no_team)?;
        // SAFETY: the caller keeps the buffers valid until the exchange has ended.
        unsafe { puts.post(request, slot.status) }.map(|()| true)
    }

    /// False if the request is libucc's.
    #[inline]
    pub fn finalize(&mut self, request: Address) -> Result<bool> {
        self.requests.finalize(request)
    }

    /// Advances a context's teams.
    #[inline]
    pub fn progress(&mut self, context: Address) {
        for (team, puts) in of_context(&mut self.teams, context) {
            if !puts.advance() {
                listen(team, puts, &mut self.handles, &mut self.requests);
            }
        }
    }

    /// Sets the status of one of a context's requests that has ended, and returns that and the callback to make.
    #[inline]
    pub fn next_ended(&mut self, context: Address) -> Option<(Status, Callback)> {
        of_context(&mut self.teams, context).find_map(|(_, puts)| puts.next_ended())
    }

    /// Ends all use of a mapping on every rank, if this handle is its export.
    pub fn retire(&mut self, handle: &Handle) {
        if !handle.is_export {
            return;
        }
        let id = handle.mapping.id;
        self.handles.mark_gone(id);
        self.teams.values_mut().filter_map(|team| team.puts.as_mut()).for_each(|puts| puts.unmap(id));
        for (request, _) in self.requests.live() {
            if request.poison.is_none() && request.plan.exchange.uses(id) {
                request.poison = Some(Error::argument("the request's memory has been unmapped"));
                if let Some(puts) = self.teams.get_mut(&request.team).and_then(|team| team.puts.as_mut()) {
                    puts.decline(request.label);
                }
            }
        }
    }

    pub fn remove_team(&mut self, team: Address) -> Option<Team<A>> {
        for (request, _) in self.requests.live().filter(|(request, _)| request.team == team) {
            request.poison = Some(no_team());
        }
        self.teams.remove(&team)
    }
}

#[inline]
fn of_context<A>(
    teams: &mut BTreeMap<Address, Team<A>>,
    context: Address,
) -> impl Iterator<Item = (Address, &mut Puts<A>)> {
    let teams = teams.iter_mut().filter(move |(_, team)| team.context == context);
    teams.filter_map(|(&address, team)| Some((address, team.puts.as_deref_mut()?)))
}

/// Takes in what the other ranks of a team have declined or unmapped.
#[inline]
fn listen<A: Allgather>(team: Address, puts: &mut Puts<A>, handles: &mut Handles, requests: &mut Requests) {
    while let Some((rank, message)) = puts.next_message() {
        let reason = |what| Error::new(ErrorKind::Remote, format_args!("rank {rank} {what}"));
        let requests = requests.live().filter(|(request, _)| request.team == team);
        match message {
            MeshMessage::Declined { label, posted } => {
                let reason = reason("has refused this collective, or unmapped its memory");
                puts.peer_declined(label, posted, &reason);
                for (request, _) in requests.filter(|(request, _)| request.label == label) {
                    request.poison.get_or_insert_with(|| reason.clone());
                }
            }
            MeshMessage::Unmapped { mapping, posted } => {
                handles.mark_gone(mapping);
                for (request, _) in requests.filter(|(_, targets)| targets.contains(&mapping)) {
                    let reason = request.poison.get_or_insert_with(|| reason("has unmapped the destination"));
                    puts.peer_declined(request.label, posted, reason);
                }
            }
            MeshMessage::Rank(_) => {}
        }
    }
}

#[cold]
pub fn no_team() -> Error {
    Error::argument("the team is unknown, or has been destroyed")
}

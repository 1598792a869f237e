//! The streams that wait for triggered requests of ours.

use putlane_lanes::ucc::{HeldPost, UccEngine};

use crate::abi::Address;
use crate::allgather::NativeAllgather;
use crate::execution::TriggerGate;

struct Waiting {
    context: Address,
    gate: TriggerGate,
    /// `None` if the post was refused after the gate had been queued.
    post: Option<HeldPost>,
    is_reached: bool,
}

/// A request starts when its stream reaches its gate, which opens when the request has ended, however it has.
#[derive(Default)]
pub struct TriggerGates(Vec<Waiting>);

impl TriggerGates {
    pub fn add(&mut self, context: Address, gate: TriggerGate, post: Option<HeldPost>) {
        self.0.push(Waiting { context, gate, post, is_reached: false });
    }

    pub fn has_any(&self, context: Address) -> bool {
        self.0.iter().any(|waiting| waiting.context == context)
    }

    /// Starts those of a context's requests whose stream has come to them.
    #[inline]
    pub fn start_reached(&mut self, context: Address, engine: &mut UccEngine<NativeAllgather>) {
        for waiting in self.0.iter_mut().filter(|waiting| waiting.context == context && !waiting.is_reached) {
            waiting.is_reached = waiting.gate.is_reached();
            if let Some(post) = waiting.post.filter(|_| waiting.is_reached) {
                engine.release(post);
            }
        }
    }

    /// One of a context's gates that has been reached and whose request has ended, for the caller to open.
    #[inline]
    pub fn take_due(&mut self, context: Address, engine: &UccEngine<NativeAllgather>) -> Option<TriggerGate> {
        let due = self.0.iter().position(|waiting| {
            waiting.context == context
                && waiting.is_reached
                && waiting.post.is_none_or(|post| engine.has_ended(post))
        });
        due.map(|index| self.0.swap_remove(index).gate)
    }

    /// Forgets a team's posts, since a new team may get its address. Their gates open as soon as they are reached.
    pub fn forget_team(&mut self, team: Address) {
        for waiting in &mut self.0 {
            waiting.post.take_if(|post| post.team == team);
        }
    }

    /// Leaves a context's gates shut for good.
    pub fn abandon(&mut self, context: Address) {
        self.0.retain(|waiting| waiting.context != context);
    }
}

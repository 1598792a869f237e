//! Admits to a listener the callers that show its secret, and keeps strangers from crowding them out.

use core::marker::PhantomData;

use crate::Error;
use crate::base::fifo::Fifo;
use crate::link::control::Label;

/// Silent callers that may wait, beyond one for each peer that is expected.
const MAX_STRANGERS: usize = 63;

/// What a caller has sent so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heard {
    /// Less than a whole message.
    Nothing,
    /// A connect request, for the secret with this label.
    Request(Label),
    /// Anything else, or the end of its stream.
    Junk,
}

/// A connection that a listener has accepted.
pub trait Caller {
    /// Reads without waiting.
    fn hear(&mut self) -> Heard;
}

/// Holds callers until they have sent their connect request, and then hands each to `admit` with the label of the secret
/// that it claims. One that says anything else is dropped.
pub struct PendingCallers<C, Q> {
    /// Any of the peers may be slow to send its request, so all of them at once must fit.
    peers: usize,
    silent: Q,
    callers: PhantomData<C>,
}

impl<C, Q: Default> Default for PendingCallers<C, Q> {
    /// Room for one peer.
    fn default() -> Self {
        Self { peers: 1, silent: Q::default(), callers: PhantomData }
    }
}

impl<C: Caller, Q: Fifo<C>> PendingCallers<C, Q> {
    const FULL: Error = Error::Full("queue of callers");

    pub fn expect(&mut self, peers: usize) {
        self.peers = peers;
    }

    /// Takes a new caller. If there is no room, the one that has been silent for longest gets a last hearing.
    pub fn enter(&mut self, caller: C, admit: &mut impl FnMut(Label, C)) -> Result<(), Error> {
        if self.silent.count() >= self.peers + MAX_STRANGERS
            && let Some(oldest) = self.silent.pop()
        {
            drop(hear(oldest, admit));
        }
        self.silent.push(caller).map_err(|_| Self::FULL)
    }

    /// Reads what the silent callers have sent.
    pub fn listen(&mut self, admit: &mut impl FnMut(Label, C)) -> Result<(), Error> {
        for _ in 0..self.silent.count() {
            if let Some(still_silent) = self.silent.pop().and_then(|caller| hear(caller, admit)) {
                self.silent.push(still_silent).map_err(|_| Self::FULL)?;
            }
        }
        Ok(())
    }
}

/// Gives the caller back if it has not said enough yet.
fn hear<C: Caller>(mut caller: C, admit: &mut impl FnMut(Label, C)) -> Option<C> {
    match caller.hear() {
        Heard::Nothing => return Some(caller),
        Heard::Request(label) => admit(label, caller),
        Heard::Junk => {}
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Caller for Heard {
        fn hear(&mut self) -> Heard {
            *self
        }
    }

    #[test]
    fn no_flood_of_strangers_evicts_a_caller_that_has_sent_its_request() {
        let (first, last) = (Label([1; 16]), Label([2; 16]));
        let (mut pending, mut admitted) =
            (PendingCallers::<_, heapless::Deque<_, { 1 + MAX_STRANGERS }>>::default(), Vec::new());
        let admit = &mut |label, _| admitted.push(label);
        for caller in [Heard::Request(first), Heard::Junk].into_iter().chain([Heard::Nothing; 1000]) {
            pending.enter(caller, admit).unwrap();
        }
        pending.enter(Heard::Request(last), admit).unwrap();
        pending.listen(admit).unwrap();
        assert_eq!(admitted, [first, last]);
    }
}

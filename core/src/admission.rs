//! Admits to a listener the callers that show its secret, and keeps strangers from crowding them out.

use core::marker::PhantomData;

use crate::Error;
use crate::control::Secret;
use crate::fifo::Fifo;

/// Silent callers that may wait, beyond one for each peer that is expected.
const MAX_STRANGERS: usize = 63;

/// What a caller has sent so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Heard {
    /// Less than a whole message.
    Nothing,
    Knock(Secret),
    /// Anything else, or the end of its stream.
    Junk,
}

/// A connection that a listener has accepted.
pub trait Caller {
    /// Reads without waiting.
    fn hear(&mut self) -> Heard;
}

/// Holds callers until they have shown the secret. One that says anything else is dropped.
pub struct Lobby<C, Q> {
    secret: Secret,
    /// Any of the peers may be slow to knock, so all of them at once must fit.
    room: usize,
    silent: Q,
    /// They have shown the secret, and are never turned away.
    admitted: Q,
    callers: PhantomData<C>,
}

impl<C: Caller, Q: Fifo<C>> Lobby<C, Q> {
    const FULL: Error = Error::Full("queue of callers");

    /// A lobby for one peer.
    pub fn new(secret: Secret) -> Self {
        let (silent, admitted) = (Q::default(), Q::default());
        Self { secret, room: 1 + MAX_STRANGERS, silent, admitted, callers: PhantomData }
    }

    pub fn expect(&mut self, peers: usize) {
        self.room = self.room.max(peers + MAX_STRANGERS);
    }

    /// Takes a new caller. If there is no room, the one that has been silent for longest gets a last hearing.
    pub fn enter(&mut self, caller: C) -> Result<(), Error> {
        if self.silent.count() >= self.room
            && let Some(oldest) = self.silent.pop()
        {
            drop(self.hear(oldest)?);
        }
        self.silent.push(caller).map_err(|_| Self::FULL)
    }

    /// Reads what the silent callers have sent.
    pub fn listen(&mut self) -> Result<(), Error> {
        for _ in 0..self.silent.count() {
            if let Some(caller) = self.silent.pop()
                && let Some(still_silent) = self.hear(caller)?
            {
                self.silent.push(still_silent).map_err(|_| Self::FULL)?;
            }
        }
        Ok(())
    }

    pub fn next_admitted(&mut self) -> Option<C> {
        self.admitted.pop()
    }

    /// Gives the caller back if it has not said enough yet.
    fn hear(&mut self, mut caller: C) -> Result<Option<C>, Error> {
        match caller.hear() {
            Heard::Nothing => return Ok(Some(caller)),
            Heard::Knock(secret) if secret == self.secret => {
                self.admitted.push(caller).map_err(|_| Self::FULL)?
            }
            Heard::Knock(_) | Heard::Junk => {}
        }
        Ok(None)
    }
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
    fn no_flood_of_strangers_evicts_a_caller_that_has_knocked() {
        let (right, wrong) = (Heard::Knock(Secret([1; 16])), Heard::Knock(Secret([2; 16])));
        let mut lobby = Lobby::<_, heapless::Deque<_, { 1 + MAX_STRANGERS }>>::new(Secret([1; 16]));
        for caller in [right, wrong, Heard::Junk].into_iter().chain([Heard::Nothing; 1000]).chain([right]) {
            lobby.enter(caller).unwrap();
        }
        lobby.listen().unwrap();
        assert_eq!([(); 3].map(|()| lobby.next_admitted()), [Some(right), Some(right), None]);
    }
}

//! Counted initialisation: the first user sets up, the last one tears down, and it can start again.

use core::mem;

use spin::mutex::SpinMutex;

use crate::Error;

enum State<T> {
    Down,
    /// Another thread is setting up or tearing down, with the lock released.
    Changing,
    Up {
        users: usize,
        value: T,
    },
}

/// A value that exists while it has users.
pub struct Counted<T>(SpinMutex<State<T>>);

/// Leaves `Changing` however the change ends, a panic included.
struct Change<'a, T> {
    counted: &'a Counted<T>,
    outcome: State<T>,
}

impl<T> Drop for Change<'_, T> {
    fn drop(&mut self) {
        *self.counted.0.lock() = mem::replace(&mut self.outcome, State::Down);
    }
}

impl<T: Clone> Default for Counted<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Clone> Counted<T> {
    /// No users yet.
    pub const fn new() -> Self {
        Self(SpinMutex::new(State::Down))
    }

    /// Adds a user. The first runs `set_up`; a failure leaves no user behind.
    /// `pause` is called while another thread is setting up or tearing down.
    pub fn acquire<E>(&self, mut pause: impl FnMut(), set_up: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        loop {
            let mut state = self.0.lock();
            match &mut *state {
                State::Up { users, value } => {
                    *users += 1;
                    return Ok(value.clone());
                }
                State::Down => break *state = State::Changing,
                State::Changing => drop(state),
            }
            pause();
        }
        let mut change = Change { counted: self, outcome: State::Down };
        let value = set_up()?;
        change.outcome = State::Up { users: 1, value: value.clone() };
        Ok(value)
    }

    /// Removes a user. The last runs `tear_down`.
    pub fn release(&self, tear_down: impl FnOnce(T)) -> Result<(), Error> {
        let last = match &mut *self.0.lock() {
            State::Up { users: users @ 2.., .. } => {
                *users -= 1;
                return Ok(());
            }
            state @ State::Up { .. } => mem::replace(state, State::Changing),
            _ => return Err(Error::Stale("initialisation")),
        };
        let _change = Change { counted: self, outcome: State::Down };
        if let State::Up { value, .. } = last {
            tear_down(value);
        }
        Ok(())
    }

    /// The value, while it has users.
    pub fn get(&self) -> Option<T> {
        match &*self.0.lock() {
            State::Up { value, .. } => Some(value.clone()),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::thread;

    use super::*;

    #[test]
    fn first_sets_up_last_tears_down_and_it_restarts() {
        let counted = Counted::new();
        for round in 0..2 {
            assert_eq!(counted.acquire(|| (), || Ok::<_, ()>(round)), Ok(round));
            assert_eq!(counted.acquire(|| (), || Err(())), Ok(round));
            counted.release(|_| panic!("still in use")).unwrap();
            let mut torn_down = None;
            counted.release(|value| torn_down = Some(value)).unwrap();
            assert_eq!((torn_down, counted.get()), (Some(round), None));
            assert!(counted.release(drop).is_err());
        }
    }

    #[test]
    fn a_failed_or_panicking_set_up_can_be_retried() {
        let counted = Counted::new();
        assert_eq!(counted.acquire(|| (), || Err("no")), Err("no"));
        assert!(thread::scope(|s| s.spawn(|| counted.acquire::<()>(|| (), || panic!())).join()).is_err());
        assert_eq!(counted.acquire(|| panic!("stuck"), || Ok::<_, ()>(1)), Ok(1));
    }

    #[test]
    fn set_up_and_tear_down_alternate_under_contention() {
        let (counted, up) = (Counted::new(), AtomicBool::new(false));
        let user = || {
            for _ in 0..2000 {
                let set_up = || if up.swap(true, SeqCst) { Err("set up twice") } else { Ok(()) };
                counted.acquire(thread::yield_now, set_up).unwrap();
                assert!(up.load(SeqCst));
                counted.release(|()| assert!(up.swap(false, SeqCst))).unwrap();
            }
        };
        thread::scope(|s| (0..4).for_each(|_| drop(s.spawn(user))));
        assert!(!up.load(SeqCst));
    }
}

//! Which operation belongs to which of the program's requests.
//!
//! Open MPI reuses a request's handle as soon as it has freed the request, and another thread may get it before the call
//! that freed it has returned to us. So a call that may free a request first claims it. A claimed entry answers no other
//! claim, and a new operation under the same handle replaces it.

use super::requests::{Access, Synchronisation};

/// An operation that has a request, or a file with a split collective.
pub struct Tracked<T> {
    operation: T,
    is_claimed: bool,
    /// Its place among the one-sided operations, if it is one.
    access: Option<Access>,
}

/// A map from handles, which the caller provides.
pub trait HandleMap<V> {
    fn get(&mut self, handle: usize) -> Option<&mut V>;
    fn insert(&mut self, handle: usize, value: V);
    fn remove(&mut self, handle: usize) -> Option<V>;
    fn for_each(&self, visit: impl FnMut(&V));
}

/// The operations by their handles. A `T` is a reference to one, and equals only its own clones.
pub trait Claims<T: Clone + PartialEq>: HandleMap<Tracked<T>> {
    fn track(&mut self, handle: usize, operation: T, access: Option<Access>) {
        self.insert(handle, Tracked { operation, is_claimed: false, access });
    }

    /// The operation of a request that the caller will not free.
    fn find(&mut self, handle: usize) -> Option<T> {
        self.get(handle).map(|tracked| tracked.operation.clone())
    }

    /// The operation of a request that the caller may free. It must then be [settled](Self::settle).
    fn claim(&mut self, handle: usize) -> Option<T> {
        let tracked = self.get(handle).filter(|tracked| !tracked.is_claimed)?;
        tracked.is_claimed = true;
        Some(tracked.operation.clone())
    }

    /// Ends a claim. `now` is the operation's handle from here on, which a start may have changed.
    fn settle(&mut self, claimed: usize, operation: &T, now: Option<usize>) {
        let is_there = self.get(claimed).is_some_and(|tracked| tracked.operation == *operation);
        let access = if is_there { self.remove(claimed).and_then(|tracked| tracked.access) } else { None };
        if let Some(handle) = now {
            self.track(handle, operation.clone(), access);
        }
    }

    /// Shows the one-sided operations that a call has completed, although their requests live on.
    fn completed_by(&self, synchronisation: Synchronisation, mut visit: impl FnMut(&T)) {
        self.for_each(|tracked| {
            if tracked.access.is_some_and(|access| synchronisation.completes(access)) {
                visit(&tracked.operation);
            }
        });
    }
}

impl<T: Clone + PartialEq, M: HandleMap<Tracked<T>>> Claims<T> for M {}

#[cfg(test)]
mod tests {
    use super::*;

    type Map = [Option<Tracked<char>>; 4];

    impl HandleMap<Tracked<char>> for Map {
        fn get(&mut self, handle: usize) -> Option<&mut Tracked<char>> {
            self[handle].as_mut()
        }
        fn insert(&mut self, handle: usize, value: Tracked<char>) {
            self[handle] = Some(value);
        }
        fn remove(&mut self, handle: usize) -> Option<Tracked<char>> {
            self[handle].take()
        }
        fn for_each(&self, visit: impl FnMut(&Tracked<char>)) {
            self.iter().flatten().for_each(visit);
        }
    }

    #[test]
    fn a_handle_that_is_reused_during_a_wait_belongs_to_its_new_owner() {
        let mut map = Map::default();
        map.track(1, 'a', None);
        assert_eq!([map.claim(1), map.claim(1)], [Some('a'), None], "the second is a host buffer's request");
        map.track(1, 'b', None);
        map.settle(1, &'a', None);
        assert_eq!(map.claim(1), Some('b'));
    }

    #[test]
    fn an_operation_follows_its_request_to_a_new_handle() {
        let (mut map, access) = (Map::default(), Access { window: 8, target: 0, number: 0 });
        map.track(1, 'a', Some(access));
        map.track(3, 'b', None);
        map.claim(1);
        map.settle(1, &'a', Some(2));
        assert_eq!([map.find(1), map.claim(2)], [None, Some('a')]);
        let mut completed = Vec::new();
        map.completed_by(Synchronisation { window: 8, target: None, issued: 1 }, |&name| {
            completed.push(name)
        });
        assert_eq!(completed, ['a']);
    }
}

//! Heap storage for the core's tables. It grows on registration and set-up, never on a data path.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};

use putlane_core::base::fifo::Fifo;
use putlane_core::base::table::{Slot, Storage, Table};

/// Storage without a fixed capacity.
pub struct Growing<T>(Vec<T>);

/// A generation-checked table without a fixed capacity.
pub type GrowingTable<K, T> = Table<K, T, Growing<Slot<T>>>;

impl<T> Default for Growing<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Deref for Growing<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Growing<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T> Storage<T> for Growing<T> {
    fn append(&mut self, item: T) -> Result<(), T> {
        if self.0.try_reserve(1).is_err() {
            return Err(item);
        }
        self.0.push(item);
        Ok(())
    }

    fn make_room(&mut self, len: usize) -> bool {
        self.0.try_reserve(len.saturating_sub(self.0.len())).is_ok()
    }
}

/// A queue without a fixed capacity.
pub struct GrowingFifo<T>(VecDeque<T>);

impl<T> Default for GrowingFifo<T> {
    /// It starts with room for as much as a data path usually queues.
    fn default() -> Self {
        Self(VecDeque::with_capacity(32))
    }
}

impl<T> Fifo<T> for GrowingFifo<T> {
    #[inline]
    fn push(&mut self, item: T) -> Result<(), T> {
        if self.0.len() == self.0.capacity() && self.0.try_reserve(1).is_err() {
            return Err(item);
        }
        self.0.push_back(item);
        Ok(())
    }

    #[inline]
    fn pop(&mut self) -> Option<T> {
        self.0.pop_front()
    }

    #[inline]
    fn get(&self, index: usize) -> Option<&T> {
        self.0.get(index)
    }

    #[inline]
    fn count(&self) -> usize {
        self.0.len()
    }
}

//! Queues that the caller provides, of fixed or growing capacity.

/// A first-in, first-out queue.
pub trait Fifo<T>: Default {
    /// Appends `item`, or hands it back when there is no room.
    fn push(&mut self, item: T) -> Result<(), T>;
    /// Takes the oldest item.
    fn pop(&mut self) -> Option<T>;
    /// The item that has `index` older ones before it.
    fn get(&self, index: usize) -> Option<&T>;
    /// How many items it holds.
    fn count(&self) -> usize;
}

impl<T, const N: usize> Fifo<T> for heapless::Deque<T, N> {
    fn push(&mut self, item: T) -> Result<(), T> {
        self.push_back(item)
    }

    fn pop(&mut self) -> Option<T> {
        self.pop_front()
    }

    fn get(&self, index: usize) -> Option<&T> {
        self.iter().nth(index)
    }

    fn count(&self) -> usize {
        self.len()
    }
}

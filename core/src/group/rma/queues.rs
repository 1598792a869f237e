//! Ordered queues of operations, for a caller that can neither wait nor try again.
//!
//! An operation has up to two steps. First the origin copies its data, if it has the target's memory mapped; such copies
//! run side by side. Then it is relayed, with its addition and with any data that was not copied. That step waits for
//! the operation's own copy and for all earlier operations of its queue, and the target keeps the order from there on.
//! Different queues do not wait for each other's copies.

use core::ops::DerefMut;

use super::Receipt;
use crate::Error;
use crate::base::table::{Slot, Storage, Table};

/// The queues to each member. A caller with more of its own lets several share one, which only orders them more.
pub const QUEUES: usize = 16;

crate::key! {
    /// Names one queued operation, until its caller has seen it end.
    pub struct RequestKey;
}

/// What became of an operation's copy.
pub enum CopyStart<T> {
    /// It needs none, or it is done already.
    Copied,
    Copying(T),
    NotYet,
}

/// Does the steps of work `W`, whose copies have tickets `T`.
pub trait Executor<W, T> {
    type Error;

    fn start_copy(&mut self, work: &W) -> Result<CopyStart<T>, Self::Error>;
    fn is_copied(&mut self, ticket: T) -> Result<bool, Self::Error>;
    /// `None` means "not yet".
    fn relay(&mut self, work: &W) -> Result<Option<Receipt>, Self::Error>;
}

#[derive(Clone, Copy)]
enum EntryStage<T> {
    Waiting,
    Copying(T),
    Copied,
    /// It has left its queue.
    Relayed(Receipt),
}

/// One operation, from its submission until its caller has seen it end.
pub struct QueueEntry<W, T> {
    work: W,
    stage: EntryStage<T>,
    next: Option<RequestKey>,
}

/// A list of entries. It is empty without a `first`.
#[derive(Clone, Copy, Default)]
pub struct EntryList {
    first: Option<RequestKey>,
    first_waiting: Option<RequestKey>,
    last: Option<RequestKey>,
    /// The queues that are not empty form a list too.
    next_busy: Option<usize>,
}

/// `S` stores the entries, and `Q` holds [`QUEUES`] queues for each rank.
pub struct Queues<W, T, S, Q> {
    entries: Table<RequestKey, QueueEntry<W, T>, S>,
    queues: Q,
    first_busy: Option<usize>,
}

impl<W, T: Copy, S: Storage<Slot<QueueEntry<W, T>>> + Default, Q: DerefMut<Target = [EntryList]>>
    Queues<W, T, S, Q>
{
    pub fn new(queues: Q) -> Self {
        Self { entries: Table::default(), queues, first_busy: None }
    }

    /// Makes room for so many operations in all.
    pub fn reserve(&mut self, operations: usize) -> Result<(), Error> {
        self.entries.reserve(operations)
    }

    /// Appends work to one of the queues to a rank, and returns its request. It starts at the next progress.
    pub fn submit(&mut self, rank: usize, queue: usize, work: W) -> Result<RequestKey, Error> {
        let index = rank * QUEUES + queue % QUEUES;
        let queue = self.queues.get_mut(index).ok_or(Error::Invalid("the rank has no queues"))?;
        let entry = QueueEntry { work, stage: EntryStage::Waiting, next: None };
        let request = self.entries.insert(entry).map_err(|_| Error::Full("table of requests"))?;
        match queue.first.and(queue.last).and_then(|last| self.entries.get_mut(last)) {
            Some(last) => last.next = Some(request),
            None => (queue.first, queue.next_busy) = (Some(request), self.first_busy.replace(index)),
        }
        queue.last = Some(request);
        queue.first_waiting.get_or_insert(request);
        Ok(request)
    }

    /// Whether any operation has not been relayed yet.
    pub fn is_busy(&self) -> bool {
        self.first_busy.is_some()
    }

    /// A request's work, and its receipt once it has left its queue.
    pub fn look(&self, request: RequestKey) -> Result<(&W, Option<Receipt>), Error> {
        self.entries.get(request).map(QueueEntry::view).ok_or(Error::Stale("request"))
    }

    /// The work of every request, with its receipt once it has left its queue.
    pub fn all(&self) -> impl Iterator<Item = (&W, Option<Receipt>)> {
        self.entries.iter().map(|(_, entry)| entry.view())
    }

    /// Ends a request that has left its queue.
    pub fn forget(&mut self, request: RequestKey) {
        if self.look(request).is_ok_and(|(_, receipt)| receipt.is_some()) {
            self.entries.remove(request);
        }
    }

    /// Does what can be done without waiting. True if an operation has left its queue. An error must end the group.
    pub fn progress<C: Executor<W, T>>(&mut self, executor: &mut C) -> Result<bool, C::Error> {
        let (mut next, mut has_moved) = (self.first_busy.take(), false);
        while let Some(index) = next {
            next = self.queues[index].next_busy;
            self.start_copies(index, executor)?;
            has_moved |= self.relay_oldest(index, executor)?;
            if self.queues[index].first.is_some() {
                self.queues[index].next_busy = self.first_busy.replace(index);
            }
        }
        Ok(has_moved)
    }

    fn start_copies<C: Executor<W, T>>(&mut self, index: usize, executor: &mut C) -> Result<(), C::Error> {
        let queue = &mut self.queues[index];
        while let Some(entry) = queue.first_waiting.and_then(|request| self.entries.get_mut(request)) {
            entry.stage = match executor.start_copy(&entry.work)? {
                CopyStart::Copied => EntryStage::Copied,
                CopyStart::Copying(ticket) => EntryStage::Copying(ticket),
                CopyStart::NotYet => break,
            };
            queue.first_waiting = entry.next;
        }
        Ok(())
    }

    fn relay_oldest<C: Executor<W, T>>(&mut self, index: usize, executor: &mut C) -> Result<bool, C::Error> {
        let (queue, mut has_moved) = (&mut self.queues[index], false);
        while let Some(entry) = queue.first.and_then(|request| self.entries.get_mut(request)) {
            match entry.stage {
                EntryStage::Copying(ticket) if executor.is_copied(ticket)? => {
                    entry.stage = EntryStage::Copied
                }
                EntryStage::Copied => {}
                _ => break,
            }
            let Some(receipt) = executor.relay(&entry.work)? else { break };
            (entry.stage, queue.first, has_moved) = (EntryStage::Relayed(receipt), entry.next, true);
        }
        Ok(has_moved)
    }
}

impl<W, T: Copy> QueueEntry<W, T> {
    fn view(&self) -> (&W, Option<Receipt>) {
        (&self.work, if let EntryStage::Relayed(receipt) = self.stage { Some(receipt) } else { None })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Work is a number, and so is its copy's ticket. Copies end only when the test says so.
    #[derive(Default)]
    struct Bench {
        copied: BTreeSet<usize>,
        started: Vec<usize>,
        relayed: Vec<usize>,
        is_full: bool,
    }

    impl Executor<usize, usize> for Bench {
        type Error = Error;

        fn start_copy(&mut self, &work: &usize) -> Result<CopyStart<usize>, Error> {
            self.started.extend((!self.is_full).then_some(work));
            Ok(if self.is_full { CopyStart::NotYet } else { CopyStart::Copying(work) })
        }

        fn is_copied(&mut self, ticket: usize) -> Result<bool, Error> {
            Ok(self.copied.contains(&ticket))
        }

        fn relay(&mut self, &work: &usize) -> Result<Option<Receipt>, Error> {
            self.relayed.extend((!self.is_full).then_some(work));
            Ok((!self.is_full).then_some(Receipt::Done))
        }
    }

    const ROOM: usize = 600;
    type Small = Queues<usize, usize, heapless::Vec<Slot<QueueEntry<usize, usize>>, ROOM>, Vec<EntryList>>;

    #[test]
    fn each_queue_is_relayed_in_order_whichever_copy_ends_first() {
        for seed in 0..50 {
            let (mut rng, mut bench) = (fastrand::Rng::with_seed(seed), Bench::default());
            let (mut queues, mut places) = (Small::new(vec![EntryList::default(); 3 * QUEUES]), Vec::new());
            while bench.relayed.len() < ROOM {
                if places.len() < ROOM && rng.bool() {
                    let (rank, queue) = (rng.usize(..3), rng.usize(..3) * 8);
                    queues.submit(rank, queue, places.len()).unwrap();
                    places.push((rank, queue % QUEUES));
                }
                let running: Vec<_> =
                    bench.started.iter().filter(|work| !bench.copied.contains(work)).collect();
                let ended = rng.choice(running).copied().filter(|_| rng.u8(..3) == 0);
                bench.copied.extend(ended);
                bench.is_full = rng.u8(..4) == 0;
                queues.progress(&mut bench).unwrap();
                assert!(bench.relayed.last().is_none_or(|work| bench.copied.contains(work)));
            }
            for place in BTreeSet::from_iter(&places) {
                assert!(bench.relayed.iter().filter(|&&work| places[work] == *place).is_sorted());
            }
            assert!(!queues.is_busy() && BTreeSet::from_iter(&bench.relayed).len() == ROOM);
            assert_eq!(queues.submit(0, 0, 0), Err(Error::Full("table of requests")));
        }
    }

    #[test]
    fn a_slow_copy_holds_up_its_own_queue_alone() {
        let (mut queues, mut bench) = (Small::new(vec![EntryList::default(); QUEUES]), Bench::default());
        let requests = [(0, 0), (0, 1), (1, 2)].map(|(queue, work)| queues.submit(0, queue, work).unwrap());
        bench.copied.extend([1, 2]);
        queues.progress(&mut bench).unwrap();
        assert_eq!((bench.started.len(), &bench.relayed[..]), (3, &[2][..]));
        requests.into_iter().for_each(|request| queues.forget(request));
        assert_eq!(requests.map(|request| queues.look(request).is_ok()), [true, true, false]);
    }
}

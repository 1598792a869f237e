//! Counts what one connection or mapping sends.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::base::lanes::LaneId;
use putlane_platform::lock;
use putlane_platform::log::{self, Topic};
use putlane_platform::process_name::ProcessName;

use super::book::{Counters, Stats};
use super::stopwatch::{Stopwatch, nanoseconds};

/// What is counted for each lane.
#[derive(Clone, Copy)]
pub enum Count {
    Messages,
    Bytes,
    /// The bytes that went straight into shareable memory.
    Direct,
    /// The bytes that the receiver copied straight out of their source.
    Pulled,
    /// The bytes by which compression has shortened the messages.
    Saved,
    /// The nanoseconds in which some send was under way.
    Busy,
}

/// Counts what compression saves one connection, on any thread.
pub struct Savings(Arc<Counters>);

impl Savings {
    pub fn add(&self, bytes: u64) {
        self.0.by_lane[LaneId::Tcp as usize][Count::Saved as usize].fetch_add(bytes, Relaxed);
    }
}

/// Its traffic is part of the runtime's statistics while it lives, and afterwards.
pub struct Tally {
    counters: Arc<Counters>,
    stats: Arc<Stats>,
    stopwatch: Option<Stopwatch>,
    /// What the lines that name its lane end with.
    pub remarks: [&'static str; 2],
}

impl Tally {
    pub fn new(stats: &Arc<Stats>) -> Self {
        Self { counters: stats.open(), stats: stats.clone(), stopwatch: None, remarks: [""; 2] }
    }

    /// One for the copies from one rank of a group to another.
    pub fn between(stats: &Arc<Stats>, ours: usize, theirs: usize) -> Self {
        let tally = Self::new(stats);
        tally.name_peer(&format!("rank-{theirs}"));
        tally.name_ranks(ours, Some(theirs));
        tally
    }

    pub fn name_peer(&self, peer: &str) {
        lock(&self.counters.parties).peer = ProcessName::parse(peer);
    }

    /// Times the sends to the named peer from now on, if a file is to tell of that.
    pub fn start_timing(&mut self) {
        let peer = lock(&self.counters.parties).peer.clone();
        self.stopwatch = self.stats.stopwatch(peer);
    }

    #[inline]
    pub fn time_send(&mut self, id: u32) {
        if let Some(stopwatch) = &mut self.stopwatch {
            stopwatch.note_send(nanoseconds(), id);
        }
    }

    #[inline]
    pub fn time_test(&mut self, lane: LaneId, id: u32, is_done: bool) {
        if let Some(stopwatch) = &mut self.stopwatch {
            let busy = stopwatch.note_test(nanoseconds(), id, is_done);
            self.add(lane, Count::Busy, busy);
        }
    }

    pub fn name_ranks(&self, ours: usize, theirs: Option<usize>) {
        let mut parties = lock(&self.counters.parties);
        (parties.rank, parties.peer_rank) = (Some(ours), theirs);
    }

    pub fn savings(&self) -> Savings {
        Savings(self.counters.clone())
    }

    /// Counts a message. True if it is the first on its lane.
    #[inline]
    pub fn count_message(&mut self, lane: LaneId, len: u64) -> bool {
        let is_first = self.counter(lane, Count::Messages).load(Relaxed) == 0;
        if is_first {
            self.announce(lane);
        }
        self.add(lane, Count::Messages, 1);
        self.add(lane, Count::Bytes, len);
        is_first
    }

    /// Its owner is the only writer, and so needs no locked instruction.
    #[inline]
    pub fn add(&mut self, lane: LaneId, count: Count, more: u64) {
        let counter = self.counter(lane, count);
        counter.store(counter.load(Relaxed) + more, Relaxed);
    }

    /// Counts a put into mapped memory, which any thread may make.
    #[inline]
    pub fn count_put(&self, lane: LaneId, len: u64) {
        for (count, more) in [(Count::Messages, 1), (Count::Bytes, len), (Count::Direct, len)] {
            self.counter(lane, count).fetch_add(more, Relaxed);
        }
    }

    #[inline]
    fn counter(&self, lane: LaneId, count: Count) -> &AtomicU64 {
        &self.counters.by_lane[lane as usize][count as usize]
    }

    #[cold]
    fn announce(&self, lane: LaneId) {
        let process = &self.stats.name;
        let rank = lock(&self.counters.parties).rank.filter(|_| process.world_rank.is_none());
        let rank = rank.map(|rank| format!(" (rank {rank} of its communicator)")).unwrap_or_default();
        log::notice(
            Topic::Lane(lane),
            format_args!("{process}{rank} sends on lane {}{}", lane.name(), self.remarks.concat()),
        );
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.stats.close(&self.counters);
    }
}

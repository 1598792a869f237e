//! What the connections on `tcp` share: threads, doors, and a budget of streams.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::put::stream::{MAX_STREAMS, streams_allowed};
use putlane_platform::host::CopyPool;
use putlane_platform::os::limits::require_descriptors;

use crate::link::acceptor::Doors;

/// Clouds cap a flow at a fraction of the link, and one flow keeps no more than one core busy at each end.
const USUAL_STREAMS: usize = 4;
/// Streams only add speed, so they leave these descriptors to what the program cannot do without.
const SPARE_DESCRIPTORS: usize = 256;

pub struct TcpResources {
    pub doors: Arc<Doors>,
    pub(super) pool: CopyPool,
    /// How many of its threads may work beside a caller that takes a stream itself.
    pub(super) helpers: usize,
    ends: Arc<AtomicUsize>,
    streams: Arc<AtomicUsize>,
}

/// Counts one end or stream while it lives.
pub(super) struct Tally(Arc<AtomicUsize>);

impl Tally {
    fn new(count: &Arc<AtomicUsize>) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count.clone())
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl TcpResources {
    pub fn new(doors: Arc<Doors>) -> Self {
        // This count heeds the affinity mask and the CPU quota.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = |most| doors.settings.tcp_threads.unwrap_or((cores / 4).min(most));
        let (pool, helpers) =
            (CopyPool::new("putlane-tcp", threads(USUAL_STREAMS)), threads(USUAL_STREAMS - 1));
        Self { doors, pool, helpers, ends: Arc::default(), streams: Arc::default() }
    }

    pub(super) fn count_end(&self) -> Tally {
        Tally::new(&self.ends)
    }

    pub(super) fn streams_wanted(&self) -> usize {
        self.doors
            .settings
            .tcp_streams
            .unwrap_or(self.doors.network.best.len().clamp(USUAL_STREAMS, MAX_STREAMS))
    }

    /// Short pieces let several threads share one block. With none, they would only cost system calls.
    pub(super) fn shortest_piece(&self) -> u32 {
        if self.helpers == 0 { 512 << 10 } else { 128 << 10 }
    }

    /// Leave for up to `wanted` more streams.
    pub(super) fn allow_streams(&self, wanted: usize) -> Vec<Tally> {
        let allowed = streams_allowed(wanted, self.streams.load(Relaxed), self.ends.load(Relaxed));
        if allowed == 0 || require_descriptors("opening streams", SPARE_DESCRIPTORS).is_err() {
            return Vec::new();
        }
        (0..allowed).map(|_| Tally::new(&self.streams)).collect()
    }
}

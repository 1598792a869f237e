//! What the connections on `tcp` share: threads, acceptors, and a budget of data sockets.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use putlane_core::compress::instruction_set;
use putlane_core::put::stream::{Gauge, MAX_DATA_SOCKETS, data_sockets_allowed};
use putlane_platform::Result;
use putlane_platform::host::CopyPool;
use putlane_platform::os::limits::require_descriptors;

use crate::link::acceptor::Acceptors;

/// Clouds cap a flow at a fraction of the link, and one flow keeps no more than one core busy at each end.
const USUAL_DATA_SOCKETS: usize = 4;
/// So many can compress what 25 Gb/s take, in both directions.
const MOST_THREADS: usize = 8;
/// Data sockets only add speed, so they leave these descriptors to what the program cannot do without.
const SPARE_DESCRIPTORS: usize = 256;

pub struct TcpResources {
    pub acceptors: Arc<Acceptors>,
    /// Its threads are woken as work waits for them, and all of them only for compression or encryption.
    pub(super) pool: CopyPool,
    /// How many may move bytes as they are: alone, and beside a caller that takes a data socket itself.
    pub(super) movers: usize,
    pub(super) helpers: usize,
    /// The rate of the wire that the connections share.
    pub(super) gauge: Mutex<Gauge>,
    ends: Arc<AtomicUsize>,
    data_sockets: Arc<AtomicUsize>,
    /// Those among them that have no descriptor yet.
    promised: Arc<AtomicUsize>,
}

/// Leave for one data socket.
pub(super) struct Reservation {
    pub socket: Permit,
    /// It is dropped once the socket has its descriptor.
    pub _promise: Permit,
}

/// Counts one end or data socket while it lives.
pub(super) struct Permit(Arc<AtomicUsize>);

impl Permit {
    fn new(count: &Arc<AtomicUsize>) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count.clone())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl TcpResources {
    pub fn new(acceptors: Arc<Acceptors>) -> Self {
        // This count heeds the affinity mask and the CPU quota.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = |most| acceptors.settings.tcp_threads.unwrap_or((cores / 4).min(most));
        // With fewer than four cores, a thread would take its core from the program's own.
        let all = if cores < 4 { 0 } else { (cores / 2).min(MOST_THREADS) };
        Self {
            pool: CopyPool::new("putlane-tcp", acceptors.settings.tcp_threads.unwrap_or(all)),
            movers: threads(USUAL_DATA_SOCKETS),
            helpers: threads(USUAL_DATA_SOCKETS - 1),
            gauge: Mutex::default(),
            acceptors,
            ends: Arc::default(),
            data_sockets: Arc::default(),
            promised: Arc::default(),
        }
    }

    /// The threads that would compress here, which is the caller if the pool has none. It is 0 if nothing is to be.
    pub fn coding_threads(&self) -> u8 {
        let is_wanted = self.acceptors.settings.compress.unwrap_or(instruction_set().is_fast());
        if is_wanted { self.pool.thread_count().max(1) as u8 } else { 0 }
    }

    pub(super) fn count_end(&self) -> Permit {
        Permit::new(&self.ends)
    }

    fn data_sockets_wanted(&self) -> usize {
        self.acceptors
            .settings
            .tcp_streams
            .unwrap_or(self.acceptors.network.best.len().clamp(USUAL_DATA_SOCKETS, MAX_DATA_SOCKETS))
    }

    /// Short pieces let several threads share one block. With none, they would only cost system calls.
    pub(super) fn shortest_piece(&self) -> u32 {
        if self.helpers == 0 { 512 << 10 } else { 128 << 10 }
    }

    /// Leave for up to `most` more data sockets.
    pub(super) fn reserve(&self, most: usize) -> Vec<Reservation> {
        let wanted = most.min(self.data_sockets_wanted());
        let allowed = data_sockets_allowed(wanted, self.data_sockets.load(Relaxed), self.ends.load(Relaxed));
        let reserve = |_| Reservation {
            socket: Permit::new(&self.data_sockets),
            _promise: Permit::new(&self.promised),
        };
        let reserved: Vec<_> = (0..allowed).map(reserve).collect();
        if allowed > 0 && self.require_spare(self.promised.load(Relaxed)).is_ok() {
            reserved
        } else {
            Vec::new()
        }
    }

    /// It is an error if so many more data sockets would take the descriptors that are left to the program.
    pub(super) fn require_spare(&self, more: usize) -> Result<()> {
        require_descriptors("opening data sockets", SPARE_DESCRIPTORS + more)
    }
}

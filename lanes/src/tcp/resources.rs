//! What the connections on `tcp` share: threads, acceptors, and a budget of data sockets.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::put::stream::{MAX_DATA_SOCKETS, data_sockets_allowed};
use putlane_platform::Result;
use putlane_platform::host::CopyPool;
use putlane_platform::os::limits::require_descriptors;

use crate::link::acceptor::Acceptors;

/// Clouds cap a flow at a fraction of the link, and one flow keeps no more than one core busy at each end.
const USUAL_DATA_SOCKETS: usize = 4;
/// Data sockets only add speed, so they leave these descriptors to what the program cannot do without.
const SPARE_DESCRIPTORS: usize = 256;

pub struct TcpResources {
    pub acceptors: Arc<Acceptors>,
    pub(super) pool: CopyPool,
    /// How many of its threads may work beside a caller that takes a data socket itself.
    pub(super) helpers: usize,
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
        let (pool, helpers) =
            (CopyPool::new("putlane-tcp", threads(USUAL_DATA_SOCKETS)), threads(USUAL_DATA_SOCKETS - 1));
        Self {
            acceptors,
            pool,
            helpers,
            ends: Arc::default(),
            data_sockets: Arc::default(),
            promised: Arc::default(),
        }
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

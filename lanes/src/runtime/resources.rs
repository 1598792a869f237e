//! The threads and CUDA contexts that make one runtime's copies.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use once_cell::sync::OnceCell;
use putlane_core::base::lanes::LaneId;
use putlane_core::gpu::gpu_pair::{Distance, Rules};
use putlane_core::link::ring_budget::RingBudget;
use putlane_core::memory::import_cache::AllocationId;
use putlane_platform::cuda::{Context, SharedCopier, SharedMemory};
use putlane_platform::host::{CopyPool, Segment, Stores};
use putlane_platform::settings::{Settings, variable};
use putlane_platform::{Result, lock};

/// Who reads host buffers after they have been received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Consumer {
    /// The CPU does, so they should stay in its cache.
    Cpu,
    /// A GPU does, so long copies go past the cache.
    Gpu,
}

/// The CUDA context from which GPU copies are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyContext {
    /// One of ours, and the helper process. This is needed wherever a kernel may wait for a copy.
    Own,
    /// The application's primary context.
    Primary,
}

/// How the embedding program uses its buffers.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// It may poll the destination of any message of up to this size, which is therefore written in whole words.
    pub polled_up_to: u64,
    /// Who reads its host buffers.
    pub reader: Consumer,
    /// Where its GPU buffers are copied.
    pub context: CopyContext,
    /// Whether it would otherwise use NCCL's Socket transport, and so must outlast every fault that Socket does.
    pub stands_in_for_socket: bool,
    /// Whether all its peers are on this machine, so that it opens no port.
    pub stays_local: bool,
}

impl Default for Profile {
    /// The profile of a program that reads its buffers on the CPU once they have arrived, and whose kernels may wait
    /// for a copy.
    fn default() -> Self {
        Self {
            polled_up_to: 0,
            reader: Consumer::Cpu,
            context: CopyContext::Own,
            stands_in_for_socket: false,
            stays_local: false,
        }
    }
}

/// Where a copier runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Process {
    This,
    Helper,
}

/// A copier that is started by its first user. No lock is held meanwhile, so other GPUs are not held up.
type LazyCopier = Arc<OnceCell<SharedCopier>>;

pub struct Resources {
    pub settings: Settings,
    pub profile: Profile,
    /// Those that this process may use.
    pub cores: usize,
    pub pool: CopyPool,
    pub ring_budget: Mutex<RingBudget>,
    copiers: Mutex<HashMap<(i32, Process), LazyCopier>>,
}

impl Resources {
    pub fn new(settings: Settings, profile: Profile) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let pool = CopyPool::new("putlane-copy", settings.copy_threads.unwrap_or((cores / 4).min(2)));
        Self { settings, profile, cores, pool, ring_budget: Mutex::default(), copiers: Mutex::default() }
    }

    /// How to write a host buffer that was posted with this length, if it does not matter where its bytes are cached.
    pub fn stores_into(&self, posted: u64) -> Stores {
        if posted <= self.profile.polled_up_to { Stores::WholeWords } else { Stores::Plain }
    }

    /// How a long piece is stored into a buffer that was posted with this length.
    pub fn bulk_stores_into(&self, posted: u64) -> Stores {
        match self.stores_into(posted) {
            Stores::Plain if self.profile.reader == Consumer::Gpu => Stores::Streaming,
            stores => stores,
        }
    }

    /// The furthest GPU that may be written.
    pub fn gpu_limit(&self) -> Distance {
        // NCCL does not cross a host bridge unasked, and so neither does its plugin.
        let default =
            if self.profile.reader == Consumer::Gpu { Distance::Switches } else { Distance::System };
        Distance::limit(&variable("NCCL_P2P_DISABLE"), &variable("NCCL_P2P_LEVEL")).unwrap_or(default)
    }

    /// What the copies of connections must mind in this context.
    pub fn gpu_rules(&self, context: &Context) -> Rules {
        let takes_turns =
            self.profile.context == CopyContext::Own && !context.driver.runs_under_mps(context.device);
        Rules {
            limit: self.gpu_limit(),
            avoids_turns: takes_turns && self.settings.lanes.has(LaneId::CudaStaged),
        }
    }

    /// The copier for a GPU. The first call may take seconds, so the caller must hold no lock.
    pub fn copier(&self, device: i32, process: Process) -> Result<SharedCopier> {
        let lazy = lock(&self.copiers).entry((device, process)).or_default().clone();
        let start = || match (process, self.profile.context) {
            (Process::Helper, _) => start_helper(device),
            (Process::This, CopyContext::Own) => Context::create(device).map(SharedCopier::in_context),
            (Process::This, CopyContext::Primary) => Context::primary(device).map(SharedCopier::in_context),
        };
        lazy.get_or_try_init(start).cloned()
    }
}

/// Has the helper map a little memory, since only an answer shows that it could make its context.
fn start_helper(device: i32) -> Result<SharedCopier> {
    let (helper, segment) = (SharedCopier::in_helper(device)?, Segment::create(0)?);
    let origin = AllocationId { owner: 0, base: 0, buffer_id: 0 };
    let (len, descriptor) = (segment.size() as u64, Some(segment.file()));
    helper.attach(&SharedMemory { origin, len, key: SharedMemory::HOST_KEY, descriptor }).wait()?;
    Ok(helper)
}

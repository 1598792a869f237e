//! What the connections of one library instance share.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use putlane_core::lane::Lane;

use crate::cuda::{self, SharedCopier};
use crate::devices::{self, Device};
use crate::host::{CopyPool, Stores};
use crate::janitor::Janitor;
use crate::settings::Settings;
use crate::stats::Stats;
use crate::{Error, ErrorKind, Result, lock, log, ucx};
use putlane_platform::os::random;

/// Settings, devices, threads and contexts. Threads, CUDA and UCX start only when a connection needs them.
pub struct Runtime {
    /// The settings in force.
    pub settings: Settings,
    /// The network devices.
    pub devices: Vec<Device>,
    /// Tells this instance's memory from any other's.
    pub(crate) instance: u64,
    /// Host and process, for peers' log lines.
    pub(crate) name: String,
    pub(crate) polled_limit: u64,
    /// Whether GPU copies come from the application's primary context, rather than from one of ours.
    pub(crate) borrows_context: bool,
    pub(crate) janitor: Janitor,
    pub(crate) stats: Mutex<Stats>,
    /// The threads that share long host copies.
    pub copy_threads: usize,
    copy_pool: CopyPool,
    copiers: Mutex<HashMap<cuda::Access, SharedCopier>>,
    ucx_contexts: Mutex<HashMap<usize, Arc<ucx::Context>>>,
}

impl Runtime {
    /// Reads the settings and finds the devices. The host may poll the destination of any message of up to
    /// `polled_limit` bytes, so those are written in whole words.
    pub fn new(polled_limit: u64) -> Result<Arc<Self>> {
        Self::start(polled_limit, false)
    }

    /// As [`Self::new`], for a host whose kernels never wait for our copies. Those then come from the
    /// application's primary CUDA context, and need neither a context of ours nor the helper process.
    pub fn in_primary_context(polled_limit: u64) -> Result<Arc<Self>> {
        Self::start(polled_limit, true)
    }

    fn start(polled_limit: u64, borrows_context: bool) -> Result<Arc<Self>> {
        let settings = Settings::from_env()?;
        log::set_verbose(settings.verbose);
        if settings.lanes.has_local() {
            putlane_platform::os::directory::sweep(&settings.directory);
        } else if settings.lanes.has(Lane::Ucx) {
            ucx::library()?;
        }
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let copy_threads = settings.copy_threads.unwrap_or((cores / 4).min(2));
        Ok(Arc::new(Self {
            copy_threads,
            settings,
            devices: devices::discover()?,
            instance: u64::from_ne_bytes(random()?),
            name: format!("{host}:{}", std::process::id()),
            polled_limit,
            borrows_context,
            janitor: Janitor::default(),
            stats: Mutex::default(),
            copy_pool: CopyPool::new(copy_threads),
            copiers: Mutex::default(),
            ucx_contexts: Mutex::default(),
        }))
    }

    /// The device with this number.
    pub fn device(&self, index: usize) -> Result<&Device> {
        let count = self.devices.len();
        let missing =
            || Error::new(ErrorKind::Argument, format_args!("there is no device {index}, only {count}"));
        self.devices.get(index).ok_or_else(missing)
    }

    /// How to write the whole or a piece of a host buffer that was posted with this length.
    pub(crate) fn stores_into(&self, posted: u64, is_bulk: bool) -> Stores {
        match self.polled_limit {
            limit if posted <= limit => Stores::WholeWords,
            // Only a GPU polls, so this host's buffers are for one.
            1.. if is_bulk => Stores::Streaming,
            _ => Stores::Plain,
        }
    }

    pub(crate) fn copy_pool(&self) -> &CopyPool {
        &self.copy_pool
    }

    pub(crate) fn copier(&self, access: cuda::Access) -> Result<SharedCopier> {
        cached(&self.copiers, access, || {
            if !self.borrows_context {
                return access.start_copier();
            }
            Ok(Arc::new(Mutex::new(cuda::Engine::new(cuda::Context::primary(access.device)?))))
        })
    }

    pub(crate) fn ucx_context(&self, device: usize) -> Result<Arc<ucx::Context>> {
        cached(&self.ucx_contexts, device, || ucx::Context::new(self.device(device)?, &self.settings))
    }
}

fn cached<K: Eq + Hash, V: Clone>(
    map: &Mutex<HashMap<K, V>>,
    key: K,
    make: impl FnOnce() -> Result<V>,
) -> Result<V> {
    Ok(match lock(map).entry(key) {
        Entry::Occupied(entry) => entry.get().clone(),
        Entry::Vacant(entry) => entry.insert(make()?).clone(),
    })
}

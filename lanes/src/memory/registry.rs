//! Registers each buffer once, however many regions lie in it.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use putlane_core::base::table::TableKey;
use putlane_core::base::time::{Duration, Instant};
use putlane_core::memory::export::MemoryHandle;
use putlane_core::memory::region::{RegionKey, Span};
use putlane_platform::cuda::Allocation;
use putlane_platform::host::shareable;
use putlane_platform::memory::{Hint, classify, gpu_buffer_at};
use putlane_platform::os::{clock, random};
use putlane_platform::{Error, Result, lock};

use super::gpu_access::GpuAccess;
use super::import::{HostImports, ImportedRegion};
use super::region::{Exporter, FabricId, Grant, LaneKey, LocalMemory, Region, Role};
use super::weak_cache::WeakCache;
use crate::runtime::janitor::{Janitor, Tended};
use crate::runtime::resources::Resources;

/// GPU sources that lie in no region, and stay prepared for their next send.
const RECENT_SOURCES: usize = 16;
const RECENT_FOR: Duration = Duration::from_secs(10);
/// The helper's mapping keeps memory that the application has freed, so this is how long that can take to come back.
const FREED_CHECK_PERIOD: Duration = Duration::from_millis(20);

/// A buffer's first address, its length and its id in the driver, if it has one.
type BufferId = (u64, u64, u64);
type RecentSources = heapless::Vec<(Arc<GpuAccess>, Instant), RECENT_SOURCES>;

pub struct Registry {
    /// Tells this runtime's memory from any other's.
    pub owner: u64,
    last_region: AtomicU64,
    keys: WeakCache<(FabricId, BufferId), LaneKey>,
    gpu_access: WeakCache<BufferId, GpuAccess>,
    recent_sources: Mutex<RecentSources>,
    host_imports: Arc<HostImports>,
    resources: Arc<Resources>,
}

impl Registry {
    pub fn new(resources: Arc<Resources>) -> Result<Self> {
        Ok(Self {
            owner: u64::from_ne_bytes(random()?),
            last_region: AtomicU64::new(0),
            keys: WeakCache::default(),
            gpu_access: WeakCache::default(),
            recent_sources: Mutex::default(),
            host_imports: Arc::default(),
            resources,
        })
    }

    /// Classifies memory. That may wait for the application's CUDA context, as all the slow calls here may, so the
    /// caller must hold no lock that a copy or an abort needs.
    pub fn describe(&self, span: Span, hint: Hint) -> Result<LocalMemory> {
        if span.base == 0 && span.len > 0 {
            return Err(Error::argument("the memory to register is NULL"));
        }
        Span { base: 0, len: u64::MAX }.offset_of(span)?;
        let gpu = classify(span, hint)?;
        let shareable = if gpu.is_none() && span.len > 0 { shareable::around(span) } else { None };
        let _gpu_buffer = gpu.and_then(|allocation| gpu_buffer_at(allocation.span.base));
        Ok(LocalMemory { span, gpu, shareable, _gpu_buffer })
    }

    /// Makes a region that peers on these fabrics can be given. This is slow.
    pub fn register<'a>(
        &self,
        memory: LocalMemory,
        role: Role,
        fabrics: impl IntoIterator<Item = &'a (dyn Exporter + 'static)>,
    ) -> Result<Region> {
        let mut grants = Vec::new();
        for fabric in fabrics.into_iter().filter(|_| memory.span.len > 0) {
            grants.extend(self.grant(&memory, role, fabric)?);
        }
        Ok(Region {
            id: RegionKey::from_bits(self.last_region.fetch_add(1, Ordering::Relaxed) + 1),
            owner: self.owner,
            memory,
            is_revoked: Arc::default(),
            is_never_copied: false,
            grants,
            gpu_access: OnceLock::new(),
        })
    }

    /// Readies a region in GPU memory for the copies of connections. This is slow, and may start a second context.
    pub fn prepare_copies(&self, region: &Region) -> Result<()> {
        if let Some(allocation) = region.memory.gpu.filter(|_| !region.is_prepared()) {
            let access = match self.gpu_access.get(&buffer_id(&allocation)) {
                Some(access) => access,
                None => self.open_gpu_access(allocation)?,
            };
            let _ = region.gpu_access.set(access);
        }
        Ok(())
    }

    /// Readies a GPU source that need lie in no region. It is slow only for the first of a run of sends.
    pub fn gpu_source(&self, allocation: Allocation, janitor: &Janitor) -> Result<Arc<GpuAccess>> {
        let now = clock::now();
        if let Some(access) = self.gpu_access.get(&buffer_id(&allocation)) {
            let mut recent = lock(&self.recent_sources);
            if let Some((_, last_used)) = recent.iter_mut().find(|(known, _)| Arc::ptr_eq(known, &access)) {
                *last_used = now;
            }
            return Ok(access);
        }
        let access = self.open_gpu_access(allocation)?;
        let mut recent = lock(&self.recent_sources);
        if let Err(entry) = recent.push((access.clone(), now))
            && let Some(oldest) = recent.iter_mut().min_by_key(|(_, last_used)| *last_used)
        {
            *oldest = entry;
        }
        janitor.wake();
        Ok(access)
    }

    /// Takes in a region that a peer has exported.
    pub fn import(&self, handle: &MemoryHandle, descriptor: Option<OwnedFd>) -> ImportedRegion {
        ImportedRegion::new(&self.host_imports, handle, descriptor)
    }

    fn grant(&self, memory: &LocalMemory, role: Role, fabric: &dyn Exporter) -> Result<Option<Grant>> {
        let Some(extent) = fabric.extent(memory, role) else { return Ok(None) };
        let name =
            (fabric.id(), (extent.base, extent.len, memory.gpu.map_or(0, |allocation| allocation.buffer_id)));
        let key = match self.keys.get(&name) {
            Some(key) => Some(key),
            None => fabric.make_key(memory)?.map(|key| self.keys.insert(name, key)),
        };
        Ok(key.map(|key| Grant { fabric: fabric.id(), extent, key }))
    }

    fn open_gpu_access(&self, allocation: Allocation) -> Result<Arc<GpuAccess>> {
        let access = GpuAccess::new(&self.resources, self.owner, allocation)?;
        Ok(self.gpu_access.insert(buffer_id(&allocation), access))
    }
}

impl Tended for Registry {
    /// Lets go of the recent sources that have been freed or are no longer used.
    fn tend(&self) -> Option<Duration> {
        // The driver is asked, and the sources are dropped, with no lock held.
        let (mut expired, now) = (lock(&self.recent_sources).clone(), clock::now());
        expired.retain(|(access, last_used)| now - *last_used > RECENT_FOR || !access.allocation.is_alive());
        let mut recent = lock(&self.recent_sources);
        recent.retain(|(access, _)| !expired.iter().any(|(gone, _)| Arc::ptr_eq(gone, access)));
        (!recent.is_empty()).then_some(FREED_CHECK_PERIOD)
    }
}

fn buffer_id(allocation: &Allocation) -> BufferId {
    (allocation.span.base, allocation.span.len, allocation.buffer_id)
}

//! A peer's region, as this process knows it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use putlane_core::base::lanes::LaneId;
use putlane_core::base::table::Slot;
use putlane_core::memory::export::MemoryHandle;
use putlane_core::memory::import_cache::{self, AllocationId, ImportCache};
use putlane_core::memory::region::{MemoryKind, RegionKey, Span};
use putlane_platform::cuda::{Attachment, GpuExport, SharedCopier};
use putlane_platform::host::Mapping;
use putlane_platform::storage::Growing;
use putlane_platform::{Error, Result, lock};

/// The peers' host allocations in this address space. Each copier has the same for its own.
pub(super) type HostImports =
    Mutex<ImportCache<Arc<Mapping>, Growing<Slot<import_cache::CachedMapping<Arc<Mapping>>>>>>;

/// One use of a cached mapping. It stays mapped even if the cache evicts it.
struct HostMapping {
    mapping: Arc<Mapping>,
    key: import_cache::MappingKey,
    cache: Arc<HostImports>,
}

impl HostMapping {
    fn open(cache: &Arc<HostImports>, handle: &MemoryHandle, file: Option<OwnedFd>) -> Result<Self> {
        handle.key(LaneId::Shm).ok_or_else(not_shareable)?;
        let file = file.ok_or_else(|| Error::argument("its descriptor did not arrive; raise `ulimit -n`"))?;
        let status = rustix::fs::fstat(&file).map_err(|cause| Error::system("importing memory", cause))?;
        // The file's number tells a new allocation from an old one at the same address.
        let origin =
            AllocationId { owner: handle.owner, base: handle.allocation.base, buffer_id: status.st_ino };
        let (len, mut imports) = (handle.allocation.len as usize, lock(cache));
        let key = imports.acquire(origin, || Mapping::new(file.as_fd(), len).map(Arc::new))?;
        let mapping = imports.get(key)?.clone();
        drop(imports);
        let opened = Self { mapping, key, cache: cache.clone() };
        if opened.mapping.size() < len {
            return Err(putlane_core::Error::Protocol("its shared memory is shorter than it said").into());
        }
        Ok(opened)
    }
}

impl Drop for HostMapping {
    fn drop(&mut self) {
        lock(&self.cache).release(self.key);
    }
}

pub struct ImportedRegion {
    /// Its owner's name for it.
    pub region: RegionKey,
    pub kind: MemoryKind,
    /// Its addresses in its owner.
    pub span: Span,
    /// What its key covers, and what gets mapped.
    pub allocation: Span,
    /// Set once the owner has revoked it, or has gone.
    pub is_revoked: Arc<AtomicBool>,
    origin: AllocationId,
    host: Result<HostMapping>,
    gpu_key: Mutex<Option<GpuExport>>,
}

impl ImportedRegion {
    /// Host memory is mapped at once, so that its descriptor can be closed.
    pub(super) fn new(
        cache: &Arc<HostImports>,
        handle: &MemoryHandle,
        mut descriptor: Option<OwnedFd>,
    ) -> Self {
        let MemoryHandle { owner, region, kind, span, allocation, buffer_id, .. } = *handle;
        let gpu_key =
            handle.key(LaneId::Cuda).map(|key| GpuExport { key: key.into(), descriptor: descriptor.take() });
        Self {
            region,
            kind,
            span,
            allocation,
            is_revoked: Arc::default(),
            origin: AllocationId { owner, base: allocation.base, buffer_id },
            host: HostMapping::open(cache, handle, descriptor),
            gpu_key: Mutex::new(gpu_key),
        }
    }

    /// Where this process maps the allocation in host memory, or why it does not.
    pub fn host_address(&self) -> std::result::Result<u64, &Error> {
        self.host.as_ref().map(|host| host.mapping.base() as u64)
    }

    /// Starts to map the allocation in GPU memory for a copier.
    pub fn attach(&self, copier: &SharedCopier) -> Result<Attachment> {
        let key = lock(&self.gpu_key);
        Ok(copier.attach(&key.as_ref().ok_or_else(not_shareable)?.shared(self.origin, self.allocation.len)))
    }

    /// Closes the descriptor of GPU memory that will not be attached again.
    pub fn close_descriptor(&self) {
        *lock(&self.gpu_key) = None;
    }
}

fn not_shareable() -> Error {
    Error::argument("its memory is not shareable")
}

//! Host memory that a peer on this machine can map, so that a put into it is one plain copy.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use putlane_core::memory::region::Span;

use super::segment::{Mapping, sealed_file};
use crate::{Error, ErrorKind, Result, lock};

/// By first address.
static ALLOCATIONS: Mutex<BTreeMap<u64, Arc<ShareableFile>>> = Mutex::new(BTreeMap::new());

/// One memfd, mapped until it has been freed and no registration is left in it.
pub struct ShareableFile {
    file: OwnedFd,
    mapping: Mapping,
    len: u64,
}

impl ShareableFile {
    pub fn span(&self) -> Span {
        Span { base: self.mapping.base() as u64, len: self.len }
    }
}

impl AsFd for ShareableFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Allocates `len` zeroed bytes on a page boundary. Each allocation holds a descriptor, and a forked child
/// does not inherit it.
pub fn allocate(len: usize) -> Result<*mut u8> {
    if len == 0 {
        return Err(Error::new(ErrorKind::Argument, "shareable memory takes at least one byte"));
    }
    let file = sealed_file(c"putlane-shareable", len as u64)?;
    let mapping = Mapping::new(file.as_fd(), len)?;
    let base = mapping.base();
    lock(&ALLOCATIONS).insert(base as u64, Arc::new(ShareableFile { file, mapping, len: len as u64 }));
    Ok(base)
}

/// Frees what [`allocate`] returned. Any other address is an error.
///
/// # Safety
/// The memory must not be used again.
pub unsafe fn free(base: *mut u8) -> Result<()> {
    let removed = lock(&ALLOCATIONS).remove(&(base as u64));
    Ok(removed.map(drop).ok_or(putlane_core::Error::Stale("shareable allocation"))?)
}

/// The allocation that holds all of `span`.
pub fn around(span: Span) -> Option<Arc<ShareableFile>> {
    let allocations = lock(&ALLOCATIONS);
    let (_, allocation) = allocations.range(..=span.base).next_back()?;
    allocation.span().contains(span).then(|| allocation.clone())
}

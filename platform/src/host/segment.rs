//! The memory of one connection: a few flags, two record rings and the staging ring.
//!
//! It is a sealed memfd. That has no name to leave behind or to open, does not count against the size of
//! /dev/shm, and cannot be shrunk under a peer.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::os::standard_streams;
use crate::settings::SMALLEST_STAGING;
use crate::usage::{Held, SHARED_BYTES};
use crate::{Error, ErrorKind, Result};

const RING_WORDS: usize = 2048;
const FLAG_AT: usize = 2 * RING_WORDS * 8;
/// A multiple of every page size.
const STAGING_AT: usize = 64 << 10;

/// `ulimit -f` binds a memfd too.
fn longest_file() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// A memfd of `len` zero bytes that keeps its size.
pub fn sealed_file(name: &CStr, len: u64) -> Result<OwnedFd> {
    // The kernel would end the process with SIGXFSZ.
    if len > longest_file() {
        let reason = format!("{len} bytes are more than the limit on a file's size; raise `ulimit -f`");
        return Err(Error::new(ErrorKind::System, reason).during("making shared memory"));
    }
    standard_streams::reserve();
    let make = || {
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, len)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        rustix::io::Result::Ok(file)
    };
    make().map_err(|cause| Error::system("making shared memory", cause))
}

/// A shared mapping of a whole file.
pub struct Mapping {
    base: NonNull<u8>,
    len: usize,
    _held: Held,
}

// SAFETY: a mapping belongs to no thread, and hands out only raw pointers and atomics.
unsafe impl Send for Mapping {}
// SAFETY: a mapping hands out only raw pointers and atomics.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps a file that is sealed at `len` bytes or more, so that no access can fault.
    pub fn new(file: BorrowedFd, len: usize) -> Result<Self> {
        let sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || !fs::fstat(file).is_ok_and(|stat| stat.st_size as u64 >= len as u64) {
            return Err(Error::new(ErrorKind::Remote, "the peer's shared memory is too short or not sealed"));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing existing is replaced.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) }
            .map_err(|cause| Error::system("mapping shared memory", cause))?;
        // SAFETY: the range is the mapping just made; a forked child has no use for it.
        let _ = unsafe { libc::madvise(base, len, libc::MADV_DONTFORK) };
        let base =
            NonNull::new(base.cast()).ok_or_else(|| Error::new(ErrorKind::System, "mmap returned NULL"))?;
        Ok(Self { base, len, _held: SHARED_BYTES.hold(len as u64) })
    }

    pub fn size(&self) -> usize {
        self.len
    }

    pub fn base(&self) -> *mut u8 {
        self.base.as_ptr()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every borrow of it has ended.
        let _ = unsafe { libc::munmap(self.base().cast(), self.len) };
    }
}

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Sender,
    Receiver,
}

impl Side {
    #[inline]
    pub fn other(self) -> Self {
        if self == Self::Sender { Self::Receiver } else { Self::Sender }
    }
}

/// A segment, mapped.
pub struct Segment {
    file: OwnedFd,
    mapping: Mapping,
}

impl Segment {
    pub fn create(staging_bytes: u32) -> Result<Self> {
        Self::open(sealed_file(c"putlane", STAGING_AT as u64 + u64::from(staging_bytes))?, staging_bytes)
    }

    /// The size of staging ring that is wanted, or a smaller one if the limit on a file's size leaves no room for that.
    pub fn staging_within_limit(wanted: u32) -> u32 {
        let (room, mut staging_bytes) = (longest_file().saturating_sub(STAGING_AT as u64), wanted);
        while u64::from(staging_bytes) > room && staging_bytes > SMALLEST_STAGING {
            staging_bytes /= 2;
        }
        staging_bytes
    }

    pub fn open(file: OwnedFd, staging_bytes: u32) -> Result<Self> {
        Ok(Self { mapping: Mapping::new(file.as_fd(), STAGING_AT + staging_bytes as usize)?, file })
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// A descriptor to send to a peer.
    pub fn share(&self) -> Result<OwnedFd> {
        self.file.try_clone().map_err(|cause| Error::system("sharing memory", cause))
    }

    pub fn size(&self) -> usize {
        self.mapping.len
    }

    pub fn staging_bytes(&self) -> u32 {
        (self.size() - STAGING_AT) as u32
    }

    /// The ring that `side` reads.
    #[inline]
    pub fn inbox(&self, side: Side) -> &[AtomicU64] {
        self.words(side as usize * RING_WORDS * 8, RING_WORDS)
    }

    /// Starts to take a line of the ring that `side` reads out of its cache, so that a store there will not wait.
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    #[inline]
    pub fn claim(&self, side: Side, word: usize) {
        let line = self.inbox(side)[word].as_ptr();
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch changes nothing and never faults.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags))
        };
    }

    /// One word whose meaning the two sides agree on.
    pub fn flag(&self) -> &AtomicU64 {
        &self.words(FLAG_AT, 1)[0]
    }

    /// Not zero once the sender has taken back the sources that it offered for pulling.
    pub fn withdrawn(&self) -> &AtomicU64 {
        &self.words(FLAG_AT, 2)[1]
    }

    /// Not zero once the receiver has taken back the buffers that it had posted.
    #[inline]
    pub fn closed(&self) -> &AtomicU64 {
        &self.words(FLAG_AT + 64, 1)[0]
    }

    /// How many of the receiver's threads sleep on a signal that the sender may store. It has a cache line to itself.
    #[inline]
    pub fn sleepers(&self) -> &AtomicU64 {
        &self.words(FLAG_AT + 128, 1)[0]
    }

    /// Where `len` bytes at `offset` in the staging ring lie in the file, if they fit.
    pub fn staging_offset(&self, offset: u32, len: u64) -> Result<usize> {
        let ring = putlane_core::memory::region::Span { base: 0, len: self.staging_bytes().into() };
        Ok(STAGING_AT
            + ring.offset_of(putlane_core::memory::region::Span { base: offset.into(), len })? as usize)
    }

    /// The address of `len` bytes at `offset` in the staging ring, if they fit.
    pub fn staging(&self, offset: u32, len: u64) -> Result<*mut u8> {
        Ok(self.mapping.base().wrapping_add(self.staging_offset(offset, len)?))
    }

    /// Maps all its pages now, where the kernel can do that.
    pub fn populate(&self) {
        // SAFETY: the range is our mapping, and its contents do not change.
        let _ = unsafe { libc::madvise(self.mapping.base().cast(), self.size(), libc::MADV_POPULATE_WRITE) };
    }

    /// Gives the staging ring's pages back, in every process that maps it.
    pub fn trim(&self) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fs::fallocate(&self.file, flags, STAGING_AT as u64, self.staging_bytes().into());
    }

    #[inline]
    fn words(&self, at: usize, count: usize) -> &[AtomicU64] {
        // SAFETY: callers name aligned ranges below `STAGING_AT`, which both sides only access atomically.
        unsafe { slice::from_raw_parts(self.mapping.base().add(at).cast(), count) }
    }
}

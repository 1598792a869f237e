//! Private memory that is resident only where it has been used.

use std::ptr;

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::{Error, Result};

pub struct Pages {
    base: *mut libc::c_void,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and hands out only an address.
unsafe impl Send for Pages {}

impl Pages {
    pub fn new(len: usize) -> Result<Self> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel chooses the address, so nothing existing is replaced.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, flags) };
        let pages = Self { base: base.map_err(|cause| Error::system("mapping memory", cause))?, len };
        // One short message would make a whole huge page resident.
        pages.advise(libc::MADV_NOHUGEPAGE);
        Ok(pages)
    }

    pub fn address(&self) -> u64 {
        self.base as u64
    }

    /// For memory that is used whole.
    pub(crate) fn prefer_huge(&self) {
        self.advise(libc::MADV_HUGEPAGE);
    }

    /// Gives the pages back. They read as zeroes afterwards.
    pub fn trim(&mut self) {
        self.advise(libc::MADV_DONTNEED);
    }

    fn advise(&self, advice: libc::c_int) {
        // SAFETY: the range is ours, and no reference into it exists.
        unsafe { libc::madvise(self.base, self.len, advice) };
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // Only through libc, where UCX's hooks learn that its cached registrations are stale.
        // SAFETY: the range is ours, and its users have ended.
        unsafe { libc::munmap(self.base, self.len) };
    }
}

/// Zeroed bytes with one owner, which take memory only once they are touched.
pub struct Scratch(Pages);

impl Scratch {
    pub fn new(len: usize) -> Result<Self> {
        Pages::new(len).map(Self)
    }

    /// See [`Pages::trim`].
    pub fn trim(&mut self) {
        self.0.trim();
    }
}

impl AsMut<[u8]> for Scratch {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped, and nobody else has been given its address.
        unsafe { std::slice::from_raw_parts_mut(self.0.base.cast(), self.0.len) }
    }
}

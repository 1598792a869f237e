//! Libraries that are opened at their first use.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use once_cell::sync::OnceCell;

use crate::Result;
use crate::os::limits::require_descriptors;

/// Whether this process has loaded the library with this soname.
pub fn is_loaded(soname: &CStr) -> bool {
    // SAFETY: the name ends in NUL, nothing is loaded, and the reference that this takes is given back.
    unsafe {
        let library = libc::dlopen(soname.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        !library.is_null() && libc::dlclose(library) == 0
    }
}

/// The library or the program that this code was loaded from.
pub fn own_file() -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain pointers, and on success its file name is a C string that outlives this call.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found =
            libc::dladdr(own_file as *const libc::c_void, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

/// A library's entry points, or the reason why this machine has none.
pub struct Loaded<T> {
    name: &'static str,
    outcome: OnceCell<Result<T>>,
}

impl<T> Loaded<T> {
    /// A library that has not been looked for yet.
    pub const fn new(name: &'static str) -> Self {
        Self { name, outcome: OnceCell::new() }
    }

    /// What `load` gave at the first call. If it failed for want of a descriptor, the next call tries again.
    pub fn get(&self, load: impl FnOnce() -> Result<T>) -> Result<&T> {
        let outcome = self.outcome.get_or_try_init(|| match load() {
            // The loader gives no error code, so we find out whether any file could be opened.
            Err(error) => require_descriptors(format_args!("loading {}", self.name), 1).map(|()| Err(error)),
            loaded => Ok(loaded),
        })?;
        outcome.as_ref().map_err(Clone::clone)
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.outcome.get().is_some()
    }
}

//! Loading UCX, and its status codes.

use std::ffi::CStr;

use ucx_sys::{API_VERSION, UCS_OK, Ucp, ucs_status_t};

use crate::loaded::{Loaded, is_loaded};
use crate::os::limits;
use crate::{Error, ErrorKind, Result};

/// More than a context, or a worker and its endpoint, take.
const SPARE_DESCRIPTORS: usize = 12;

/// UCX, loaded at the first call, if there are the descriptors to start it.
pub fn library() -> Result<&'static Ucp> {
    static LIBRARY: Loaded<Ucp> = Loaded::new("UCX");
    require_descriptors()?;
    LIBRARY.get(|| load().map_err(|reason| Error::new(ErrorKind::System, reason)))
}

/// The major and minor version of the UCX that this process finds, or why it has none that works.
pub fn installed_version() -> Result<(u32, u32)> {
    library().map(version)
}

fn load() -> std::result::Result<Ucp, String> {
    const TAKEN_BY_UCX: [i32; 5] = [libc::SIGHUP, libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE];
    // SAFETY: a zeroed `sigaction` is valid, and each handler put back is the one that was just read.
    let loaded = unsafe {
        let handlers = TAKEN_BY_UCX.map(|signal| {
            let mut handler: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut handler);
            (signal, handler)
        });
        let loaded = Ucp::load();
        for (signal, handler) in handlers {
            libc::sigaction(signal, &handler, std::ptr::null_mut());
        }
        loaded
    };
    let ucp = loaded.map_err(|error| {
        let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
        format!("the ucx lane needs libucp.so.0 from UCX 1.13 or later: {cause}")
    })?;
    match version(&ucp) {
        (major, minor) if (major, minor) < API_VERSION => {
            Err(format!("UCX {major}.{minor} is older than 1.13"))
        }
        _ => Ok(ucp),
    }
}

/// Whether UCX has the module in this file. It loads all that it has before it lists its components.
pub(super) fn has_module(file: &CStr) -> bool {
    let (Ok(ucp), mut components) = (library(), std::ptr::null_mut()) else { return false };
    // SAFETY: the outputs are live locals, and the list is ours to release.
    unsafe {
        if (ucp.uct_query_components)(&mut components, &mut 0) == UCS_OK {
            (ucp.uct_release_component_list)(components);
        }
    }
    is_loaded(file)
}

/// Out of descriptors, UCX reports that the device does not exist, or in 1.13 aborts the process.
pub fn require_descriptors() -> Result<()> {
    limits::require_descriptors("starting UCX", SPARE_DESCRIPTORS)
}

pub(super) fn version(ucp: &Ucp) -> (u32, u32) {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the outputs are live locals.
    unsafe { (ucp.ucp_get_version)(&mut major, &mut minor, &mut 0) };
    (major, minor)
}

pub fn check(ucp: &Ucp, action: &str, status: ucs_status_t) -> Result<()> {
    if status == UCS_OK {
        return Ok(());
    }
    // SAFETY: it returns a C string for any status.
    let text = unsafe { CStr::from_ptr((ucp.ucs_status_string)(status)) }.to_string_lossy();
    Err(Error::new(ErrorKind::System, format_args!("{action}: {text}")))
}

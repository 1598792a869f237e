//! What a UCP context can use.

use std::io::{Read, Seek};
use std::os::fd::IntoRawFd;
use std::ptr;

use rustix::fs::{MemfdFlags, memfd_create};
use ucx_sys::*;

use super::library::{check, library};
use crate::{Error, Result};

/// Each transport with its device, as in `tcp/eth0`, under the user's UCX settings.
pub fn transports() -> Result<Vec<String>> {
    let params = ucp_params_t {
        field_mask: UCP_PARAM_FIELD_FEATURES,
        features: UCP_FEATURE_RMA,
        ..Default::default()
    };
    let (ucp, mut context) = (library()?, ptr::null_mut());
    // SAFETY: the output is a live local, and the context is released after its last use.
    unsafe {
        let status =
            (ucp.ucp_init_version)(API_VERSION.0, API_VERSION.1, &params, ptr::null_mut(), &mut context);
        check(ucp, "starting UCX", status)?;
        let transports = transports_of(ucp, context);
        (ucp.ucp_cleanup)(context);
        transports
    }
}

/// The transports that one context has.
///
/// # Safety
/// The context must live.
pub(super) unsafe fn transports_of(ucp: &Ucp, context: handle) -> Result<Vec<String>> {
    let failed = |cause| Error::system("listing UCX's transports", cause);
    let mut file =
        std::fs::File::from(memfd_create(c"putlane", MemfdFlags::CLOEXEC).map_err(|e| failed(e.into()))?);
    let copy = file.try_clone().map_err(failed)?;
    // SAFETY: the caller keeps the context, and the stream is closed after its last use.
    unsafe {
        let stream = libc::fdopen(copy.into_raw_fd(), c"w".as_ptr());
        if !stream.is_null() {
            (ucp.ucp_context_print_info)(context, stream.cast());
            libc::fclose(stream);
        }
    }
    let mut text = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut text)).map_err(failed)?;
    let resources = text.lines().filter(|line| line.contains(" resource "));
    Ok(resources.filter_map(|line| Some(line.split_whitespace().last()?.into())).collect())
}

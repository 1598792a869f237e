//! What the site's UCX can use, for diagnosis.

use std::io::{Read, Seek};
use std::os::fd::IntoRawFd;
use std::ptr;

use rustix::fs::{MemfdFlags, memfd_create};
use ucx_sys::*;

use super::library::{check, library};
use crate::{Error, Result};

/// Each transport with its device, as in `tcp/eth0`, under the user's UCX settings.
pub fn transports() -> Result<Vec<String>> {
    let (ucp, failed) = (library()?, |cause| Error::system("listing UCX's transports", cause));
    let mut file =
        std::fs::File::from(memfd_create(c"putlane", MemfdFlags::CLOEXEC).map_err(|e| failed(e.into()))?);
    let params = ucp_params_t {
        field_mask: UCP_PARAM_FIELD_FEATURES,
        features: UCP_FEATURE_RMA,
        ..Default::default()
    };
    let (copy, mut context) = (file.try_clone().map_err(failed)?, ptr::null_mut());
    // SAFETY: the output is a live local, and the stream and the context are released after their last use.
    unsafe {
        let status =
            (ucp.ucp_init_version)(API_VERSION.0, API_VERSION.1, &params, ptr::null_mut(), &mut context);
        check(ucp, "starting UCX", status)?;
        let stream = libc::fdopen(copy.into_raw_fd(), c"w".as_ptr());
        if !stream.is_null() {
            (ucp.ucp_context_print_info)(context, stream.cast());
            libc::fclose(stream);
        }
        (ucp.ucp_cleanup)(context);
    }
    let mut text = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut text)).map_err(failed)?;
    let resources = text.lines().filter(|line| line.contains(" resource "));
    Ok(resources.filter_map(|line| Some(line.split_whitespace().last()?.into())).collect())
}

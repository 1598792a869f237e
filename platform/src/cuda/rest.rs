//! Whether one of the application's contexts is at rest, so that a module can be loaded into it.
//!
//! Loading waits for every kernel there, even for one that ends only after the caller has returned, and meanwhile locks
//! other threads out of the context.

use std::ffi::CString;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::Instant;
use std::{fs, ptr};

use putlane_core::gpu::attempts::{GraphWatch, PATIENCE};
use rustix::fs::{MemfdFlags, memfd_create};

use super::Context;
use super::event::Event;
use super::stream::drain;
use crate::os::{clock, standard_streams};
use crate::{Error, ErrorKind, Result, cu, lock, log};

static GRAPHS: Mutex<GraphWatch> = Mutex::new(GraphWatch::NEW);

/// Whether a context has no work on any stream after a short wait. The question would end a graph's capture, so the answer
/// is no while one may be under way. A driver that cannot tell gives yes.
pub fn is_at_rest(context: &Arc<Context>) -> bool {
    let Some(record) = context.driver.cuCtxRecordEvent else { return true };
    let ask = || {
        let (event, _entered, mut graphs) = (Event::new(context)?, context.enter()?, lock(&GRAPHS));
        if graphs.may_be_capturing(next_graph_number(context)?, clock::now()) {
            return Ok(false);
        }
        // SAFETY: the context is current, so it lives, and the event is one of ours in it.
        context.driver.check("cuCtxRecordEvent", unsafe { record(context.raw(), event.raw()) })?;
        drop(graphs);
        drain(Instant::now(), PATIENCE, || event.has_happened())
    };
    ask().inspect_err(|error| log::info(format_args!("our kernels are not loaded: {error}"))).unwrap_or(false)
}

/// The driver counts the graphs of a process, and each capture makes one. Only a graph's description shows its number.
fn next_graph_number(context: &Context) -> Result<u64> {
    const DOING: &str = "describing a CUDA graph";
    standard_streams::reserve();
    let file =
        memfd_create(c"putlane-graph", MemfdFlags::CLOEXEC).map_err(|cause| Error::system(DOING, cause))?;
    let (driver, path, mut graph) =
        (context.driver, format!("/proc/self/fd/{}", file.as_raw_fd()), ptr::null_mut());
    let for_driver = CString::new(path.as_str()).unwrap_or_default();
    // SAFETY: the output is a live local, the path is a C string, and the graph is ours until we destroy it.
    unsafe {
        cu!(driver, cuGraphCreate(&mut graph, 0))?;
        let described = cu!(driver, cuGraphDebugDotPrint(graph, for_driver.as_ptr(), 0));
        described.and(cu!(driver, cuGraphDestroy(graph)))?;
    }
    let description = fs::read_to_string(path).map_err(|cause| Error::system(DOING, cause))?;
    GraphWatch::number_in(&description)
        .ok_or_else(|| Error::new(ErrorKind::Cuda, "it has no number").during(DOING))
}

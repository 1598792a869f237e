//! Work captured in a CUDA graph.

use std::ptr::null_mut;

use anyhow::Result;
use putlane_platform::cu;
use putlane_platform::cuda::driver::{Driver, sys};

pub struct Graph {
    driver: &'static Driver,
    runnable: sys::CUgraphExec,
}

impl Graph {
    /// # Safety
    /// The stream must be a live one of the current context.
    pub unsafe fn capture(
        driver: &'static Driver,
        stream: sys::CUstream,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let (mut captured, mut runnable) = (null_mut(), null_mut());
        // SAFETY: the caller has promised the stream, and the outputs are live locals.
        unsafe {
            cu!(
                driver,
                cuStreamBeginCapture_v2(
                    stream,
                    sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL as u32
                )
            )?;
            work()?;
            cu!(driver, cuStreamEndCapture(stream, &mut captured))?;
            cu!(driver, cuGraphInstantiateWithFlags(&mut runnable, captured, 0))?;
            cu!(driver, cuGraphDestroy(captured))?;
        }
        Ok(Self { driver, runnable })
    }

    /// # Safety
    /// The stream must be live, and so must all that the work uses.
    pub unsafe fn launch(&self, stream: sys::CUstream) -> Result<()> {
        // SAFETY: the graph is ours, and the caller has promised the rest.
        Ok(unsafe { cu!(self.driver, cuGraphLaunch(self.runnable, stream)) }?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and is not used again.
        unsafe { (self.driver.cuGraphExecDestroy)(self.runnable) };
    }
}

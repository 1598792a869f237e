//! A kernel that spins until it is told to stop, as NCCL's do while they wait for data.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use putlane_platform::cu;
use putlane_platform::cuda::Context;
use putlane_platform::cuda::driver::sys;

/// Sets the word to 1, then waits until it is something else.
const SOURCE: &CStr = c".version 6.0
.target sm_60
.address_size 64
.visible .entry spin(.param .u64 word) {
    .reg .pred %same;
    .reg .u32 %value;
    .reg .u64 %word;
    ld.param.u64 %word, [word];
    st.volatile.global.u32 [%word], 1;
AGAIN:
    ld.volatile.global.u32 %value, [%word];
    setp.eq.u32 %same, %value, 1;
    @%same bra AGAIN;
    ret;
}";

/// Its resources last as long as the process.
pub struct Spinner {
    context: Arc<Context>,
    function: sys::CUfunction,
    stream: sys::CUstream,
    word: &'static AtomicU32,
}

/// Dropping it stops the kernel.
pub struct Spinning<'a>(&'a Spinner);

impl Spinner {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (driver, _entered) = (context.driver, context.enter()?);
        let mut module: sys::CUmodule = null_mut();
        let mut function: sys::CUfunction = null_mut();
        let mut stream: sys::CUstream = null_mut();
        let mut word: *mut c_void = null_mut();
        // SAFETY: the outputs are live locals, and the word is never freed.
        unsafe {
            cu!(driver, cuModuleLoadData(&mut module, SOURCE.as_ptr().cast()))?;
            cu!(driver, cuModuleGetFunction(&mut function, module, c"spin".as_ptr()))?;
            cu!(driver, cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
            cu!(driver, cuMemHostAlloc(&mut word, 4, sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            Ok(Self { context: context.clone(), function, stream, word: AtomicU32::from_ptr(word.cast()) })
        }
    }

    /// Returns once the kernel is running.
    pub fn start(&self) -> Result<Spinning<'_>> {
        let (driver, _entered) = (self.context.driver, self.context.enter()?);
        self.word.store(0, Ordering::SeqCst);
        let mut word = self.word.as_ptr();
        let mut arguments: [*mut c_void; 1] = [(&raw mut word).cast()];
        let arguments = arguments.as_mut_ptr();
        let deadline = Instant::now() + Duration::from_secs(10);
        // SAFETY: the one argument is the kernel's.
        unsafe {
            cu!(
                driver,
                cuLaunchKernel(self.function, 1, 1, 1, 1, 1, 1, 0, self.stream, arguments, null_mut())
            )
        }?;
        while self.word.load(Ordering::SeqCst) == 0 {
            ensure!(Instant::now() < deadline, "the spinning kernel did not start");
        }
        Ok(Spinning(self))
    }
}

impl Drop for Spinning<'_> {
    fn drop(&mut self) {
        self.0.word.store(2, Ordering::SeqCst);
        // SAFETY: the stream lives.
        unsafe { (self.0.context.driver.cuStreamSynchronize)(self.0.stream) };
    }
}

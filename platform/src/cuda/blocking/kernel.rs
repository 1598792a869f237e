//! The kernel that gathers and scatters: any number of runs in one launch.

use std::ffi::c_void;
use std::ptr;

use putlane_core::gpu::runs::Run;

use crate::cuda::driver::{Driver, sys};
use crate::{Result, cu};

const SOURCE: &str = concat!(include_str!("kernel.ptx"), "\0");
/// The work of one thread block. It is small because each round of loads from the host crosses the bus.
pub const PIECE_BYTES: u32 = 2048;
const THREADS: u32 = 128;

/// The kernel, in the context that was current when it was loaded.
pub struct Kernel {
    driver: &'static Driver,
    module: sys::CUmodule,
    function: sys::CUfunction,
}

impl Kernel {
    pub fn load(driver: &'static Driver) -> Result<Self> {
        let mut kernel = Self { driver, module: ptr::null_mut(), function: ptr::null_mut() };
        // SAFETY: the outputs are live and the strings end in NUL.
        unsafe {
            cu!(driver, cuModuleLoadData(&mut kernel.module, SOURCE.as_ptr().cast()))?;
            cu!(
                driver,
                cuModuleGetFunction(&mut kernel.function, kernel.module, c"putlane_copy_runs".as_ptr())
            )
            .inspect_err(|_| kernel.unload())?;
        }
        Ok(kernel)
    }

    /// Starts the copies of at least one run.
    ///
    /// # Safety
    /// Its context must be current. That context's kernels must be able to reach the runs' ranges and `table`,
    /// which must stay as they are until the stream has finished.
    pub unsafe fn launch(
        &self,
        runs: impl Iterator<Item = Run>,
        table: &mut [Run],
        stream: sys::CUstream,
    ) -> Result<()> {
        let mut pieces = 0;
        runs.flat_map(|run| run.pieces(PIECE_BYTES)).for_each(|piece| {
            table[pieces as usize] = piece;
            pieces += 1;
        });
        let mut table = table.as_ptr();
        let mut arguments: [*mut c_void; 1] = [(&raw mut table).cast()];
        let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the argument matches the kernel's, and the rest is the caller's promise.
        unsafe {
            cu!(
                self.driver,
                cuLaunchKernel(self.function, pieces, 1, 1, THREADS, 1, 1, 0, stream, arguments, extra)
            )
        }
    }

    /// # Safety
    /// Its context must be current, and it must not be launched again.
    pub unsafe fn unload(&self) {
        // SAFETY: the caller's promise.
        unsafe { (self.driver.cuModuleUnload)(self.module) };
    }
}

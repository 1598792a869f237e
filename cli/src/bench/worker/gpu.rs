//! Chooses a rank's GPU, and describes it.

use std::ffi::{CStr, c_int};
use std::sync::Arc;

use anyhow::Result;
use putlane_platform::cuda::Context;
use putlane_platform::cuda::driver::{self, Driver};

/// The ranks take the visible GPUs in turn.
pub fn gpu_of(rank: usize) -> Result<Arc<Context>> {
    Ok(Context::primary(rank as c_int % driver::get()?.count_gpus()?.max(1))?)
}

pub fn describe_gpu(driver: &Driver, device: c_int) -> String {
    let mut name = [0_u8; 128];
    // SAFETY: the buffer has room for that many bytes.
    unsafe { (driver.cuDeviceGetName)(name.as_mut_ptr().cast(), 127, device) };
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
    format!("{name} {} MPS", if driver.runs_under_mps(device) { "under" } else { "without" })
}

//! Memory that peers on this machine can map.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::cuda::{Context, GpuBuffer};
use crate::host::shareable;
use crate::{Error, Result, lock};

/// By first address.
static ON_GPU: Mutex<BTreeMap<u64, Arc<GpuBuffer>>> = Mutex::new(BTreeMap::new());

/// Allocates `len` zeroed bytes on the GPU with this ordinal.
pub fn allocate_on_gpu(ordinal: i32, len: usize) -> Result<u64> {
    if !(1..=isize::MAX as usize).contains(&len) {
        return Err(Error::argument(format_args!("{len} bytes cannot be allocated")));
    }
    let buffer = GpuBuffer::zeroed(&Context::primary(ordinal)?, len)?;
    let address = buffer.address();
    lock(&ON_GPU).insert(address, Arc::new(buffer));
    Ok(address)
}

/// Frees what [`allocate_on_gpu`] or [`shareable::allocate`] returned, once no window or map is left in it.
///
/// # Safety
/// The caller must not use the memory again.
pub unsafe fn free(address: u64) -> Result<()> {
    let on_gpu = lock(&ON_GPU).remove(&address);
    // SAFETY: the caller does not use the memory again.
    if on_gpu.is_some() { Ok(()) } else { unsafe { shareable::free(address as *mut u8) } }
}

/// Our own GPU allocation that starts here.
pub fn gpu_buffer_at(address: u64) -> Option<Arc<GpuBuffer>> {
    lock(&ON_GPU).get(&address).cloned()
}

//! Finds out how two GPUs are joined, and whether writes between them arrive.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_uint};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use putlane_core::gpu::gpu_pair::{Distance, Rules, Seat};

use crate::cuda::driver::Driver;
use crate::cuda::memory::buffer::create_vmm;
use crate::cuda::stream::drain;
use crate::cuda::{Attachment, Context, OwnStream};
use crate::os::random;
use crate::{Error, ErrorKind, Result, cu, lock, log};

/// A shorter copy from the host would wait for the context's turn.
const PROBE_BYTES: usize = 64 << 10;
/// The first write also pays for the driver's set-up.
const ROUNDS: usize = 3;
const COPY_LIMIT: Duration = Duration::from_secs(2);

/// The outcome for each pair that has been tried, by our GPU and the other.
static PROOFS: Mutex<BTreeMap<(c_int, c_int), Option<Duration>>> = Mutex::new(BTreeMap::new());

/// It is an error if this context's GPU must not write the memory. The first call for a pair takes some milliseconds.
pub fn admit(context: &Arc<Context>, mapped: &Attachment, rules: Rules) -> Result<()> {
    let other =
        mapped.device().ok_or(putlane_core::Error::Protocol("its GPU buffer is not in GPU memory"))?;
    let try_once = || {
        let failed = |error| log::info(format_args!("trying a write to GPU {other}: {error}"));
        prove(context, other).map_err(failed).ok()
    };
    let proof = || *lock(&PROOFS).entry((context.device, other)).or_insert_with(try_once);
    let verdict = rules.admit(distance(context.driver, context.device, other), proof);
    verdict.map_err(|objection| Error::new(ErrorKind::Cuda, objection.describe()))
}

/// Whether a kernel in this context can add atomically to the memory. PCI carries no such writes between GPUs.
pub fn has_atomics(context: &Context, mapped: &Attachment) -> bool {
    let is_close =
        |other| matches!(distance(context.driver, context.device, other), Distance::Same | Distance::NvLink);
    mapped.device().is_some_and(is_close)
}

/// The distance between two GPUs, if the driver gives the first access to the second.
pub fn peer_distance(driver: &Driver, ours: c_int, theirs: c_int) -> Option<Distance> {
    let mut has_access = 0;
    // SAFETY: the output is a live local.
    unsafe { (driver.cuDeviceCanAccessPeer)(&mut has_access, ours, theirs) };
    (has_access != 0 || ours == theirs).then(|| distance(driver, ours, theirs))
}

fn distance(driver: &Driver, ours: c_int, theirs: c_int) -> Distance {
    const NATIVE_ATOMICS: c_uint = 3;
    if ours == theirs {
        return Distance::Same;
    }
    let mut has_atomics = 0;
    // SAFETY: the output is a live local.
    unsafe { (driver.cuDeviceGetP2PAttribute)(&mut has_atomics, NATIVE_ATOMICS, ours, theirs) };
    // The driver does not name the link, but only NVLink carries all its atomics.
    if has_atomics != 0 {
        return Distance::NvLink;
    }
    let places = [ours, theirs].map(|device| {
        let folder = sysfs_folder(driver, device)?;
        Some((folder.to_str()?.to_owned(), std::fs::read_to_string(folder.join("numa_node")).ok()?))
    });
    match places.each_ref().map(|place| place.as_ref().map(|(path, numa_node)| Seat { path, numa_node })) {
        [Some(ours), Some(theirs)] => Distance::between(ours, theirs),
        _ => Distance::System,
    }
}

fn sysfs_folder(driver: &Driver, device: c_int) -> Option<PathBuf> {
    let mut id = [0u8; 32];
    // SAFETY: the output has the stated length.
    unsafe { cu!(driver, cuDeviceGetPCIBusId(id.as_mut_ptr().cast(), id.len() as c_int, device)) }.ok()?;
    let id = CStr::from_bytes_until_nul(&id).ok()?.to_str().ok()?.to_ascii_lowercase();
    Path::new("/sys/bus/pci/devices").join(id).canonicalize().ok()
}

/// Writes random bytes to memory of ours on the other GPU, reads them back, and returns the fastest write's time.
///
/// The two allocations are never freed, since that could wait for a kernel which waits for us.
fn prove(context: &Arc<Context>, other: c_int) -> Result<Duration> {
    let (driver, stream, _entered) = (context.driver, OwnStream::new(context)?, context.enter()?);
    let (near, far) = (create_vmm(context, context.device, 1)?.base, create_vmm(context, other, 1)?.base);
    let (echo, mut fastest) = (near + PROBE_BYTES as u64, Duration::MAX);
    for _ in 0..ROUNDS {
        let (sent, mut returned) = (random::<16>()?.repeat(PROBE_BYTES / 16), vec![0u8; PROBE_BYTES]);
        // SAFETY: the GPU's ranges stay for good, and the driver is done with pageable memory when its call returns.
        unsafe {
            cu!(driver, cuMemcpyHtoDAsync_v2(near, sent.as_ptr().cast(), PROBE_BYTES, stream.raw()))?;
            wait_for(&stream)?;
            cu!(driver, cuMemcpyDtoDAsync_v2(far, near, PROBE_BYTES, stream.raw()))?;
            fastest = fastest.min(wait_for(&stream)?);
            cu!(driver, cuMemcpyDtoDAsync_v2(echo, far, PROBE_BYTES, stream.raw()))?;
            wait_for(&stream)?;
            cu!(driver, cuMemcpyDtoHAsync_v2(returned.as_mut_ptr().cast(), echo, PROBE_BYTES, stream.raw()))?;
            wait_for(&stream)?;
        }
        if returned != sent {
            return Err(Error::new(ErrorKind::Cuda, "other bytes came back"));
        }
    }
    Ok(fastest)
}

fn wait_for(stream: &OwnStream) -> Result<Duration> {
    let began = Instant::now();
    if !drain(began, COPY_LIMIT, || stream.is_idle())? {
        return Err(Error::new(ErrorKind::Cuda, format_args!("it did not end within {COPY_LIMIT:?}")));
    }
    Ok(began.elapsed())
}

//! GPU allocations: finding the one around a pointer, exporting it, and mapping another process's.

use std::ffi::c_void;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::Arc;

use putlane_core::memory::import_cache::{AllocationId, MappingKey};
use putlane_core::memory::region::Span;
use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Serialize};

use super::unmapping::unmap_later;
use crate::cuda::attributes::buffer_id;
use crate::cuda::driver::sys::CUpointer_attribute::*;
use crate::cuda::driver::{self, Driver, sys};
use crate::cuda::{Context, pinned};
use crate::host::Mapping;
use crate::os::standard_streams;
use crate::usage::Held;
use crate::{Error, ErrorKind, Result, cu};

pub(in crate::cuda) const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// The first byte of a key. They are part of the exported handle's format.
const VMM: u8 = 1;
const LEGACY_IPC: u8 = 2;
const HOST_FILE: u8 = 3;

/// The allocation around some GPU address.
#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    /// The ordinal of its GPU.
    pub device: i32,
    /// Its addresses.
    pub span: Span,
    /// Unique in this process, even when the addresses are used again.
    pub buffer_id: u64,
    /// Whether it came from `cudaMalloc`, and is shared by legacy IPC handle.
    pub legacy: bool,
    /// The context that owns it; 0 for VMM and pool memory, which belong to the GPU.
    pub context: usize,
}

/// What another process needs to map an allocation.
pub struct GpuExport {
    /// The key of the `cuda` lane.
    pub key: Vec<u8>,
    /// For VMM memory, the descriptor that travels beside it.
    pub descriptor: Option<OwnedFd>,
}

/// Memory that a copier can map.
#[derive(Clone, Copy)]
pub struct SharedMemory<'a> {
    /// Whose it is.
    pub origin: AllocationId,
    /// The whole allocation's length.
    pub len: u64,
    /// From [`GpuExport::key`], or [`Self::HOST_KEY`].
    pub key: &'a [u8],
    /// The descriptor, for the keys that need one.
    pub descriptor: Option<BorrowedFd<'a>>,
}

impl SharedMemory<'_> {
    /// The key of a sealed memfd, which is mapped and pinned.
    pub const HOST_KEY: &'static [u8] = &[HOST_FILE];
}

impl GpuExport {
    /// This export, as a copier takes it.
    pub fn shared(&self, origin: AllocationId, len: u64) -> SharedMemory<'_> {
        SharedMemory { origin, len, key: &self.key, descriptor: self.descriptor.as_ref().map(AsFd::as_fd) }
    }
}

impl Allocation {
    /// Looks up an address. It is an error if that is not GPU memory.
    pub fn around(address: u64) -> Result<Self> {
        let driver = driver::get()?;
        let attributes = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            CU_POINTER_ATTRIBUTE_CONTEXT,
        ];
        // The attributes differ in width. Zeroed 64-bit words hold any of them on a little-endian CPU.
        let mut values = [0u64; 7];
        let outputs = values.each_mut().map(|value| ptr::from_mut(value).cast::<c_void>());
        // SAFETY: both arrays have 7 entries, and each output is wide enough.
        unsafe { cu!(driver, cuPointerGetAttributes(7, attributes.as_ptr(), outputs.as_ptr(), address)) }?;
        let [memory_type, device, base, len, buffer_id, legacy, context] = values;
        if memory_type != sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u64 {
            return Err(Error::new(ErrorKind::Argument, format_args!("{address:#x} is not GPU memory")));
        }
        let mut span = Span { base, len };
        let (mut mapped_base, mut mapped_len) = (0, 0);
        // For VMM the range above is the whole reservation; this is the one allocation mapped at the address.
        // SAFETY: the outputs are live locals.
        if unsafe { (driver.cuMemGetAddressRange_v2)(&mut mapped_base, &mut mapped_len, address) } == 0 {
            span = Span { base: mapped_base, len: mapped_len as u64 };
        }
        Ok(Self { device: device as i32, span, buffer_id, legacy: legacy != 0, context: context as usize })
    }

    /// Whether the memory is still allocated. Asking needs no context.
    pub fn is_alive(&self) -> bool {
        driver::get().is_ok_and(|driver| buffer_id(driver, self.span.base) == self.buffer_id)
    }

    /// Whether the driver's copies in this context can read it.
    pub fn is_readable_from(&self, context: &Context) -> bool {
        // The driver finds its own way to memory that a context owns.
        if self.device == context.device || self.context != 0 {
            return true;
        }
        let mut access = 0;
        // SAFETY: both pointers are to live locals.
        unsafe {
            (context.driver.cuMemGetAccess)(&mut access, &context.location(), self.span.base) == 0
                && access != 0
        }
    }

    /// The name under which importers cache it.
    pub fn origin(&self, owner: u64) -> AllocationId {
        AllocationId { owner, base: self.span.base, buffer_id: self.buffer_id }
    }

    /// Makes it available to other processes. This may need the lock of the application's context.
    pub fn export(&self) -> Result<GpuExport> {
        let driver = driver::get()?;
        if self.legacy { self.export_legacy(driver) } else { self.export_vmm(driver) }
    }

    fn export_legacy(&self, driver: &'static Driver) -> Result<GpuExport> {
        // Anyone can fill in our fields, so the driver is asked again.
        let Self { context, device, .. } = Self::around(self.span.base)?;
        // SAFETY: the context owns memory that is allocated, so it lives.
        let owner = unsafe { Context::borrowed(driver, context as sys::CUcontext, device) };
        let _entered = owner.enter()?;
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the output is a live local.
        unsafe { cu!(driver, cuIpcGetMemHandle(&mut handle, self.span.base)) }?;
        let key = [LEGACY_IPC].into_iter().chain(handle.reserved.map(|byte| byte as u8)).collect();
        Ok(GpuExport { key, descriptor: None })
    }

    fn export_vmm(&self, driver: &Driver) -> Result<GpuExport> {
        let (mut handle, mut raw) = (0, -1);
        standard_streams::reserve();
        // SAFETY: the outputs are live locals, and after a successful export the descriptor is ours.
        let descriptor = unsafe {
            cu!(driver, cuMemRetainAllocationHandle(&mut handle, self.span.base as *mut c_void))?;
            let exported =
                cu!(driver, cuMemExportToShareableHandle((&raw mut raw).cast(), handle, DESCRIPTOR, 0));
            (driver.cuMemRelease)(handle);
            exported?;
            OwnedFd::from_raw_fd(raw)
        };
        let _ = fcntl_setfd(&descriptor, FdFlags::CLOEXEC);
        Ok(GpuExport { key: vec![VMM], descriptor: Some(descriptor) })
    }
}

/// What a copier has made of [`SharedMemory`] memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Mapped {
    pub key: MappingKey,
    pub address: u64,
    /// The GPU that holds it. `None` for host memory.
    pub device: Option<i32>,
}

enum Mechanism {
    Vmm { len: usize },
    LegacyIpc,
    Pinned { _mapping: Mapping, _held: Held },
}

/// Shared memory, mapped in one context until this is dropped.
pub struct GpuMapping {
    address: u64,
    kernel_address: u64,
    len: u64,
    mechanism: Mechanism,
    buffer_id: u64,
    context: Arc<Context>,
}

impl GpuMapping {
    pub fn open(context: &Arc<Context>, memory: &SharedMemory) -> Result<Self> {
        let (driver, len, _entered) = (context.driver, memory.len as usize, context.enter()?);
        let lost = || Error::new(ErrorKind::System, "its descriptor did not arrive; raise `ulimit -n`");
        let imported = |address, mechanism| Self {
            address,
            kernel_address: address,
            len: memory.len,
            mechanism,
            buffer_id: buffer_id(driver, address),
            context: context.clone(),
        };
        let mut address = 0;
        match memory.key {
            [VMM] => {
                let descriptor = memory.descriptor.ok_or_else(lost)?.as_raw_fd() as usize as *mut c_void;
                let mut handle = 0;
                // SAFETY: the output is a live local, and then a handle of ours.
                unsafe {
                    cu!(driver, cuMemImportFromShareableHandle(&mut handle, descriptor, DESCRIPTOR))?;
                    Ok(imported(map_vmm(context, handle, len)?, Mechanism::Vmm { len }))
                }
            }
            [LEGACY_IPC, bytes @ ..] if bytes.len() == 64 => {
                let handle = sys::CUipcMemHandle { reserved: std::array::from_fn(|index| bytes[index] as _) };
                let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
                // SAFETY: the output is a live local, and the driver checks the handle.
                unsafe { cu!(driver, cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
                let imported = imported(address, Mechanism::LegacyIpc);
                // The handle does not take a length, and every later access is checked against the peer's word alone.
                if !Allocation::around(address)?.span.contains(Span { base: address, len: memory.len }) {
                    unmap_later(imported);
                    return Err(
                        putlane_core::Error::Protocol("its GPU buffer is shorter than it said").into()
                    );
                }
                Ok(imported)
            }
            [HOST_FILE] => {
                let mapping = Mapping::new(memory.descriptor.ok_or_else(lost)?, len)?;
                let span = Span { base: mapping.base() as u64, len: memory.len };
                // SAFETY: the result holds the mapping, and unregisters the range before it lets go of that.
                let _held = unsafe { pinned::register(context, span, sys::CU_MEMHOSTREGISTER_DEVICEMAP) }?;
                let mut imported = imported(span.base, Mechanism::Pinned { _mapping: mapping, _held });
                match pinned::kernel_address(context, span.base) {
                    Ok(address) => imported.kernel_address = address,
                    Err(error) => {
                        unmap_later(imported);
                        return Err(error);
                    }
                }
                Ok(imported)
            }
            _ => Err(putlane_core::Error::Damaged("key of a GPU buffer").into()),
        }
    }

    /// Where the driver's copies find it. For host memory, the CPU does too.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Where kernels find it. On some systems, registered host memory has an address of its own on the GPU.
    pub fn kernel_address(&self) -> u64 {
        self.kernel_address
    }

    pub(in crate::cuda) fn len(&self) -> u64 {
        self.len
    }

    /// Whether the driver still has it. All but VMM memory goes when the context is reset or destroyed.
    pub fn is_alive(&self) -> bool {
        buffer_id(self.context.driver, self.address) == self.buffer_id
    }
}

impl Drop for GpuMapping {
    fn drop(&mut self) {
        // The address may have passed to other memory since.
        if !self.is_alive() {
            return;
        }
        // VMM memory outlives the context, and can be unmapped without it.
        let (driver, _entered) = (self.context.driver, self.context.enter());
        // SAFETY: each call undoes one in `open`.
        unsafe {
            match &self.mechanism {
                Mechanism::Vmm { len } => unmap_vmm(driver, self.address, *len),
                Mechanism::LegacyIpc => _ = (driver.cuIpcCloseMemHandle)(self.address),
                Mechanism::Pinned { .. } => pinned::unregister(&self.context, self.address),
            }
        }
    }
}

/// Maps VMM memory for the context's GPU, and releases the handle: the mapping keeps the memory alive.
///
/// # Safety
/// The caller must own a reference to `handle`, and not use it again.
pub(in crate::cuda) unsafe fn map_vmm(
    context: &Context,
    handle: sys::CUmemGenericAllocationHandle,
    len: usize,
) -> Result<u64> {
    let (driver, mut address) = (context.driver, 0);
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let access = sys::CUmemAccessDesc { location: context.location(), flags };
    // SAFETY: the caller's promise; the range is freshly reserved, so nothing else uses it.
    unsafe {
        let mapped = cu!(driver, cuMemAddressReserve(&mut address, len, 0, 0, 0)).and_then(|()| {
            cu!(driver, cuMemMap(address, len, 0, handle, 0))
                .and_then(|()| cu!(driver, cuMemSetAccess(address, len, &access, 1)))
                .inspect_err(|_| unmap_vmm(driver, address, len))
        });
        (driver.cuMemRelease)(handle);
        mapped.map(|()| address)
    }
}

/// # Safety
/// The range must be one that `map_vmm` reserved, and must not be used again.
pub(in crate::cuda) unsafe fn unmap_vmm(driver: &Driver, address: u64, len: usize) {
    // SAFETY: the caller has promised a range of `map_vmm` that is not used again. Unmapping a range that was only
    // reserved fails harmlessly.
    unsafe {
        (driver.cuMemUnmap)(address, len);
        (driver.cuMemAddressFree)(address, len);
    }
}

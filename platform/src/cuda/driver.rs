//! The CUDA driver, opened at run time.
//!
//! cudarc finds the library and supplies the types. The calls go through a table of our own, because cudarc's
//! panic on a missing symbol and return a closed enum, in which a newer driver's code is undefined behaviour.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

pub use cudarc::driver::sys;
use libloading::Library;
use sys::{
    CUcontext, CUdeviceptr, CUevent, CUfunction, CUgraph, CUgraphExec, CUgraphNode,
    CUmemGenericAllocationHandle, CUmodule, CUstream,
};

use crate::loaded::{Loaded, is_loaded};
use crate::os::standard_streams;
use crate::{Error, ErrorKind, Result};

/// `CUDA_ERROR_NOT_READY`.
pub const NOT_READY: u32 = sys::CUresult::CUDA_ERROR_NOT_READY as u32;

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        /// The driver's entry points. Each returns a `CUresult`.
        #[allow(non_snake_case)]
        pub struct Driver {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> u32,)*
            /// Drivers before CUDA 12.5 lack it.
            pub cuCtxRecordEvent: Option<unsafe extern "C" fn(CUcontext, CUevent) -> u32>,
        }

        impl Driver {
            fn resolve(library: &Library) -> std::result::Result<Self, String> {
                let too_old = |name| format!("the CUDA driver lacks {name}; putlane needs one for CUDA 12.0 or later");
                // SAFETY: each type is the C prototype of its symbol, and the library is never unloaded.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).map_err(|_| too_old(stringify!($name)))?,)*
                        cuCtxRecordEvent: library.get("cuCtxRecordEvent").ok().map(|function| *function),
                    })
                }
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetErrorName(u32, *mut *const c_char);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetUuid(*mut [u8; 16], c_int);
    cuDeviceGetUuid_v2(*mut [u8; 16], c_int);
    cuDeviceGetAttribute(*mut c_int, c_uint, c_int);
    cuDeviceGetP2PAttribute(*mut c_int, c_uint, c_int, c_int);
    cuDeviceCanAccessPeer(*mut c_int, c_int, c_int);
    cuDeviceGetPCIBusId(*mut c_char, c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut CUcontext, c_int);
    cuCtxCreate_v2(*mut CUcontext, c_uint, c_int);
    cuCtxDestroy_v2(CUcontext);
    cuCtxGetId(CUcontext, *mut u64);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxGetDevice(*mut c_int);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxSynchronize();
    cuCtxSetLimit(sys::CUlimit, usize);
    cuThreadExchangeStreamCaptureMode(*mut c_uint);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
    cuStreamDestroy_v2(CUstream);
    cuStreamIsCapturing(CUstream, *mut c_uint);
    cuStreamGetCaptureInfo_v2(CUstream, *mut c_uint, *mut u64, *mut CUgraph, *mut *const CUgraphNode, *mut usize);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuStreamQuery(CUstream);
    cuStreamSynchronize(CUstream);
    cuStreamWriteValue64_v2(CUstream, CUdeviceptr, u64, c_uint);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuGraphCreate(*mut CUgraph, c_uint);
    cuGraphDebugDotPrint(CUgraph, *const c_char, c_uint);
    cuGraphAddEventRecordNode(*mut CUgraphNode, CUgraph, *const CUgraphNode, usize, CUevent);
    cuGraphAddDependencies(CUgraph, *const CUgraphNode, *const CUgraphNode, usize);
    cuGraphRemoveDependencies(CUgraph, *const CUgraphNode, *const CUgraphNode, usize);
    cuGraphNodeGetDependencies(CUgraphNode, *mut CUgraphNode, *mut usize);
    cuStreamBeginCapture_v2(CUstream, c_uint);
    cuStreamEndCapture(CUstream, *mut CUgraph);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphLaunch(CUgraphExec, CUstream);
    cuGraphDestroy(CUgraph);
    cuGraphExecDestroy(CUgraphExec);
    cuPointerGetAttributes(c_uint, *const sys::CUpointer_attribute, *const *mut c_void, CUdeviceptr);
    cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemCreate(*mut CUmemGenericAllocationHandle, usize, *const sys::CUmemAllocationProp, u64);
    cuMemRetainAllocationHandle(*mut CUmemGenericAllocationHandle, *mut c_void);
    cuMemRelease(CUmemGenericAllocationHandle);
    cuMemExportToShareableHandle(*mut c_void, CUmemGenericAllocationHandle, sys::CUmemAllocationHandleType, u64);
    cuMemImportFromShareableHandle(*mut CUmemGenericAllocationHandle, *mut c_void, sys::CUmemAllocationHandleType);
    cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, u64);
    cuMemAddressFree(CUdeviceptr, usize);
    cuMemMap(CUdeviceptr, usize, usize, CUmemGenericAllocationHandle, u64);
    cuMemUnmap(CUdeviceptr, usize);
    cuMemSetAccess(CUdeviceptr, usize, *const sys::CUmemAccessDesc, usize);
    cuMemGetAccess(*mut u64, *const sys::CUmemLocation, CUdeviceptr);
    cuIpcGetMemHandle(*mut sys::CUipcMemHandle, CUdeviceptr);
    cuIpcOpenMemHandle_v2(*mut CUdeviceptr, sys::CUipcMemHandle, c_uint);
    cuIpcCloseMemHandle(CUdeviceptr);
    cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuMemcpy2DAsync_v2(*const sys::CUDA_MEMCPY2D, CUstream);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleUnload(CUmodule);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuModuleGetGlobal_v2(*mut CUdeviceptr, *mut usize, CUmodule, *const c_char);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void,
        *mut *mut c_void
    );
}

/// Calls the driver, and turns a failure into an [`Error`] that names the call. It needs an `unsafe` block.
#[macro_export]
macro_rules! cu {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}

static DRIVER: Loaded<Driver> = Loaded::new("the CUDA driver");

/// The driver, if this process has loaded it. One that has not has no GPU memory, and must not get the driver from us.
pub(crate) fn if_loaded() -> Option<&'static Driver> {
    if DRIVER.is_settled() || is_loaded(c"libcuda.so.1") { get().ok() } else { None }
}

/// The driver, initialised, or the reason why this machine has none that works.
pub fn get() -> Result<&'static Driver> {
    DRIVER.get(|| {
        standard_streams::reserve();
        let missing = || Error::new(ErrorKind::Cuda, "the CUDA driver (libcuda.so.1) is not installed");
        let driver = open()?.ok_or_else(missing)?;
        // SAFETY: the call takes no pointer.
        unsafe { cu!(driver, cuInit(0)) }.map(|()| driver)
    })
}

/// The driver, for a shim that leaves `cuInit` to the application: that call is slow, fixes the visible GPUs and
/// does not survive a fork. `None` means that none is installed, or that it is known to have no GPU.
/// Each call loads it anew, for good.
pub fn load_uninitialised() -> Result<Option<Driver>> {
    let Some(driver) = open()? else { return Ok(None) };
    // SAFETY: the output is a live integer.
    let code = unsafe { (driver.cuDeviceGetCount)(&mut 0) };
    Ok([0, sys::CUresult::CUDA_ERROR_NOT_INITIALIZED as u32].contains(&code).then_some(driver))
}

/// `None` if no driver is installed. The name without a version may be the toolkit's link stub, and is never tried.
fn open() -> Result<Option<Driver>> {
    // SAFETY: loading the CUDA driver has no preconditions.
    let Ok(library) = (unsafe { Library::new("libcuda.so.1") }) else { return Ok(None) };
    // It is never closed, since the functions that are resolved from it live on.
    Driver::resolve(&std::mem::ManuallyDrop::new(library))
        .map(Some)
        .map_err(|reason| Error::new(ErrorKind::Cuda, reason))
}

impl Driver {
    /// Turns a `CUresult` into a result.
    pub fn check(&self, call: &str, code: u32) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.error(call, code)) }
    }

    /// The error for a call that has returned this `CUresult`.
    pub(super) fn error(&self, call: &str, code: u32) -> Error {
        let mut name = std::ptr::null();
        // SAFETY: on success the driver stores a pointer to a static C string.
        let name = unsafe {
            let is_known = (self.cuGetErrorName)(code, &mut name) == 0 && !name.is_null();
            is_known.then(|| CStr::from_ptr(name))
        };
        let name = name.unwrap_or(c"an unknown error").to_string_lossy();
        Error::new(ErrorKind::Cuda, format_args!("{call} failed with {name} ({code})"))
    }

    /// The GPUs that this process sees.
    pub fn count_gpus(&self) -> Result<c_int> {
        let mut count = 0;
        // SAFETY: the output is a live local.
        unsafe { cu!(self, cuDeviceGetCount(&mut count)) }.map(|()| count)
    }

    /// Whether this process shares the GPU through MPS. Without it, contexts take turns of some milliseconds.
    pub fn runs_under_mps(&self, device: c_int) -> bool {
        const MPS_ENABLED: c_uint = 133;
        // A driver before 12.3 refuses the attribute.
        self.has_attribute(device, MPS_ENABLED)
    }

    /// Stands for a GPU, or a MIG instance, in every process.
    pub fn gpu_number(&self, device: c_int) -> Result<u64> {
        let mut uuid = [0; 16];
        // SAFETY: the output is a live local.
        let code = unsafe { (self.cuDeviceGetUuid_v2)(&mut uuid, device) };
        self.check("cuDeviceGetUuid_v2", code).map(|()| putlane_core::base::codec::digest(0, &uuid))
    }

    /// Whether the GPU offers GPUDirect RDMA, which GeForce cards do not.
    pub fn has_gpudirect(&self, device: c_int) -> bool {
        const GPU_DIRECT_RDMA_SUPPORTED: c_uint = 116;
        self.has_attribute(device, GPU_DIRECT_RDMA_SUPPORTED)
    }

    /// Whether the GPU's memory can be handed to an adapter as a DMA-BUF.
    pub(crate) fn has_dma_buf(&self, device: c_int) -> bool {
        const DMA_BUF_SUPPORTED: c_uint = 124;
        self.has_attribute(device, DMA_BUF_SUPPORTED)
    }

    /// Whether VMM memory on the GPU can be made for an adapter to reach.
    pub(crate) fn has_gpudirect_vmm(&self, device: c_int) -> bool {
        const GPU_DIRECT_RDMA_WITH_VMM_SUPPORTED: c_uint = 110;
        self.has_attribute(device, GPU_DIRECT_RDMA_WITH_VMM_SUPPORTED)
    }

    /// Whether the GPU's compute mode lets a process have a second context on it.
    pub fn allows_second_context(&self, device: c_int) -> bool {
        const COMPUTE_MODE: c_uint = 20;
        !self.has_attribute(device, COMPUTE_MODE) || self.runs_under_mps(device)
    }

    /// The GPU's SMs.
    pub fn multiprocessors(&self, device: c_int) -> u32 {
        const MULTIPROCESSOR_COUNT: c_uint = 16;
        self.attribute(device, MULTIPROCESSOR_COUNT) as u32
    }

    /// False for a GPU that has peer access to no other. GeForce cards have had neither that nor NVLink since Ada.
    pub fn may_have_peers(&self, device: c_int) -> bool {
        const COMPUTE_CAPABILITY: [c_uint; 2] = [75, 76];
        self.has_gpudirect(device) || COMPUTE_CAPABILITY.map(|part| self.attribute(device, part)) < [8, 9]
    }

    fn has_attribute(&self, device: c_int, attribute: c_uint) -> bool {
        self.attribute(device, attribute) != 0
    }

    /// It is 0 if the driver refuses to say.
    fn attribute(&self, device: c_int, attribute: c_uint) -> c_int {
        let mut value = 0;
        // SAFETY: the output is a live integer.
        if unsafe { (self.cuDeviceGetAttribute)(&mut value, attribute, device) } == 0 { value } else { 0 }
    }
}

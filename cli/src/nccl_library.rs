//! NCCL itself, found and opened at run time.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use libloading::Library;
use nccl_sys::Status;
use putlane_platform::cuda::driver::sys::CUstream;

const SONAME: &str = "libnccl.so.2";
/// Asks for the package's folder without importing PyTorch, which takes seconds.
const FIND_PACKAGE: &str =
    "import importlib.util as u; print(*u.find_spec('nvidia.nccl').submodule_search_locations, sep='\\n')";

pub const UINT32: c_int = 3;
pub const FLOAT32: c_int = 7;
pub const SUM: c_int = 0;

pub type Communicator = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        pub struct Nccl {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Nccl {
            pub fn open(path: &Path) -> Result<Self> {
                // SAFETY: the library is NCCL, each type is its symbol's prototype, and it is never unloaded.
                unsafe {
                    let library = Box::leak(Box::new(Library::new(path)?));
                    Ok(Self { $($name: *library.get(stringify!($name))?,)* })
                }
            }
        }
    };
}

functions! {
    ncclGetVersion(*mut c_int) -> Status;
    ncclGetErrorString(Status) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> Status;
    ncclCommInitRank(*mut Communicator, c_int, UniqueId, c_int) -> Status;
    ncclCommGetAsyncError(Communicator, *mut Status) -> Status;
    ncclCommDestroy(Communicator) -> Status;
    ncclGroupStart() -> Status;
    ncclGroupEnd() -> Status;
    ncclAllReduce(*const u8, *mut u8, usize, c_int, c_int, Communicator, CUstream) -> Status;
    ncclReduceScatter(*const u8, *mut u8, usize, c_int, c_int, Communicator, CUstream) -> Status;
    ncclAllGather(*const u8, *mut u8, usize, c_int, Communicator, CUstream) -> Status;
    ncclBroadcast(*const u8, *mut u8, usize, c_int, c_int, Communicator, CUstream) -> Status;
    ncclSend(*const u8, usize, c_int, c_int, Communicator, CUstream) -> Status;
    ncclRecv(*mut u8, usize, c_int, c_int, Communicator, CUstream) -> Status;
}

impl Nccl {
    pub fn check(&self, status: Status) -> Result<()> {
        // SAFETY: NCCL returns a static string for any status.
        let reason = || unsafe { CStr::from_ptr((self.ncclGetErrorString)(status)) }.to_string_lossy();
        ensure!(status == nccl_sys::SUCCESS, "NCCL: {}", reason());
        Ok(())
    }

    pub fn version(&self) -> String {
        let mut code = 0;
        // SAFETY: the output is a live local.
        unsafe { (self.ncclGetVersion)(&mut code) };
        format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100)
    }
}

pub fn of_pytorch() -> Option<PathBuf> {
    let output = Command::new("python3").args(["-c", FIND_PACKAGE]).output().ok()?;
    let folders = String::from_utf8_lossy(&output.stdout);
    folders.lines().map(|folder| Path::new(folder).join("lib").join(SONAME)).find(|path| path.exists())
}

/// The library that the user named, else the system's, else PyTorch's.
pub fn find(named: Option<&Path>) -> Result<PathBuf> {
    if let Some(path) = named {
        return Nccl::open(path).map(|_| path.into()).with_context(|| format!("opening {}", path.display()));
    }
    Nccl::open(Path::new(SONAME)).ok().map(|_| SONAME.into()).or_else(of_pytorch).context(
        "there is no libnccl.so.2 on the library path or in python3's packages; name it with --nccl-library",
    )
}

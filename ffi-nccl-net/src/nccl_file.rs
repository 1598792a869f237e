//! The loaded file that holds the NCCL which calls us.
//!
//! A process may hold several copies of NCCL, so each is known by the logger that it passes.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use libloading::os::unix::Library;
use nccl_sys::{Logger, SUCCESS, Status};

/// The start of the loader's `struct link_map`.
#[repr(C)]
struct LinkMap {
    bias: usize,
    name: *const c_char,
}

/// A shared library, or the program itself where NCCL is linked statically.
#[derive(PartialEq)]
pub struct NcclFile {
    /// `None` for the program.
    library: Option<PathBuf>,
    /// What the loader has added to the addresses in the file.
    pub bias: usize,
}

impl NcclFile {
    pub fn of(logger: Logger) -> Option<Self> {
        Self::around(logger? as *const c_void)
    }

    /// The file whose segments hold this address.
    pub fn around(address: *const c_void) -> Option<Self> {
        const RTLD_DL_LINKMAP: c_int = 2;
        let (mut symbol, mut map) = (MaybeUninit::uninit(), std::ptr::null_mut());
        // SAFETY: the outputs are live locals. On success `map` is the loader's entry for a file that is loaded, and its
        // name is a C string.
        let (bias, name) = unsafe {
            if libc::dladdr1(address, symbol.as_mut_ptr(), &mut map, RTLD_DL_LINKMAP) == 0 {
                return None;
            }
            let map = map.cast::<LinkMap>().as_ref()?;
            (map.bias, OsStr::from_bytes(CStr::from_ptr(map.name).to_bytes()))
        };
        Some(Self { library: (!name.is_empty()).then(|| name.into()), bias })
    }

    pub fn path(&self) -> PathBuf {
        self.library.clone().unwrap_or_else(|| "/proc/self/exe".into())
    }

    /// Its release, as `ncclGetVersion` gives it. A file that links NCCL statically hides that function.
    pub fn release(&self) -> Option<u32> {
        let mut code = 0;
        // SAFETY: the file is already loaded, and the type is the prototype in nccl.h.
        let status = unsafe {
            let nccl =
                Library::open(Some(self.library.as_ref()?), libc::RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
            nccl.get::<unsafe extern "C" fn(*mut c_int) -> Status>("ncclGetVersion").ok()?(&mut code)
        };
        u32::try_from(code).ok().filter(|_| status == SUCCESS)
    }
}

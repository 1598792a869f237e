//! libucc's own entry points. Many call back into ours, so no lock may be held across one unless it is known not to.

use std::ffi::{CStr, c_uint, c_void};

use putlane_platform::loaded::Loaded;
use putlane_platform::{Error, ErrorKind, Result, log, settings};

use crate::abi::{
    Address, CollectiveArgs, EngineParams, Event, ExecutorParams, MapParams, Status, TeamAttributes,
    TeamParams,
};

macro_rules! functions {
    ($(#[$doc:meta] $table:ident { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* })*) => {$(
        #[$doc]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            fn resolve(library: *mut c_void) -> Option<Self> {
                Some(Self { $($name: {
                    let name = CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()).ok()?;
                    type Function = unsafe extern "C" fn($($argument),*) $(-> $result)?;
                    // SAFETY: the type is the symbol's C prototype, and NULL becomes `None`.
                    unsafe { std::mem::transmute::<*mut c_void, Option<Function>>(libc::dlsym(library, name.as_ptr())) }?
                },)* })
            }
        }
    )*};
}

functions! {
    /// What every release has.
    Calls {
        ucc_get_version(*mut c_uint, *mut c_uint, *mut c_uint);
        ucc_context_progress(Address) -> Status;
        ucc_context_destroy(Address) -> Status;
        ucc_team_create_post(*const Address, u32, *const TeamParams, *mut Address) -> Status;
        ucc_team_get_attr(Address, *mut TeamAttributes) -> Status;
        ucc_team_destroy(Address) -> Status;
        ucc_collective_init(*mut CollectiveArgs, *mut Address, Address) -> Status;
        ucc_collective_post(Address) -> Status;
        ucc_collective_triggered_post(Address, *mut Event) -> Status;
        ucc_collective_finalize(Address) -> Status;
    }
    /// What UCC 1.5 added.
    MapCalls {
        ucc_mem_map(Address, c_uint, *const MapParams, *mut usize, *mut Address) -> Status;
        ucc_mem_unmap(*mut Address) -> Status;
    }
    /// What a triggered post needs. Only the first three are in UCC's header.
    EngineCalls {
        ucc_ee_create(Address, *const EngineParams, *mut Address) -> Status;
        ucc_ee_destroy(Address) -> Status;
        ucc_ee_ack_event(Address, Address) -> Status;
        ucc_ee_get_event_internal(Address, *mut Address, Address) -> Status;
        ucc_ee_set_event_internal(Address, *mut Event, Address) -> Status;
        ucc_ee_executor_init(*const ExecutorParams, *mut Address) -> Status;
        ucc_ee_executor_start(Address, Address) -> Status;
        ucc_ee_executor_status(Address) -> Status;
        ucc_ee_executor_stop(Address) -> Status;
        ucc_ee_executor_finalize(Address) -> Status;
    }
}

/// The libucc of this process.
pub struct Ucc {
    pub calls: Calls,
    /// `None` before UCC 1.5, where we only forward.
    pub maps: Option<MapCalls>,
    pub engines: Option<EngineCalls>,
    /// Whether `PUTLANE_DISABLE` leaves every call to libucc.
    pub takes_all: bool,
    /// Whether unmap frees a handle's block and writes NULL, as it does from UCC 1.6 on.
    pub unmap_frees: bool,
}

/// libucc, found at the first call.
pub fn ucc() -> Result<&'static Ucc> {
    static UCC: Loaded<Ucc> = Loaded::new("libucc");
    let missing = || Error::new(ErrorKind::System, "libucc.so.1 is neither loaded nor on the library path");
    UCC.get(|| find().ok_or_else(missing))
}

fn find() -> Option<Ucc> {
    // A libucc that a module brought in with RTLD_LOCAL is not behind us in the search order.
    let (library, calls) =
        Calls::resolve(libc::RTLD_NEXT).map(|calls| (libc::RTLD_NEXT, calls)).or_else(|| {
            // SAFETY: the name ends in NUL, and the library stays open for good.
            let library = unsafe { libc::dlopen(c"libucc.so.1".as_ptr(), libc::RTLD_LAZY) };
            (!library.is_null()).then(|| Some((library, Calls::resolve(library)?))).flatten()
        })?;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the outputs are live locals.
    unsafe { (calls.ucc_get_version)(&mut major, &mut minor, &mut 0) };
    let maps = MapCalls::resolve(library).filter(|_| (major, minor) >= (1, 5));
    let takes_all = settings::is_disabled();
    if maps.is_none() && !takes_all {
        log::warn(format_args!(
            "this is UCC {major}.{minor}, and putlane needs 1.5 or later: all goes to libucc"
        ));
    }
    let engines = EngineCalls::resolve(library);
    Some(Ucc { calls, maps, engines, takes_all, unmap_frees: (major, minor) >= (1, 6) })
}

impl Ucc {
    /// Unmaps and frees one of libucc's own handles, if it is not NULL.
    ///
    /// # Safety
    /// The handle must be mapped in a context that lives, and must not be used again.
    pub unsafe fn release(&self, mut handle: Address) -> Status {
        let Some(maps) = self.maps.as_ref().filter(|_| handle != 0) else { return crate::abi::OK };
        // SAFETY: the caller's promise; the block is from `malloc`.
        unsafe {
            let status = (maps.ucc_mem_unmap)(&mut handle);
            if !self.unmap_frees {
                libc::free(handle as *mut c_void);
            }
            status
        }
    }
}

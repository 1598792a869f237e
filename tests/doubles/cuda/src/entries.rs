//! What the C part of the fake driver calls. driver.h declares both directions.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use putlane_kernels::collective::Exchange;
use putlane_kernels::polled::ServeCopies;
use putlane_kernels::strided::CopyRuns;
use putlane_kernels::window::{PutSignal, WaitSignal};
use putlane_kernels::{Grid, Kernel};

use crate::launch::{Launch, Progress};
use crate::memory::{AddressSpace, Area};

const NOT_READY: c_int = 600;
const FAULT: c_int = 700;

unsafe extern "C" {
    fn area_for_kernel(function: *const c_void, address: u64, area: *mut Area) -> bool;
    fn land(to: *mut u8, from: *const u8, len: usize, unit: usize);
}

/// The memory that a function of a loaded module can reach.
struct Reachable(*const c_void);

impl AddressSpace for Reachable {
    fn area(&self, address: u64) -> Option<Area> {
        let mut area = MaybeUninit::uninit();
        // SAFETY: the driver never frees a function, and fills in the area whenever it answers true.
        unsafe { area_for_kernel(self.0, address, area.as_mut_ptr()).then(|| area.assume_init()) }
    }

    unsafe fn land(&self, to: *mut u8, bytes: &[u8], unit: usize) {
        // SAFETY: the caller has promised that the destination lies in an allocation.
        unsafe { land(to, bytes.as_ptr(), bytes.len(), unit) }
    }
}

/// NULL if no kernel has this name, or its arguments need another grid.
///
/// # Safety
/// The name must be a C string, and `arguments` must point to that kernel's.
#[unsafe(no_mangle)]
unsafe extern "C" fn begin_launch(
    function: *const c_void,
    name: *const c_char,
    blocks: u32,
    threads: u32,
    arguments: *const c_void,
) -> Option<Box<Launch>> {
    static LAUNCHES: AtomicU64 = AtomicU64::new(1);
    macro_rules! one_of {
        ($($kernel:ty),*) => {$(
            // SAFETY: the caller has promised that the name is a C string.
            if unsafe { CStr::from_ptr(name) } == <$kernel>::NAME {
                // SAFETY: the caller has promised that the arguments are this kernel's.
                let kernel = unsafe { arguments.cast::<$kernel>().read_unaligned() };
                let launch = Launch::new(kernel, Box::new(Reachable(function)), LAUNCHES.fetch_add(1, Relaxed));
                return (kernel.grid() == Grid { blocks, threads }).then(|| Box::new(launch));
            }
        )*};
    }
    one_of!(ServeCopies, CopyRuns, PutSignal, WaitSignal, Exchange<1>, Exchange<3>, Exchange<7>);
    None
}

/// Returns a `CUresult`. Unless that is `NOT_READY`, the launch is freed.
#[unsafe(no_mangle)]
extern "C" fn run_launch(mut launch: Box<Launch>) -> c_int {
    match launch.run() {
        Progress::Running => {
            Box::leak(launch);
            NOT_READY
        }
        Progress::Ended => 0,
        Progress::Faulted(reason) => {
            eprintln!("a kernel faulted on the fake GPU: {reason}");
            FAULT
        }
    }
}

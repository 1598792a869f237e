//! libputlane-nccl.so in front of a double of NCCL, on the fake driver. `make gpu-test` has it in front of the real one.

mod loading;
mod taking;

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use libloading::Library;
use putlane_platform::cuda::{Context, GpuBuffer, OwnStream};
use putlane_tests::paths::built;
use putlane_tests::process::{Setup, Side};

type Comm = *mut c_void;
const UINT8: c_int = 1;

/// Calls a function of a library that returns an `int`.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr),*)) => {{
        let function = $library.get::<unsafe extern "C" fn($(call!(@type $argument)),*) -> std::ffi::c_int>(stringify!($name));
        function.unwrap()($($argument),*)
    }};
    (@type $argument:expr) => { _ };
}
use call;

/// Two containers under MPS with our plugin, in which the shim is preloaded.
fn preloaded() -> Setup {
    let setup = Setup::default().fake_gpu().set("FAKE_CUDA_MPS", "1").set("NCCL_NET", "putlane");
    setup
        .set("NCCL_P2P_DISABLE", "1")
        .set("NCCL_SHM_DISABLE", "1")
        .set("LD_PRELOAD", built("tree/lib/libputlane-nccl.so"))
}

fn open(file: &str) -> Library {
    // SAFETY: our libraries and doubles do nothing when they are loaded.
    unsafe { Library::new(built(file)) }.unwrap()
}

/// One rank of a program that opens NCCL by its path.
struct Rank {
    nccl: Library,
    comm: Comm,
    number: c_int,
    stream: OwnStream,
    buffer: GpuBuffer,
}

impl Rank {
    fn join(side: &Side) -> Self {
        let (rank, status) = Self::begin(side, open("doubles/nccl/libnccl.so.2"), true);
        assert_eq!(status, 0);
        rank
    }

    fn begin(side: &Side, nccl: Library, is_blocking: bool) -> (Self, c_int) {
        #[repr(C)]
        struct UniqueId([u8; 128]);
        let (context, number, mut comm) =
            (Context::primary(0).unwrap(), c_int::from(!side.sends), null_mut::<c_void>());
        let config = [24, 0, 0xcafe_beef, 22809, u32::from(is_blocking), 0];
        // SAFETY: the arguments are those of the prototype.
        let status = unsafe {
            call!(nccl, ncclCommInitRankConfig(&raw mut comm, 2, UniqueId([7; 128]), number, config.as_ptr()))
        };
        let (stream, buffer) =
            (OwnStream::new(&context).unwrap(), GpuBuffer::legacy(&context, 2 << 20).unwrap());
        buffer.write(0, &[1 + number as u8; 1000]).unwrap();
        (Self { nccl, comm, number, stream, buffer }, status)
    }

    fn all_reduce(&self, count: usize, operation: c_int) -> c_int {
        let (buffer, stream) = (self.buffer.address(), self.stream.raw());
        // SAFETY: the arguments are those of the prototype, and the buffer outlives the call.
        unsafe { call!(self.nccl, ncclAllReduce(buffer, buffer, count, UINT8, operation, self.comm, stream)) }
    }

    fn state(&self) -> c_int {
        let mut state = -1;
        // SAFETY: the arguments are those of the prototype.
        assert_eq!(unsafe { call!(self.nccl, ncclCommGetAsyncError(self.comm, &raw mut state)) }, 0);
        state
    }

    /// The buffer's first byte, once the stream is idle.
    fn result(&self) -> u8 {
        let mut byte = [0];
        self.buffer.read_by(Some(&self.stream), 0, &mut byte).unwrap();
        byte[0]
    }
}

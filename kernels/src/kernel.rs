//! What a kernel is, and what it may ask of the hardware.

use core::ffi::CStr;

/// A kernel's arguments, which the driver passes as one value. The type must be `repr(C)`.
pub trait Kernel: Copy + 'static {
    /// The name of its entry in the PTX.
    const NAME: &CStr;

    /// The threads that a launch with these arguments needs.
    fn grid(&self) -> Grid;

    /// What each of those threads does.
    fn run(self, thread: impl Thread) -> impl Future<Output = ()>;
}

/// Awaits a future. On the GPU, where none is ever pending, it leaves no point of suspension behind. The compiler keeps
/// locals that live across such a point in memory, once a kernel is as large as the collectives'.
macro_rules! wait {
    ($future:expr) => {{
        #[cfg(target_arch = "nvptx64")]
        let output = $crate::kernel::run_at_once($future);
        #[cfg(not(target_arch = "nvptx64"))]
        let output = $future.await;
        output
    }};
}
pub(crate) use wait;

/// Nothing that a thread of the GPU awaits is ever pending, so one poll runs a whole future.
#[cfg(target_arch = "nvptx64")]
pub fn run_at_once<T>(future: impl Future<Output = T>) -> T {
    use core::task::{Context, Poll, Waker};
    match core::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => unreachable!(),
    }
}

/// The size of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Grid {
    /// The number of blocks.
    pub blocks: u32,
    /// The threads in each block, at most 1024.
    pub threads: u32,
}

/// Who must see a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The CPU, or another GPU.
    System = 0,
    /// Only the kernel's own GPU, whose fence takes a microsecond less.
    OwnGpu = 1,
}

/// The bytes of one access, whose address must be a multiple of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// A byte.
    One = 1,
    /// Half a word.
    Four = 4,
    /// A word.
    Eight = 8,
    /// Two words, which need not be read or written together.
    Sixteen = 16,
}

/// The bytes of an access of any [`Width`], from the lowest on.
pub type Bits = [u64; 2];

/// One thread of a launch. Whoever launches a kernel vouches for the addresses that it will use.
pub trait Thread: Copy {
    /// The index of this thread in its block.
    fn index(self) -> u32;
    /// The index of its block in the launch.
    fn block(self) -> u32;
    /// The GPU's clock, in nanoseconds. It may be set back.
    fn now(self) -> u64;

    /// Reads memory that does not change during the launch.
    fn load(self, address: u64, width: Width) -> Bits;
    /// Reads memory past any copy that the block has cached.
    fn load_fresh(self, address: u64, width: Width) -> Bits;
    /// Writes memory. Others are sure to see that only after a [`Self::fence`], or the end of the launch.
    fn store(self, address: u64, width: Width, bits: Bits);

    /// Loads 16 bytes, if that is wanted. Behind branches, each of several loads would wait for the one before.
    fn load_if(self, is_wanted: bool, address: u64, bits: &mut Bits);
    /// The same, past any copy that the block has cached.
    fn load_fresh_if(self, is_wanted: bool, address: u64, bits: &mut Bits);
    /// Writes 16 bytes, if that is wanted, for others to see during the launch. Each word lands whole.
    fn write_words_if(self, is_wanted: bool, address: u64, bits: Bits);

    /// Reads a word that others write during the launch.
    fn read_word(self, address: u64) -> u64 {
        self.load_fresh(address, Width::Eight)[0]
    }
    /// Writes a word whole, for others to see during the launch.
    fn write_word(self, address: u64, value: u64);
    /// Adds to a word atomically.
    fn add_to_word(self, address: u64, value: u64, scope: Scope);
    /// Atomically raises a word on the kernel's own GPU to at least `value`.
    fn raise_word(self, address: u64, value: u64);
    /// Puts this thread's stores before its later writes, and with them those that its block made before a barrier.
    fn fence(self, scope: Scope);

    /// Writes the two words of the block's shared memory.
    fn set_shared(self, bits: Bits);
    /// Reads the two words of the block's shared memory.
    fn shared(self) -> Bits;

    /// The value of a 16-bit float.
    fn widen_f16(self, bits: u16) -> f32;
    /// The nearest 16-bit float.
    fn round_to_f16(self, value: f32) -> u16;

    /// Waits for the 32 threads of the warp, and returns a bit for each that has said yes.
    fn ballot(self, yes: bool) -> impl Future<Output = u32>;
    /// Waits for the 32 threads of the warp. Each word of the result has the lowest bit of each thread's word there.
    fn lowest_bits<const N: usize>(self, values: [Bits; N]) -> impl Future<Output = [Bits; N]>;
    /// Waits for the 32 threads of the warp, and returns the lower half of each of the first one's words.
    fn of_first_lane<const N: usize>(self, values: [Bits; N]) -> impl Future<Output = [Bits; N]>;
    /// Waits for every thread of the block.
    fn barrier(self) -> impl Future<Output = ()>;
    /// Lets other threads run. Every loop that waits for a word needs one.
    fn pause(self) -> impl Future<Output = ()>;
}

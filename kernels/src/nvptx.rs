//! The GPU's [`Thread`], and the kernels' entries. `--cfg module="NAME"` chooses those of one module.

use core::arch::{asm, global_asm, nvptx};

use crate::kernel::run_at_once;
use crate::{Bits, Kernel, Scope, Thread, Width};

/// Only an entry makes one.
#[derive(Clone, Copy)]
struct GpuThread;

global_asm!(".shared .align 16 .b8 block_words[16];");

// Unrolled, the loops for odd addresses would be most of the code, and of the time that the driver takes to compile it.
#[cfg(any(module = "collective2", module = "collective4", module = "collective8"))]
global_asm!(r#".pragma "nounroll";"#);

/// One instruction that may touch memory.
macro_rules! ptx {
    ($($instruction:tt)*) => {
        // SAFETY: whoever launched the kernel has promised that its arguments lead only to memory that it may use.
        // No Rust reference points into that memory.
        unsafe { asm!($($instruction)*, options(nostack)) }
    };
}

/// One instruction under a predicate.
macro_rules! ptx_if {
    ($condition:expr, $instruction:literal, $($operands:tt)*) => {
        ptx!(
            concat!("{{ .reg .pred wanted; setp.ne.u32 wanted, {condition}, 0; @wanted ", $instruction, " }}"),
            $($operands)*,
            condition = in(reg32) u32::from($condition)
        )
    };
}

macro_rules! load {
    ($load:literal, $address:expr, $width:expr) => {{
        let mut bits = Bits::default();
        match $width {
            Width::One => ptx!(concat!($load, ".u8 {}, [{}];"), out(reg64) bits[0], in(reg64) $address),
            Width::Four => ptx!(concat!($load, ".u32 {}, [{}];"), out(reg64) bits[0], in(reg64) $address),
            Width::Eight => ptx!(concat!($load, ".u64 {}, [{}];"), out(reg64) bits[0], in(reg64) $address),
            Width::Sixteen => ptx!(
                concat!($load, ".v2.u64 {{{}, {}}}, [{}];"), out(reg64) bits[0], out(reg64) bits[1], in(reg64) $address
            ),
        }
        bits
    }};
}

impl Thread for GpuThread {
    fn index(self) -> u32 {
        // SAFETY: it only reads a special register.
        unsafe { nvptx::_thread_idx_x() as u32 }
    }

    fn block(self) -> u32 {
        // SAFETY: it only reads a special register.
        unsafe { nvptx::_block_idx_x() as u32 }
    }

    fn now(self) -> u64 {
        let now;
        ptx!("mov.u64 {}, %globaltimer;", out(reg64) now);
        now
    }

    fn load(self, address: u64, width: Width) -> Bits {
        load!("ld.global", address, width)
    }

    fn load_fresh(self, address: u64, width: Width) -> Bits {
        load!("ld.volatile.global", address, width)
    }

    fn store(self, address: u64, width: Width, [low, high]: Bits) {
        match width {
            Width::One => ptx!("st.global.u8 [{}], {};", in(reg64) address, in(reg64) low),
            Width::Four => ptx!("st.global.u32 [{}], {};", in(reg64) address, in(reg64) low),
            Width::Eight => ptx!("st.global.u64 [{}], {};", in(reg64) address, in(reg64) low),
            Width::Sixteen => {
                ptx!("st.global.v2.u64 [{}], {{{}, {}}};", in(reg64) address, in(reg64) low, in(reg64) high)
            }
        }
    }

    fn write_word(self, address: u64, value: u64) {
        ptx!("st.volatile.global.u64 [{}], {};", in(reg64) address, in(reg64) value);
    }

    fn load_if(self, is_wanted: bool, address: u64, [low, high]: &mut Bits) {
        ptx_if!(is_wanted, "ld.global.v2.u64 {{{}, {}}}, [{}];", inout(reg64) *low, inout(reg64) *high, in(reg64) address);
    }

    fn load_fresh_if(self, is_wanted: bool, address: u64, [low, high]: &mut Bits) {
        ptx_if!(
            is_wanted, "ld.volatile.global.v2.u64 {{{}, {}}}, [{}];",
            inout(reg64) *low, inout(reg64) *high, in(reg64) address
        );
    }

    fn write_words_if(self, is_wanted: bool, address: u64, [low, high]: Bits) {
        ptx_if!(is_wanted, "st.volatile.global.v2.u64 [{}], {{{}, {}}};", in(reg64) address, in(reg64) low, in(reg64) high);
    }

    fn add_to_word(self, address: u64, value: u64, scope: Scope) {
        match scope {
            Scope::System => ptx!("red.sys.global.add.u64 [{}], {};", in(reg64) address, in(reg64) value),
            Scope::OwnGpu => ptx!("red.global.add.u64 [{}], {};", in(reg64) address, in(reg64) value),
        }
    }

    fn raise_word(self, address: u64, value: u64) {
        ptx!("red.global.max.u64 [{}], {};", in(reg64) address, in(reg64) value);
    }

    fn fence(self, scope: Scope) {
        match scope {
            Scope::System => ptx!("membar.sys;"),
            Scope::OwnGpu => ptx!("membar.gl;"),
        }
    }

    fn set_shared(self, [low, high]: Bits) {
        ptx!("st.shared.v2.u64 [block_words], {{{}, {}}};", in(reg64) low, in(reg64) high);
    }

    fn shared(self) -> Bits {
        let (low, high);
        ptx!("ld.shared.v2.u64 {{{}, {}}}, [block_words];", out(reg64) low, out(reg64) high);
        [low, high]
    }

    fn widen_f16(self, bits: u16) -> f32 {
        let value;
        ptx!("cvt.f32.f16 {}, {};", out(reg32) value, in(reg16) bits);
        value
    }

    fn round_to_f16(self, value: f32) -> u16 {
        let bits;
        ptx!("cvt.rn.f16.f32 {}, {};", out(reg16) bits, in(reg32) value);
        bits
    }

    async fn ballot(self, yes: bool) -> u32 {
        ballot(yes)
    }

    async fn lowest_bits<const N: usize>(self, values: [Bits; N]) -> [Bits; N] {
        each_word(values, |word| ballot(word & 1 == 1))
    }

    async fn of_first_lane<const N: usize>(self, values: [Bits; N]) -> [Bits; N] {
        each_word(values, |mut word| {
            ptx!("shfl.sync.idx.b32 {0}, {0}, 0, 31, -1;", inout(reg32) word);
            word
        })
    }

    async fn barrier(self) {
        // SAFETY: every thread of a block comes to the same barrier, or else the fake driver fails the kernel.
        unsafe { nvptx::_syncthreads() }
    }

    async fn pause(self) {}
}

fn ballot(yes: bool) -> u32 {
    let mut word = u32::from(yes);
    ptx!("{{ .reg .pred yes; setp.ne.u32 yes, {0}, 0; vote.sync.ballot.b32 {0}, yes, -1; }}", inout(reg32) word);
    word
}

/// Changes the lower half of each word, and clears the upper.
fn each_word<const N: usize>(values: [Bits; N], change: impl Fn(u32) -> u32) -> [Bits; N] {
    values.map(|bits| bits.map(|word| change(word as u32).into()))
}

macro_rules! entry {
    ($module:literal, $name:ident, $kernel:ty) => {
        #[cfg(module = $module)]
        #[unsafe(no_mangle)]
        extern "ptx-kernel" fn $name(kernel: $kernel) {
            run_at_once(kernel.run(GpuThread));
        }
    };
}

macro_rules! state {
    ($module:literal, $layout:ty) => {
        #[cfg(module = $module)]
        global_asm!(".visible .global .align 128 .b8 putlane_state[{}];", const size_of::<$layout>());
    };
}

entry!("collective2", putlane_exchange_2, crate::collective::Exchange<1>);
entry!("collective4", putlane_exchange_4, crate::collective::Exchange<3>);
entry!("collective8", putlane_exchange_8, crate::collective::Exchange<7>);
entry!("polled", putlane_serve_copies, crate::polled::ServeCopies);
state!("polled", crate::polled::WorkerState);
entry!("strided", putlane_copy_runs, crate::strided::CopyRuns);
state!("strided", u64);
entry!("window", putlane_put_signal, crate::window::PutSignal);
entry!("window", putlane_wait_signal, crate::window::WaitSignal);
state!("window", u64);

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: it fails the launch, which the host then hears of.
    unsafe { nvptx::trap() }
}

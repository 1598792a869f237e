//! The GPU's [`Thread`], and the kernels' entries. `--cfg module="NAME"` chooses those of one module.

use core::arch::{asm, global_asm, nvptx};
use core::pin::pin;
use core::task::{Context, Waker};

use crate::{Bits, Kernel, Scope, Thread, Width};

/// Only an entry makes one.
#[derive(Clone, Copy)]
struct GpuThread;

global_asm!(".shared .align 16 .b8 block_words[16];");

/// One instruction that may touch memory.
macro_rules! ptx {
    ($($instruction:tt)*) => {
        // SAFETY: whoever launched the kernel has promised that its arguments lead only to memory that it may use.
        // No Rust reference points into that memory.
        unsafe { asm!($($instruction)*, options(nostack)) }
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

    async fn barrier(self) {
        // SAFETY: every thread of a block comes to the same barrier, or else the fake driver fails the kernel.
        unsafe { nvptx::_syncthreads() }
    }

    async fn pause(self) {}
}

macro_rules! entry {
    ($module:literal, $name:ident, $kernel:ty) => {
        #[cfg(module = $module)]
        #[unsafe(no_mangle)]
        extern "ptx-kernel" fn $name(kernel: $kernel) {
            // Nothing that a `GpuThread` awaits is ever pending, so one poll runs the whole kernel.
            let _ = pin!(kernel.run(GpuThread)).poll(&mut Context::from_waker(Waker::noop()));
        }
    };
}

macro_rules! state {
    ($module:literal, $layout:ty) => {
        #[cfg(module = $module)]
        global_asm!(".visible .global .align 128 .b8 putlane_state[{}];", const size_of::<$layout>());
    };
}

entry!("polled", putlane_serve_copies, crate::polled::ServeCopies);
state!("polled", crate::polled::WorkerState);
entry!("strided", putlane_copy_runs, crate::strided::CopyRuns);
entry!("window", putlane_put_signal, crate::window::PutSignal);
entry!("window", putlane_wait_signal, crate::window::WaitSignal);
state!("window", u64);

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: it fails the launch, which the host then hears of.
    unsafe { nvptx::trap() }
}

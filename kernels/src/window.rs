//! The two kernels behind puts and waits on a CUDA stream.
//!
//! The module's [`STATE`](crate::STATE) is one word. A wait that is cut short sets it, so that no signal behind that
//! wait vouches for data that never came.

use core::ffi::CStr;

use crate::block_copy::copy_units;
use crate::{Grid, Kernel, Scope, Thread};

const PUT_THREADS: u32 = 1024;
/// The word that ends a wait lies across the bus, so it is read only once in this many polls.
const POLLS_PER_END_CHECK: u32 = 256;

/// One block copies, and then changes a signal.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct PutSignal {
    /// The destination, a multiple of 16.
    pub to: u64,
    /// The source, a multiple of 16.
    pub from: u64,
    /// The signal's address.
    pub signal: u64,
    /// What is stored in the signal, or added to it.
    pub value: u64,
    /// The address of the module's word, which is set once a wait has been cut short.
    pub spoiled: u64,
    /// The bytes to copy, a multiple of 16 below 2 GiB.
    pub len: u32,
    /// Whether the value is added.
    pub adds: bool,
}

impl Kernel for PutSignal {
    const NAME: &CStr = c"putlane_put_signal";

    fn grid(&self) -> Grid {
        Grid { blocks: 1, threads: if self.len > 0 { PUT_THREADS } else { 1 } }
    }

    async fn run(self, thread: impl Thread) {
        copy_units(thread, PUT_THREADS, self.to, self.from, self.len);
        thread.barrier().await;
        if thread.index() != 0 {
            return;
        }
        // The stores that are still on their way hide the wait for this.
        let spoiled = thread.read_word(self.spoiled);
        thread.fence(Scope::System);
        match (spoiled, self.adds) {
            (0, true) => thread.add_to_word(self.signal, self.value, Scope::System),
            (0, false) => thread.write_word(self.signal, self.value),
            _ => {}
        }
    }
}

/// One thread holds its stream until a word has reached a value.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct WaitSignal {
    /// Where the value is stored before the wait, or 0.
    pub announce: u64,
    /// The word's address.
    pub word: u64,
    /// The least value that ends the wait.
    pub value: u64,
    /// The address of a word in host memory that cuts the wait short once it is set.
    pub has_ended: u64,
    /// The address of the module's word, which is set once a wait has been cut short.
    pub spoiled: u64,
}

impl Kernel for WaitSignal {
    const NAME: &CStr = c"putlane_wait_signal";

    fn grid(&self) -> Grid {
        Grid { blocks: 1, threads: 1 }
    }

    async fn run(self, thread: impl Thread) {
        if self.announce != 0 {
            thread.fence(Scope::System);
            thread.write_word(self.announce, self.value);
        }
        let (mut polls, mut has_ended) = (0u32, false);
        // The word gets one more look after the end, since it may have been written just before that.
        while thread.read_word(self.word) < self.value {
            if has_ended {
                return thread.write_word(self.spoiled, 1);
            }
            polls = polls.wrapping_add(1);
            has_ended = polls.is_multiple_of(POLLS_PER_END_CHECK) && thread.read_word(self.has_ended) != 0;
            thread.pause().await;
        }
    }
}

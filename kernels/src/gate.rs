//! Holds a kernel's blocks until the CPU admits them, or turns them back.
//!
//! A launch cannot be cancelled, and finds no room while the application's kernels fill the GPU. So each block says that it
//! has begun, and touches nothing else until it has the CPU's verdict. The CPU admits only a launch that it has seen
//! running. One that it has turned back ends at once, however late it begins.

use core::mem::offset_of;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Release};

use crate::Thread;
use crate::kernel::wait;

/// The first so many blocks of a launch say that they have begun.
pub const REPORTING_BLOCKS: u32 = 16;
/// Reads of one word across the bus take turns, of 2 µs each. So only the first block makes one in every poll, and the others
/// one in so many.
const POLLS_PER_CHECK: u32 = 4096;

/// The host memory that the CPU and the launches of one stream share. It starts as zeroes.
#[repr(C)]
pub struct GateWords {
    /// By block: the latest launch that has begun.
    arrivals: [AtomicU64; REPORTING_BLOCKS as usize],
    /// Twice the latest launch that has been decided, and one more if that was admitted.
    verdict: AtomicU64,
}

impl GateWords {
    /// Whether so many blocks of a launch are running.
    pub fn have_arrived(&self, launch: u64, blocks: u32) -> bool {
        self.arrivals.iter().take(blocks as usize).all(|latest| latest.load(Acquire) == launch)
    }

    /// A launch that is admitted must end before the next is decided.
    pub fn decide(&self, launch: u64, admits: bool) {
        self.verdict.store(2 * launch + u64::from(admits), Release);
    }
}

/// A kernel's argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Gate {
    /// The address of the [`GateWords`].
    pub words: u64,
    /// The address of a word in GPU memory, which starts as zero. It passes the verdict on to the other blocks.
    pub relay: u64,
    /// The number of this launch, from 1 on.
    pub launch: u64,
}

impl Gate {
    /// It admits at once.
    pub const OPEN: Self = Self { words: 0, relay: 0, launch: 0 };

    /// Waits for the verdict. The whole block must call it.
    pub(crate) async fn admits(self, thread: impl Thread) -> bool {
        if self.words == 0 {
            return true;
        }
        if thread.index() == 0 {
            if thread.block() < REPORTING_BLOCKS {
                let arrival = offset_of!(GateWords, arrivals) + thread.block() as usize * size_of::<u64>();
                thread.write_word(self.words + arrival as u64, self.launch);
            }
            let (mut verdict, mut polls) = (0, 0u32);
            while verdict < 2 * self.launch {
                polls = polls.wrapping_add(1);
                if thread.block() == 0 || polls.is_multiple_of(POLLS_PER_CHECK) {
                    verdict = thread.read_word(self.words + offset_of!(GateWords, verdict) as u64);
                    if verdict >= 2 * self.launch {
                        thread.raise_word(self.relay, verdict);
                    }
                } else {
                    verdict = thread.read_word(self.relay);
                }
                wait!(thread.pause());
            }
            thread.set_shared([verdict, 0]);
        }
        wait!(thread.barrier());
        thread.shared()[0] == 2 * self.launch + 1
    }
}

//! The copy kernel, which stays on the GPU while copies keep coming.
//!
//! Starting a GPU copy costs more than a short copy takes. So the kernel's blocks, its workers, poll a ring of orders
//! in pinned memory, and report there too. Worker `w` serves the orders whose number is `w` modulo [`WORKERS`]. The
//! kernel leaves once it has been idle for a moment, and says so. Whoever then waits for an order launches it again.
//!
//! An order may also update a word, by an addition or a store, or name a run of such updates in a table. Its worker
//! takes it only once every order before it has been served.

use core::ffi::CStr;
use core::mem::offset_of;
use core::sync::atomic::AtomicU64;

use crate::block_copy::copy_units;
use crate::kernel::wait;
use crate::{Bits, Grid, Kernel, Scope, Thread, Width};

/// The kernel's blocks.
pub const WORKERS: u64 = 16;
/// The orders in the ring.
pub const RING: u64 = 256;
/// The updates in the table.
pub const UPDATES: u64 = 512;
/// The most updates of one order.
pub const MOST_UPDATES: u32 = 64;
/// Only the workers of the next so many orders poll the ring, since each read over PCIe slows the application's fences.
pub const POLLERS: u64 = 4;
/// What the addresses of a copy are multiples of.
pub const ALIGNMENT: u64 = Width::Sixteen as u64;
/// The width of an address in an order.
pub const ADDRESS_BITS: u32 = 48;
const THREADS: u32 = 512;

const LENGTH_BITS: u32 = 12;
const LAP_SHIFT: u32 = ADDRESS_BITS + LENGTH_BITS;
// The lowest bits of an order's first word.
const IS_FOR_OWN_GPU: u64 = 1;
const IS_UPDATE: u64 = 2;
const IS_STORE: u64 = 4;
/// A run has both of the first two, which no other order has.
const IS_RUN: u64 = IS_FOR_OWN_GPU | IS_UPDATE;
/// No order begins with the word 0.
const NO_ORDER: Bits = [0; 2];

/// The memory that the CPU and the kernel share. It starts as zeroes.
#[repr(C, align(16))]
pub struct Board {
    /// Each is the result of [`CopyOrder::encode`], at its number modulo [`RING`].
    pub orders: [[AtomicU64; 2]; RING as usize],
    /// The table of the runs. Each is an encoded [`CopyOrder::Update`], whose lap means nothing.
    pub updates: [[AtomicU64; 2]; UPDATES as usize],
    /// How many orders each worker has finished.
    pub served: [AtomicU64; WORKERS as usize],
    /// The latest launch that has begun to leave.
    pub ended_launch: AtomicU64,
}

/// The module's [`STATE`](crate::STATE): what the workers share, and what one launch leaves for the next.
#[repr(C)]
pub struct WorkerState {
    /// When an order was last finished.
    active_at: u64,
    /// The latest launch that has begun to leave.
    ended_launch: u64,
    /// The highest number of an order that has been found in the ring.
    found: u64,
    /// How many orders each worker has finished.
    served: [u64; WORKERS as usize],
}

/// One worker's piece of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyOrder {
    /// A copy.
    Copy {
        /// The destination, a multiple of [`ALIGNMENT`].
        to: u64,
        /// The source, a multiple of [`ALIGNMENT`].
        from: u64,
        /// The length, below 16 MiB.
        len: u32,
        /// Who must see the bytes once the order is reported.
        scope: Scope,
    },
    /// An update of a word on the kernel's own GPU.
    Update {
        /// The word's address.
        word: u64,
        /// What is stored in the word, or added to it.
        value: u64,
        /// Whether the value is added.
        adds: bool,
    },
    /// Updates that lie in [`Board::updates`], to be made in order.
    Run {
        /// The index of the first. The others follow it round the table.
        first: u32,
        /// How many there are, up to [`MOST_UPDATES`].
        count: u32,
    },
}

const fn low_bits(word: u64, count: u32) -> u64 {
    word & ((1 << count) - 1)
}

/// What both words of the order with this number have in their highest bits.
const fn lap(number: u64) -> u64 {
    (number / RING + 1) << LAP_SHIFT
}

impl CopyOrder {
    /// The words of the order with this number.
    ///
    /// Above its address each word of a copy has half of the length. An update has the low 60 bits of its value in the
    /// second word, and the rest above its address. Both words end in the lap of the ring, so that the
    /// kernel can tell an order that is half written.
    #[inline]
    pub fn encode(self, number: u64) -> Bits {
        let words = match self {
            Self::Copy { to, from, len, scope } => {
                let kind = if scope == Scope::OwnGpu { IS_FOR_OWN_GPU } else { 0 };
                let (high, low) = (u64::from(len) >> LENGTH_BITS, low_bits(len.into(), LENGTH_BITS));
                [to | kind | high << ADDRESS_BITS, from | low << ADDRESS_BITS]
            }
            Self::Update { word, value, adds } => {
                let kind = if adds { IS_UPDATE } else { IS_UPDATE | IS_STORE };
                let above = (value >> LAP_SHIFT) << ADDRESS_BITS;
                [word | kind | above, low_bits(value, LAP_SHIFT)]
            }
            Self::Run { first, count } => [IS_RUN, u64::from(first) << u16::BITS | u64::from(count)],
        };
        words.map(|word| word | lap(number))
    }

    /// The order with this number, if these words are both its own.
    #[inline]
    pub fn decode(words: Bits, number: u64) -> Option<Self> {
        words.iter().all(|word| (word ^ lap(number)) >> LAP_SHIFT == 0).then(|| Self::unpack(words))
    }

    #[inline]
    fn unpack([first, second]: Bits) -> Self {
        let to = low_bits(first, ADDRESS_BITS) & !(IS_FOR_OWN_GPU | IS_UPDATE | IS_STORE);
        let [high, low] = [first, second].map(|word| low_bits(word >> ADDRESS_BITS, LENGTH_BITS));
        if first & IS_UPDATE == 0 {
            let scope = if first & IS_FOR_OWN_GPU == 0 { Scope::System } else { Scope::OwnGpu };
            let len = (high << LENGTH_BITS | low) as u32;
            return Self::Copy { to, from: low_bits(second, ADDRESS_BITS), len, scope };
        }
        if first & IS_RUN == IS_RUN {
            return Self::Run { first: second as u32 >> u16::BITS, count: (second as u16).into() };
        }
        let value = high << LAP_SHIFT | low_bits(second, LAP_SHIFT);
        Self::Update { word: to, value, adds: first & IS_STORE == 0 }
    }
}

/// Serves the orders on a [`Board`] until none has come for a while.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ServeCopies {
    /// The address of the [`Board`].
    pub board: u64,
    /// The address of the [`WorkerState`].
    pub state: u64,
    /// The number of this launch, from 1 on.
    pub launch: u64,
    /// How long it stays without an order.
    pub idle_nanoseconds: u64,
}

/// The address of a field, or of an entry in it, in a struct at the address `base`.
macro_rules! at {
    ($base:expr, $layout:ty, $field:ident $([$index:expr; $entry:ty])?) => {
        $base + offset_of!($layout, $field) as u64 $(+ $index * size_of::<$entry>() as u64)?
    };
}

impl Kernel for ServeCopies {
    const NAME: &CStr = c"putlane_serve_copies";

    fn grid(&self) -> Grid {
        Grid { blocks: WORKERS as u32, threads: THREADS }
    }

    async fn run(self, thread: impl Thread) {
        // The first thread of a block finds its orders and reports them. The others only copy.
        let (worker, is_first, began) = (u64::from(thread.block()), thread.index() == 0, thread.now());
        let own_count = at!(self.state, WorkerState, served[worker; u64]);
        let mut served = if is_first { thread.read_word(own_count) } else { 0 };
        loop {
            if is_first {
                let found = self.wait_for_order(thread, served * WORKERS + worker, began).await;
                thread.set_shared(found.unwrap_or(NO_ORDER));
            }
            thread.barrier().await;
            let words = thread.shared();
            if words == NO_ORDER {
                return;
            }
            let order = CopyOrder::unpack(words);
            match order {
                CopyOrder::Copy { to, from, len, .. } => copy(thread, to, from, len),
                CopyOrder::Update { .. } if is_first => update(thread, order),
                CopyOrder::Update { .. } => {}
                CopyOrder::Run { first, count } => {
                    // Each thread fetches one, so that all cross the bus together.
                    let mut own = NO_ORDER;
                    let index = u64::from(first + thread.index()) % UPDATES;
                    thread.load_fresh_if(
                        thread.index() < count,
                        at!(self.board, Board, updates[index; Bits]),
                        &mut own,
                    );
                    for next in 0..count {
                        if thread.index() == next {
                            update(thread, CopyOrder::unpack(own));
                        }
                        wait!(thread.barrier());
                    }
                }
            }
            thread.barrier().await;
            if is_first {
                if let CopyOrder::Copy { scope, .. } = order {
                    thread.fence(scope);
                }
                served += 1;
                thread.write_word(at!(self.board, Board, served[worker; u64]), served);
                thread.write_word(own_count, served);
                thread.write_word(at!(self.state, WorkerState, active_at), thread.now());
            }
        }
    }
}

impl ServeCopies {
    /// The words of the order with this number, once it may be served. `None` means that the launch ends.
    async fn wait_for_order(self, thread: impl Thread, number: u64, began: u64) -> Option<Bits> {
        let slot = at!(self.board, Board, orders[number % RING; Bits]);
        let (mut found, mut words) = (thread.read_word(at!(self.state, WorkerState, found)), NO_ORDER);
        let mut is_fetched = false;
        loop {
            // All loads are started before any is looked at.
            let looks = !is_fetched && number <= found + POLLERS;
            if looks {
                words = thread.load_fresh(slot, Width::Sixteen);
            }
            let active_at = thread.read_word(at!(self.state, WorkerState, active_at));
            let ended_launch = thread.read_word(at!(self.state, WorkerState, ended_launch));
            let is_next = self.is_next(thread, number);
            found = thread.read_word(at!(self.state, WorkerState, found));
            if looks && CopyOrder::decode(words, number).is_some() {
                is_fetched = true;
                thread.raise_word(at!(self.state, WorkerState, found), number);
            }
            if is_fetched && (words[0] & IS_UPDATE == 0 || is_next) {
                return Some(words);
            }
            // All workers leave once one has. A clock that is set back ends the wait too.
            let idle = thread.now().abs_diff(active_at.max(began));
            if idle >= self.idle_nanoseconds || ended_launch == self.launch {
                thread.write_word(at!(self.state, WorkerState, ended_launch), self.launch);
                thread.write_word(at!(self.board, Board, ended_launch), self.launch);
                return None;
            }
            thread.pause().await;
        }
    }

    /// Whether every order before this one has been served. Counts that are so close compare by their low halves.
    fn is_next(self, thread: impl Thread, number: u64) -> bool {
        let lead = |worker: u64| {
            let [served, _] =
                thread.load_fresh(at!(self.state, WorkerState, served[worker; u64]), Width::Four);
            (served as u32)
                .wrapping_mul(WORKERS as u32)
                .wrapping_add(worker as u32)
                .wrapping_sub(number as u32)
        };
        (0..WORKERS).map(lead).fold(0, |signs, lead| signs | lead) as i32 >= 0
    }
}

/// Makes an update, and puts it before whatever this thread writes next.
fn update(thread: impl Thread, order: CopyOrder) {
    let CopyOrder::Update { word, value, adds } = order else { return };
    if adds {
        thread.add_to_word(word, value, Scope::OwnGpu);
    } else {
        thread.write_word(word, value);
    }
    thread.fence(Scope::OwnGpu);
}

/// This thread's share of a copy of any length.
fn copy(thread: impl Thread, to: u64, from: u64, len: u32) {
    let whole = len - len % ALIGNMENT as u32;
    copy_units(thread, THREADS, to, from, whole);
    let byte = whole + thread.index();
    if byte < len {
        thread.store(to + u64::from(byte), Width::One, thread.load_fresh(from + u64::from(byte), Width::One));
    }
}

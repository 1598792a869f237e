//! A GPU's thread on the CPU, and what it shares with its block.

use std::cell::{Cell, RefCell};
use std::panic::Location;
use std::task::Poll;

use putlane_kernels::collective::WARP;
use putlane_kernels::{Bits, Scope, Thread, Width};

use crate::half;
use crate::memory::Bus;
use crate::warp::Warp;

/// A plain store lands this many bytes at a time.
const STORE_UNIT: usize = 4;

/// A plain store that has not landed.
struct Store {
    address: u64,
    bits: Bits,
    width: Width,
    thread: u32,
}

/// What the threads of one block share.
pub struct BlockState<'a> {
    bus: &'a Bus,
    clock: &'a Cell<u64>,
    index: u32,
    shared: Cell<Bits>,
    stores: RefCell<Vec<Store>>,
    /// The words of packets whose other word has landed, with their addresses.
    late_words: RefCell<Vec<(u64, u64)>>,
    warps: Vec<Warp>,
    /// How many of the plain stores were made before the latest barrier.
    before_barrier: Cell<usize>,
    /// The barrier at which the thread that ran last has stopped, if at one.
    pub stopped_at: Cell<Option<&'static Location<'static>>>,
}

impl<'a> BlockState<'a> {
    pub fn new(bus: &'a Bus, clock: &'a Cell<u64>, index: u32, threads: u32) -> Self {
        // Shared memory starts with whatever was there.
        let shared = Cell::new([0xdead_beef_dead_beef; 2]);
        let (stores, late_words, before_barrier, stopped_at) = Default::default();
        let warps = (0..threads.div_ceil(WARP)).map(|_| Warp::default()).collect();
        Self { bus, clock, index, shared, stores, late_words, warps, before_barrier, stopped_at }
    }

    pub fn pass_barrier(&self) {
        self.before_barrier.set(self.stores.borrow().len());
    }

    pub fn land_late_words(&self) {
        for (address, word) in self.late_words.borrow_mut().drain(..) {
            self.bus.write(address, Width::Eight, [word, 0], size_of::<u64>());
        }
    }

    /// Lands the stores that a barrier has passed, and those of one thread.
    pub fn land_stores(&self, thread: u32, scope: Scope) {
        let mut passed = self.before_barrier.take();
        self.stores.borrow_mut().retain(|store| {
            if passed == 0 && store.thread != thread {
                return true;
            }
            passed = passed.saturating_sub(1);
            let leaves_gpu =
                || self.bus.find(store.address, store.width).is_some_and(|(area, _)| area.leaves_gpu);
            if scope == Scope::OwnGpu && leaves_gpu() {
                self.bus.fail(format_args!(
                    "a fence within the GPU for a store at {:#x}, outside it",
                    store.address
                ));
            }
            self.bus.write(store.address, store.width, store.bits, STORE_UNIT);
            false
        });
    }
}

#[derive(Clone, Copy)]
pub struct CpuThread<'a> {
    pub block: &'a BlockState<'a>,
    pub index: u32,
}

impl<'a> CpuThread<'a> {
    fn warp(self) -> &'a Warp {
        &self.block.warps[(self.index / WARP) as usize]
    }
}

/// Ends the caller's turn.
pub fn next_turn() -> impl Future<Output = ()> {
    let mut has_waited = false;
    std::future::poll_fn(move |_| {
        if std::mem::replace(&mut has_waited, true) { Poll::Ready(()) } else { Poll::Pending }
    })
}

impl Thread for CpuThread<'_> {
    fn index(self) -> u32 {
        self.index
    }

    fn block(self) -> u32 {
        self.block.index
    }

    fn now(self) -> u64 {
        self.block.clock.get()
    }

    fn load(self, address: u64, width: Width) -> Bits {
        self.block.bus.read(address, width)
    }

    fn load_fresh(self, address: u64, width: Width) -> Bits {
        self.block.bus.read(address, width)
    }

    fn store(self, address: u64, width: Width, bits: Bits) {
        self.block.stores.borrow_mut().push(Store { address, bits, width, thread: self.index });
    }

    fn load_if(self, is_wanted: bool, address: u64, bits: &mut Bits) {
        if is_wanted {
            *bits = self.load(address, Width::Sixteen);
        }
    }

    fn load_fresh_if(self, is_wanted: bool, address: u64, bits: &mut Bits) {
        self.load_if(is_wanted, address, bits);
    }

    fn write_words_if(self, is_wanted: bool, address: u64, bits: Bits) {
        if is_wanted && self.block.bus.find(address, Width::Sixteen).is_some() {
            let early = self.index as usize % 2;
            self.write_word(address + 8 * early as u64, bits[early]);
            self.block.late_words.borrow_mut().push((address + 8 * (1 - early) as u64, bits[1 - early]));
        }
    }

    fn write_word(self, address: u64, value: u64) {
        self.block.bus.write(address, Width::Eight, [value, 0], size_of::<u64>());
    }

    fn add_to_word(self, address: u64, value: u64, scope: Scope) {
        self.block.bus.update(address, scope == Scope::System, |old| old.wrapping_add(value));
    }

    fn raise_word(self, address: u64, value: u64) {
        self.block.bus.update(address, false, |old| old.max(value));
    }

    fn fence(self, scope: Scope) {
        self.block.land_stores(self.index, scope);
    }

    fn set_shared(self, bits: Bits) {
        self.block.shared.set(bits);
    }

    fn shared(self) -> Bits {
        self.block.shared.get()
    }

    fn widen_f16(self, bits: u16) -> f32 {
        half::widen(bits)
    }

    fn round_to_f16(self, value: f32) -> u16 {
        half::round(value)
    }

    async fn ballot(self, yes: bool) -> u32 {
        self.lowest_bits([[yes.into(), 0]]).await[0][0] as u32
    }

    fn lowest_bits<const N: usize>(self, values: [Bits; N]) -> impl Future<Output = [Bits; N]> {
        self.warp().meet(self.index % WARP, values, |outcome| &outcome.lowest_bits)
    }

    fn of_first_lane<const N: usize>(self, values: [Bits; N]) -> impl Future<Output = [Bits; N]> {
        self.warp().meet(self.index % WARP, values, |outcome| &outcome.of_first_lane)
    }

    #[track_caller]
    fn barrier(self) -> impl Future<Output = ()> {
        self.block.stopped_at.set(Some(Location::caller()));
        next_turn()
    }

    fn pause(self) -> impl Future<Output = ()> {
        next_turn()
    }
}

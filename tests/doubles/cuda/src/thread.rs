//! A GPU's thread on the CPU, and what it shares with its block.

use std::cell::{Cell, RefCell};
use std::panic::Location;
use std::task::Poll;

use putlane_kernels::{Bits, Scope, Thread, Width};

use crate::memory::Bus;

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
    /// How many of those stores were made before the latest barrier.
    before_barrier: Cell<usize>,
    /// The barrier at which the thread that ran last has stopped, if at one.
    pub stopped_at: Cell<Option<&'static Location<'static>>>,
}

impl<'a> BlockState<'a> {
    pub fn new(bus: &'a Bus, clock: &'a Cell<u64>, index: u32) -> Self {
        // Shared memory starts with whatever was there.
        let shared = Cell::new([0xdead_beef_dead_beef; 2]);
        let (stores, before_barrier, stopped_at) = Default::default();
        Self { bus, clock, index, shared, stores, before_barrier, stopped_at }
    }

    pub fn pass_barrier(&self) {
        self.before_barrier.set(self.stores.borrow().len());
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

    #[track_caller]
    fn barrier(self) -> impl Future<Output = ()> {
        self.block.stopped_at.set(Some(Location::caller()));
        next_turn()
    }

    fn pause(self) -> impl Future<Output = ()> {
        next_turn()
    }
}

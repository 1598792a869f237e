//! Gives a launch's blocks and threads their turns.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Waker};

use putlane_kernels::{Kernel, Scope};

use crate::memory::{AddressSpace, Bus};
use crate::thread::{BlockState, CpuThread, next_turn};

/// Further blocks start only as these end.
const RESIDENT_BLOCKS: usize = 32;
const NANOSECONDS_PER_STEP: u64 = 2_000;
/// A launch that has written nothing for this many steps is waiting for somebody else.
const QUIET_STEPS: u32 = 1024;
/// The same for a collective, whose many threads all poll.
const QUIET_STEPS_OF_COLLECTIVES: u32 = 24;

/// Where a launch stands.
#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    Running,
    Ended,
    Faulted(String),
}

/// What all blocks share.
struct Device {
    bus: Bus,
    clock: Cell<u64>,
    random: Cell<u64>,
}

impl Device {
    fn toss(&self) -> bool {
        self.random
            .set(self.random.get().wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407));
        self.random.get() >> 63 == 1
    }
}

/// A kernel that has been launched. It runs only during the calls below.
pub struct Launch {
    device: Rc<Device>,
    patience: u32,
    grid: Option<Pin<Box<dyn Future<Output = ()>>>>,
}

impl Launch {
    /// `number` seeds the order of turns, and is the second at which the launch begins.
    pub fn new<K: Kernel>(kernel: K, space: Box<dyn AddressSpace>, number: u64) -> Self {
        let (clock, random) = (Cell::new(number * 1_000_000_000), Cell::new(number));
        let device = Rc::new(Device { bus: Bus::new(space), clock, random });
        let is_collective = K::NAME.to_bytes().starts_with(b"putlane_exchange");
        let patience = if is_collective { QUIET_STEPS_OF_COLLECTIVES } else { QUIET_STEPS };
        Self { patience, grid: Some(Box::pin(run_grid(kernel, device.clone()))), device }
    }

    /// Gives some of the blocks one turn each.
    pub fn step(&mut self) -> Progress {
        self.grid.take_if(|grid| has_ended(grid.as_mut()));
        match self.device.bus.fault.get() {
            Some(reason) => Progress::Faulted(reason.clone()),
            None if self.grid.is_some() => Progress::Running,
            None => Progress::Ended,
        }
    }

    /// Runs it until it is over, or only waits.
    pub fn run(&mut self) -> Progress {
        self.device.bus.forget_areas();
        let mut quiet = 0;
        loop {
            let (writes, progress) = (self.device.bus.writes.get(), self.step());
            quiet = if writes == self.device.bus.writes.get() { quiet + 1 } else { 0 };
            if progress != Progress::Running || quiet == self.patience {
                return progress;
            }
        }
    }
}

/// Gives a future its turn.
fn has_ended(future: Pin<&mut (impl Future<Output = ()> + ?Sized)>) -> bool {
    future.poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

async fn run_grid(kernel: impl Kernel, device: Rc<Device>) {
    let mut waiting = (0..kernel.grid().blocks).map(|index| Box::pin(run_block(kernel, &device, index)));
    let mut resident = Vec::new();
    loop {
        resident.extend(waiting.by_ref().take(RESIDENT_BLOCKS - resident.len()));
        if resident.is_empty() {
            return;
        }
        resident.retain_mut(|block| device.toss() || !has_ended(block.as_mut()));
        device.clock.set(device.clock.get() + NANOSECONDS_PER_STEP);
        next_turn().await;
    }
}

async fn run_block(kernel: impl Kernel, device: &Device, index: u32) {
    let count = kernel.grid().threads;
    let block = &BlockState::new(&device.bus, &device.clock, index, count);
    let mut threads: Box<[_]> = (0..count).map(|index| kernel.run(CpuThread { block, index })).collect();
    loop {
        let mut running: Vec<_> = (0..threads.len()).collect();
        if device.toss() {
            running.reverse();
        }
        let (mut barrier, mut arrived) = (None, 0);
        loop {
            running.retain(|&index| {
                // SAFETY: a thread stays in its place in the box until it is dropped.
                let has_ended = has_ended(unsafe { Pin::new_unchecked(&mut threads[index]) });
                let Some(reached) = block.stopped_at.take() else { return !has_ended };
                arrived += u32::from(*barrier.get_or_insert(reached) == reached);
                false
            });
            if running.is_empty() {
                break;
            }
            next_turn().await;
            block.land_late_words();
        }
        block.land_late_words();
        block.pass_barrier();
        match barrier {
            None => return block.land_stores(0, Scope::System),
            Some(_) if arrived == count => next_turn().await,
            Some(place) => {
                return device
                    .bus
                    .fail(format_args!("only {arrived} threads reached the barrier at {place}"));
            }
        }
    }
}

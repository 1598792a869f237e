//! The order of the kernels' writes, which only an observer of every write can check. tests/src/kernels.rs has the
//! checks of their results, which a real GPU runs too.

mod collectives;

use std::cell::RefCell;
use std::rc::Rc;

use putlane_core::gpu::copy_orders::Orders;
use putlane_core::group::rma::{Effect, Update};
use putlane_kernels::polled::{Board, ServeCopies, WorkerState};
use putlane_kernels::window::{PutSignal, WaitSignal};
use putlane_kernels::{Grid, Kernel, Scope, Thread, Width};

use crate::launch::{Launch, Progress};
use crate::memory::{AddressSpace, Area};

const SEEDS: std::ops::Range<u64> = 1..9;

type SharedList<T> = Rc<RefCell<Vec<T>>>;

/// Memory whose addresses are the CPU's, and which records every write.
#[derive(Clone, Default)]
struct Recorder {
    areas: SharedList<(Area, Box<[u128]>)>,
    writes: SharedList<(u64, Vec<u8>)>,
    is_unwatched: bool,
}

impl AddressSpace for Recorder {
    fn area(&self, address: u64) -> Option<Area> {
        self.areas
            .borrow()
            .iter()
            .map(|&(area, _)| area)
            .find(|area| address.wrapping_sub(area.base) < area.len)
    }

    unsafe fn land(&self, to: *mut u8, bytes: &[u8], _: usize) {
        // SAFETY: the caller has promised that the destination lies in one of our areas.
        unsafe { to.copy_from(bytes.as_ptr(), bytes.len()) };
        self.writes.borrow_mut().push((to as u64, bytes.into()));
    }
}

impl Recorder {
    /// Memory alone, for launches with too many writes to record.
    fn unwatched() -> Self {
        Self { is_unwatched: true, ..Self::default() }
    }

    fn allocate(&self, len: usize, leaves_gpu: bool) -> u64 {
        let mut storage: Box<[u128]> = vec![0; len.div_ceil(16)].into();
        let (bytes, len) = (storage.as_mut_ptr().cast::<u8>(), len as u64);
        let (base, has_atomics, loses_writes, is_watched) = (bytes as u64, false, false, !self.is_unwatched);
        let area = Area { base, len, bytes, leaves_gpu, has_atomics, loses_writes, is_watched };
        self.areas.borrow_mut().push((area, storage));
        base
    }

    fn on_gpu(&self, len: usize) -> u64 {
        self.allocate(len, false)
    }

    fn in_host(&self, len: usize) -> u64 {
        self.allocate(len, true)
    }

    fn launch(&self, kernel: impl Kernel, seed: u64) -> Launch {
        Launch::new(kernel, Box::new(self.clone()), seed)
    }

    /// The bytes written in a range before the first write at `mark`, which must have been made.
    fn written_before(&self, base: u64, len: usize, mark: u64) -> usize {
        let writes = self.writes.borrow();
        let before =
            &writes[..writes.iter().position(|&(at, _)| at == mark).expect("the mark was not written")];
        before.iter().filter(|(at, _)| at.wrapping_sub(base) < len as u64).map(|(_, bytes)| bytes.len()).sum()
    }

    /// The values that a word has been given, in order.
    fn history(&self, word: u64) -> Vec<u64> {
        let value = |(_, bytes): &(u64, Vec<u8>)| u64::from_le_bytes(bytes[..].try_into().unwrap());
        self.writes.borrow().iter().filter(|&&(at, _)| at == word).map(value).collect()
    }

    /// A board, and the first launch that serves it.
    fn board(&self) -> (&Board, ServeCopies) {
        let (board, state) = (self.in_host(size_of::<Board>()), self.on_gpu(size_of::<WorkerState>()));
        // SAFETY: zeroes are a valid board, whose words are atomic, and the memory lives as long as we do.
        (
            unsafe { &*(board as *const Board) },
            ServeCopies { board, state, launch: 1, idle_nanoseconds: 100_000 },
        )
    }
}

#[test]
fn a_signal_follows_all_of_its_data() {
    for (seed, len) in SEEDS.zip([16, 16 << 10, 70_000, 256 << 10].repeat(2)) {
        let memory = Recorder::default();
        let (to, from, signal, spoiled) =
            (memory.in_host(len), memory.on_gpu(len), memory.on_gpu(8), memory.on_gpu(8));
        let put = PutSignal { to, from, signal, value: 7, spoiled, len: len as u32, adds: seed % 2 == 0 };
        assert_eq!(memory.launch(put, seed).run(), Progress::Ended);
        assert_eq!((memory.written_before(to, len, signal), memory.history(signal)), (len, vec![7]));
    }
}

#[test]
fn a_copy_is_reported_only_once_all_of_it_has_landed() {
    for (seed, (len, scope)) in SEEDS.zip([(5, Scope::OwnGpu), (16_001, Scope::System)].repeat(4)) {
        let memory = Recorder::default();
        let (to, from) = (memory.allocate(len, scope == Scope::System), memory.on_gpu(len));
        let (board, kernel) = memory.board();
        Orders::default().place(board, to, from, len as u64, scope).unwrap();
        assert_eq!(memory.launch(kernel, seed).run(), Progress::Ended);
        assert_eq!(memory.written_before(to, len, board.served[0].as_ptr() as u64), len);
    }
}

/// The orders come at any moment: before a launch, during one, and while it leaves.
#[test]
fn updates_are_made_once_and_in_order_across_laps_and_launches() {
    for seed in SEEDS.take(2) {
        let (memory, mut rng, mut orders) =
            (Recorder::default(), fastrand::Rng::with_seed(seed), Orders::default());
        let ((board, kernel), word) = (memory.board(), memory.on_gpu(8));
        let (mut expected, mut stream, mut launches) = (vec![], Vec::<Launch>::new(), 0);
        for _ in 0..100_000 {
            let burst = if expected.len() < 600 && rng.u16(..400) == 0 { rng.usize(..40) } else { 0 };
            for _ in 0..burst {
                let update =
                    Update { word, value: rng.u64(..), effect: [Effect::Add, Effect::Store][rng.usize(..2)] };
                if orders.place_update(board, update).is_some() {
                    expected.push(update.applied_to(expected.last().copied().unwrap_or(0)));
                }
            }
            if let Some(launch) = orders.next_launch(board) {
                launches = launch;
                stream.push(memory.launch(ServeCopies { launch, ..kernel }, seed + launch));
            }
            match stream.first_mut().map(Launch::step) {
                Some(Progress::Running) => {}
                Some(ended) => assert_eq!((ended, drop(stream.remove(0))), (Progress::Ended, ())),
                None if expected.len() >= 600 => break,
                None => {}
            }
        }
        assert!(stream.is_empty() && orders.is_idle(board) && launches > 1, "after {launches} launches");
        assert_eq!(memory.history(word), expected);
    }
}

#[test]
fn an_order_that_is_half_written_is_not_served() {
    for half in 0..2 {
        let memory = Recorder::default();
        let ((board, kernel), to) = (memory.board(), memory.on_gpu(32));
        Orders::default().place(board, to, to + 16, 16, Scope::OwnGpu).unwrap();
        board.orders[0][half].store(0, std::sync::atomic::Ordering::Relaxed);
        assert_eq!(memory.launch(kernel, 1).run(), Progress::Ended);
        assert_eq!(memory.history(board.served[0].as_ptr() as u64), [0u64; 0]);
    }
}

#[test]
fn a_wait_announces_itself_and_is_spoiled_only_if_its_word_never_comes() {
    for (word_value, has_ended_value, spoils) in [(5, 0, false), (6, 1, false), (4, 1, true)] {
        let memory = Recorder::default();
        let [announce, word, has_ended, spoiled] = [(); 4].map(|()| memory.in_host(8));
        let mut launch = memory.launch(WaitSignal { announce, word, value: 5, has_ended, spoiled }, 1);
        assert_eq!((launch.run(), memory.history(announce)), (Progress::Running, vec![5]));
        // SAFETY: both are words of the recorder's, and the launch is not running now.
        unsafe { (*(word as *mut u64), *(has_ended as *mut u64)) = (word_value, has_ended_value) };
        assert_eq!((launch.run(), !memory.history(spoiled).is_empty()), (Progress::Ended, spoils));
    }
}

/// A kernel that makes the mistake with this number, at this address.
#[derive(Clone, Copy)]
struct Mistake(usize, u64);

impl Kernel for Mistake {
    const NAME: &std::ffi::CStr = c"mistake";

    fn grid(&self) -> Grid {
        Grid { blocks: 1, threads: 2 }
    }

    async fn run(self, thread: impl Thread) {
        match self {
            Self(0, at) => _ = thread.load(at + 4, Width::Eight),
            Self(1, at) => thread.store(at + 16, Width::Sixteen, [0; 2]),
            Self(2, at) => thread.add_to_word(at, 1, Scope::System),
            Self(3, at) => {
                thread.store(at, Width::One, [0; 2]);
                thread.fence(Scope::OwnGpu);
            }
            _ if thread.index() == 0 => thread.barrier().await,
            _ => {}
        }
    }
}

#[test]
fn mistakes_are_faults() {
    for (mistake, words) in
        ["misaligned", "out of reach", "atomic", "fence", "barrier"].into_iter().enumerate()
    {
        let memory = Recorder::default();
        let progress = memory.launch(Mistake(mistake, memory.in_host(24)), 1).run();
        assert!(matches!(&progress, Progress::Faulted(reason) if reason.contains(words)), "{progress:?}");
    }
}

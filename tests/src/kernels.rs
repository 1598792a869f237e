//! What each kernel must do, on the fake driver and on a real GPU alike.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use putlane_core::gpu::copy_orders::{LONGEST_COPY, Orders};
use putlane_core::gpu::runs::Block;
use putlane_core::group::rma::{Effect, Update};
use putlane_core::memory::region::Span;
use putlane_kernels::polled::{Board, ServeCopies};
use putlane_kernels::window::{PutSignal, WaitSignal};
use putlane_kernels::{Kernel, Scope, ptx};
use putlane_platform::cuda::blocking::{BlockingCopier, Transfer};
use putlane_platform::cuda::{Context, GpuBuffer, Module, OwnStream, Pinned};

use crate::{assert_same, eventually, pattern};

const LEN: usize = LONGEST_COPY as usize + 4096;

/// A source and a destination on the GPU, and what the destination should hold.
struct Buffers {
    from: GpuBuffer,
    to: GpuBuffer,
    source: Vec<u8>,
    expected: Vec<u8>,
}

impl Buffers {
    fn new(context: &Arc<Context>) -> Self {
        let [(from, source), (to, expected)] = [1, 2].map(|seed| {
            let (buffer, bytes) = (GpuBuffer::legacy(context, LEN).unwrap(), pattern(seed, LEN));
            buffer.write(0, &bytes).unwrap();
            (buffer, bytes)
        });
        Self { from, to, source, expected }
    }

    /// Expects a copy between two offsets, and returns its addresses.
    fn expect(&mut self, to: usize, from: usize, len: usize) -> Block {
        self.expected[to..][..len].copy_from_slice(&self.source[from..][..len]);
        Block { to: self.to.address() + to as u64, from: self.from.address() + from as u64, len: len as u64 }
    }

    /// The bytes between and behind the copies must be untouched too.
    #[track_caller]
    fn check(&self) {
        let mut bytes = vec![0; LEN];
        self.to.read(0, &mut bytes).unwrap();
        assert_same(&bytes, &self.expected);
    }
}

/// One module, with a stream to launch its kernels on.
struct Launcher {
    context: Arc<Context>,
    module: Module,
    stream: OwnStream,
}

impl Launcher {
    fn new(ptx: &std::ffi::CStr) -> Self {
        let context = Context::primary(0).unwrap();
        Self {
            module: Module::load(&context, ptx).unwrap(),
            stream: OwnStream::new(&context).unwrap(),
            context,
        }
    }

    fn launch(&self, kernel: impl Kernel) {
        let _entered = self.context.enter().unwrap();
        // SAFETY: every test passes addresses in its own buffers, and waits for the stream before it drops them.
        unsafe { self.module.function().unwrap().launch(self.stream.raw(), kernel) }.unwrap();
    }

    fn finish(&self) {
        eventually(|| self.stream.is_idle().unwrap().then_some(()));
    }

    /// Launches the copy kernel until it has served all orders.
    fn serve(&self, board: &Pinned<Board>, orders: &mut Orders) {
        while let Some(launch) = orders.next_launch(board) {
            assert!(launch < 1000, "the kernel leaves orders unserved");
            let state = self.module.state().unwrap();
            self.launch(ServeCopies { board: board.address(), state, launch, idle_nanoseconds: 100_000 });
            self.finish();
        }
        assert!(orders.is_idle(board), "the kernel has not said that it left");
    }
}

pub fn the_copy_kernel_copies_every_length_and_no_more() {
    let gpu = Launcher::new(ptx::POLLED);
    // SAFETY: zeroes are a valid board, and the context is never reset.
    let board = unsafe { Pinned::<Board>::zeroed(&gpu.context) }.unwrap();
    let (mut buffers, mut orders) = (Buffers::new(&gpu.context), Orders::default());
    // Around a unit, a block's loads, a piece and a round.
    let edges =
        [16, 8 << 10, 16 << 10, 24 << 10, 128 << 10].into_iter().flat_map(|edge| [edge - 1, edge, edge + 1]);
    let short: Vec<usize> = (1..48).chain(edges).chain([300_007]).collect();
    for (round, lens) in
        [&short[..], &[LONGEST_COPY as usize - 1], &short, &short, &short].into_iter().enumerate()
    {
        let mut at = 0;
        for &len in lens {
            let Block { to, from, .. } = buffers.expect(at, at + 16 * round, len);
            orders.place(&board, to, from, len as u64, [Scope::OwnGpu, Scope::System][len % 2]).unwrap();
            at = (at + len + 1).next_multiple_of(16);
        }
        gpu.serve(&board, &mut orders);
        buffers.check();
    }
}

pub fn the_copy_kernel_makes_updates_in_order() {
    let gpu = Launcher::new(ptx::POLLED);
    // SAFETY: zeroes are a valid board, and the context is never reset.
    let board = unsafe { Pinned::<Board>::zeroed(&gpu.context) }.unwrap();
    let (mut buffers, mut orders, mut rng) =
        (Buffers::new(&gpu.context), Orders::default(), fastrand::Rng::with_seed(1));
    for round in 0..3 {
        // Each word ends as the sum only if its store came first.
        for at in (round * 800..).step_by(8).take(100) {
            let (word, values) = (buffers.to.address() + at as u64, [rng.u64(..), rng.u64(..)]);
            for (value, effect) in values.into_iter().zip([Effect::Store, Effect::Add]) {
                orders.place_update(&board, Update { word, value, effect }).unwrap();
            }
            buffers.expected[at..][..8].copy_from_slice(&values[0].wrapping_add(values[1]).to_le_bytes());
        }
        gpu.serve(&board, &mut orders);
        buffers.check();
    }
}

pub fn the_strided_kernel_copies_rows_of_every_width_and_nothing_between() {
    let context = Context::primary(0).unwrap();
    let copier = BlockingCopier::new(context.driver);
    let mut buffers = Buffers::new(&context);
    let host = buffers.source.clone();
    let on_host = Span { base: host.as_ptr() as u64, len: LEN as u64 };
    for (round, unit) in [1, 2, 4, 8, 16].repeat(2).into_iter().enumerate() {
        let mut transfer =
            Transfer::new(&copier, on_host, |block| panic!("{block:?} was left out of the lists"));
        let mut at = 0;
        // The source has each run's rows in the opposite order. In the first run only the stride limits the width.
        for (units, gap, rows) in
            [(16, 1, 17), (1, 2, 700), (3, 4, 100), (129, 2, 9), (4099, 2, 2), (5, 1, 33), (7, 0, 1)]
        {
            let (len, stride) = (units * unit, (units + gap) * unit);
            for row in 0..rows {
                let from = 16 * round + at + (rows - 1 - row) * stride;
                let block = buffers.expect(at + row * stride, from, len);
                let block =
                    if round < 5 { block } else { Block { from: on_host.base + from as u64, ..block } };
                // SAFETY: both ranges lie in buffers that outlive the transfer.
                unsafe { transfer.add(block) };
            }
            at += rows * stride + unit;
        }
        transfer.finish();
        let counts = copier.take_counts();
        assert!(counts.ends_with("bulk_copies=0 kernels=1"), "{counts}");
        buffers.check();
    }
}

pub fn the_put_kernel_copies_and_then_stores_or_adds() {
    let gpu = Launcher::new(ptx::WINDOW);
    let (mut buffers, spoiled) = (Buffers::new(&gpu.context), gpu.module.state().unwrap());
    let (signal, mut sum) = (buffers.to.address(), 0);
    let edges =
        [16 << 10, 32 << 10, 48 << 10, 64 << 10].into_iter().flat_map(|edge| [edge - 16, edge, edge + 16]);
    for (index, len) in [0, 16].into_iter().chain(edges).chain([256 << 10]).enumerate() {
        let (Block { to, from, .. }, value, adds) =
            (buffers.expect(16, 16 * index, len), 3 << (2 * index), index % 3 > 0);
        gpu.launch(PutSignal { to, from, signal, value, spoiled, len: len as u32, adds });
        sum = if adds { sum + value } else { value };
        buffers.expected[..8].copy_from_slice(&u64::to_le_bytes(sum));
        gpu.finish();
        buffers.check();
    }
}

pub fn the_wait_kernel_holds_its_stream_and_spoils_signals_if_cut_short() {
    /// Ends the waits of a test that fails, which would otherwise never return.
    struct Release<'a>(&'a AtomicU64);
    impl Drop for Release<'_> {
        fn drop(&mut self) {
            self.0.store(1, SeqCst);
        }
    }
    let gpu = Launcher::new(ptx::WINDOW);
    // SAFETY: zeroes are valid words, and the context is never reset.
    let words = unsafe { Pinned::<[AtomicU64; 4]>::zeroed(&gpu.context) }.unwrap();
    let ([announce, word, has_ended, signal], spoiled) = (&*words, gpu.module.state().unwrap());
    let (at, _release) = (|word: &AtomicU64| word.as_ptr() as u64, Release(has_ended));
    for (value, end, signalled) in [(5, (word, 5), 5), (6, (word, 7), 6), (8, (has_ended, 1), 6)] {
        gpu.launch(WaitSignal {
            announce: at(announce),
            word: at(word),
            value,
            has_ended: at(has_ended),
            spoiled,
        });
        gpu.launch(PutSignal { to: 0, from: 0, signal: at(signal), value, spoiled, len: 0, adds: false });
        eventually(|| (!gpu.stream.is_idle().unwrap() && announce.load(SeqCst) == value).then_some(()));
        word.store(value - 1, SeqCst);
        std::thread::sleep(std::time::Duration::from_millis(5));
        assert!(!gpu.stream.is_idle().unwrap() && signal.load(SeqCst) < value);
        end.0.store(end.1, SeqCst);
        gpu.finish();
        assert_eq!(signal.load(SeqCst), signalled);
    }
}

/// Declares a test for each check above, which `$run` is handed as a function.
#[macro_export]
macro_rules! kernel_tests {
    ($run:expr) => {
        $crate::kernel_tests!(
            $run;
            the_copy_kernel_copies_every_length_and_no_more
            the_copy_kernel_makes_updates_in_order
            the_strided_kernel_copies_rows_of_every_width_and_nothing_between
            the_put_kernel_copies_and_then_stores_or_adds
            the_wait_kernel_holds_its_stream_and_spoils_signals_if_cut_short
        );
    };
    ($run:expr; $($name:ident)*) => {$(
        #[test]
        fn $name() {
            $run($crate::kernels::$name);
        }
    )*};
}

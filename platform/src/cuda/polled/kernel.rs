//! The kernel that serves [`putlane_core::gpu::copy_orders`].
//!
//! A driver copy and its event cost the progress thread about 6 µs, and end some 12 µs after they were asked for.
//! An order to a kernel that is already running is two stores, and ends in 5 µs.

use std::ptr;
use std::time::{Duration, Instant};

use putlane_core::gpu::copy_orders::{Board, Orders, Scope, WORKERS};
use putlane_core::group::rma::Update;

use super::copy::DRAIN_LIMIT;
use crate::cuda::driver::{NOT_READY, sys};
use crate::cuda::{Context, GpuCopy};
use crate::{Error, ErrorKind, Result, cu};

const SOURCE: &str = concat!(include_str!("copy_kernel.ptx"), "\0");
// The kernel has these two numbers built in.
const THREADS: u32 = 512;
const STATE_BYTES: usize = 32 + 8 * WORKERS as usize;

/// The kernel holds a share of some SMs, so it leaves after this long without an order. That outlasts the pause
/// between two steps of a collective.
const IDLE_LIMIT: Duration = Duration::from_micros(100);
/// A faulted kernel writes no word, so a long wait asks the driver.
const POLLS_PER_FAULT_CHECK: u32 = 1 << 14;

/// The kernel and its copies. Its resources end with its context, which must be our own.
pub struct CopyKernel {
    function: sys::CUfunction,
    stream: sys::CUstream,
    /// In GPU memory: what one launch leaves for the next.
    state: u64,
    board: &'static Board,
    orders: Orders,
    fruitless_polls: u32,
    /// A failure loses the copies of every connection, so each must hear of it.
    failure: Option<Error>,
}

impl CopyKernel {
    pub fn new(context: &Context) -> Result<Self> {
        let (driver, _entered) = (context.driver, context.enter()?);
        let (mut module, mut function, mut stream) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        let (mut pinned, mut state) = (ptr::null_mut(), 0);
        // SAFETY: the outputs are live locals and the strings end in NUL. Zeroes are a valid board, which is used only
        // through this kernel, and its engine drops that before the context that frees the board.
        let board = unsafe {
            cu!(driver, cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
            cu!(driver, cuModuleLoadData(&mut module, SOURCE.as_ptr().cast()))?;
            cu!(driver, cuModuleGetFunction(&mut function, module, c"putlane_serve_copies".as_ptr()))?;
            cu!(driver, cuMemHostAlloc(&mut pinned, size_of::<Board>(), sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            ptr::write_bytes(pinned.cast::<Board>(), 0, 1);
            cu!(driver, cuMemAlloc_v2(&mut state, STATE_BYTES))?;
            cu!(driver, cuMemcpyHtoDAsync_v2(state, pinned, STATE_BYTES, stream))?;
            cu!(driver, cuStreamSynchronize(stream))?;
            &*pinned.cast::<Board>()
        };
        Ok(Self {
            function,
            stream,
            state,
            board,
            orders: Orders::default(),
            fruitless_polls: 0,
            failure: None,
        })
    }

    /// Orders a copy, and returns its ticket. `None` means "not yet".
    ///
    /// # Safety
    /// [`Orders::takes`] must accept the copy. Both ranges must be mapped for the context until it is done.
    pub unsafe fn start(&mut self, context: &Context, copy: GpuCopy, scope: Scope) -> Result<Option<u32>> {
        let ticket = self.orders.place(self.board, copy.to, copy.from, copy.len, scope);
        self.keep_running(context).map(|()| ticket)
    }

    /// The same for an update.
    ///
    /// # Safety
    /// [`Orders::takes_update`] must accept the word, which must be mapped for the context until the update is done.
    pub unsafe fn update(&mut self, context: &Context, update: Update) -> Result<Option<u32>> {
        let ticket = self.orders.place_update(self.board, update);
        self.keep_running(context).map(|()| ticket)
    }

    pub fn is_done(&mut self, context: &Context, ticket: u32) -> Result<bool> {
        if self.orders.is_done(self.board, ticket) {
            self.fruitless_polls = 0;
            return Ok(true);
        }
        self.keep_running(context).map(|()| false)
    }

    /// Waits for every copy that has been ordered.
    pub fn settle(&mut self, context: &Context) -> Result<()> {
        let began = Instant::now();
        while !self.orders.is_idle(self.board) {
            self.keep_running(context)?;
            if began.elapsed() > DRAIN_LIMIT {
                return Err(Error::new(ErrorKind::Cuda, "the GPU has stopped making our copies"));
            }
        }
        Ok(())
    }

    /// It is an error if the orders that wait will never be served.
    fn keep_running(&mut self, context: &Context) -> Result<()> {
        if self.failure.is_none() {
            self.fruitless_polls = self.fruitless_polls.wrapping_add(1);
            self.failure = match self.orders.next_launch(self.board) {
                Some(number) => self.launch(context, number).err(),
                None if self.fruitless_polls.is_multiple_of(POLLS_PER_FAULT_CHECK) => {
                    self.check(context).err()
                }
                None => None,
            };
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn launch(&self, context: &Context, number: u64) -> Result<()> {
        let idle = IDLE_LIMIT.as_nanos() as u64;
        let mut values = [ptr::from_ref(self.board) as u64, self.state, number, idle];
        let mut arguments = values.each_mut().map(|value| ptr::from_mut(value).cast());
        let (arguments, extra, _entered) = (arguments.as_mut_ptr(), ptr::null_mut(), context.enter()?);
        // SAFETY: the arguments match the kernel's, and `start` was promised that the ranges are valid.
        unsafe {
            cu!(
                context.driver,
                cuLaunchKernel(
                    self.function,
                    WORKERS as u32,
                    1,
                    1,
                    THREADS,
                    1,
                    1,
                    0,
                    self.stream,
                    arguments,
                    extra
                )
            )
        }
    }

    fn check(&self, context: &Context) -> Result<()> {
        let _entered = context.enter()?;
        // SAFETY: the stream is ours and lives.
        match unsafe { (context.driver.cuStreamQuery)(self.stream) } {
            NOT_READY => Ok(()),
            code => context.driver.check("a GPU copy", code),
        }
    }
}

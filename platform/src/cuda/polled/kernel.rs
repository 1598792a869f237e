//! Runs the copy kernel of [`putlane_kernels::polled`].
//!
//! A driver copy and its event cost the progress thread about 6 µs, and end some 12 µs after they were asked for.
//! An order to a kernel that is already running is two stores, and ends in 5 µs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use putlane_core::gpu::copy_orders::Orders;
use putlane_core::group::rma::Update;
use putlane_kernels::polled::{Board, ServeCopies};
use putlane_kernels::{Scope, ptx};

use crate::cuda::stream::{DRAIN_LIMIT, drain};
use crate::cuda::{Context, GpuCopy, KernelFunction, Module, OwnStream, Pinned};
use crate::{Error, ErrorKind, Result};

/// The kernel holds a share of some SMs, so it leaves after this long without an order. That outlasts the pause
/// between two steps of a collective.
const IDLE_LIMIT: Duration = Duration::from_micros(100);
/// A faulted kernel writes no word, so a long wait asks the driver.
const POLLS_PER_FAULT_CHECK: u32 = 1 << 14;

/// The copy kernel and its orders, in a context of our own.
pub struct CopyKernel {
    function: KernelFunction<ServeCopies>,
    stream: OwnStream,
    /// The address of what one launch leaves for the next.
    state: u64,
    board: Pinned<Board>,
    orders: Orders,
    fruitless_polls: u32,
    /// A failure loses the copies of every connection, so each must hear of it.
    failure: Option<Error>,
    context: Arc<Context>,
}

impl CopyKernel {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let mut module = Module::load(context, ptx::POLLED)?;
        let (function, state) = (module.function()?, module.state()?);
        // The kernel may outlive us by a moment.
        module.forget();
        Ok(Self {
            function,
            stream: OwnStream::urgent(context)?,
            state,
            // SAFETY: zeroes are a valid board, and a context of our own lives as long as it is held.
            board: unsafe { Pinned::zeroed(context) }?,
            orders: Orders::default(),
            fruitless_polls: 0,
            failure: None,
            context: context.clone(),
        })
    }

    /// Orders a copy, and returns its ticket. `None` means "not yet".
    ///
    /// # Safety
    /// [`Orders::takes`] must accept the copy. Both ranges must be mapped for the context until it is done.
    pub unsafe fn start(&mut self, copy: GpuCopy, scope: Scope) -> Result<Option<u32>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let ticket = self.orders.place(&self.board, copy.to, copy.from, copy.len, scope);
        self.keep_running().map(|()| ticket)
    }

    /// Takes an update, which starts once any ticket is asked about, and returns its own. `None` means "not yet".
    ///
    /// # Safety
    /// [`Orders::takes_update`] must accept the word, which must be mapped for the context until the update is done.
    pub unsafe fn update(&mut self, update: Update) -> Result<Option<u32>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        match self.orders.place_update(&self.board, update) {
            None => self.keep_running().map(|()| None),
            ticket => Ok(ticket),
        }
    }

    pub fn is_done(&mut self, ticket: u32) -> Result<bool> {
        if self.orders.is_done(&self.board, ticket) {
            self.fruitless_polls = 0;
            return Ok(true);
        }
        self.keep_running().map(|()| false)
    }

    /// Waits for every copy that has been ordered.
    pub fn settle(&mut self) -> Result<()> {
        let is_idle =
            || if self.orders.is_idle(&self.board) { Ok(true) } else { self.keep_running().map(|()| false) };
        let has_settled = drain(Instant::now(), DRAIN_LIMIT, is_idle)?;
        if has_settled {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::Cuda, "the GPU has stopped making our copies"))
        }
    }

    /// Fails every copy, and takes back those that have not begun.
    pub fn give_up(&mut self, error: &Error) {
        self.orders.withdraw(&self.board);
        self.failure.get_or_insert_with(|| error.clone());
    }

    /// It is an error if the orders that wait will never be served.
    fn keep_running(&mut self) -> Result<()> {
        if self.failure.is_none() {
            self.fruitless_polls = self.fruitless_polls.wrapping_add(1);
            self.failure = match self.orders.next_launch(&self.board) {
                Some(number) => self.launch(number).err(),
                None if self.fruitless_polls.is_multiple_of(POLLS_PER_FAULT_CHECK) => {
                    self.stream.is_idle().err()
                }
                None => None,
            };
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn launch(&self, launch: u64) -> Result<()> {
        let (idle_nanoseconds, _entered) = (IDLE_LIMIT.as_nanos() as u64, self.context.enter()?);
        let kernel = ServeCopies { board: self.board.address(), state: self.state, launch, idle_nanoseconds };
        // SAFETY: the module and the board last as long as the context, and `start` and `update` were promised that
        // the orders' memory is mapped.
        unsafe { self.function.launch(self.stream.raw(), kernel) }
    }
}

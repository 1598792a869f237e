//! The copy engine: asynchronous copies in one context, tracked by the core's event queues.

use std::sync::Arc;
use std::time::Duration;

use putlane_core::base::table::Slot;
use putlane_core::gpu::copy_orders::Orders;
use putlane_core::gpu::events::{EventQueues, Queue, QueueKey};
use putlane_core::gpu::stall::{STALL_LIMIT, Stall};
use putlane_core::group::rma::Update;
use putlane_core::memory::import_cache::{CachedMapping, ImportCache, MappingKey};
use putlane_kernels::Scope;
use putlane_kernels::polled::WORKERS;

use super::driver_copy::enqueue;
use super::event_driver::EventDriver;
use super::kernel::CopyKernel;
use super::updater::Updater;
use crate::cuda::memory::allocation::{GpuMapping, Mapped};
use crate::cuda::memory::unmapping::{UnmappedLater, finish_unmaps_within, has_unfinished_unmaps};
use crate::cuda::{Allocation, Context, CopyTicket, Direction, GpuCopy, SharedMemory};
use crate::os::clock;
use crate::storage::Growing;
use crate::{Error, ErrorKind, Result, log};

/// Events queried in one poll. Each query costs about a microsecond of the host's only progress thread.
const POLL_BUDGET: usize = 4;

/// The longest copy to or from the host that the kernel makes. The copy engines move longer ones faster.
const LONGEST_STAGED_BY_KERNEL: u64 = 256 << 10;

/// How long a mapping that is refused waits for unmaps. Those may be waiting for us, and a refusal costs only speed.
const COLLISION_LIMIT: Duration = Duration::from_millis(100);

type Mapping = UnmappedLater<GpuMapping>;

/// Makes asynchronous copies on one GPU, in the context that it is handed.
pub struct CopyEngine {
    events: EventDriver,
    queues: EventQueues<EventDriver, Growing<Slot<Queue<EventDriver>>>>,
    imports: ImportCache<Mapping, Growing<Slot<CachedMapping<Mapping>>>>,
    /// The imports of host memory that kernels find at another address than the CPU does. Most systems have none.
    aliased: Vec<MappingKey>,
    /// Only under MPS. Without it a kernel would wait for the GPU's turn, which a peer copy need not.
    kernel: Option<CopyKernel>,
    /// It makes the updates where there is no kernel, from the first on.
    updater: Option<Updater>,
    stall: Stall,
    under_mps: bool,
    /// Whether it has ever mapped memory of another GPU.
    reaches_other_gpu: bool,
    context: Arc<Context>,
}

// SAFETY: the driver lets any thread use the handles inside.
unsafe impl Send for CopyEngine {}

impl CopyEngine {
    /// An engine with no queues.
    pub fn new(context: Arc<Context>) -> Self {
        let under_mps = context.driver.runs_under_mps(context.device);
        let kernel =
            (under_mps && context.owned.is_some()).then(|| CopyKernel::new(&context)).and_then(|kernel| {
                kernel
                    .map_err(|error| log::info(format_args!("short GPU copies will be slower: {error}")))
                    .ok()
            });
        // SAFETY: only the queues get it, which keep its rules, and only with this context.
        let events = unsafe { EventDriver::new(context.driver) };
        Self {
            events,
            queues: EventQueues::default(),
            imports: ImportCache::default(),
            aliased: Vec::new(),
            kernel,
            updater: None,
            stall: Stall::default(),
            under_mps,
            reaches_other_gpu: false,
            context,
        }
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Starts a copy to or from host memory that this engine has attached. `None` means "not yet".
    ///
    /// # Safety
    /// Both ranges must stay valid until the copy is done.
    pub(super) unsafe fn start_staged(
        &mut self,
        queue: QueueKey,
        copy: GpuCopy,
    ) -> Result<Option<CopyTicket>> {
        let for_kernel = (copy.len <= LONGEST_STAGED_BY_KERNEL).then(|| GpuCopy {
            to: self.kernel_address(copy.to),
            from: self.kernel_address(copy.from),
            ..copy
        });
        // SAFETY: the caller keeps both ranges, and attached host memory is mapped for kernels at these addresses.
        unsafe { self.start_by(for_kernel, queue, copy) }
    }

    fn kernel_address(&self, address: u64) -> u64 {
        let mut aliased = self.aliased.iter().filter_map(|&key| self.imports.get(key).ok());
        let around = aliased.find(|imported| address.wrapping_sub(imported.address()) < imported.len());
        around.map_or(address, |imported| imported.kernel_address() + (address - imported.address()))
    }

    /// Makes now what the first update would otherwise have to. The context must be our own.
    pub(super) fn prepare_updates(&mut self) -> Result<()> {
        if self.kernel.is_none() && self.updater.is_none() {
            self.updater = Some(Updater::new(&self.context)?);
        }
        Ok(())
    }

    /// Starts to update a word on our GPU, after all earlier updates. `None` means "not yet".
    ///
    /// # Safety
    /// The word must stay valid until the update is done.
    pub(super) unsafe fn update(&mut self, update: Update) -> Result<Option<u32>> {
        self.prepare_updates()?;
        // SAFETY: the caller keeps the word valid until the update is done.
        unsafe {
            match (&mut self.kernel, &mut self.updater) {
                (Some(kernel), _) if Orders::takes_update(update.word) => kernel.update(update),
                (_, Some(updater)) => updater.update(update),
                _ => Err(putlane_core::Error::Invalid("the GPU cannot update a word at that address").into()),
            }
        }
    }

    pub(super) fn is_updated(&mut self, ticket: u32) -> Result<bool> {
        match &mut self.updater {
            Some(updater) => updater.is_done(ticket),
            None => self.is_done(CopyTicket::Numbered(ticket)),
        }
    }

    /// `for_kernel` is the same copy in a kernel's addresses, if it suits one.
    ///
    /// # Safety
    /// Both ranges must stay valid until the copy is done. Those of `for_kernel` must be mapped for the context.
    unsafe fn start_by(
        &mut self,
        for_kernel: Option<GpuCopy>,
        queue: QueueKey,
        copy: GpuCopy,
    ) -> Result<Option<CopyTicket>> {
        let for_kernel = for_kernel.filter(|copy| Orders::takes(copy.to, copy.from, copy.len));
        if let Some((kernel, copy)) = self.kernel.as_mut().zip(for_kernel) {
            let leaves_gpu = copy.direction == Direction::Out
                || (copy.direction == Direction::Across && self.reaches_other_gpu);
            let scope = if leaves_gpu { Scope::System } else { Scope::OwnGpu };
            // SAFETY: the caller keeps both ranges mapped for the context, and `Orders::takes` has accepted them.
            return Ok(unsafe { kernel.start(copy, scope) }?.map(CopyTicket::Numbered));
        }
        let (driver, under_mps, _entered) = (self.context.driver, self.under_mps, self.context.enter()?);
        // SAFETY: the caller keeps both ranges valid until the copy is done.
        let enqueue = |stream| unsafe { enqueue(driver, stream, copy, under_mps) };
        Ok(self.queues.submit(&mut self.events, queue, enqueue)?.map(CopyTicket::Event))
    }

    /// Opens a queue. Copies on different queues may overlap.
    pub(super) fn open_queue(&mut self) -> Result<QueueKey> {
        Ok(self.queues.open(&mut self.events, self.context.raw())?)
    }

    /// Closes a queue without waiting.
    pub(super) fn close_queue(&mut self, queue: QueueKey) {
        let _entered = self.context.enter();
        self.queues.close(&mut self.events, queue);
    }

    /// Maps shared memory.
    pub fn attach(&mut self, memory: &SharedMemory) -> Result<Mapped> {
        // An order that waits must not outlive a stale mapping that this evicts.
        if let Some(kernel) = &mut self.kernel {
            kernel.settle()?;
        }
        let key = self.imports.acquire(memory.origin, || open(&self.context, memory))?;
        let imported = self.imports.get(key)?;
        // A mapping that was already open is only as long as its first user said.
        if memory.len > imported.len() {
            self.imports.release(key);
            return Err(putlane_core::Error::Protocol("its GPU buffer is shorter than it said").into());
        }
        if imported.kernel_address() != imported.address() && !self.aliased.contains(&key) {
            self.aliased.push(key);
        }
        let device = Allocation::around(imported.address()).ok().map(|allocation| allocation.device);
        self.reaches_other_gpu |= device.is_some_and(|device| device != self.context.device);
        Ok(Mapped { key, address: imported.address(), device })
    }

    /// Ends one use of a mapping, which no copy may still need.
    pub(super) fn detach(&mut self, mapping: MappingKey) {
        self.imports.release(mapping);
        self.aliased.retain(|&key| self.imports.get(key).is_ok());
    }

    /// Starts a copy. `None` means "not yet".
    ///
    /// # Safety
    /// Both ranges must stay valid until the copy is done.
    pub(super) unsafe fn start(&mut self, queue: QueueKey, copy: GpuCopy) -> Result<Option<CopyTicket>> {
        // SAFETY: the caller keeps both ranges, and GPU memory that can be copied is mapped.
        unsafe { self.start_by((copy.direction == Direction::Across).then_some(copy), queue, copy) }
    }

    /// Whether a copy has finished. It is an error if it never will.
    pub(super) fn is_done(&mut self, ticket: CopyTicket) -> Result<bool> {
        let is_done = self.has_ended(ticket)?;
        // In the application's context, a copy may also wait for whatever that has queued.
        if self.context.owned.is_none() || !self.stall.is_reached(is_done, clock::now) {
            return Ok(is_done);
        }
        let reason = format_args!(
            "the GPU has made no copy of ours for {STALL_LIMIT:?}; under MPS, a kernel that waits for a peer must leave room \
            for {WORKERS} blocks"
        );
        let error = Error::new(ErrorKind::Cuda, reason);
        self.kernel.iter_mut().for_each(|kernel| kernel.give_up(&error));
        Err(error)
    }

    fn has_ended(&mut self, ticket: CopyTicket) -> Result<bool> {
        match (ticket, &mut self.kernel) {
            (CopyTicket::Event(mark), _) => {
                if !self.queues.is_done(mark)? {
                    let _entered = self.context.enter()?;
                    self.queues.poll(&mut self.events, POLL_BUDGET);
                }
                Ok(self.queues.is_done(mark)?)
            }
            (CopyTicket::Numbered(number), Some(kernel)) => kernel.is_done(number),
            (CopyTicket::Numbered(_), None) => Err(putlane_core::Error::Stale("GPU copy").into()),
        }
    }
}

/// The driver may refuse to map an allocation beside an earlier one that had its address, whose unmap is then under
/// way.
fn open(context: &Arc<Context>, memory: &SharedMemory) -> Result<Mapping> {
    let may_collide = has_unfinished_unmaps();
    let mut opened = GpuMapping::open(context, memory);
    if opened.is_err() && may_collide {
        finish_unmaps_within(COLLISION_LIMIT);
        opened = GpuMapping::open(context, memory);
    }
    opened.map(UnmappedLater::new)
}

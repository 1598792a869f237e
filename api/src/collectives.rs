//! All-reduce, all-gather, reduce-scatter and broadcast on GPU memory.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use putlane_core::collective::{Call, Collective, MAX_BLOCKS, Reduction};
use putlane_core::group::CollectiveOp;
use putlane_core::memory::region::MemoryKind;
use putlane_lanes::group::blocking::{self as engine, Wishes};
use putlane_lanes::{Consumer, Profile};
use putlane_platform::cuda::ordered::{OnFailure, Stream};
use putlane_platform::cuda::{Allocation, Context};
use putlane_platform::{Error as Cause, ErrorKind};

use crate::buffer::Buffer;
use crate::error::Result;
use crate::group::Group;
use crate::process::ProcessBound;

/// Collectives among up to 8 ranks of one machine, which run as kernels.
///
/// Every rank must make the same calls in the same order, and they run one at a time in that order. All ranks get the
/// same bits, and so does a second run. Dropping this waits for the calls that are queued, and ends the group if they
/// outlast its time.
pub struct Collectives {
    // The fields are dropped in this order.
    engine: ProcessBound<engine::Collectives>,
    group: Group,
}

impl Collectives {
    /// Readies them in the primary context of the GPU with this ordinal, and proves them with known data. Collective.
    ///
    /// Their window lies in GPU memory if every rank gives that `medium` and can map the others', and else in pinned host
    /// memory. If a rank cannot start, all fail, and the group goes on.
    pub fn new(group: &Group, device: i32, medium: MemoryKind) -> Result<Self> {
        let wishes =
            Wishes { medium, max_blocks: MAX_BLOCKS, orders_graphs: true, on_failure: OnFailure::Release };
        Self::with(group, Context::primary(device), wishes)
    }

    /// Readies them in any context. A rank that has none takes part all the same, so that all fail together.
    #[doc(hidden)]
    pub fn with(
        group: &Group,
        context: putlane_platform::Result<Arc<Context>>,
        wishes: Wishes,
    ) -> Result<Self> {
        let engine = engine::Collectives::new(group.engine()?, context, wishes)?;
        Ok(Self { engine: ProcessBound::new(engine), group: group.clone() })
    }

    /// Readies them in a new group whose ranks are all on this machine. [`Group::join`] explains its arguments.
    #[doc(hidden)]
    pub fn among_local(
        rank: usize,
        ranks: usize,
        timeout: Duration,
        allgather: impl FnOnce(&[u8], &mut [u8]) -> std::result::Result<(), Box<dyn std::error::Error>>,
        context: putlane_platform::Result<Arc<Context>>,
        wishes: Wishes,
    ) -> Result<Self> {
        // With that reader, GPU memory is mapped only as far away as NCCL would write it.
        let profile = Profile { stays_local: true, reader: Consumer::Gpu, ..Profile::default() };
        Self::with(&Group::join_unless(None, profile, rank, ranks, timeout, allgather)?, context, wishes)
    }

    /// The group that they belong to.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// Where their window lies.
    pub fn medium(&self) -> Result<MemoryKind> {
        Ok(self.engine()?.team().medium)
    }

    /// Replaces every rank's buffer by the reduction of them all, and waits for that.
    pub fn all_reduce(&self, buffer: &mut Buffer, reduction: Reduction) -> Result<()> {
        self.run(Collective::AllReduce(reduction), buffer, buffer, buffer.size())
    }

    /// Reduces the inputs, which are as long as all outputs together, gives each rank its part, and waits for that.
    pub fn reduce_scatter(&self, input: &Buffer, output: &mut Buffer, reduction: Reduction) -> Result<()> {
        self.run(Collective::ReduceScatter(reduction), input, output, output.size())
    }

    /// Fills every output with all ranks' inputs in their order, and waits for that.
    pub fn all_gather(&self, input: &Buffer, output: &mut Buffer) -> Result<()> {
        self.run(Collective::AllGather, input, output, input.size())
    }

    /// Replaces every rank's buffer by the root's, and waits for that.
    pub fn broadcast(&self, buffer: &mut Buffer, root: usize) -> Result<()> {
        let root = root.try_into().unwrap_or(u32::MAX);
        self.run(Collective::Broadcast { root }, buffer, buffer, buffer.size())
    }

    /// Queues a call on a stream, which may be capturing, and does not wait. Its buffers may have any alignment.
    ///
    /// The end of the group releases its kernel, so ask [`Group::status`] before trusting the output.
    ///
    /// # Safety
    /// The stream must be a live one of their context, or NULL. That context's kernels must reach the buffers until the
    /// stream has passed the call, and a graph that holds it must not be launched once this has been dropped.
    pub unsafe fn enqueue(&self, call: Call, stream: Stream) -> Result<()> {
        let engine = self.engine()?;
        call.check(self.group.rank() as u32, self.group.ranks() as u32)?;
        self.group.status()?;
        // SAFETY: the caller has promised the stream and the buffers.
        let queued = unsafe { engine.enqueue(call, stream) };
        // The others would wait for this call.
        Ok(queued.map_err(|error| engine.group().member.fail(error))?)
    }

    /// Waits for the calls that are queued, and until every rank has called this. Collective.
    ///
    /// If either takes more than `limit`, the group ends.
    pub fn close(self, limit: Duration) -> Result<()> {
        self.close_shared(limit)
    }

    /// Closes them, for a caller that cannot prove that it has the only reference.
    #[doc(hidden)]
    pub fn close_shared(&self, limit: Duration) -> Result<()> {
        let engine = self.engine()?;
        engine.finish(limit)?;
        Ok(engine.group().meet(CollectiveOp::Deregister(0), limit)?)
    }

    #[doc(hidden)]
    #[inline]
    pub fn engine(&self) -> Result<&engine::Collectives> {
        Ok(self.engine.get("set of collectives")?)
    }

    /// The output is borrowed uniquely by our caller. If the call outlasts the group's time, the group ends.
    fn run(&self, collective: Collective, input: &Buffer, output: &Buffer, len: usize) -> Result<()> {
        let (engine, whole) = (self.engine()?, |buffer: &Buffer| buffer.part(0..buffer.size()));
        let call =
            Call { collective, input: whole(input)?.base, output: whole(output)?.base, len: len as u64 };
        if call.lengths(self.group.ranks() as u32) != [input, output].map(|buffer| buffer.size() as u64) {
            return Err(Cause::argument("the longer buffer must hold the shorter once for each rank").into());
        }
        for address in [call.input, call.output] {
            if Allocation::around(address)?.device != engine.device() {
                return Err(Cause::new(ErrorKind::Argument, "a buffer lies on another GPU").into());
            }
        }
        let stream = engine.new_stream()?;
        // SAFETY: the stream is ours, the buffers lie on its GPU, and the call is drained before they are given back.
        unsafe { self.enqueue(call, stream.raw()) }?;
        Ok(engine.finish(engine.group().member.timeout).inspect_err(|_| engine.drain())?)
    }
}

impl fmt::Debug for Collectives {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collectives").field("group", &self.group).finish_non_exhaustive()
    }
}

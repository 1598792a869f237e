//! The host copies of one call's GPU buffers, and the copying between the two.

use std::cell::Cell;
use std::ops::{ControlFlow, Deref, Range};
use std::sync::{Arc, Mutex};

use putlane_core::gpu::runs::Block;
use putlane_core::memory::region::Span;
use putlane_core::ompi::calls::{Call, Pattern};
use putlane_core::ompi::layout::Layout;
use putlane_core::ompi::operands::{Flow, Piece, Usage};
use putlane_core::ompi::positions::Positions;
use putlane_core::ompi::requests::{CallOutcome, OperationState};
use putlane_platform::Result;
use putlane_platform::cuda::Location;
use putlane_platform::cuda::blocking::{BlockingCopier, HostBlock, HostPool, Transfer};

use super::dense::DenseArguments;
use crate::library::Library;

/// Any thread may reach an operation: one marks partitions ready, say, while another waits for them.
#[derive(Clone, Default)]
pub struct SharedOperation(Arc<Mutex<Operation>>);

impl SharedOperation {
    pub fn has_other_users(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl Deref for SharedOperation {
    type Target = Mutex<Operation>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl PartialEq for SharedOperation {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// What all operations share.
pub struct StagingContext {
    pub copier: &'static BlockingCopier,
    pub library: Library,
    pub pool: HostPool,
}

/// The host copy of one buffer.
struct StagedBuffer {
    flow: Flow,
    layout: Layout,
    /// The host memory, which is one of the operation's blocks.
    host: Span,
    /// Its part of the operation's pieces.
    pieces: Range<usize>,
}

#[derive(Clone, Copy)]
enum Direction {
    ToHost,
    ToGpu,
}

/// An operation is used again and again, so its lists stop growing. Its pieces are those of a call that the program
/// has made, whose buffers MPI requires to stay valid until the operation ends.
#[derive(Default)]
pub struct Operation {
    pub state: OperationState,
    /// The pieces of each host copy, and behind them those of a buffer that is being looked at.
    pub pieces: Vec<Piece>,
    copies: Vec<StagedBuffer>,
    blocks: Vec<HostBlock>,
    /// For each host copy.
    dense: [DenseArguments; 3],
    /// If the pieces are partitions, which of them are in the program's buffer already.
    arrived: Vec<bool>,
    holds_datatypes: bool,
}

impl Operation {
    pub fn is_empty(&self) -> bool {
        self.copies.is_empty()
    }

    /// Whether it has results that are still to be delivered.
    pub fn awaits_results(&self) -> bool {
        self.state.is_active() && self.copies.iter().any(|copy| copy.flow.is_output())
    }

    /// Gives a host copy to the pieces from `first` on, and puts it in the call's `words`.
    pub fn add(
        &mut self,
        context: &StagingContext,
        (call, words): (&Call, &mut [usize]),
        (positions, Usage { flow, shares }, place): (Positions, Usage, &Location),
        first: usize,
    ) -> Result<()> {
        let mut layout = Layout::of(call, positions, &self.pieces[first..]);
        let (own, dense) = (&self.pieces[first..], &mut self.dense[self.copies.len()]);
        match (layout, positions.count.zip(positions.datatype)) {
            (Layout::Packed { len }, Some((count, datatype))) => {
                (words[count], words[datatype]) = (len as usize, context.library.datatypes.byte);
            }
            (Layout::Dense { .. }, _) => {
                let is_replaced = dense.replace(&context.library, (call, words), positions, own, shares);
                layout = if is_replaced { layout } else { Layout::mirror(own) };
            }
            _ => {}
        }
        let pieces = first..self.pieces.len();
        let block = context.pool.take(context.copier, place, layout.host_len(), layout.is_sparse())?;
        words[positions.buffer] =
            layout.translate(block.span.base, words[positions.buffer] as u64, 0) as usize;
        if call.pattern == Pattern::Partitioned {
            self.arrived.resize(pieces.len(), false);
        }
        self.copies.push(StagedBuffer { flow, layout, host: block.span, pieces });
        self.blocks.push(block);
        Ok(())
    }

    /// Lets the pieces from `first` on, a result at `base`, use the host copy of their input at `input_base`, which has
    /// the same items. Returns what stands in for `base`, or `None` if the input has no host copy.
    pub fn add_in_place(&mut self, base: u64, input_base: u64, first: usize) -> Option<u64> {
        let input = self.copies.first()?;
        let (layout, host) = (input.layout.moved(base.wrapping_sub(input_base)), input.host);
        self.copies.push(StagedBuffer { flow: Flow::Writes, layout, host, pieces: first..self.pieces.len() });
        Some(layout.translate(host.base, base, 0))
    }

    /// Lets it outlive its call, after which the program may free its datatypes.
    pub fn hold_datatypes(&mut self, context: &StagingContext) {
        // SAFETY: the call has not returned yet, so they are live.
        self.pieces.iter().for_each(|piece| unsafe { context.library.datatypes.retain(piece.datatype) });
        self.holds_datatypes = true;
    }

    /// Copies the inputs to the host. Partitions wait until they are marked ready.
    pub fn start(&mut self, context: &StagingContext) -> Result<()> {
        self.arrived.fill(false);
        for copy in self.copies.iter().filter(|copy| copy.flow.is_input() && self.arrived.is_empty()) {
            self.copy(context, copy, copy.pieces.clone(), Direction::ToHost, u64::MAX)?;
        }
        self.state.start();
        Ok(())
    }

    /// Copies the results to the GPU, unless that has been done since its start.
    pub fn deliver(&mut self, context: &StagingContext, outcome: CallOutcome) -> Result<()> {
        let (true, CallOutcome::Results { received }) = (self.state.arrive(), outcome) else { return Ok(()) };
        if !self.arrived.is_empty() {
            return (0..self.arrived.len())
                .try_for_each(|partition| self.deliver_partition(context, partition));
        }
        self.copies.iter().filter(|copy| copy.flow.is_output()).try_for_each(|copy| {
            let limit = if copy.flow == Flow::Receives { received } else { u64::MAX };
            self.copy(context, copy, copy.pieces.clone(), Direction::ToGpu, limit)
        })
    }

    /// Copies partitions of a send to the host. Open MPI reports those that do not exist.
    pub fn fill_partitions(&self, context: &StagingContext, partitions: Range<usize>) -> Result<()> {
        match self.copies.first() {
            Some(copy)
                if copy.flow.is_input() && partitions.end <= self.arrived.len() && !partitions.is_empty() =>
            {
                self.copy(context, copy, partitions, Direction::ToHost, u64::MAX)
            }
            _ => Ok(()),
        }
    }

    /// Copies a partition of a receive to the GPU, once for each start.
    pub fn deliver_partition(&mut self, context: &StagingContext, partition: usize) -> Result<()> {
        let is_due = self.arrived.get_mut(partition).is_some_and(|arrived| !std::mem::replace(arrived, true));
        match self.copies.first() {
            Some(copy) if is_due && copy.flow.is_output() => {
                self.copy(context, copy, partition..partition + 1, Direction::ToGpu, u64::MAX)
            }
            _ => Ok(()),
        }
    }

    /// Gives back all that it holds. Open MPI must be done with the host copies.
    pub fn clear(&mut self, context: &StagingContext) {
        self.copies.clear();
        self.dense.iter_mut().for_each(|dense| dense.clear(&context.library));
        self.blocks.drain(..).for_each(|block| context.pool.put_back(block));
        if std::mem::take(&mut self.holds_datatypes) {
            // SAFETY: each was retained.
            self.pieces.iter().for_each(|piece| unsafe { context.library.datatypes.release(piece.datatype) });
        }
        self.pieces.clear();
        self.arrived.clear();
        self.state.deactivate();
    }

    /// Copies the first `limit` bytes of some pieces. The gaps between their blocks are neither read nor written.
    fn copy(
        &self,
        context: &StagingContext,
        copy: &StagedBuffer,
        pieces: Range<usize>,
        direction: Direction,
        limit: u64,
    ) -> Result<()> {
        let failure = Cell::new(None);
        let copy_one = |block| {
            // SAFETY: each block lies in a piece of the program's on one side, and in the host copy on the other.
            if let Err(error) = unsafe { context.copier.copy(block) } {
                failure.set(Some(error));
            }
        };
        let mut transfer = Transfer::new(context.copier, copy.host, copy_one);
        // The last block is held back, so that data which turns out to be all in one takes a single direct copy.
        let (mut held, mut is_only, mut done) = (None::<Block>, true, 0);
        let mut visit = |span: Span, dense_offset: u64| {
            let (host, len) =
                (copy.layout.translate(copy.host.base, span.base, dense_offset), span.len.min(limit - done));
            let block = match direction {
                Direction::ToHost => Block { to: host, from: span.base, len },
                Direction::ToGpu => Block { to: span.base, from: host, len },
            };
            match &mut held {
                _ if len == 0 => {}
                Some(last) if last.to + last.len == block.to && last.from + last.len == block.from => {
                    last.len += len
                }
                Some(last) => {
                    // SAFETY: the block lies in a piece of the program's and in the host copy, and the transfer is
                    // finished below.
                    unsafe { transfer.add(std::mem::replace(last, block)) };
                    is_only = false;
                }
                None => held = Some(block),
            }
            done += len;
            if done < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let walked = self.pieces[pieces].iter().try_for_each(|piece| {
            let mut next = piece.dense_offset;
            let in_turn = |span: Span| {
                next += span.len;
                visit(span, next - span.len)
            };
            // SAFETY: the datatypes are live while their call lasts, and held after that.
            unsafe { context.library.datatypes.walk(piece, in_turn) }
        });
        match held {
            Some(block) if is_only => copy_one(block),
            // SAFETY: the block lies in a piece of the program's and in the host copy.
            Some(block) => unsafe { transfer.add(block) },
            None => {}
        }
        transfer.finish();
        failure.take().map_or(walked, Err)
    }
}

//! Checks a collective's arguments, and turns them into an exchange.
//!
//! The steps are inlined, because passing their results through memory cost a short collective a tenth of its time.

use std::time::Duration;

use putlane_core::memory::region::{MemoryKind, Span};
use putlane_core::ucc::call::{self, CollectiveBuffer, Shape};
use putlane_core::ucc::exchange::{BlockLayout, ExchangePattern, Operand};
use putlane_core::ucc::schedule::{Exchange, ExchangeMemory, MappedRange};
use putlane_lanes::ucc::{Handles, Membership, Plan};
use putlane_platform::Result;
use putlane_platform::memory::{Hint, classify};

use crate::abi::{self, Address, BufferInfo, Callback};
use crate::arguments::CollectiveArguments;

impl CollectiveArguments<'_> {
    /// The pattern, if what all ranks pass alike says that this runs as puts.
    pub fn pattern(&self, membership: Membership) -> Option<ExchangePattern> {
        self.call
            .pattern()
            .filter(|_| self.raw().buffer(CollectiveBuffer::Target).count >= membership.size as u64)
    }

    /// Fills in `plan`, and lists the ids of the target mappings by rank. False if only libucc can reach the memory or
    /// knows the datatype.
    ///
    /// # Safety
    /// The pattern and the membership must be those of these arguments and their team.
    #[inline(always)]
    pub unsafe fn plan(
        &self,
        pattern: ExchangePattern,
        membership: Membership,
        label: u64,
        handles: &Handles,
        plan: &mut Plan,
        targets: &mut Vec<u64>,
    ) -> Result<bool> {
        let raw = self.raw();
        // SAFETY: the caller has promised that the membership is that of these arguments' team.
        let array = |buffer| unsafe { self.array(buffer, membership.size, handles) };
        let blocks = array(CollectiveBuffer::Target).map_err(|error| error.during("dst_memh"))?;
        for (rank, &block) in blocks.iter().enumerate() {
            let handle =
                handles.usable(block).map_err(|error| error.during(format_args!("dst_memh[{rank}]")))?;
            if handle.mapping.offloaded {
                return Ok(false);
            }
            targets.push(handle.mapping.id);
        }
        let Some((target, target_gpu)) = describe(raw.buffer(CollectiveBuffer::Target))? else {
            return Ok(false);
        };
        let mut source = None;
        if !self.call.is_in_place() {
            let Some(described) = describe(raw.buffer(CollectiveBuffer::Source))? else { return Ok(false) };
            source = Some(described);
        }
        let layout = BlockLayout::new(
            pattern,
            source.map(|(source, _)| source),
            target,
            membership.rank,
            membership.size,
        )?;
        let target =
            around(layout.target, handles, blocks[membership.rank]).map_err(|error| error.during("dst"))?;
        let target = ExchangeMemory { kind: kind_on(target_gpu), mapping: Some(target) };
        let source_block = match self.call.shape(CollectiveBuffer::Source) {
            Shape::Absent => None,
            Shape::Local => Some(raw.handles[CollectiveBuffer::Source as usize]),
            Shape::Global => Some(
                array(CollectiveBuffer::Source).map_err(|error| error.during("src_memh"))?[membership.rank],
            ),
        };
        let mapping = source_block.map(|block| around(layout.source, handles, block)).transpose();
        let mapping = mapping.map_err(|error| error.during("src"))?;
        let gpus = [source.and_then(|(_, gpu)| gpu), target_gpu];
        let source = source.map_or(target, |(_, gpu)| ExchangeMemory { kind: kind_on(gpu), mapping });
        // A time that is too long to count never comes.
        let timeout = self.call.has_timeout().then(|| Duration::try_from_secs_f64(raw.timeout.max(0.0)).ok());
        *plan = Plan {
            exchange: Exchange { tag: call::tag(label, targets), layout, source, target },
            gpus,
            is_persistent: self.call.is_persistent(),
            timeout: timeout.flatten(),
            callback: if self.call.has_callback() { raw.callback } else { Callback::default() },
        };
        Ok(true)
    }
}

/// The mapping of a handle, which must be ours and hold all of `span`.
#[inline(always)]
fn around(span: Span, handles: &Handles, block: Address) -> Result<MappedRange> {
    let mapping = handles.own(block)?.mapping;
    mapping.span.offset_of(span)?;
    Ok(MappedRange { id: mapping.id, span: mapping.span })
}

#[inline(always)]
fn kind_on(gpu: Option<i32>) -> MemoryKind {
    if gpu.is_some() { MemoryKind::Gpu } else { MemoryKind::Host }
}

/// A buffer, with the ordinal of its GPU if it is on one. `None` if it is for libucc alone.
#[inline(always)]
fn describe(info: &BufferInfo) -> Result<Option<(Operand, Option<i32>)>> {
    let address = info.address as u64;
    let gpu_by = |hint| -> Result<Option<i32>> {
        Ok(classify(Span { base: address, len: 1 }, hint)?.map(|allocation| allocation.device))
    };
    let gpu = match info.memory {
        abi::HOST => None,
        abi::CUDA | abi::CUDA_MANAGED => gpu_by(Hint::Stated(MemoryKind::Gpu))?,
        abi::UNKNOWN_MEMORY => gpu_by(Hint::GpuIfKnown)?,
        _ => return Ok(None),
    };
    Ok(call::element_size(info.datatype)
        .map(|element| (Operand { address, count: info.count, element }, gpu)))
}

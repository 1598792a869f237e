//! Checks a collective's arguments, and turns them into an exchange.
//!
//! The steps are inlined, because passing their results through memory cost a short collective a tenth of its time.

use std::time::Duration;

use putlane_core::exchange::{Layout, Operand, Pattern};
use putlane_core::region::{MemoryKind, Span};
use putlane_core::schedule::{Exchange, Mapped, Memory};
use putlane_core::ucc::call::{self, Buffer, Shape};
use putlane_lanes::ucc::{Handles, Membership, Plan};
use putlane_platform::Result;
use putlane_platform::memory::{Hint, classify};

use crate::abi::{self, Address, BufferInfo, Callback};
use crate::arguments::Arguments;

impl Arguments<'_> {
    /// The pattern, if what all ranks pass alike says that this runs as puts.
    pub fn pattern(&self, membership: Membership) -> Option<Pattern> {
        self.call.pattern().filter(|_| self.raw().buffer(Buffer::Target).count >= membership.size as u64)
    }

    /// `None` if only libucc can reach the memory or knows the datatype. The ids of the target mappings go into
    /// `targets`, by rank.
    ///
    /// # Safety
    /// The pattern and the membership must be those of these arguments and their team.
    pub unsafe fn plan(
        &self,
        pattern: Pattern,
        membership: Membership,
        label: u64,
        handles: &Handles,
        targets: &mut Vec<u64>,
    ) -> Result<Option<Plan>> {
        let raw = self.raw();
        // SAFETY: the caller's promise.
        let array = |buffer| unsafe { self.array(buffer, membership.size, handles) };
        let blocks = array(Buffer::Target).map_err(|error| error.during("dst_memh"))?;
        for (rank, &block) in blocks.iter().enumerate() {
            let handle =
                handles.usable(block).map_err(|error| error.during(format_args!("dst_memh[{rank}]")))?;
            if handle.mapping.offloaded {
                return Ok(None);
            }
            targets.push(handle.mapping.id);
        }
        let Some((target, target_kind)) = describe(raw.buffer(Buffer::Target))? else { return Ok(None) };
        let mut source = None;
        if !self.call.is_in_place() {
            let Some(described) = describe(raw.buffer(Buffer::Source))? else { return Ok(None) };
            source = Some(described);
        }
        let layout =
            Layout::new(pattern, source.map(|(source, _)| source), target, membership.rank, membership.size)?;
        let target =
            around(layout.target, handles, blocks[membership.rank]).map_err(|error| error.during("dst"))?;
        let target = Memory { kind: target_kind, mapping: Some(target) };
        let source_block = match self.call.shape(Buffer::Source) {
            Shape::Absent => None,
            Shape::Local => Some(raw.handles[Buffer::Source as usize]),
            Shape::Global => {
                Some(array(Buffer::Source).map_err(|error| error.during("src_memh"))?[membership.rank])
            }
        };
        let mapping = source_block.map(|block| around(layout.source, handles, block)).transpose();
        let mapping = mapping.map_err(|error| error.during("src"))?;
        let source = source.map_or(target, |(_, kind)| Memory { kind, mapping });
        // A time that is too long to count never comes.
        let timeout = self.call.has_timeout().then(|| Duration::try_from_secs_f64(raw.timeout.max(0.0)).ok());
        Ok(Some(Plan {
            exchange: Exchange { tag: call::tag(label, targets), layout, source, target },
            is_persistent: self.call.is_persistent(),
            timeout: timeout.flatten(),
            callback: if self.call.has_callback() { raw.callback } else { Callback::default() },
        }))
    }
}

/// The mapping of a handle, which must be ours and hold all of `span`.
#[inline(always)]
fn around(span: Span, handles: &Handles, block: Address) -> Result<Mapped> {
    let mapping = handles.own(block)?.mapping;
    mapping.span.offset_of(span)?;
    Ok(Mapped { id: mapping.id, span: mapping.span })
}

#[inline(always)]
fn describe(info: &BufferInfo) -> Result<Option<(Operand, MemoryKind)>> {
    let address = info.address as u64;
    let hint = match info.memory {
        abi::HOST => Hint::Stated(MemoryKind::Host),
        abi::CUDA | abi::CUDA_MANAGED => Hint::Stated(MemoryKind::Gpu),
        abi::UNKNOWN_MEMORY => Hint::GpuIfKnown,
        _ => return Ok(None),
    };
    let kind = if classify(Span { base: address, len: 1 }, hint)?.is_some() {
        MemoryKind::Gpu
    } else {
        MemoryKind::Host
    };
    Ok(call::element_size(info.datatype)
        .map(|element| (Operand { address, count: info.count, element }, kind)))
}

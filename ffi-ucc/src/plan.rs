//! Checks a collective's arguments, and turns them into an exchange.
//!
//! The steps are inlined, because passing their results through memory cost a short collective a tenth of its time.

use std::time::Duration;

use putlane_core::exchange::{Layout, Operand, Pattern};
use putlane_core::region::{MemoryKind, Span};
use putlane_core::ucc::call::{self, Buffer, Call, Shape};
use putlane_lanes::mesh::{Exchange, Mapped, Memory};
use putlane_platform::Result;
use putlane_platform::cuda::Allocation;

use crate::abi::{self, Address, BufferInfo, Callback, CollectiveArgs};
use crate::handles::Handles;
use crate::team::Place;

/// All that a request needs of its arguments.
#[derive(Clone, Copy)]
pub struct Plan {
    pub exchange: Exchange,
    pub is_persistent: bool,
    pub timeout: Option<Duration>,
    pub callback: Callback,
}

/// One rank's arguments to `ucc_collective_init`.
pub struct Arguments<'a> {
    pub call: Call,
    pub raw: &'a CollectiveArgs,
}

impl Arguments<'_> {
    /// The pattern, if what all ranks pass alike says that this runs as puts.
    pub fn pattern(&self, place: Place) -> Option<Pattern> {
        self.call.pattern().filter(|_| self.raw.buffer(Buffer::Target).count >= place.size as u64)
    }

    /// `None` if only libucc can reach the memory or knows the datatype. The ids of the target mappings go into
    /// `targets`, by rank.
    ///
    /// # Safety
    /// The arguments must be as `ucc_collective_init` takes them.
    pub unsafe fn plan(
        &self,
        pattern: Pattern,
        place: Place,
        label: u64,
        handles: &Handles,
        targets: &mut Vec<u64>,
    ) -> Result<Option<Plan>> {
        let raw = self.raw;
        // SAFETY: the caller's promise.
        let array = |buffer| unsafe { handles.array(raw.handles[buffer as usize], place.size) };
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
        let source = match self.call.is_in_place() {
            true => None,
            false => match describe(raw.buffer(Buffer::Source))? {
                None => return Ok(None),
                source => source,
            },
        };
        let layout = Layout::new(pattern, source.map(|(source, _)| source), target, place.rank, place.size)?;
        let target =
            around(layout.target, handles, blocks[place.rank]).map_err(|error| error.during("dst"))?;
        let target = Memory { kind: target_kind, mapping: Some(target) };
        let source_block = match self.call.shape(Buffer::Source) {
            Shape::Absent => None,
            Shape::Local => Some(raw.handles[Buffer::Source as usize]),
            Shape::Global => {
                Some(array(Buffer::Source).map_err(|error| error.during("src_memh"))?[place.rank])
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

/// The mapping behind a handle, which must be ours and hold all of `span`.
#[inline(always)]
fn around(span: Span, handles: &Handles, block: Address) -> Result<Mapped> {
    let mapping = handles.own(block)?.mapping;
    mapping.span.offset_of(span)?;
    Ok(Mapped { id: mapping.id, span: mapping.span })
}

#[inline(always)]
fn describe(info: &BufferInfo) -> Result<Option<(Operand, MemoryKind)>> {
    let address = info.address as u64;
    let kind = match info.memory {
        abi::CUDA | abi::CUDA_MANAGED => Allocation::around(address).map(|_| MemoryKind::Gpu)?,
        abi::UNKNOWN_MEMORY if has_cuda() && Allocation::around(address).is_ok() => MemoryKind::Gpu,
        abi::HOST | abi::UNKNOWN_MEMORY => MemoryKind::Host,
        _ => return Ok(None),
    };
    Ok(call::element_size(info.datatype)
        .map(|element| (Operand { address, count: info.count, element }, kind)))
}

/// A process that has not loaded the driver has no GPU memory, and must not get the driver from us.
fn has_cuda() -> bool {
    // SAFETY: the name ends in NUL, nothing is loaded, and the reference that this takes is given back.
    unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        !driver.is_null() && libc::dlclose(driver) == 0
    }
}

//! Gives libucc its own handles for a collective that it runs.

use putlane_core::ucc::call::{CollectiveBuffer, Shape};
use putlane_lanes::ucc::Handles;
use putlane_platform::Result;

use crate::abi::{Address, CollectiveArgs};
use crate::arguments::CollectiveArguments;

/// libucc's handles in one request. It keeps pointers to these arrays until finalize.
#[derive(Default)]
pub struct Forwarded {
    natives: [Vec<Address>; 2],
    /// One of them has been unmapped, and libucc would follow it.
    pub is_stale: bool,
}

impl Forwarded {
    pub fn uses(&self, native: Address) -> bool {
        self.natives.iter().any(|natives| natives.contains(&native))
    }

    /// A copy of the arguments for libucc, and what must outlive its request.
    ///
    /// # Safety
    /// `ranks` must be the size of the team.
    pub unsafe fn translate(
        given: &CollectiveArguments,
        ranks: usize,
        handles: &Handles,
    ) -> Result<(CollectiveArgs, Self)> {
        let (mut copy, mut call, mut forwarded) = (*given.raw(), given.call, Self::default());
        for (buffer, name) in CollectiveBuffer::BOTH.into_iter().zip(["src_memh", "dst_memh"]) {
            let field = given.raw().handles[buffer as usize];
            let shape = given.call.forwarded_shape(buffer, || handles.get(field).is_some());
            let natives = || {
                let blocks = match (shape, given.call.shape(buffer)) {
                    (Shape::Absent, _) => &[][..],
                    (Shape::Local, _) => &[field],
                    // SAFETY: the caller has promised that `ranks` is the size of the team, and the field is flagged.
                    (Shape::Global, Shape::Global) => unsafe { given.array(buffer, ranks, handles) }?,
                    (Shape::Global, _) => given.unflagged_array(buffer, ranks)?,
                };
                blocks.iter().map(|&block| Ok(handles.usable(block)?.native)).collect::<Result<Vec<_>>>()
            };
            let natives = natives().map_err(|error| error.during(name))?;
            copy.handles[buffer as usize] = match natives[..] {
                _ if natives.is_empty() || natives.contains(&0) => {
                    call = call.without(buffer);
                    0
                }
                [native] if shape == Shape::Local => native,
                _ => natives.as_ptr() as Address,
            };
            forwarded.natives[buffer as usize] = natives;
        }
        (copy.mask, copy.flags) = (call.mask, call.flags);
        Ok((copy, forwarded))
    }
}

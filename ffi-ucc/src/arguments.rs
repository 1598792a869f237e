//! One rank's arguments to `ucc_collective_init`, and the arrays of handles in them.

use putlane_core::ucc::call::{CollectiveBuffer, CollectiveCall};
use putlane_lanes::ucc::{Handles, unknown_handle};
use putlane_platform::{Error, Result};

use crate::abi::{Address, CollectiveArgs};
use crate::probe::Probe;

pub struct CollectiveArguments<'a> {
    pub call: CollectiveCall,
    raw: &'a CollectiveArgs,
}

impl<'a> CollectiveArguments<'a> {
    /// # Safety
    /// They must be as `ucc_collective_init` takes them, and the application must be inside that call.
    pub unsafe fn new(call: CollectiveCall, raw: &'a CollectiveArgs) -> Self {
        Self { call, raw }
    }

    pub fn raw(&self) -> &'a CollectiveArgs {
        self.raw
    }

    /// The blocks in a field that the caller has flagged as an array of handles.
    ///
    /// # Safety
    /// `ranks` must be the size of the team, and the field must be flagged.
    #[inline]
    pub unsafe fn array(
        &self,
        buffer: CollectiveBuffer,
        ranks: usize,
        handles: &Handles,
    ) -> Result<&'a [Address]> {
        let array = self.raw.handles[buffer as usize];
        if array == 0 || !array.is_multiple_of(align_of::<Address>()) || handles.get(array).is_some() {
            return Err(Error::argument(format_args!("{array:#x} is not an array of handles")));
        }
        // SAFETY: the caller has promised that the field is flagged as an array, and such an array has an entry for
        // each rank.
        Ok(unsafe { std::slice::from_raw_parts(array as *const Address, ranks) })
    }

    /// A buffer's handle for each rank, from a field that the caller has not flagged as an array.
    pub fn unflagged_array(&self, buffer: CollectiveBuffer, ranks: usize) -> Result<&'a [Address]> {
        let array = self.raw.handles[buffer as usize];
        // SAFETY: any bits make an address, and the application is inside its call.
        unsafe { Probe::at(array).first(ranks) }.ok_or_else(|| unknown_handle(array))
    }
}

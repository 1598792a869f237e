//! One get: a copy where the target is mapped, and otherwise a request that its owner answers.

use std::time::Duration;

use putlane_core::group::rma::Put;
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_platform::cuda::ordered::GpuPut;
use putlane_platform::host::{CopyRange, HostCopy, Stores};
use putlane_platform::memory::{Hint, classify};
use putlane_platform::os::wait::Waiter;
use putlane_platform::{Result, boundary};

use super::group::BlockingGroup;
use super::target::Target;
use super::ticket::Ticket;

impl BlockingGroup {
    /// Starts to copy from `offset` in a target. `None` if no room for that was made within `limit`, which may be zero.
    ///
    /// # Safety
    /// The target must be this group's. The destination must be writable until the get has ended, or the group has
    /// failed and its GPU has settled, and by the CPU if the target is host memory.
    pub unsafe fn get(
        &self,
        target: &Target,
        offset: u64,
        destination: Span,
        limit: Duration,
    ) -> Result<Option<Ticket>> {
        let (member, memory) = (&self.member, &target.memory);
        member.status()?;
        let Span { base: to, len } = destination;
        memory.check(&Put { offset, len, signal: None })?;
        if len == 0 {
            return Ok(Some(Ticket::Landed));
        } else if to == 0 {
            return Err(boundary::null("destination"));
        }
        let is_from_gpu = memory.kind == MemoryKind::Gpu;
        let allocation = if is_from_gpu { classify(destination, Hint::GpuIfKnown)? } else { None };
        let ticket = match (memory.address.map(|base| base + offset), self.gpu.get()) {
            (Some(from), _) if !is_from_gpu => {
                let (to, from) = (to as *mut u8, from as *const u8);
                let copy =
                    HostCopy { to, from, len: len as usize, stores: Stores::Racing(CopyRange::Source) };
                // SAFETY: the caller's destination is writable by the CPU, and the offsets have been checked.
                unsafe { self.copy_mapped(copy) };
                Ticket::Landed
            }
            (Some(from), Some(gpu)) => {
                gpu.check_reach(allocation, "destination")?;
                // SAFETY: the caller keeps the destination, and a target is dropped only once the GPU has settled.
                let queued =
                    unsafe { gpu.put(None, GpuPut { to, from, len, is_from_gpu: false, signal: None }) };
                Ticket::OnGpu(
                    queued.and_then(|()| gpu.give_ticket()).map_err(|error| self.fail_on_gpu(error))?,
                )
            }
            _ => {
                let destination = self.buffer_ref(memory.rank, destination, allocation)?;
                return member.wait(&mut Waiter::new(limit), |state| {
                    state.failure()?;
                    // SAFETY: the caller keeps the destination writable until the get has ended or the group has
                    // failed.
                    let receipt = unsafe { state.relay.get(memory.region, offset, &destination) }?;
                    member.drive_with(state, memory.rank);
                    Ok(receipt.map(|receipt| Ticket::of(memory.rank, receipt)))
                });
            }
        };
        target.count(len);
        Ok(Some(ticket))
    }
}

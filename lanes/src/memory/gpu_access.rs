//! How our copiers reach one of the application's GPU allocations.

use std::sync::Arc;

use putlane_core::memory::region::Span;
use putlane_platform::Result;
use putlane_platform::cuda::{Allocation, Attachment, Context, SharedCopier};
use putlane_platform::log::{self, Topic};

use crate::runtime::resources::{Consumer, CopyContext, Process, Resources};

/// `cudaMalloc` memory, as the helper process maps it.
struct InHelper {
    copier: SharedCopier,
    address: u64,
    _attachment: Attachment,
}

impl InHelper {
    fn open(resources: &Resources, owner: u64, allocation: Allocation) -> Result<Self> {
        let (export, copier) = (allocation.export()?, resources.copier(allocation.device, Process::Helper)?);
        let mut attachment = copier.attach(&export.shared(allocation.origin(owner), allocation.span.len));
        Ok(Self { copier, address: attachment.wait()?, _attachment: attachment })
    }
}

pub struct GpuAccess {
    pub allocation: Allocation,
    /// The copier in this process, which can also read host memory.
    pub home: SharedCopier,
    /// That copier's.
    pub context: Arc<Context>,
    in_helper: Option<InHelper>,
}

impl GpuAccess {
    /// It may wait for the application's context, a new one and the helper, so the caller must hold no lock.
    pub(super) fn new(resources: &Resources, owner: u64, allocation: Allocation) -> Result<Self> {
        let home = resources.copier(allocation.device, Process::This)?;
        let context = home.context().ok_or(putlane_core::Error::Stale("CUDA context"))?;
        let mut access = Self { allocation, home, context, in_helper: None };
        if resources.profile.context == CopyContext::Primary {
            return Ok(access);
        }
        if allocation.legacy {
            match InHelper::open(resources, owner, allocation) {
                Ok(in_helper) => access.in_helper = Some(in_helper),
                // NCCL cannot do without the buffer. A caller of our own API can be told instead.
                Err(error) if resources.profile.reader == Consumer::Gpu => log::notice(
                    Topic::Trouble("helper"),
                    format_args!(
                        "cudaMalloc memory is copied without the helper, and waits for cudaFree: {error}"
                    ),
                ),
                Err(error) => return Err(error),
            }
        } else if allocation.context != 0 {
            log::warn("copies of managed memory wait while the application is in a call such as cudaFree");
        }
        Ok(access)
    }

    /// The copier that moves these addresses, and where they start for it.
    pub fn resolve(&self, span: Span) -> (&SharedCopier, u64) {
        match (&self.in_helper, self.allocation.span.offset_of(span)) {
            (Some(helper), Ok(offset)) => (&helper.copier, helper.address + offset),
            _ => (&self.home, span.base),
        }
    }
}

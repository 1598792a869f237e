//! The `cuda` lane: one copy into the peer's GPU buffer, which is imported by VMM descriptor or legacy IPC handle.
//!
//! Where there is no such import, [`Copies`] stages the message in pinned memory, which is the `cuda-staged` lane.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;

use putlane_core::base::lanes::LaneId;
use putlane_core::memory::region::{RegionKey, Span};
use putlane_platform::cuda::{Allocation, Attachment, GpuExport};
use putlane_platform::{Result, log};

use super::ticket::{RemoteBuffer, Resolution};
use crate::memory::copies::{Copies, LocalBuffer, QueueIndex};
use crate::memory::{ImportedRegion, LaneKey};

/// `None` for memory that cannot be exported, such as managed memory.
pub fn make_key(allocation: &Allocation) -> Option<LaneKey> {
    let unexported = |error| log::info(format_args!("a GPU buffer will be staged: {error}"));
    let GpuExport { key, descriptor } = allocation.export().map_err(unexported).ok()?;
    let descriptor = descriptor.map(|file| Arc::new(file) as Arc<dyn AsFd + Send + Sync>);
    Some(LaneKey { lane: LaneId::Cuda, bytes: key, descriptor, _registration: None })
}

/// The peer's regions, as each of the connection's copiers maps them from its first put on.
#[derive(Default)]
pub struct CudaLane {
    attachments: HashMap<(RegionKey, QueueIndex), Mapping>,
}

struct Mapping {
    /// It stays until its region is forgotten, even if it is refused.
    attachment: Option<Attachment>,
    /// The address to write, or why there is none. `None` while the helper has not answered.
    outcome: Option<Result<u64>>,
}

impl Mapping {
    fn new(attachment: Result<Attachment>) -> Self {
        match attachment {
            Ok(attachment) => Self { attachment: Some(attachment), outcome: None },
            Err(error) => Self { attachment: None, outcome: Some(Err(error)) },
        }
    }

    #[cold]
    fn poll(&mut self, copies: &Copies, queue: QueueIndex) {
        let Some(attachment) = &mut self.attachment else { return };
        self.outcome = match attachment.poll() {
            Ok(address) => address.map(|address| copies.admit(queue, attachment).map(|()| address)),
            Err(error) => {
                let advice = "the peer's GPU must be visible here, and allow peer access";
                Some(Err(error.clone().followed_by(format_args!("; {advice}"))))
            }
        };
    }
}

impl CudaLane {
    pub fn resolve<'a>(
        &'a mut self,
        copies: &Copies,
        import: &'a ImportedRegion,
        source: &LocalBuffer,
        target: Span,
    ) -> Resolution<'a> {
        let Some(queue) = source.queue.or(copies.home_queue()) else {
            return Resolution::Refused(&"this side has no GPU buffers");
        };
        let attach = || Mapping::new(import.attach(copies.copier(queue)));
        let mapping = self.attachments.entry((import.region, queue)).or_insert_with(attach);
        if mapping.outcome.is_none() {
            mapping.poll(copies, queue);
        }
        match &mapping.outcome {
            Some(Ok(base)) => {
                let address = base + (target.base - import.allocation.base);
                Resolution::Ready(RemoteBuffer { region: import.region, address, queue: Some(queue) })
            }
            None => Resolution::Pending,
            Some(Err(error)) => Resolution::Refused(error),
        }
    }

    pub fn forget(&mut self, region: RegionKey) {
        self.attachments.retain(|&(attached, _), _| attached != region);
    }
}

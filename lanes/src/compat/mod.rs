//! Released names that have moved or been replaced. Nothing in putlane uses them.
#![allow(deprecated)]

#[deprecated(note = "use `putlane_platform::cuda`")]
pub mod cuda;
#[deprecated(note = "use `putlane_api`")]
pub mod window;

use std::sync::Arc;

use putlane_platform::Result;
#[deprecated(note = "moved to `putlane_platform::host`")]
pub use putlane_platform::host::shareable;
#[deprecated(note = "moved to `putlane_platform::ucx`")]
pub use putlane_platform::ucx::{installed_version as ucx_version, transports as ucx_transports};
#[deprecated(note = "moved to `putlane_platform`")]
pub use putlane_platform::{boundary, cu, devices, loaded, lock, log, settings, storage};

use crate::resources::{CopyContext, Profile, Reader};
use crate::runtime::Runtime;

impl Runtime {
    /// Reads the settings and finds the devices. The program may poll the destination of any message of up to
    /// `polled_limit` bytes, so those are written in whole words.
    #[deprecated(note = "use `Runtime::start`")]
    pub fn new(polled_limit: u64) -> Result<Arc<Self>> {
        Self::start(profile(polled_limit, CopyContext::Own))
    }

    /// As [`Self::new`], with GPU copies from the application's primary CUDA context.
    #[deprecated(note = "use `Runtime::start`")]
    pub fn in_primary_context(polled_limit: u64) -> Result<Arc<Self>> {
        Self::start(profile(polled_limit, CopyContext::Primary))
    }
}

fn profile(polled_up_to: u64, context: CopyContext) -> Profile {
    Profile { polled_up_to, reader: if polled_up_to > 0 { Reader::Gpu } else { Reader::Cpu }, context }
}

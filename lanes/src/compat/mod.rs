//! Released names that have moved or been replaced. Nothing in putlane uses them.

pub use putlane_platform::host::shareable;
pub use putlane_platform::ucx::{installed_version as ucx_version, transports as ucx_transports};
pub use putlane_platform::{boundary, cu, devices, loaded, lock, log, settings, storage};

/// Moved to `putlane_platform::cuda`.
pub mod cuda {
    pub use putlane_platform::cuda::*;

    /// Moved to `putlane_platform::cuda::blocking`.
    pub mod guest {
        pub use putlane_platform::cuda::Location as Place;
        pub use putlane_platform::cuda::blocking::{BlockingCopier as Guest, Transfer};
    }
}

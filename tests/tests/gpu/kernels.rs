//! The kernels' results, where the driver runs their PTX.

use putlane_tests::needs::has_gpu;
use putlane_tests::process::{Setup, isolated};

putlane_tests::kernel_tests!(|check: fn()| has_gpu().then(|| isolated(&Setup::default(), check)));

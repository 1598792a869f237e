//! The kernels' results, where the fake driver runs their source on the CPU.

use putlane_tests::process::{Setup, isolated};

putlane_tests::kernel_tests!(|check: fn()| isolated(&Setup::default().fake_gpu(), check));

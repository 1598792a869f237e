//! The C API, as C programs use it.

mod examples;
mod libraries;
mod scenarios;

use putlane_tests::needs::has_tool;

/// Whether make has built the examples, which it does through pkg-config as a user would.
fn has_examples() -> bool {
    has_tool("pkg-config", "pkg-config --version")
}

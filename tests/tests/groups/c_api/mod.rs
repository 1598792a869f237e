//! The C API, as C programs use it.

mod examples;
mod libraries;
mod scenarios;

use putlane_tests::needs::has_tool;

/// They are built as a user builds them.
fn has_examples() -> bool {
    has_tool("pkg-config", "pkg-config --version")
}

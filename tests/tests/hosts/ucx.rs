//! Our declarations of UCX's interface, against the headers of each installation.

use std::fmt::Write;
use std::path::Path;

use putlane_tests::capi::run_c;
use putlane_tests::hosts::Ucx;
use putlane_tests::needs::has_package;

fn ucx_declarations_match(which: Ucx) {
    let prefix = match which {
        Ucx::System => {
            has_package("libucx-dev", Path::new("/usr/include/ucp").exists()).then(|| "/usr".into())
        }
        Ucx::CondaForge => which.prefix(),
    };
    let Some(include) = prefix.map(|prefix| prefix.join("include")) else { return };
    let mut source =
        String::from("#include <stddef.h>\n#include <ucp/api/ucp.h>\nint main(void) { return 0; }\n");
    let mut require =
        |condition: String| writeln!(source, "_Static_assert({condition}, \"{condition}\");").unwrap();
    for (name, value) in ucx_sys::CONSTANTS {
        require(format!("{name} == {value}"));
    }
    for (structure, field, offset, size) in ucx_sys::FIELDS {
        require(format!("offsetof({structure}, {field}) == {offset}"));
        require(format!("sizeof((({structure} *)0)->{field}) == {size}"));
    }
    run_c(&source, &["-isystem", include.to_str().unwrap()]);
}

#[test]
fn ucx_declarations_match_the_systems_headers() {
    ucx_declarations_match(Ucx::System);
}

#[test]
fn ucx_declarations_match_conda_forges_headers() {
    ucx_declarations_match(Ucx::CondaForge);
}

//! The files that are generated from source must be current. `make generated` rewrites them.

use std::fmt::Write;
use std::fs;
use std::process::Command;

use putlane_platform::settings::DECLARATIONS;
use putlane_tests::assert_current;
use putlane_tests::needs::has_tool;
use putlane_tests::ompi::Job;
use putlane_tests::ompi::table::{self, Column, SETUPS};
use putlane_tests::paths::root;

#[test]
fn each_shim_has_a_current_header() {
    for folder in fs::read_dir(root()).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap())
    {
        let Some(shim) = folder.strip_prefix("ffi-") else { continue };
        let mut config = cbindgen::Config::from_file(root().join("cbindgen.toml")).unwrap();
        config.export.prefix = Some("putlane_".into());
        let mut header = root().join(format!("include/putlane/{}.h", shim.replace('-', "_")));
        if shim == "putlane" {
            config = cbindgen::Config::from_file(root().join("ffi-putlane/cbindgen.toml")).unwrap();
            header = root().join("include/putlane.h");
        }
        let mut text = Vec::new();
        let builder = match shim {
            "nccl" => cbindgen::Builder::new().with_src(root().join("ffi-nccl/front/lib.rs")),
            _ => cbindgen::Builder::new().with_crate(root().join(&folder)),
        };
        builder.with_config(config).generate().unwrap().write(&mut text);
        assert_current(&header, std::str::from_utf8(&text).unwrap());
    }
}

fn headers_compile(language: [&str; 2]) {
    let shims = fs::read_dir(root().join("include/putlane")).unwrap().map(|entry| entry.unwrap().path());
    for header in shims.chain([root().join("include/putlane.h")]) {
        let flags = ["-Wall", "-Wextra", "-Werror", "-fsyntax-only", "/dev/null", "-include"];
        assert!(Command::new("cc").args(language).args(flags).arg(&header).status().unwrap().success());
    }
}

#[test]
fn each_header_compiles_as_c() {
    headers_compile(["-std=c99", "-xc"]);
}

#[test]
fn each_header_compiles_as_cpp() {
    if has_tool("g++", "cc -xc++ -fsyntax-only /dev/null") {
        headers_compile(["-std=c++11", "-xc++"]);
    }
}

#[test]
fn the_settings_page_is_current() {
    let mut page = String::from(
        "# Settings\n\n<!-- Generated from platform/src/settings.rs by `make generated`. -->\n\n\
         Settings are environment variables. Letter case and surrounding spaces do not matter in a value, `1`, `true` \
         and `yes`\nmean `on`, and sizes take `K`, `M` or `G`. Any other value is refused with the variable's name and \
         what it takes.\n[networks.md](networks.md#interfaces) and [rdma.md](rdma.md#settings) have those of NCCL and UCX that putlane follows.\n\n\
         | variable | default | takes | meaning |\n|---|---|---|---|\n",
    );
    for setting in DECLARATIONS {
        writeln!(
            page,
            "| `{}` | `{}` | {} |{} |",
            setting.name, setting.default, setting.takes, setting.meaning
        )
        .unwrap();
    }
    assert_current(&root().join("docs/settings.md"), &page);
}

#[test]
#[ignore = "run `make test-all`"]
fn the_table_of_open_mpis_calls_is_current() {
    let run = |&(_, host, pml)| Some(Column::of(Job::stock(host)?.fake_gpu().on_shared_memory(pml)));
    let Some(columns) = SETUPS.iter().map(run).collect::<Option<Vec<_>>>() else { return };
    assert_current(&table::path(), &table::page_with(&columns));
}

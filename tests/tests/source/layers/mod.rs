//! Imports point one way, between the crates of the workspace and between the modules of each.

mod graph;
mod resolve;
mod source;

use std::path::{Path, PathBuf};
use std::process::Command;

use putlane_tests::paths::root;
use serde_json::Value;
use source::{Modules, read_crate};
use tempfile::TempDir;

/// What cargo says about each member of the workspace.
fn members() -> Vec<Value> {
    let mut cargo = Command::new(env!("CARGO"));
    let output =
        cargo.args(["metadata", "--no-deps", "--format-version", "1"]).current_dir(root()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let members = metadata["packages"].as_array().unwrap().clone();
    assert!(members.iter().any(|member| member["name"] == "putlane-core"));
    members
}

fn folder_of(member: &Value) -> &Path {
    Path::new(member["manifest_path"].as_str().unwrap()).parent().unwrap()
}

/// The modules of every library and program, without the tests.
fn workspace() -> Modules {
    let mut modules = Modules::new();
    for target in members().iter().flat_map(|member| member["targets"].as_array().unwrap()) {
        let name = target["name"].as_str().unwrap().replace('-', "_");
        let name = match target["kind"][0].as_str().unwrap() {
            "test" | "bench" | "example" | "custom-build" => continue,
            // A program may have the name of a library, and no path can name it.
            "bin" => format!("{name}[bin]"),
            _ => name,
        };
        read_crate(&mut modules, &name, Path::new(target["src_path"].as_str().unwrap()));
    }
    modules
}

#[track_caller]
fn assert_none(faults: &[String], rule: &str) {
    assert!(faults.is_empty(), "{rule}:\n{}", faults.join("\n"));
}

#[test]
fn no_modules_import_each_other() {
    assert_none(&graph::cycles(&workspace()), "these modules import each other");
}

/// A crate may depend only on those of a lower layer. Crates are named by their folders.
fn layer(folder: &str) -> u8 {
    match folder {
        "kernels" | "nccl-sys" | "ucx-sys" | "ffi-nccl/functions" => 0,
        "core" => 1,
        "platform" => 2,
        "lanes" => 3,
        "api" => 4,
        "cli" => 5,
        _ if folder.starts_with("ffi-") => 5,
        "tests/doubles/cuda" => 8,
        _ if folder.starts_with("tests/") => 6,
        "tests" => 7,
        _ => panic!("give the crate in {folder}/ a layer"),
    }
}

fn may_depend(folder: &str, on: &str) -> bool {
    layer(on) < layer(folder)
}

#[test]
fn crates_depend_only_on_lower_layers() {
    let root = root();
    let relative = |folder: &Path| folder.strip_prefix(&root).unwrap().display().to_string();
    let mut dependencies = Vec::new();
    for member in members() {
        let listed = member["dependencies"].as_array().unwrap();
        for path in listed.iter().filter_map(|dependency| dependency["path"].as_str()) {
            dependencies.push((relative(folder_of(&member)), relative(Path::new(path))));
        }
    }
    assert!(dependencies.contains(&("platform".into(), "core".into())), "{dependencies:?}");
    let upward = dependencies.iter().filter(|(folder, on)| !may_depend(folder, on));
    let faults: Vec<_> = upward.map(|(folder, on)| format!("{folder} depends on {on}")).collect();
    assert_none(&faults, "the order is shims and cli, api, lanes, platform, core, kernels");
}

/// It is put together so that this file does not contain it.
const PATH_ATTRIBUTE: &str = concat!("#[", "path");

fn files_with_a_path_attribute(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() && !path.ends_with("target") {
            found.extend(files_with_a_path_attribute(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs")
            && std::fs::read_to_string(&path).unwrap().contains(PATH_ATTRIBUTE)
        {
            found.push(path);
        }
    }
    found
}

#[test]
fn every_module_is_where_its_name_says() {
    let found: Vec<_> =
        members().iter().flat_map(|member| files_with_a_path_attribute(folder_of(member))).collect();
    assert!(
        found.is_empty(),
        "{PATH_ATTRIBUTE}] hides a module from readers and from these tests: {found:?}"
    );
}

/// The checks themselves, on small crates that break each rule.
mod fixtures {
    use super::*;

    fn write(files: &[(&str, &str)]) -> TempDir {
        let folder = TempDir::new().unwrap();
        for (name, text) in files {
            let file = folder.path().join(name);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, text).unwrap();
        }
        folder
    }

    fn crate_of(files: &[(&str, &str)]) -> Modules {
        let mut modules = Modules::new();
        read_crate(&mut modules, "x", &write(files).path().join("lib.rs"));
        modules
    }

    /// The cycles where `b` imports from `a`, and `a` has this code.
    fn cycles_with(code: &str) -> Vec<String> {
        graph::cycles(&crate_of(&[
            ("lib.rs", "mod a; mod b; pub use a::A; pub use b::{B as Renamed, *};"),
            ("a.rs", &format!("pub struct A; {code}")),
            ("b.rs", "use crate::A; pub struct B; pub fn b() {} declare! { pub GENERATED }"),
        ]))
    }

    #[test]
    fn a_cycle_is_found_however_it_is_written() {
        assert_eq!(cycles_with("use crate::b::B;"), ["x::a -> x::b (B) -> x::a (A)"]);
        for code in [
            "use super::Renamed;",
            "use crate::B;",
            "use crate::GENERATED;",
            "use crate::*; fn f(_: B) {}",
            "use crate::b::{self as other}; fn f() { other::b() }",
            "pub use crate::B; fn f() -> Vec<B> {}",
            "fn f() { crate::b() }",
            "fn f() { assert!(super::B::new().is_ok()) }",
            "macro_rules! m { () => { $crate::b::B } }",
            "mod inline { use super::super::B; }",
        ] {
            assert_eq!(cycles_with(code).len(), 1, "{code}");
        }
    }

    #[test]
    fn reexports_tests_and_variables_make_no_cycle() {
        for code in [
            "pub use crate::b::B;",
            "#[cfg(test)] mod tests { use crate::B; }",
            "pub use crate::b::b; fn f(b: u8) -> u8 { b }",
        ] {
            assert_none(&cycles_with(code), code);
        }
    }

    #[test]
    fn cycles_with_a_parent_and_between_folders_are_all_reported() {
        let modules = crate_of(&[
            ("lib.rs", "mod a; mod b;"),
            ("a/mod.rs", "pub mod low; mod high; struct Top(high::High);"),
            ("a/high.rs", "pub struct High(super::Top, crate::b::B);"),
            ("a/low.rs", "pub struct Low;"),
            ("b.rs", "pub struct B(crate::a::low::Low);"),
        ]);
        let expected = ["x::a -> x::a::high (High) -> x::a (Top)", "x::a -> x::b (B) -> x::a (Low)"];
        assert_eq!(graph::cycles(&modules), expected);
    }

    #[test]
    fn no_crate_may_depend_on_its_own_layer_or_a_higher_one() {
        assert!(may_depend("ffi-putlane", "api") && may_depend("lanes", "core"));
        assert!(!may_depend("ffi-ucc", "ffi-ompi") && !may_depend("platform", "lanes"));
    }

    #[test]
    fn a_path_attribute_is_found() {
        let folder =
            write(&[("lib.rs", "mod a;"), ("a/mod.rs", &format!("{PATH_ATTRIBUTE} = \"../c.rs\"] mod b;"))]);
        assert_eq!(files_with_a_path_attribute(folder.path()), [folder.path().join("a/mod.rs")]);
    }
}

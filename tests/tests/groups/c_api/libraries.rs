//! The shared and the static library: what they export, and how they are linked and loaded.

use std::process::Command;

use putlane_tests::packages::released_symbols;
use putlane_tests::paths::{built, root};
use putlane_tests::process::{Setup, isolated};

use super::has_examples;

fn output_of(program: &str, options: &[&str], file: &str) -> String {
    String::from_utf8(Command::new(program).args(options).arg(built(file)).output().unwrap().stdout).unwrap()
}

/// The list only ever grows.
#[test]
fn both_libraries_show_the_released_calls_and_nothing_else() {
    let released = released_symbols("libputlane.so");
    for (table, library) in
        [("--dynamic", "tree/lib/libputlane.so"), ("--extern-only", "tree/lib/libputlane.a")]
    {
        let symbols = output_of("nm", &[table, "--defined-only", "--no-sort", "--portability"], library);
        let mut names: Vec<_> = symbols.lines().filter_map(|line| Some(line.split_once(' ')?.0)).collect();
        names.sort_unstable();
        assert_eq!(names, released, "{library}");
    }
    let header = std::fs::read_to_string(root().join("include/putlane.h")).unwrap();
    released.iter().for_each(|name| assert!(header.contains(&format!("{name}(")), "{name}"));
}

#[test]
fn it_can_be_loaded_at_run_time_again_and_again() {
    use std::ffi::{CStr, c_char, c_void};
    isolated(&Setup::default(), || {
        for _ in 0..3 {
            // SAFETY: the types are those of putlane.h, and the arguments are ones that it refuses.
            unsafe {
                let library = libloading::Library::new(built("tree/lib/libputlane.so")).unwrap();
                let barrier = library.get::<extern "C" fn(*mut c_void) -> i32>("putlane_barrier").unwrap();
                let last_error =
                    library.get::<extern "C" fn() -> *const c_char>("putlane_last_error").unwrap();
                assert_eq!(barrier(std::ptr::null_mut()), 2);
                assert_eq!(
                    CStr::from_ptr(last_error()),
                    c"putlane_barrier: the group is unknown or was already released"
                );
            }
        }
    });
}

#[test]
fn a_program_can_link_either_library() {
    if !has_examples() {
        return;
    }
    let needs = |program| output_of("readelf", &["--dynamic"], program).contains("[libputlane.so.1]");
    assert!(needs("examples/jacobi-cpu") && !needs("examples/jacobi-cpu-static"));
}

//! However a program reaches NCCL, it gets the one that it would have had, and one that has none notices nothing.

use std::path::Path;
use std::process::Command;

use putlane_tests::capi::run;
use putlane_tests::needs::{conda_host, has_tool};
use putlane_tests::paths::{built, root};
use putlane_tests::process::{Setup, assert_success, isolated, two_sided};
use tempfile::TempDir;

use super::{Rank, call, open, preloaded};

#[test]
fn a_linked_caller_and_one_that_opened_nccl_share_a_communicator() {
    two_sided(&preloaded(), &preloaded(), |side| {
        let (caller, rank) = (open("doubles/nccl/caller-of-libnccl.so.2"), Rank::join(&side));
        // SAFETY: the arguments are those of the prototype.
        let status = unsafe {
            call!(caller, all_reduce(rank.buffer.address(), 1000usize, rank.comm, rank.stream.raw()))
        };
        assert_eq!((status, rank.result()), (0, 3));
    });
}

#[test]
fn it_works_when_it_is_opened_in_nccls_place() {
    let setup = preloaded().set("LD_PRELOAD", "").library_path(built("doubles/nccl"));
    two_sided(&setup, &setup, |side| {
        let (rank, status) = Rank::begin(&side, open("tree/lib/libputlane-nccl.so"), true);
        assert_eq!((status, rank.all_reduce(1000, 0), rank.result()), (0, 0, 3));
    });
}

#[test]
fn each_caller_keeps_its_own_nccl() {
    let report = isolated(&preloaded(), || {
        let [first, second] = ["libnccl-renamed.so.2", "libnccl.so.2"];
        let callers = [first, second].map(|name| open(&format!("doubles/nccl/caller-of-{name}")));
        // SAFETY: the arguments are those of the prototypes, and the double follows no NULL.
        unsafe {
            for (count, caller) in (1usize..).zip(&callers) {
                assert_eq!(call!(caller, all_reduce(0usize, count, 0usize, 0usize)), 0);
            }
            for (count, name) in (3usize..).zip([first, second]) {
                let nccl = open(&format!("doubles/nccl/{name}"));
                assert_eq!(call!(nccl, ncclAllReduce(0usize, 0usize, count, 0, 0, 0usize, 0usize)), 0);
            }
        }
    });
    for (name, count) in
        [("libnccl-renamed.so.2", 1), ("libnccl.so.2", 2), ("libnccl-renamed.so.2", 3), ("libnccl.so.2", 4)]
    {
        report.assert_says(&format!("{name} ran all-reduce of {count}"));
    }
}

#[test]
fn a_search_finds_what_it_would_without_us() {
    let searches = |setup: &Setup| {
        let report = isolated(setup, || {
            let program = libloading::os::unix::Library::this();
            // SAFETY: no symbol is called but `finds`, which takes a C string.
            unsafe {
                assert!(program.get::<*const ()>("ncclAllReduce").is_err());
                let (caller, nccl) =
                    (open("doubles/nccl/caller-of-libnccl.so.2"), open("doubles/nccl/libnccl.so.2"));
                let names =
                    [c"ncclAllReduce", c"ncclAlltoAll", c"ncclGetVersion", c"finds", c"malloc", c"nc", c""];
                assert_eq!(names.map(|name| call!(caller, finds(name.as_ptr()))), [3, 0, 3, 1, 3, 0, 0]);
                assert!(
                    nccl.get::<*const ()>("ncclAlltoAll")
                        .is_err_and(|error| format!("{error:?}").contains("ncclAlltoAll"))
                );
                assert!(program.get::<*const ()>("ncclAllReduce").is_err());
            }
        });
        assert!(!report.text.contains("putlane:"), "{}", report.text);
    };
    searches(&Setup::default());
    searches(&preloaded());
}

#[test]
fn other_programs_start_as_they_would() {
    let (scratch, shim) = (TempDir::new().unwrap(), built("tree/lib/libputlane-nccl.so"));
    let [source, sanitized] = ["main.c", "main"].map(|name| scratch.path().join(name));
    std::fs::write(&source, "int main(void) { return 0; }").unwrap();
    assert!(
        Command::new("cc")
            .args(["-fsanitize=address", "-o"])
            .args([&sanitized, &source])
            .status()
            .unwrap()
            .success()
    );
    let report = run(&preloaded().set("LSAN_OPTIONS", "detect_leaks=0"), &sanitized, "");
    assert_eq!(report.text, "");
    assert_success(&[report]);
    // A library that it needed would be taken from the system, ahead of the program's own.
    let needs = run(&Setup::default(), Path::new("readelf"), &format!("-d {}", shim.display())).text;
    let needs = Vec::from_iter(needs.lines().filter(|line| line.contains("(NEEDED)")));
    assert!(matches!(needs[..], [only] if only.contains("libdl.so.2")), "{needs:?}");
}

#[test]
fn the_front_cannot_panic() {
    let arguments = format!("-Du {}", built("tree/lib/libputlane-nccl.so").display());
    let imports = run(&Setup::default(), Path::new("nm"), &arguments).text;
    assert!(imports.contains("dlopen") && !imports.contains("abort"), "{imports}");
}

/// Builds a program and an NCCL with this compiler command, for a C library that cannot load the engine.
fn runs_on_another_c_library(compiler: &str) {
    let scratch = TempDir::new().unwrap();
    let script = format!(
        r#"cd {} && compile() {{ {compiler} -std=gnu11 -Wl,-rpath,$PWD "$@" -ldl; }} &&
        compile -shared -fPIC -DNAME='"its NCCL"' -o libnccl.so.2 $0/nccl.c &&
        compile -shared -fPIC -o caller $0/nccl_caller.c -L. -l:libnccl.so.2 && compile -o program $0/nccl_opener.c"#,
        scratch.path().display()
    );
    let built = Command::new("sh").args(["-c", &script]).arg(root().join("tests/doubles")).status();
    assert!(built.unwrap().success());
    let [program, caller] = ["program", "caller"].map(|name| scratch.path().join(name));
    let [alone, calling] =
        ["", caller.to_str().unwrap()].map(|argument| run(&preloaded(), &program, argument));
    assert_eq!(alone.text, "");
    assert_eq!(calling.text.matches("NCCL runs all collectives, because this program cannot").count(), 1);
    calling.assert_says("its NCCL ran all-reduce of 1");
    calling.assert_says("its NCCL ran all-reduce of 2");
    assert_success(&[alone, calling]);
}

#[test]
fn a_program_on_musl_runs() {
    if has_tool("musl-tools", "musl-gcc --version") {
        runs_on_another_c_library("musl-gcc");
    }
}

#[test]
fn a_program_on_glibc_2_17_runs() {
    let Some(prefix) = conda_host("old-glibc") else { return };
    let sysroot = format!("{}/{}-conda-linux-gnu/sysroot", prefix.display(), std::env::consts::ARCH);
    runs_on_another_c_library(&format!(
        "cc --sysroot {sysroot} -B{sysroot}/usr/lib64 -L{sysroot}/lib64 \
        -Wl,--disable-new-dtags,-rpath,{sysroot}/lib64,--dynamic-linker,{sysroot}/lib64/ld-2.17.so"
    ));
}

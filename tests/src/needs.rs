//! What a test may need that a machine may lack. Each function that answers false has made the test skip.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use putlane_platform::cuda;

use crate::paths::{root, search_path};

/// Marks the calling test as skipped, with what would let it run. `summarise` reads the line, which is written
/// past the test runner's capture. Under plain `cargo test` a skip would read as "ok", so there the test fails.
pub fn say_skipped(advice: &str) {
    assert!(std::env::var_os("TEST_COUNTS_SKIPS").is_some(), "this test cannot run here: {advice}");
    let line = format!("SKIPPED {}: {advice}\n", std::thread::current().name().unwrap());
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Skips a test that CI must run, unless `is_there`.
fn require(is_there: bool, advice: &str) -> bool {
    if !is_there {
        assert!(std::env::var_os("CI").is_none(), "CI may not skip this test: {advice}");
        say_skipped(advice);
    }
    is_there
}

/// Answers `is_there`, and names the system's package that would make it true.
pub fn has_package(package: &str, is_there: bool) -> bool {
    require(is_there, &format!("install {package} (as Debian and Ubuntu name it)"))
}

/// Whether a command of the shell runs and succeeds.
pub fn succeeds(command: &str) -> bool {
    let mut shell = Command::new("sh");
    shell.args(["-c", command]).env("PATH", search_path()).stdout(Stdio::null()).stderr(Stdio::null());
    shell.status().is_ok_and(|status| status.success())
}

/// Whether the package is installed, as the success of this command shows.
pub fn has_tool(package: &str, command: &str) -> bool {
    has_package(package, succeeds(command))
}

/// The prefix of one of the hosts that `make hosts` fetches from conda-forge.
pub fn conda_host(name: &str) -> Option<PathBuf> {
    let prefix = root().join(".hosts").join(name);
    let advice = "install micromamba, mamba or conda, with which make fetches UCX, UCC and Open MPI";
    require(prefix.join(".complete").exists(), advice).then_some(prefix)
}

/// Whether this user may make PID, network and mount namespaces.
pub fn may_unshare() -> bool {
    let allowed = succeeds("unshare --map-root-user --pid --net --fork --mount-proc true");
    require(allowed, "allow user namespaces, or run as root")
}

/// Whether this user may make namespaces, and has `ip` to bring up a loopback in them.
pub fn has_namespaces() -> bool {
    has_tool("iproute2", "ip -V") & may_unshare()
}

/// Whether a link can be cut in a network namespace.
pub fn has_firewall() -> bool {
    has_namespaces() & has_tool("nftables", "nft --version")
}

/// Whether the tests were started for a GPU.
pub fn expects_gpu() -> bool {
    std::env::var_os("TEST_NEEDS_GPU").is_some()
}

/// Whether this runs under `make gpu-test`. Only that builds what the GPU tests run, and there a missing GPU is a
/// failure.
pub fn has_gpu() -> bool {
    if !expects_gpu() {
        say_skipped("run `make gpu-test` on a machine with a GPU");
        return false;
    }
    cuda::driver::get().unwrap();
    true
}

/// Whether a process may raise its own limit to 8192 descriptors.
pub fn has_descriptors() -> bool {
    require(succeeds("ulimit -S -n 8192"), "raise the hard limit of `ulimit -n` to 8192")
}

/// Whether this much memory is free.
pub fn has_memory(gib: u64) -> bool {
    let available_kib = crate::process::kib_in("/proc/meminfo", "MemAvailable:") as u64;
    require(available_kib >= gib << 20, &format!("run on a machine with {gib} GiB of memory to spare"))
}

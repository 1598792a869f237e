//! Starts a client on some ranks of a real Open MPI.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::hosts::Ucx;
use crate::needs::{conda_host, has_tool};
use crate::paths::{built, root};
use crate::process::{Report, Setup, assert_success, run_together};

/// Builds of Open MPI, by their folders. All are conda-forge's but the last, which is the system's: Debian's or Ubuntu's.
pub const V4_1_1: &str = "openmpi-4.1.1";
pub const V4_1_6: &str = "openmpi-4.1.6";
pub const V5_0: &str = "openmpi-5.0";
pub const DEBIAN: &str = "debian";

pub fn shim_path() -> PathBuf {
    built("tree/lib/libputlane-ompi.so")
}

/// How to start the ranks, of which there are two at first.
#[derive(Clone)]
pub struct Job {
    pub host: &'static str,
    pub ranks: usize,
    mpirun: PathBuf,
    options: Vec<String>,
    program: PathBuf,
    setup: Setup,
}

impl Job {
    /// The host as it is packaged, with the UCX PML and no BTL that would set up CUDA. Without it the test skips.
    pub fn stock(host: &'static str) -> Option<Self> {
        let (prefix, mpirun) = if host == DEBIAN {
            let mpirun = PathBuf::from("/usr/bin/mpirun.openmpi");
            if !has_tool("libopenmpi-dev", "mpicc.openmpi --showme") {
                return None;
            }
            (root().join(".hosts").join(host), mpirun)
        } else {
            let prefix = conda_host(host)?;
            (prefix.clone(), prefix.join("bin/mpirun"))
        };
        let setup = Setup::default().library_path(built("tree/lib")).library_path(prefix.join("lib"));
        let job = Self {
            host,
            ranks: 2,
            mpirun,
            options: Vec::new(),
            program: built(&format!("ompi/{host}/client")),
            setup,
        }
        .mca("pml", "ucx")
        .mca("btl", "^tcp,smcuda,openib")
        .mca("btl_tcp_if_include", "lo")
        .mca("opal_common_ucx_tls", "any")
        .mca("opal_common_ucx_devices", "any")
        .mca("mpi_yield_when_idle", "1");
        let job = match host {
            // Debian's has BTLs for adapters, which would look beyond loopback.
            DEBIAN => job.on_shared_memory("ucx"),
            V4_1_1 | V4_1_6 => job.with_cuda_ucx()?,
            _ => job,
        };
        Some(if host == V5_0 { job } else { job.mca("oob_tcp_if_include", "lo") })
    }

    pub fn set(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        Self { setup: self.setup.set(name, value), ..self }
    }

    pub fn mca(self, name: &str, value: &str) -> Self {
        self.set(&format!("OMPI_MCA_{name}"), value)
    }

    /// Starts mpirun in that place.
    pub fn within(self, place: &Setup) -> Self {
        Self { setup: self.setup.within(place), ..self }
    }

    /// Adds options of mpirun's.
    pub fn launched_with(mut self, options: &[&str]) -> Self {
        self.options.extend(options.iter().map(|&option| option.into()));
        self
    }

    pub fn fake_gpu(self) -> Self {
        Self { setup: self.setup.fake_gpu(), ..self }
    }

    pub fn fake_gpu_of_cuda_12_0(self) -> Self {
        Self { setup: self.setup.library_path(built("doubles/cuda-12.0")), ..self }
    }

    /// conda-forge's UCX, which has CUDA, in place of the system's.
    pub fn with_cuda_ucx(self) -> Option<Self> {
        Some(Self { setup: self.setup.library_path(Ucx::CondaForge.prefix()?.join("lib")), ..self })
    }

    /// Open MPI's own PML over these BTLs.
    pub fn ob1(self, btls: &str) -> Self {
        self.mca("pml", "ob1").mca("btl", btls)
    }

    /// A PML by its name, beside the BTLs that need only shared memory.
    pub fn on_shared_memory(self, pml: &str) -> Self {
        let btls = if self.host == V5_0 { "self,sm" } else { "self,vader" };
        self.mca("pml", pml).mca("btl", btls)
    }

    pub fn ranks(self, ranks: usize) -> Self {
        Self { ranks, ..self }
    }

    /// mpirun gets the shim too, as it does from a user's shell.
    pub fn preloaded(self) -> Self {
        self.set("LD_PRELOAD", shim_path())
    }

    /// Another build of the client.
    pub fn client(self, name: &str) -> Self {
        let program = built(&format!("ompi/{}/{name}", self.host));
        self.program(&program)
    }

    pub fn program(self, path: &Path) -> Self {
        Self { program: path.into(), ..self }
    }

    pub fn command(&self, words: &[&str], scratch: &TempDir) -> Command {
        let mut command = self.setup.command(&self.mpirun, scratch);
        command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--timeout", "150"]);
        command
            .args(&self.options)
            .args(["-n", &self.ranks.to_string()])
            .arg(&self.program)
            .args(words)
            .env("TMPDIR", scratch.path())
            .stdin(std::process::Stdio::null());
        // Else each crash that a test expects takes seconds.
        command.env("OMPI_MCA_odls_base_sigkill_timeout", "0").env("UCX_HANDLE_ERRORS", "none");
        let is_apart = self.host == V5_0;
        // SAFETY: between fork and exec it makes only system calls.
        unsafe {
            command.pre_exec(move || {
                libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
                if is_apart {
                    keep_only_loopback();
                }
                Ok(())
            })
        };
        command
    }

    /// Runs the client with these words, however it ends.
    pub fn attempt(&self, words: &[&str]) -> Report {
        let scratch = TempDir::new().unwrap();
        run_together(vec![self.command(words, &scratch)], &scratch).remove(0)
    }

    #[track_caller]
    pub fn passes(&self, words: &str) -> Report {
        let words: Vec<_> = words.split(' ').collect();
        let report = self.attempt(&words);
        assert_success(std::slice::from_ref(&report));
        report.assert_says(&format!("{} passed", words[words.len() - 1]));
        report
    }

    /// The case must die of a segmentation fault, and the host one before it must not.
    #[track_caller]
    pub fn crashes(&self, case: &str) {
        let report = self.attempt(&["host", case, "plain", case]);
        assert_eq!(report.text.matches(&format!("{case} passed")).count(), 1, "{}", report.text);
        assert!(!report.status.success());
        report.assert_says("Segmentation fault");
    }
}

/// The mpirun of 5.0 refuses to listen on loopback alone, so it gets a network with nothing else, where the
/// system allows that. Either way the ranks reach it on 127.0.0.1.
fn keep_only_loopback() {
    // SAFETY: the request is a live structure of the type that the call takes, and zeroes are valid in it.
    unsafe {
        if libc::unshare(libc::CLONE_NEWNET) == 0 {
            let mut request: libc::ifreq = std::mem::zeroed();
            request.ifr_name[..2].copy_from_slice(&b"lo".map(|letter| letter as libc::c_char));
            request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
            let socket = libc::socket(libc::AF_INET, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0);
            libc::ioctl(socket, libc::SIOCSIFFLAGS, &request);
        }
    }
}

/// One of the shim's counters, summed over the ranks. Both must have reported.
#[track_caller]
pub fn counted(report: &Report, name: &str) -> u64 {
    let lines = report.text.lines().filter_map(|line| line.split_once("putlane: ompi "));
    let values = lines
        .flat_map(|(_, line)| line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('=')));
    let values: Vec<u64> = values.map(|value| value.parse().unwrap()).collect();
    assert_eq!(values.len(), 2, "{}", report.text);
    values.iter().sum()
}

/// How often the shim staged each call that it did stage, summed over the ranks.
pub fn staged(report: &Report) -> BTreeMap<&str, u64> {
    calls_under(report, "putlane: staged ")
}

/// How often it ran each collective on the GPUs, summed over the ranks.
pub fn on_gpus(report: &Report) -> BTreeMap<&str, u64> {
    calls_under(report, "putlane: on the GPUs ")
}

fn calls_under<'a>(report: &'a Report, title: &str) -> BTreeMap<&'a str, u64> {
    let mut counts = BTreeMap::new();
    for (_, line) in report.text.lines().filter_map(|line| line.split_once(title)) {
        for (call, count) in line.split(' ').map(|word| word.split_once('=').unwrap()) {
            *counts.entry(call).or_default() += count.parse::<u64>().unwrap();
        }
    }
    counts
}

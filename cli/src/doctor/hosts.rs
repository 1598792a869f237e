//! The libraries that putlane runs in, or on.

use std::ffi::{CStr, c_char};
use std::io::{Read, Seek};
use std::mem::ManuallyDrop;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use libloading::Library;
use putlane_core::ompi::release_allows_staging;

use super::finding::Finding;
use super::finding::State::{Failed, Missing};
use crate::bench::ends_within;
use crate::nccl_library::{self, Nccl};

pub fn findings() -> [Finding; 4] {
    [nccl(), ucx(), ucc(), open_mpi()]
}

fn nccl() -> Finding {
    let describe = |path: &Path| Some(format!("{} ({})", Nccl::open(path).ok()?.version(), path.display()));
    let found =
        [describe(Path::new("libnccl.so.2")), nccl_library::of_pytorch().as_deref().and_then(describe)];
    let found: Vec<_> = found.into_iter().flatten().collect();
    if found.is_empty() {
        let cause = "no libnccl.so.2 on the library path or in python3's packages";
        return Finding::bad(
            "NCCL",
            Missing,
            cause,
            "install PyTorch or NCCL, unless your program brings its own",
        );
    }
    Finding::ok("NCCL", found.join("\n"))
}

fn ucx() -> Finding {
    let (major, minor) = match putlane_platform::ucx::installed_version() {
        Ok(version) => version,
        Err(cause) => {
            let fix = "install Debian's libucx0 or conda-forge's ucx, and put it on LD_LIBRARY_PATH";
            return Finding::bad("UCX", Missing, cause, fix);
        }
    };
    match putlane_platform::ucx::transports() {
        Ok(transports) => Finding::ok("UCX", format_args!("{major}.{minor} with {}", transports.join(" "))),
        Err(cause) => Finding::bad("UCX", Failed, cause, "check UCX_TLS and UCX_NET_DEVICES"),
    }
}

fn ucc() -> Finding {
    // SAFETY: the library is UCC, which is never unloaded, and that function returns a static string.
    let found = unsafe {
        Library::new("libucc.so.1").ok().map(ManuallyDrop::new).and_then(|library| {
            let version =
                library.get::<unsafe extern "C" fn() -> *const c_char>("ucc_get_version_string").ok()?;
            Some(CStr::from_ptr(version()).to_string_lossy().into_owned())
        })
    };
    let release =
        |version: &str| version.split('.').map_while(|part| part.parse().ok()).collect::<Vec<u32>>();
    match found {
        Some(version) if release(&version) >= vec![1, 5] => Finding::ok("UCC", version),
        Some(version) => Finding::bad(
            "UCC",
            Missing,
            format_args!("{version} cannot pass a mapping to a collective"),
            "install UCC 1.5 or later",
        ),
        None => {
            let fix = "only `putlane run --ucc` needs it; add its folder to LD_LIBRARY_PATH";
            Finding::bad("UCC", Missing, "no libucc.so.1 on the library path", fix)
        }
    }
}

fn ompi_info() -> Result<String> {
    let (mut output, mut text) = (tempfile::tempfile()?, Vec::new());
    let mut command = Command::new("ompi_info");
    command.args(["--parsable", "--all"]).stdout(output.try_clone()?).stderr(Stdio::null());
    let mut process = command.spawn().ok().context("no ompi_info on PATH")?;
    ensure!(ends_within(&mut process, Duration::from_secs(20)), "ompi_info failed");
    output.rewind()?;
    output.read_to_end(&mut text)?;
    Ok(String::from_utf8_lossy(&text).into())
}

fn open_mpi() -> Finding {
    let info = match ompi_info() {
        Ok(info) => info,
        Err(cause) => {
            let fix = "only `putlane run --ompi` needs it; add its bin folder to PATH";
            return Finding::bad("Open MPI", Missing, cause, fix);
        }
    };
    let version = info.lines().find_map(|line| line.strip_prefix("ompi:version:full:")).unwrap_or("unknown");
    let with_cuda = info.contains("mpi_built_with_cuda_support:value:true");
    let built = format!("{version}, built {} CUDA", if with_cuda { "with" } else { "without" });
    if !release_allows_staging(version) {
        let cause = format_args!("{built}; putlane stages GPU buffers only for Open MPI 4 and 5");
        return Finding::bad(
            "Open MPI",
            Missing,
            cause,
            "for GPU buffers in every call, install one of those",
        );
    }
    let staged = if with_cuda { "those GPU buffers that it cannot handle" } else { "all its GPU buffers" };
    Finding::ok("Open MPI", format_args!("{built}; `putlane run --ompi` stages {staged} in host memory"))
}

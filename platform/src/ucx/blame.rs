//! Names what may have made UCX fail. Its own status says little more than "input/output error".

use putlane_core::put::ring::rdma::site;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::library::has_module;
use crate::Error;
use crate::settings::variable;

/// More than a worker locks on an RDMA adapter.
pub const WORKER_RINGS: usize = 48 << 20;

/// The bytes that this process may lock, if that is limited.
pub fn memlock_limit() -> Option<u64> {
    let is_exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    // The capability counts only in the first user namespace, whose map has every id.
    let is_exempt = is_exempt
        && std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"));
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt)
}

/// Adds the likely cause to a failure to register host memory with an adapter.
pub fn memlock(error: Error) -> Error {
    match memlock_limit() {
        Some(limit) => error.followed_by(format_args!("; `ulimit -l` is only {}", limit >> 10)),
        None => error,
    }
}

/// Adds the likely cause to a failure to make a context, a worker or an endpoint.
pub fn set_up(error: Error, is_on_port: bool) -> Error {
    if is_on_port && !has_module(c"libuct_ib.so.0") && variable("UCX_MODULES").is_empty() {
        let advice = "this UCX has no verbs; put one that has on LD_LIBRARY_PATH, with libibverbs";
        return error.followed_by(format_args!("; {advice}"));
    }
    let is_relevant = |name: &str| {
        name.starts_with("UCX_")
            || name.starts_with("NCCL_UCX_")
            || (is_on_port && site::VARIABLES.contains(&name))
    };
    let lines = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_relevant));
    let mut suspects: Vec<_> =
        lines.map(|(name, value)| format!("{}={}", name.display(), value.display())).collect();
    suspects.sort();
    let error = match suspects.is_empty() {
        true => error,
        false => error.followed_by(format_args!("; check {}", suspects.join(" "))),
    };
    let cannot_lock_a_worker = is_on_port && memlock_limit().is_some_and(|limit| limit < WORKER_RINGS as u64);
    if cannot_lock_a_worker { memlock(error) } else { error }
}

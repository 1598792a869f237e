//! The operating system's resources: descriptors, sockets, threads and their limits.

pub mod clock;
pub mod close_on_fork;
pub mod directory;
pub mod futex;
pub mod limits;
pub mod noise;
pub mod pages;
pub mod poller;
mod random;
pub mod signals;
pub mod socket;
pub mod standard_streams;
pub mod stream;
pub mod tcp;
pub mod thread;
pub mod wait;

use putlane_core::nccl::terms;
pub use random::random;

/// Names this kernel, alike in all its containers. It is 0 if the kernel hides its id.
pub fn machine_number() -> u64 {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").map_or(0, |id| terms::machine_number(&id))
}

/// When this process began, in clock ticks since the machine did. It tells apart those that have had one id.
pub fn process_start() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/stat").ok()?;
    // The name before this may hold spaces.
    status.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

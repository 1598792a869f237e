//! The operating system's resources: descriptors, sockets, threads and their limits.

pub mod clock;
pub mod close_on_fork;
pub mod directory;
pub mod futex;
pub mod limits;
pub mod poller;
mod random;
pub mod signals;
pub mod socket;
pub mod standard_streams;
pub mod stream;
pub mod tcp;
pub mod thread;
pub mod wait;

pub use random::random;

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

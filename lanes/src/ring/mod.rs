//! The lanes that can write the peer's memory, under the core's [ring protocol](putlane_core::put::ring).
//!
//! Records travel on `shm` or on `ucx`. The GPU lanes have none of their own, and go beside `shm`.

mod cuda;
mod end;
mod receiver;
mod sender;
mod shm;
mod ticket;
mod ucx;

pub use end::{Lane, RingEnd};
pub use receiver::RingReceiver;
pub use sender::RingSender;
pub use shm::{ShmFabric, ShmLane};
pub use ucx::{UcxFabric, UcxLane};

//! The paths of the lanes that can write the peer's memory. Records go through rings, and each message has a route.

mod cuda;
mod interface;
mod link;
mod receive_lane;
mod receiver;
mod send_lane;
mod sender;
mod shm;
mod start;
mod ucx;

pub use interface::{Fabric, Lane, Place, Resolution, Ticket};
pub use link::RingLink;
pub use receiver::RingReceiver;
pub use sender::RingSender;
pub use start::{LOCAL, start};

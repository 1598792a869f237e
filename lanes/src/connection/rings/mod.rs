//! The paths of the lanes that can write the peer's memory. Records go through rings, and each message has a route.

mod link;
mod receive_lane;
mod receiver;
mod send_lane;
mod sender;

pub use link::RingLink;
pub use receiver::RingReceiver;
pub use sender::RingSender;

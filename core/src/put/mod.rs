//! The two protocols that carry messages one way: [`ring`] where the sender can write the receiver's memory, and
//! [`stream`] where it can only feed sockets.

mod posted;
pub mod ring;
pub mod stream;

pub use posted::{Sizes, WINDOW};

pub use crate::base::limits::MAX_GROUP;

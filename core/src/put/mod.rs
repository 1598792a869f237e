//! The two protocols that carry messages one way: [`ring`] where the sender can write the receiver's memory, and
//! [`stream`] where it can only feed sockets.

pub mod ring;
pub mod stream;

//! Limits that both a protocol and its errors name.

/// The most buffers in one receive.
pub const MAX_GROUP: usize = 8;

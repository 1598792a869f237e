//! The units in which a piece is coded. The format depends on each.

/// The bytes of a plane that are worked on at once.
pub const BLOCK: usize = 64;
pub type Block = [u8; BLOCK];
/// One bit for each byte of a block, from the lowest on.
pub type Mask = [u8; BLOCK / 8];
/// The raw bytes that give each plane one block.
pub const STRIPE: usize = 4 * BLOCK;
/// The raw bytes that are split into planes at once, so that those stay in the cache.
pub const RUN: usize = 64 << 10;
/// The longest plane.
pub const PLANE: usize = RUN / 4;

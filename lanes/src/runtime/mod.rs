//! What the connections of one library instance share: copy threads and contexts, the janitor, and statistics.

pub mod janitor;
pub mod resources;
pub mod stats;

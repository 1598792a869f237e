//! The `ucx` lane on Soft-RoCE. `make rdma-test` runs this in a guest that has it; elsewhere it skips.
//!
//! The guest takes the tests with `rdma` in their names, from other programs too.

mod rdma_basics;
mod rdma_command;
mod rdma_gpudirect;
mod rdma_rails;
mod rdma_settings;
mod rdma_sharing;

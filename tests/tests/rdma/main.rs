//! The `ucx` lane on Soft-RoCE adapters, in the guest that `make rdma-test` boots.

mod basics;
mod command;
mod gpudirect;
mod rails;
mod settings;
mod sharing;

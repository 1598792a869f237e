//! The `ucx` lane on Soft-RoCE adapters, in the guest that `make rdma-test` boots.

mod basics;
mod c_api;
mod command;
mod gpudirect;
mod rails;
mod rma;
mod settings;
mod sharing;
mod ucc;

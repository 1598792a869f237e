//! Groups of ranks, through the C API, the Rust API, NCCL's GIN and RMA tables, and the mesh behind the UCC shim.

mod c_api;
mod large_groups;
mod lossy;
mod mesh;
mod rma;
mod rma_devices;
mod rma_faults;
mod rust_api;

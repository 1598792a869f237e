//! What needs a real GPU. `make gpu-test` runs each module in a process of its own: one named `mps_*` under a private MPS
//! daemon, and one named `*_release` once for each of `NCCL_LIBRARIES`.

mod kernels;
mod lanes;
mod memory_release;
mod mps_c_api;
mod mps_collectives_release;
mod mps_full_gpu;
mod mps_nccl;
mod mps_ompi;
mod mps_release;
mod mps_seeded_release;
mod mps_training;
mod mps_windows_release;
mod nccl;
mod ompi;
mod ucc;

//! The installed tree beside real hosts: the shims inside UCC and Open MPI, the `putlane` command, and the packages.

mod cli;
mod nccl_shim;
mod ompi;
mod ompi_calls;
mod ompi_collectives;
mod packages;
mod stacks;
mod ucc;
mod ucx;

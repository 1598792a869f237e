//! The NCCL net plugin and the lanes under it, driven as NCCL drives them. GPU buffers are the fake driver's.

mod abi;
mod adapters;
mod allocations;
mod contract;
mod default_mode;
mod kernels;
mod lanes;
mod lost_peer;
mod networks;
mod outages;
mod protocols;
mod resources;
mod ring_records;
mod several_gpus;
mod statistics;
mod strangers;
mod tcp_costs;
mod tcp_frames;
mod transforms;

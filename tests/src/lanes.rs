//! Each lane as a machine without a GPU can run it.

use crate::hosts::Ucx;
use crate::plugin::Memory;
use crate::process::Setup;
use crate::rdma::{GpuAccess, on_adapter, with_gpu};

/// What puts a connection's data on one lane.
#[derive(Clone)]
pub struct OnLane {
    pub setup: Setup,
    pub memory: Memory,
    /// The lane that carries the connection's data.
    pub data: &'static str,
    /// The lane that carries the connection's records.
    pub control: &'static str,
}

/// The lanes with which `cuda` is used even without MPS.
pub const ALWAYS_CUDA: &str = "cuda,shm,ucx,tcp";

/// The `cuda` lane on the fake driver, by the driver's own copies.
pub fn cuda() -> Setup {
    Setup::default().fake_gpu().set("PUTLANE_LANES", ALWAYS_CUDA)
}

/// The `tcp` lane alone, with threads whatever the machine.
pub fn tcp() -> Setup {
    Setup::default().set("PUTLANE_LANES", "tcp").set("PUTLANE_TCP_THREADS", "2")
}

/// Has `tcp` compress whatever the wire's speed.
pub fn compressed(setup: Setup) -> Setup {
    setup.set("PUTLANE_COMPRESS", "on")
}

pub fn encrypted(setup: Setup) -> Setup {
    setup.set("PUTLANE_ENCRYPT", "on")
}

/// The `ucx` lane alone, on one installation. `None` if the test has to skip.
pub fn ucx(which: Ucx) -> Option<Setup> {
    Some(Setup::default().set("PUTLANE_LANES", "ucx").library_path(which.prefix()?.join("lib")))
}

/// The lane that a test of this name runs on. `None` if the test has to skip.
pub fn on(lane: &str) -> Option<OnLane> {
    let (setup, gpu) = (Setup::default(), Setup::default().fake_gpu());
    let (setup, memory, control) = match lane {
        "shm" => (setup.set("PUTLANE_COPY_THREADS", "1"), Memory::Host, "shm"),
        "cuda" => (cuda(), Memory::Vmm, "shm"),
        "cuda_staged" => (gpu.set("PUTLANE_LANES", "cuda-staged"), Memory::Vmm, "shm"),
        "cuda_by_kernel" => (gpu.set("FAKE_CUDA_MPS", "1"), Memory::Vmm, "shm"),
        "tcp" => (tcp(), Memory::Host, "tcp"),
        "tcp_compressed" => (compressed(tcp()), Memory::Host, "tcp"),
        "tcp_encrypted" => (encrypted(tcp()), Memory::Host, "tcp"),
        "tcp_transformed" => (compressed(encrypted(tcp())), Memory::Host, "tcp"),
        "tcp_gpu" => (tcp().fake_gpu(), Memory::Vmm, "tcp"),
        "system_ucx" => (ucx(Ucx::System)?, Memory::Host, "ucx"),
        "conda_forge_ucx" => (ucx(Ucx::CondaForge)?, Memory::Host, "ucx"),
        "rdma" => (on_adapter()?, Memory::Host, "ucx"),
        "rdma_gpudirect" => (with_gpu(GpuAccess::PeerMemory)?, Memory::Vmm, "ucx"),
        "rdma_staged" => (with_gpu(GpuAccess::None)?, Memory::Vmm, "ucx"),
        _ => panic!("{lane} is no lane"),
    };
    let data = match lane {
        "cuda" | "cuda_by_kernel" => "cuda",
        "cuda_staged" => "cuda-staged",
        _ => control,
    };
    Some(OnLane { setup, memory, data, control })
}

/// Makes a function of [`OnLane`] into one test for each lane, or for those listed.
#[macro_export]
macro_rules! on_each_lane {
    ($test:ident) => {
        $crate::on_each_lane!($test: shm cuda cuda_by_kernel cuda_staged tcp tcp_transformed tcp_gpu system_ucx conda_forge_ucx);
    };
    ($test:ident: $($lane:ident)*) => {
        mod $test {
            $(#[test]
            fn $lane() {
                $crate::lanes::on(stringify!($lane)).into_iter().for_each(super::$test);
            })*
        }
    };
}

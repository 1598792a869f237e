//! Jobs of the fault client on each way that a block can take, as a machine without a GPU can run them.

use super::job::{Job, NEWEST};
use crate::rdma::{GpuAccess, on_adapter, with_gpu};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Pulled,
    Staged,
    Shareable,
    Cuda,
    CudaStaged,
    Tcp,
    Ucx,
    /// Host memory on an adapter of the Soft-RoCE guest.
    Rdma,
    /// GPU memory on an adapter of the Soft-RoCE guest.
    GpuDirect,
}

impl Way {
    pub const ALL: [Self; 7] =
        [Self::Pulled, Self::Staged, Self::Shareable, Self::Cuda, Self::CudaStaged, Self::Tcp, Self::Ucx];

    /// The lane that counts this way's bytes.
    pub fn lane(self) -> &'static str {
        match self {
            Self::Pulled | Self::Staged | Self::Shareable => "shm",
            Self::Cuda => "cuda",
            Self::CudaStaged => "cuda-staged",
            Self::Tcp => "tcp",
            Self::Ucx | Self::Rdma | Self::GpuDirect => "ucx",
        }
    }

    /// The lane that carries this way's records.
    pub fn control(self) -> &'static str {
        if matches!(self.lane(), "tcp" | "ucx") { self.lane() } else { "shm" }
    }

    /// A job whose blocks take this way. `None` if the test has to skip.
    pub fn job(self) -> Option<Job> {
        let job = Job { program: "fault-client", ..Job::on(NEWEST)? };
        let job = job.set("PUTLANE_STAGING", "256K").set("JOB_LONG_BLOCK", (1 << 20).to_string());
        let gpu = || Job { setup: job.setup.clone().fake_gpu(), ..job.with(["gpu"; 2]) };
        Some(match self {
            Self::Pulled => job,
            Self::Staged => job.set("PUTLANE_PULL_FROM", "off").set("PUTLANE_COPY_THREADS", "1"),
            Self::Shareable => job.with(["malloc", "shareable"]),
            Self::Cuda => gpu(),
            Self::CudaStaged => gpu().set("PUTLANE_LANES", "cuda-staged"),
            Self::Tcp | Self::Ucx => {
                job.set("PUTLANE_LANES", self.lane()).set("JOB_LONG_BLOCK", (6 << 20).to_string())
            }
            Self::Rdma => job.within(&on_adapter()?).set("JOB_ON_ADAPTER", "1"),
            Self::GpuDirect => job.with(["gpu"; 2]).within(&with_gpu(GpuAccess::PeerMemory)?),
        })
    }
}

/// Runs the test on these ways side by side, since most of a fault's time is spent asleep.
pub fn on_each(ways: &[Way], test: impl Fn(Way, Job) + Sync) {
    let (jobs, test) = (ways.iter().map_while(|&way| Some((way, way.job()?))), &test);
    std::thread::scope(|scope| {
        for (way, job) in jobs {
            let thread = std::thread::Builder::new().name(format!("{way:?}"));
            thread.spawn_scoped(scope, move || test(way, job)).unwrap();
        }
    });
}

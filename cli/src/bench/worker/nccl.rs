//! One rank of real NCCL.

use std::ffi::c_int;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::Result;
use putlane_platform::cu;
use putlane_platform::cuda::driver::{NOT_READY, sys};
use putlane_platform::cuda::{Context, Entered};
use rustix::time::ClockId;

use super::clock::{cpu_seconds, timed};
use super::data::{BenchData, shift};
use super::gpu::{describe_gpu, gpu_of};
use super::graph::Graph;
use super::rank::{Introduce, Rank};
use crate::bench::messages::{Batch, BenchOperation, Start, Timing};
use crate::bench::payload::Payload;
use crate::nccl_library::{Communicator, FLOAT32, Nccl, SUM, UINT32, UniqueId};

/// A batch replays a graph of at most so many calls.
const CALLS_IN_GRAPH: usize = 100;

pub struct NcclRank {
    rank: usize,
    ranks: usize,
    nccl: Nccl,
    comm: Communicator,
    stream: sys::CUstream,
    data: BenchData,
    _entered: Entered,
    context: Arc<Context>,
}

impl NcclRank {
    pub fn join(start: &Start, library: &Path, introduce: Introduce) -> Result<Self> {
        let Start { rank, ranks, largest, payload, .. } = *start;
        let (nccl, context) = (Nccl::open(library)?, gpu_of(rank)?);
        let (_entered, data) =
            (context.enter()?, BenchData::new(payload, rank, largest.max(4 * ranks), 1, Some(&context))?);
        let (mut id, mut comm, mut stream) = (UniqueId([0; 128]), null_mut(), null_mut());
        // SAFETY: the outputs are live locals.
        unsafe {
            cu!(
                context.driver,
                cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)
            )?;
            if rank == 0 {
                nccl.check((nccl.ncclGetUniqueId)(&mut id))?;
            }
            id.0 = introduce(&id.0)?[0][..].try_into()?;
            nccl.check((nccl.ncclCommInitRank)(&mut comm, ranks as c_int, id, rank as c_int))?;
        }
        Ok(Self { rank, ranks, nccl, comm, stream, data, _entered, context })
    }

    fn previous(&self) -> usize {
        (self.rank + self.ranks - 1) % self.ranks
    }

    /// The words of each rank's part in an operation whose longer buffer has about so many bytes.
    fn part(&self, bytes: usize) -> usize {
        (bytes / 4 / self.ranks).max(1)
    }

    /// In send/recv every rank sends to the next one and receives from the one before. The root of a broadcast is rank 0.
    fn enqueue(&mut self, operation: BenchOperation, iteration: usize, bytes: usize) -> Result<()> {
        let (from, to, count) = (self.data.source.at(shift(iteration)), self.data.sink.at(0), bytes / 4);
        let (next, previous) = (((self.rank + 1) % self.ranks) as c_int, self.previous() as c_int);
        let (part, Self { nccl, comm, stream, .. }) = (self.part(bytes), &*self);
        let (comm, stream) = (*comm, *stream);
        let element = match self.data.payload {
            Payload::Gradients => FLOAT32,
            Payload::Random => UINT32,
        };
        // SAFETY: both buffers hold `count` words from there and a part for each rank, and live until the stream has been
        // waited for.
        nccl.check(unsafe {
            match operation {
                BenchOperation::AllReduce => {
                    (nccl.ncclAllReduce)(from, to, count, element, SUM, comm, stream)
                }
                BenchOperation::ReduceScatter => {
                    (nccl.ncclReduceScatter)(from, to, part, element, SUM, comm, stream)
                }
                BenchOperation::AllGather => (nccl.ncclAllGather)(from, to, part, element, comm, stream),
                BenchOperation::Broadcast => (nccl.ncclBroadcast)(from, to, count, element, 0, comm, stream),
                _ => {
                    nccl.check((nccl.ncclGroupStart)())?;
                    nccl.check((nccl.ncclSend)(from, count, element, next, comm, stream))?;
                    nccl.check((nccl.ncclRecv)(to, count, element, previous, comm, stream))?;
                    (nccl.ncclGroupEnd)()
                }
            }
        })
    }

    /// Captures the last calls of a batch, and replays them once, since the first replay also uploads them.
    fn capture(&mut self, batch: Batch, calls: usize) -> Result<Graph> {
        let (driver, stream, mut turns) =
            (self.context.driver, self.stream, batch.iterations - calls..batch.iterations);
        let work = || turns.try_for_each(|turn| self.enqueue(batch.operation, turn, batch.bytes));
        // SAFETY: the stream is ours, and the buffers outlive the graph.
        let graph = unsafe {
            Graph::capture(driver, stream, work).and_then(|graph| graph.launch(stream).map(|()| graph))
        }?;
        self.wait().map(|()| graph)
    }

    fn check(&self, batch: Batch) -> Result<()> {
        let (part, first) = (self.part(batch.bytes), shift(batch.iterations - 1) / 4);
        let payload = self.data.payload;
        let sum = |index| payload.sum(self.ranks, index);
        let with_words = |words: usize| Batch { bytes: 4 * words, ..batch };
        match batch.operation {
            BenchOperation::AllReduce => self.data.check(batch, 1, sum),
            BenchOperation::ReduceScatter => {
                self.data.check(with_words(part), 1, |index| sum(self.rank * part + index))
            }
            BenchOperation::AllGather => {
                let gathered =
                    |index: usize| payload.word((index - first) / part, first + (index - first) % part);
                self.data.check(with_words(part * self.ranks), 1, gathered)
            }
            BenchOperation::Broadcast => self.data.check_from(0, batch, 1),
            _ => self.data.check_from(self.previous(), batch, 1),
        }
    }

    /// A network error leaves the kernels spinning, so it has to be asked for.
    fn wait(&self) -> Result<()> {
        loop {
            let mut status = nccl_sys::SUCCESS;
            // SAFETY: the stream and the communicator live, and the output is a live local.
            unsafe {
                match (self.context.driver.cuStreamQuery)(self.stream) {
                    NOT_READY => {
                        self.nccl.check((self.nccl.ncclCommGetAsyncError)(self.comm, &mut status))?
                    }
                    code => return Ok(self.context.driver.check("cuStreamQuery", code)?),
                }
            }
            self.nccl.check(status)?;
            std::thread::yield_now();
        }
    }
}

impl Rank for NcclRank {
    fn describe(&self) -> String {
        format!("NCCL {} on {}", self.nccl.version(), describe_gpu(self.context.driver, self.context.device))
    }

    fn time(&mut self, batch: Batch) -> Result<Timing> {
        let calls = batch.iterations.min(CALLS_IN_GRAPH);
        let graph = batch.in_graph.then(|| self.capture(batch, calls)).transpose()?;
        let replays = batch.iterations.div_ceil(calls);
        self.data.clear(batch, 1)?;
        // This lines the ranks up. It sends from a place that the batch's last repetition does not.
        self.enqueue(BenchOperation::AllReduce, batch.iterations, 4)?;
        self.wait()?;
        let own_cpu = cpu_seconds(ClockId::ThreadCPUTime);
        let mut timing = timed(|| {
            match &graph {
                // SAFETY: the stream and the buffers are ours.
                Some(graph) => (0..replays).try_for_each(|_| unsafe { graph.launch(self.stream) })?,
                None => (0..batch.iterations)
                    .try_for_each(|turn| self.enqueue(batch.operation, turn, batch.bytes))?,
            }
            self.wait()
        })?;
        // This thread stands for the application, which only launches and waits.
        timing.cpu_seconds -= cpu_seconds(ClockId::ThreadCPUTime) - own_cpu;
        self.check(batch)?;
        // Whole replays may make more calls than were asked for.
        let share = if graph.is_some() { batch.iterations as f64 / (replays * calls) as f64 } else { 1.0 };
        Ok(Timing { seconds: timing.seconds * share, cpu_seconds: timing.cpu_seconds * share })
    }

    fn finish(self: Box<Self>) -> Result<()> {
        // SAFETY: the communicator is not used again.
        self.nccl.check(unsafe { (self.nccl.ncclCommDestroy)(self.comm) })
    }
}

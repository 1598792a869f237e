//! The kernels and windows of some ranks. All communicators that have those ranks in that order share them.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use putlane_api::{Collectives, MemoryKind, RawPut, Window};
use putlane_core::collective::{ALLTOALL_WINDOW_LEN, Alltoall, MAX_BLOCKS, Seat, Step};
use putlane_core::gpu::gpu_pair::take_turns;
use putlane_core::ompi::collectives::Work;
use putlane_core::ompi::requests::SUCCESS;
use putlane_lanes::group::blocking::Wishes;
use putlane_platform::cuda::ordered::OnFailure;
use putlane_platform::cuda::{Context, GpuBuffer, Location, OwnStream, stays_busy};
use putlane_platform::{Error, ErrorKind, Result, cu};

use crate::library::{self, Library};
use crate::symbols::functions;

functions! {
    ALLGATHER: unsafe extern "C" fn(*const u8, c_int, usize, *mut u8, c_int, usize, usize) -> c_int = c"PMPI_Allgather";
}

/// All ranks have just voted, so this is only for a busy machine and the driver's compiler.
const PATIENCE: Duration = Duration::from_secs(30);

const BLIND_DRIVER: &str = "a driver before CUDA 12.5 cannot tell whether kernels are running, for which the set-up \
    would wait; set PUTLANE_COLLECTIVES=on if none of them waits for MPI";

/// The ranks of a running call that they have all voted to take. They may exchange messages on its communicator.
#[derive(Clone, Copy)]
pub struct Assembly<'a> {
    pub library: &'a Library,
    pub comm: usize,
    pub seat: Seat,
}

impl Assembly<'_> {
    fn gather(self, ours: &[u8], all: &mut [u8]) -> Result<()> {
        let (len, byte) = (ours.len() as c_int, self.library.datatypes.byte);
        assert_eq!(all.len(), ours.len() * self.seat.ranks as usize);
        // SAFETY: the communicator is that of a running call, and `all` has room for each rank's bytes.
        match unsafe { ALLGATHER.get()?(ours.as_ptr(), len, byte, all.as_mut_ptr(), len, byte, self.comm) } {
            SUCCESS => Ok(()),
            code => Err(Error::new(ErrorKind::Remote, format_args!("MPI_Allgather failed with {code}"))),
        }
    }

    /// Our outcome of a step, or an error if that of any rank is one. A time limit alone could end it on some ranks only.
    fn agree<T>(self, ours: Result<T>) -> Result<T> {
        let mut all = vec![0; self.seat.ranks as usize];
        self.gather(&[ours.is_ok().into()], &mut all)?;
        match (ours?, all.iter().position(|&is_ok| is_ok == 0)) {
            (_, Some(rank)) => {
                Err(Error::new(ErrorKind::Remote, format_args!("rank {rank} could not set them up")))
            }
            (ours, None) => Ok(ours),
        }
    }

    /// Whether a rank has kernels running that a set-up for its buffer in this place would wait for.
    pub fn is_any_busy(self, place: Location) -> bool {
        // SAFETY: the context is that of a running call's buffer, and is not kept.
        let is_busy = unsafe { place.context() }.is_ok_and(|context| stays_busy(&context));
        let mut all = vec![0; self.seat.ranks as usize];
        self.gather(&[is_busy.into()], &mut all).is_err() || all.contains(&1)
    }

    /// It is an error if the kernels of two ranks would take turns.
    fn check_gpus(self, context: Option<&Arc<Context>>) -> Result<()> {
        let describe = |context: &Arc<Context>| {
            let (driver, device) = (context.driver, context.device);
            Some([driver.gpu_number(device).ok()?, driver.runs_under_mps(device).into()])
        };
        let ours = context.and_then(describe).unwrap_or_default().map(u64::to_ne_bytes);
        let mut all = vec![[[0; 8]; 2]; self.seat.ranks as usize];
        self.gather(ours.as_flattened(), all.as_flattened_mut().as_flattened_mut())?;
        let all = Vec::from_iter(all.into_iter().map(|words| words.map(u64::from_ne_bytes)));
        let mut pairs = all.iter().enumerate().flat_map(|(rank, a)| all[..rank].iter().map(move |b| (a, b)));
        match pairs.any(|(a, b)| take_turns([a[0], b[0]], [a[1] != 0, b[1] != 0])) {
            true => Err(Error::new(ErrorKind::Usage, "two ranks share a GPU without MPS")),
            false => Ok(()),
        }
    }
}

/// Where all-to-alls pass.
struct Exchange {
    // The fields are dropped in this order.
    window: Window,
    memory: GpuBuffer,
    rounds: u64,
}

pub struct Team {
    // The fields are dropped in this order.
    /// It waits for the default stream, as the copies of a staged call do.
    stream: OwnStream,
    /// It is made at the first all-to-all.
    exchange: Option<Exchange>,
    may_exchange: bool,
    collectives: Collectives,
    context: Arc<Context>,
}

impl Team {
    /// Every rank gets one that serves its buffers in these places, or none does. `is_forced` is the user's word that no
    /// kernel waits for a collective.
    pub fn form(assembly: Assembly, places: &[Location; 2], is_forced: bool) -> Result<Self> {
        // SAFETY: the context lives now, and a team enters it later only while its `status` shows that it still does.
        let (context, Seat { rank, ranks }) = (unsafe { places[1].context() }, assembly.seat);
        assembly.check_gpus(context.as_ref().ok())?;
        let context = context.and_then(|context| match context.driver.cuCtxRecordEvent {
            None if !is_forced => Err(Error::new(ErrorKind::Cuda, BLIND_DRIVER)),
            _ => Ok(context),
        });
        let wishes = Wishes {
            medium: MemoryKind::Gpu,
            max_blocks: MAX_BLOCKS,
            orders_graphs: false,
            on_failure: OnFailure::Release,
        };
        let gather = |ours: &[u8], all: &mut [u8]| Ok(assembly.gather(ours, all)?);
        let collectives = Collectives::among_local(
            rank as usize,
            ranks as usize,
            PATIENCE,
            gather,
            context.clone(),
            wishes,
        );
        let finish = || {
            let (context, collectives) = (context?, collectives?);
            if !places.iter().all(|place| place.belongs_to(&context)) {
                return Err(Error::new(
                    ErrorKind::Cuda,
                    "the first one's buffers belong to two CUDA contexts",
                ));
            }
            Ok(Self {
                stream: OwnStream::behind_default(&context)?,
                exchange: None,
                may_exchange: true,
                collectives,
                context,
            })
        };
        assembly.agree(finish())
    }

    /// Whether it can run this work on buffers in these places.
    pub fn serves(&self, work: Work, places: &[Location]) -> bool {
        (self.may_exchange || matches!(work, Work::Kernel(_)))
            && places.iter().all(|place| place.belongs_to(&self.context))
            && self.status().is_ok()
    }

    /// It is an error if a rank has gone, or the program has destroyed the context.
    pub fn status(&self) -> Result<()> {
        self.collectives.engine()?.control().check_context()?;
        Ok(self.collectives.group().status()?)
    }

    /// Whether it has all that this work needs.
    pub fn is_prepared(&self, work: Work) -> bool {
        matches!(work, Work::Kernel(_)) || self.exchange.is_some()
    }

    /// Makes what this work needs besides the kernels. Every rank gets that, or none does.
    pub fn prepare(&mut self, assembly: Assembly, work: Work) -> Result<()> {
        if self.is_prepared(work) {
            return Ok(());
        }
        self.may_exchange = false;
        // A put would cost a second context.
        if self.collectives.medium()? != MemoryKind::Gpu {
            return Err(Error::new(ErrorKind::Usage, "their GPUs cannot map each other"));
        }
        let memory = assembly.agree(GpuBuffer::zeroed(&self.context, ALLTOALL_WINDOW_LEN as usize));
        let register = |memory: GpuBuffer| {
            let (group, base) = (self.collectives.group(), memory.address() as *mut u8);
            // SAFETY: the exchange keeps the memory until its window has been dropped, and nothing refers into it.
            let window = unsafe { Window::register_raw(group, base, ALLTOALL_WINDOW_LEN as usize) };
            assembly.agree(window.map_err(Error::from)).map(|window| Exchange { window, memory, rounds: 0 })
        };
        (self.exchange, self.may_exchange) = (Some(register(memory?)?), true);
        Ok(())
    }

    /// Runs prepared work, and lets MPI's own requests progress meanwhile. A failure ends it on every rank.
    ///
    /// # Safety
    /// The team must [serve](Self::serves) it, and its buffers must be those of a running call.
    pub unsafe fn run(&mut self, work: Work, seat: Seat) -> Result<()> {
        // SAFETY: the stream is ours, and neither are the buffers given back nor is another call queued until it is idle
        // or has failed.
        let queued = unsafe {
            match work {
                Work::Kernel(call) => self.collectives.engine()?.enqueue_alone(call, self.stream.raw()),
                Work::Puts(call) => self.queue_puts(call, seat),
            }
        };
        let end_group = |_: &Error| _ = self.collectives.group().abort();
        let queued = queued.inspect_err(end_group);
        while !self.stream.is_idle().inspect_err(end_group)? {
            library::make_progress()?;
        }
        queued.and_then(|()| Ok(self.collectives.group().status()?))
    }

    /// # Safety
    /// The buffers must be valid until the stream has passed the call.
    unsafe fn queue_puts(&mut self, call: Alltoall, seat: Seat) -> Result<()> {
        let missing = || Error::new(ErrorKind::Internal, "the all-to-all was not prepared");
        let Exchange { window, memory, rounds } = self.exchange.as_mut().ok_or_else(missing)?;
        let (stream, driver, _entered) = (self.stream.raw(), self.context.driver, self.context.enter()?);
        // SAFETY: the stream is ours and is idle before the window ends. Each step lies in the buffers or the window.
        call.steps(seat, (memory.address(), rounds), |step| unsafe {
            match step {
                Step::Put { rank, offset, from, len, signal } => {
                    let (offset, source, len) = (offset as usize, from as *const u8, len as usize);
                    let put = RawPut { offset, source, len, signal: Some(signal) };
                    Ok(window.target(rank as usize)?.put_on_stream(put, stream)?)
                }
                Step::Wait(signal) => Ok(window.wait_on_stream(signal, stream)?),
                Step::Copy { to, from, len } => cu!(driver, cuMemcpyAsync(to, from, len as usize, stream)),
            }
        })
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if self.collectives.engine().is_ok_and(|engine| engine.control().check_context().is_err()) {
            self.stream.forget();
        }
    }
}

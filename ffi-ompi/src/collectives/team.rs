//! The kernels of some ranks. All communicators that have those ranks in that order share them.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};

use putlane_api::{Collectives, Group, MemoryKind};
use putlane_core::collective::{MAX_BLOCKS, Seat};
use putlane_core::gpu::gpu_pair::take_turns;
use putlane_core::ompi::collectives::Work;
use putlane_core::ompi::requests::SUCCESS;
use putlane_core::ompi::vote::Ballot;
use putlane_lanes::group::blocking::Wishes;
use putlane_platform::cuda::ordered::OnFailure;
use putlane_platform::cuda::{Context, GatedStream, Location, is_at_rest};
use putlane_platform::os::wait::Waiter;
use putlane_platform::{Error, ErrorKind, Result};

use crate::library::{self, Library};
use crate::symbols::functions;

functions! {
    ALLGATHER: unsafe extern "C" fn(*const u8, c_int, usize, *mut u8, c_int, usize, usize) -> c_int = c"PMPI_Allgather";
}

/// How long a rank waits for the others' votes before it leaves the call to Open MPI, where it then waits as it always did.
const VOTE_PATIENCE: Duration = Duration::from_secs(1);
/// All ranks have just voted, so this is only for a busy machine and the driver's compiler.
const PATIENCE: Duration = Duration::from_secs(30);

const BLIND_DRIVER: &str = "a driver before CUDA 12.5 cannot tell whether kernels are running, for which the set-up \
    would wait; set PUTLANE_COLLECTIVES=on if none of them waits for MPI";

/// Whether all ranks take the work. `group` is that of their team, if they have one.
pub fn vote(
    ballot: &mut Ballot,
    work: Work,
    group: Option<&Group>,
    mut meanwhile: impl FnMut() -> Result<()>,
) -> Result<bool> {
    let began = Instant::now();
    ballot.offer(work.terms());
    loop {
        let is_late = began.elapsed() > VOTE_PATIENCE;
        match (ballot.poll(is_late), group) {
            (Some(is_taken), _) => return Ok(is_taken),
            // All ranks have come, and one has died since.
            (None, Some(group)) if is_late => group.status()?,
            _ => {}
        }
        meanwhile()?;
    }
}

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

    /// Whether no rank has kernels running that a set-up would wait for. `place` is that of its buffer, if it makes an attempt.
    pub fn may_all_set_up(self, place: Option<Location>) -> bool {
        // SAFETY: the context is that of a running call's buffer, and is not kept.
        let may = place
            .is_some_and(|place| unsafe { place.context() }.map_or(true, |context| is_at_rest(&context)));
        self.agree(if may { Ok(()) } else { Err(Error::new(ErrorKind::Cuda, "the GPU is busy")) }).is_ok()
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

pub struct Team {
    // The fields are dropped in this order.
    stream: GatedStream,
    collectives: Collectives,
    context: Arc<Context>,
}

impl Team {
    /// Every rank gets one that serves its buffers in these places, or none does. `is_forced` is the user's word that no
    /// kernel waits for a collective.
    pub fn form(assembly: Assembly, places: &[Location; 2], is_forced: bool) -> Result<Self> {
        // SAFETY: the context lives now, and a team enters it later only while `serves` shows that it still does.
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
            Ok(Self { stream: collectives.engine()?.new_gated_stream()?, collectives, context })
        };
        assembly.agree(finish())
    }

    pub fn group(&self) -> &Group {
        self.collectives.group()
    }

    /// Whether it can run work on buffers in these places now. It cannot once a rank has gone, or the program has destroyed
    /// the context.
    pub fn serves(&mut self, places: &[Location]) -> bool {
        places.iter().all(|place| place.belongs_to(&self.context))
            && self.collectives.engine().is_ok_and(|engine| engine.control().check_context().is_ok())
            && self.group().status().is_ok()
            && self.stream.is_clear().unwrap_or(false)
    }

    /// Runs the work, and lets MPI's own requests progress meanwhile. A failure ends it on every rank.
    ///
    /// The ranks first vote on whether their kernels have found room. If not, it returns false and has touched no buffer.
    ///
    /// # Safety
    /// The team must [serve](Self::serves) it, and its buffers must be those of a running call.
    pub unsafe fn run(&mut self, work: Work, ballot: &mut Ballot) -> Result<bool> {
        let group = self.collectives.group();
        let agree = |has_room: bool| {
            if !has_room {
                ballot.abstain();
                return false;
            }
            // MPI's progress could call the driver, and every rank is here anyway.
            let mut waiter = Waiter::new(Duration::MAX);
            vote(ballot, work, Some(group), || Ok(_ = waiter.pause())).unwrap_or(false)
        };
        let end_group = |_: &Error| _ = group.abort();
        // SAFETY: the stream is ours, and neither are the buffers given back nor is another call queued until it is idle
        // or has failed.
        let started = unsafe { self.collectives.engine()?.start_gated(work.0, &mut self.stream, agree) };
        let started = started.inspect_err(end_group);
        while !matches!(started, Ok(false)) && !self.stream.stream().is_idle().inspect_err(end_group)? {
            library::make_progress()?;
        }
        Ok(started? && group.status().map(|()| true)?)
    }

    /// Waits for a moment in which a call that found no room may be tried again.
    pub fn let_clear(&mut self) -> Result<()> {
        self.stream.let_clear(library::make_progress)
    }
}

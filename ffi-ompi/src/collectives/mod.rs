//! Runs collectives of GPU buffers on the GPUs, where all their ranks are on this machine and have the shim.
//!
//! The ranks find each other on the `board`, know their `communicators` by ids, and vote there on each call. The first
//! that they take forms their `team`.

mod board;
mod communicators;
mod team;

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, OnceLock};
use std::time::{Duration, Instant};

use putlane_core::collective::Seat;
use putlane_core::gpu::attempts::Attempts;
use putlane_core::gpu::runs::Block;
use putlane_core::ompi::calls::{Name, Parameter};
use putlane_core::ompi::collectives::{Rival, Work};
use putlane_core::ompi::operands::Arguments;
use putlane_core::ompi::support::Support;
use putlane_core::ompi::vote::Ballot;
use putlane_platform::cuda::Location;
use putlane_platform::{Error, ErrorKind, Result, lock, log};

pub use self::board::Announcement;
use self::communicators::Communicators;
use self::team::{Assembly, Team};
use crate::library::{self, Library};
use crate::session::Session;

/// How long a rank waits for the others before it leaves the call to Open MPI, where it then waits as it always did.
const PATIENCE: Duration = Duration::from_secs(1);

static COMMUNICATORS: OnceLock<Communicators> = OnceLock::new();
/// A program may go on to use MPI in sessions, which know none of our attributes.
static HAS_ENDED: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
enum Formation {
    #[default]
    Untried,
    Formed(Box<Team>),
    Refused,
}

#[derive(Default)]
struct TeamSlot {
    formation: Formation,
    /// Of the set-up that is still to be made.
    attempts: Attempts,
}

/// By their members. A team holds GPU memory and a thread until MPI ends, so there are few.
static TEAMS: [OnceLock<(Vec<c_int>, Mutex<TeamSlot>)>; 8] = [const { OnceLock::new() }; 8];

/// Joins the ranks that have announced themselves. MPI must have just started.
pub fn start(library: &Library, announcement: Announcement) -> Result<()> {
    if let Some(communicators) = Communicators::start(library, announcement.into_board()?)? {
        let _ = COMMUNICATORS.set(communicators);
    }
    Ok(())
}

/// Frees all teams. MPI has ended.
pub fn end() {
    HAS_ENDED.store(true, Relaxed);
    TEAMS.iter().filter_map(OnceLock::get).for_each(|(_, slot)| lock(slot).formation = Formation::Refused);
}

#[inline(always)]
pub fn communicators() -> Option<&'static Communicators> {
    COMMUNICATORS.get().filter(|_| !HAS_ENDED.load(Relaxed))
}

/// Tells the other ranks that a call goes to Open MPI. False if that is left to [`offer`].
#[inline(always)]
pub fn abstain_at_once(comm: usize) -> bool {
    communicators().is_none_or(|communicators| communicators.abstain_at_once(comm))
}

/// Votes on a running call, and runs it if it is taken. Returns whether it was.
///
/// `places` are those of its input and its output, if both are GPU memory.
pub fn offer(
    session: &Session,
    support: &Support,
    name: Name,
    arguments: &Arguments<Library>,
    places: Option<[Location; 2]>,
) -> Result<bool> {
    let (library, comm) = (arguments.mpi, arguments.word(Parameter::Comm).unwrap_or_default());
    let (Some(communicators), Some(shape)) = (communicators(), arguments.group()) else { return Ok(false) };
    // SAFETY: the communicator is that of a running call.
    let voter = unsafe { communicators.voter(library, comm) }?;
    let seat = Seat { rank: shape.rank as u32, ranks: shape.size as u32 };
    let reduction = |piece: &_| library.reduction(piece, arguments.word(Parameter::Op)?);
    let described = places.and_then(|places| {
        let work = Work::of(name, arguments, seat, reduction)?;
        let is_inside =
            places.iter().zip(work.buffers(seat.ranks)).all(|(place, span)| place.holds_on_gpu(span));
        is_inside.then_some((work, places))
    });
    if shape.size == 1 && shape.remote_size.is_none() {
        return described.map_or(Ok(false), |(work, _)| run_alone(session, work).map(|()| true));
    }
    let Some(voter) = voter else { return Ok(false) };
    let get_ready = || {
        let (work, places) = described?;
        // Open MPI's peer copies need memory from `cudaMalloc`.
        let rival = if places.iter().all(Location::is_legacy) { support.rival } else { Rival::Host };
        if session.settings.collectives.is_none() && !work.pays(seat.ranks, rival) {
            return None;
        }
        let slot = free_team(&voter.members)?;
        let is_unfit = matches!(&slot.formation, Formation::Formed(team) if !team.serves(work, &places));
        (!is_unfit).then_some((work, places, slot))
    };
    let mut ballot = lock(&voter.ballot);
    let Some((work, places, mut slot)) = get_ready() else {
        ballot.abstain();
        return Ok(false);
    };
    let TeamSlot { formation, attempts } = &mut *slot;
    if !vote(&mut ballot, work, formation)? {
        return Ok(false);
    }
    let assembly = Assembly { library, comm, seat };
    if !matches!(formation, Formation::Formed(team) if team.is_prepared(work)) {
        if !attempts.is_due() || assembly.is_any_busy(places[1]) {
            return Ok(false);
        }
        *attempts = Attempts::default();
    }
    let refuse = |calls| move |cause: Error| report_refusal(session, seat, calls, &cause);
    if let Formation::Untried = formation {
        let is_forced = session.settings.collectives == Some(true);
        let team = Team::form(assembly, &places, is_forced).map_err(refuse("collectives"));
        *formation = team.map_or(Formation::Refused, |team| Formation::Formed(Box::new(team)));
    }
    let Formation::Formed(team) = formation else { return Ok(false) };
    if team.prepare(assembly, work).map_err(refuse("all-to-alls")).is_err() {
        return Ok(false);
    }
    // SAFETY: the team serves the work, whose buffers are the running call's.
    unsafe { team.run(work, seat) }.map(|()| true)
}

/// Among one rank, each collective is a copy.
fn run_alone(session: &Session, work: Work) -> Result<()> {
    let [from, to] = work.buffers(1);
    if from == to {
        return Ok(());
    }
    // SAFETY: the buffers are those of a running call.
    unsafe { session.copier.copy(Block { to: to.base, from: from.base, len: to.len }) }
}

/// The team of these ranks, unless it has been refused or another thread has it. Each rank of a call that is taken holds
/// it, so all see its calls in one order.
fn free_team(members: &[c_int]) -> Option<MutexGuard<'static, TeamSlot>> {
    let mut teams = TEAMS.iter().map(|team| team.get_or_init(|| (members.into(), Mutex::default())));
    let slot = teams.find(|(others, _)| others == members)?.1.try_lock().ok()?;
    (!matches!(slot.formation, Formation::Refused)).then_some(slot)
}

/// Whether all ranks take the work. MPI's own requests progress meanwhile, since another rank may wait for one of them.
fn vote(ballot: &mut Ballot, work: Work, formation: &Formation) -> Result<bool> {
    let began = Instant::now();
    ballot.offer(work.terms());
    loop {
        let is_late = began.elapsed() > PATIENCE;
        match (ballot.poll(is_late), formation) {
            (Some(is_taken), _) => return Ok(is_taken),
            // All ranks have come, and one has died since.
            (None, Formation::Formed(team)) if is_late => team.status()?,
            _ => {}
        }
        library::make_progress()?;
    }
}

/// The first rank speaks for all, but only one that has failed knows why.
fn report_refusal(session: &Session, seat: Seat, calls: &str, cause: &Error) {
    static SAID: Once = Once::new();
    if seat.rank == 0 && !session.settings.quiet || matches!(cause.kind, ErrorKind::Cuda | ErrorKind::System)
    {
        let ranks = seat.ranks;
        SAID.call_once(|| {
            log::warn(format_args!("{calls} among {ranks} ranks are left to Open MPI, because {cause}"))
        });
    }
}

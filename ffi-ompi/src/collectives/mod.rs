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

use putlane_core::collective::Seat;
use putlane_core::gpu::attempts::Attempts;
use putlane_core::ompi::calls::{Name, Parameter};
use putlane_core::ompi::collectives::{Rival, Work};
use putlane_core::ompi::operands::Arguments;
use putlane_core::ompi::support::Support;
use putlane_platform::cuda::Location;
use putlane_platform::{Error, ErrorKind, Result, lock, log};

pub use self::board::Announcement;
use self::communicators::Communicators;
use self::team::{Assembly, Team, vote};
use crate::library::{self, Library};
use crate::session::Session;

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
    /// To form it.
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
    let seat = Seat { rank: shape.rank as u32, ranks: shape.size as u32 };
    let reduction = |piece: &_| library.reduction(piece, arguments.word(Parameter::Op)?);
    let described = places.and_then(|places| {
        let work = Work::of(name, arguments, seat, reduction)?;
        let is_inside =
            places.iter().zip(work.buffers(seat.ranks)).all(|(place, span)| place.holds_on_gpu(span));
        is_inside.then_some((work, places))
    });
    // Among one rank, each collective is a copy.
    if shape.size == 1
        && shape.remote_size.is_none()
        && described.is_some_and(|(Work(call), _)| call.input == call.output)
    {
        return Ok(true);
    }
    let wanted = described.filter(|(work, places)| {
        // Open MPI's peer copies need memory from `cudaMalloc`.
        let rival = if places.iter().all(Location::is_legacy) { support.rival } else { Rival::Host };
        session.settings.collectives.is_some() || work.pays(seat.ranks, rival)
    });
    if wanted.is_none() && communicators.abstain_at_once(comm) {
        return Ok(false);
    }
    // SAFETY: the communicator is that of a running call.
    let Some(voter) = unsafe { communicators.voter(library, comm) }? else { return Ok(false) };
    let mut ballot = lock(&voter.ballot);
    let Some(((work, places), mut slot)) =
        wanted.and_then(|wanted| Some((wanted, free_team(&voter.members)?)))
    else {
        ballot.abstain();
        return Ok(false);
    };
    let TeamSlot { formation, attempts } = &mut *slot;
    // A kernel that finds no room may only be behind the default stream, and so gets a second chance.
    for is_second in [false, true] {
        if let Formation::Formed(team) = formation
            && !((!is_second || team.let_clear().is_ok()) && team.serves(&places))
        {
            ballot.abstain();
            break;
        }
        // Another rank may be waiting for one of MPI's own requests.
        let team = if let Formation::Formed(team) = formation { Some(team.group()) } else { None };
        if !vote(&mut ballot, work, team, library::make_progress)? {
            break;
        }
        if let Formation::Untried = formation {
            let assembly = Assembly { library, comm, seat };
            if !assembly.may_all_set_up(attempts.is_due().then_some(places[1])) {
                break;
            }
            let team = Team::form(assembly, &places, session.settings.collectives == Some(true));
            let team = team.inspect_err(|cause| report_refusal(session, seat, cause));
            *formation = team.map_or(Formation::Refused, |team| Formation::Formed(Box::new(team)));
        }
        let Formation::Formed(team) = formation else { break };
        // SAFETY: the team serves the work, whose buffers are the running call's.
        if unsafe { team.run(work, &mut ballot) }? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The team of these ranks, unless it has been refused or another thread has it. Each rank of a call that is taken holds
/// it, so all see its calls in one order.
fn free_team(members: &[c_int]) -> Option<MutexGuard<'static, TeamSlot>> {
    let mut teams = TEAMS.iter().map(|team| team.get_or_init(|| (members.into(), Mutex::default())));
    let slot = teams.find(|(others, _)| others == members)?.1.try_lock().ok()?;
    (!matches!(slot.formation, Formation::Refused)).then_some(slot)
}

/// The first rank speaks for all, but only one that has failed knows why.
fn report_refusal(session: &Session, seat: Seat, cause: &Error) {
    static SAID: Once = Once::new();
    if seat.rank == 0 && !session.settings.quiet || matches!(cause.kind, ErrorKind::Cuda | ErrorKind::System)
    {
        let ranks = seat.ranks;
        SAID.call_once(|| {
            log::warn(format_args!("collectives among {ranks} ranks are left to Open MPI, because {cause}"))
        });
    }
}

//! The first release's groups, windows and maps. Their public fields are copies, so changing one changes nothing.

use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use putlane_core::lane::Lane;
use putlane_core::region::Span;
use putlane_core::rma::{Put, Signal};
use putlane_platform::{Error, Result};

use crate::group;
pub use crate::group::{HANDLE_BYTES, Stream};
use crate::runtime::Runtime;

/// Moved to `putlane_platform::memory`.
pub mod memory {
    pub use putlane_platform::memory::{allocate_on_gpu, free};
}

/// How long a wait keeps its window from being revoked.
const WAIT_SLICE: Duration = Duration::from_millis(10);

/// One member of a group. Any thread may call it, and it must be [closed](Self::close).
pub struct Group {
    /// This member's rank.
    pub rank: usize,
    real: Arc<group::Group>,
}

impl Group {
    /// Joins the other members. `allgather` is called once, with this member's bytes and room for everyone's.
    pub fn join(
        runtime: Result<Arc<Runtime>>,
        (rank, ranks): (usize, usize),
        timeout: Duration,
        allgather: impl FnOnce(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { rank, real: group::Group::join(runtime, rank, ranks, timeout, allgather)? }))
    }

    /// How many members there are.
    pub fn ranks(&self) -> usize {
        self.real.ranks()
    }

    /// The error that ended the group, if one has.
    pub fn status(&self) -> Result<()> {
        self.real.status()
    }

    /// Ends the group and tells the others why.
    pub fn fail(&self, error: Error) -> Error {
        self.real.fail(error)
    }

    /// Waits until every put that was started before has landed.
    pub fn flush(&self, limit: Duration) -> Result<bool> {
        self.real.flush(limit)
    }

    /// Returns once all members have called it, and every put that they had started has landed.
    pub fn barrier(&self) -> Result<()> {
        self.real.barrier()
    }

    /// Leaves the group without the others' help. They carry on, unless `aborts` or our last puts cannot land.
    pub fn close(&self, aborts: bool) {
        if aborts { self.real.desert() } else { self.real.leave() }
    }

    /// Ends the progress thread. Calls still make progress while they wait.
    pub fn stop_thread(&self) {
        self.real.stop_thread();
    }

    /// Starts a put, at once or when `stream` comes to it. False if no room for it was made in the group's time.
    ///
    /// # Safety
    /// The target must be this group's, and the stream live. The source must be readable until the put has landed,
    /// and by the CPU if the target is host memory.
    pub unsafe fn put(&self, target: &Target, put: Put, source: u64, stream: Option<Stream>) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.real.put(target.owner.real()?, (put, group::Effect::Store), source, stream) }
    }
}

enum Owner {
    Window(Arc<group::Window>, usize),
    Import(Box<group::Import>),
}

impl Owner {
    fn real(&self) -> Result<&group::Target> {
        match self {
            Self::Window(window, rank) => window.target(*rank),
            Self::Import(import) => Ok(import.target()),
        }
    }
}

/// One rank's part of a window, or an imported map.
pub struct Target {
    /// Its owner.
    pub rank: usize,
    /// Its size in bytes.
    pub size: u64,
    /// The lane that puts take.
    pub lane: Lane,
    /// Where this process maps it. Without that, puts are relayed.
    pub address: Option<u64>,
    owner: Owner,
}

impl Target {
    fn new(owner: Owner) -> Result<Self> {
        let real = owner.real()?;
        Ok(Self {
            rank: real.rank(),
            size: real.size(),
            lane: real.lane().into(),
            address: real.address(),
            owner,
        })
    }

    /// Whether such a put is a copy by the CPU that is over in a moment.
    pub fn takes_at_once(&self, put: &Put) -> bool {
        self.owner.real().is_ok_and(|target| target.takes_at_once(put))
    }
}

/// A region of this process. Once it is dropped, nothing is relayed into it.
pub struct Map {
    /// Its group.
    pub group: Arc<Group>,
    /// Its addresses.
    pub span: Span,
    real: group::Map,
}

impl Map {
    /// Maps memory for export.
    ///
    /// # Safety
    /// The memory must stay valid until the map is dropped.
    pub unsafe fn new(group: &Arc<Group>, span: Span) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(Self { group: group.clone(), span, real: unsafe { group::Map::new(&group.real, span) }? })
    }

    /// The handle from which any member can import it.
    pub fn export(&self) -> Result<[u8; HANDLE_BYTES]> {
        self.real.export()
    }

    /// Ends it now, even if a call on another thread still holds it.
    pub fn revoke(&self) {
        self.real.revoke();
    }
}

/// Another member's map.
pub struct Import {
    /// The way to it.
    pub target: Target,
    /// Its group.
    pub group: Arc<Group>,
}

impl Import {
    /// Imports a handle. `None` if its owner does not answer in the group's time.
    pub fn new(group: &Arc<Group>, handle: &[u8]) -> Result<Option<Self>> {
        let Some(import) = group::Import::new(&group.real, handle)? else { return Ok(None) };
        Ok(Some(Self { target: Target::new(Owner::Import(Box::new(import)))?, group: group.clone() }))
    }
}

/// This member's view of a window.
pub struct Window {
    real: Arc<group::Window>,
    targets: Vec<Target>,
    group: Arc<Group>,
    /// Whether its memory may still be read. The caller is free to let go of that once this is false.
    is_live: RwLock<bool>,
}

impl Window {
    /// Registers a window, together with all other members.
    ///
    /// # Safety
    /// The memory must stay valid until the window is deregistered or dropped.
    pub unsafe fn register(group: &Arc<Group>, span: Span) -> Result<Self> {
        // SAFETY: the caller's promise, and no call reads the memory once the window has been revoked.
        let real = Arc::new(unsafe { group::Window::register(&group.real, span) }?);
        let targets = (0..group.ranks())
            .map(|rank| Target::new(Owner::Window(real.clone(), rank)))
            .collect::<Result<_>>()?;
        Ok(Self { real, targets, group: group.clone(), is_live: RwLock::new(true) })
    }

    /// Waits until all members have called this and their puts have landed; if they do not, the group fails.
    /// Either way the window is over.
    pub fn deregister(&self, limit: Duration) -> Result<()> {
        let outcome = self.real.deregister(limit);
        self.revoke();
        outcome
    }

    /// Ends this member's part now, even if a call on another thread still holds the window.
    pub fn revoke(&self) {
        self.real.revoke();
        *self.is_live.write().unwrap_or_else(PoisonError::into_inner) = false;
    }

    /// Its group.
    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    /// One rank's part.
    pub fn target(&self, rank: i64) -> Result<&Target> {
        Ok(&self.targets[self.real.target(rank as usize)?.rank()])
    }

    /// Watches a signal for a microsecond, if that is all it takes to see it come. False decides nothing.
    pub fn glance(&self, signal: Signal) -> bool {
        self.while_live(|| Ok(self.real.glance(signal))).unwrap_or(false)
    }

    /// Waits until a signal in our part holds at least its value. One that has come counts even after a failure.
    pub fn wait(&self, signal: Signal, limit: Duration) -> Result<bool> {
        let began = Instant::now();
        loop {
            let left = limit.saturating_sub(began.elapsed());
            let has_come = self.while_live(|| self.real.wait(signal, left.min(WAIT_SLICE)))?;
            if has_come || left <= WAIT_SLICE {
                return Ok(has_come);
            }
        }
    }

    /// Makes a stream wait for a signal in our part, or for the end of the group.
    ///
    /// # Safety
    /// The stream must be live, and pass the wait before the window ends.
    pub unsafe fn wait_on_stream(&self, signal: Signal, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.real.wait_on_stream(signal, stream) }
    }

    fn while_live(&self, call: impl FnOnce() -> Result<bool>) -> Result<bool> {
        let is_live = self.is_live.read().unwrap_or_else(PoisonError::into_inner);
        if *is_live { call() } else { Err(putlane_core::Error::Stale("window").into()) }
    }
}

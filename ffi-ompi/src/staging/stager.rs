//! The operations that are in flight, and what they are found by.
//!
//! An operation is locked for as long as its copies take, and every wait looks in these tables. So no operation is
//! locked while a table is.

use std::ffi::c_int;
use std::fmt::Write;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use putlane_core::ompi::calls::{CALLS, Name};
use putlane_core::ompi::claims::{Claims, HandleMap, Tracked};
use putlane_core::ompi::orphans::Orphans;
use putlane_core::ompi::requests::{Access, CallOutcome, Synchronisation};
use putlane_core::ompi::support::Support;
use putlane_platform::{Result, boundary, lock, log, settings};
use rustc_hash::FxHashMap;

use super::operation::{SharedOperation, StagingContext};
use super::orphans::{Adopter, OrphanList};
use crate::library::{self, Library};
use crate::session::{self, Session};
use crate::symbols;

#[derive(Default)]
struct Handles(FxHashMap<usize, Tracked<SharedOperation>>);

impl HandleMap<Tracked<SharedOperation>> for Handles {
    fn get(&mut self, handle: usize) -> Option<&mut Tracked<SharedOperation>> {
        self.0.get_mut(&handle)
    }

    fn insert(&mut self, handle: usize, value: Tracked<SharedOperation>) {
        self.0.insert(handle, value);
    }

    fn remove(&mut self, handle: usize) -> Option<Tracked<SharedOperation>> {
        self.0.remove(&handle)
    }

    fn for_each(&self, visit: impl FnMut(&Tracked<SharedOperation>)) {
        self.0.values().for_each(visit);
    }
}

pub struct Stager {
    pub context: StagingContext,
    orphans: Orphans<OrphanList>,
    pub session: &'static Session,
    support: OnceLock<Support>,
    idle: Mutex<Vec<SharedOperation>>,
    tracked: Mutex<Handles>,
    /// The one-sided operations that have no request.
    accesses: Mutex<Vec<(Access, SharedOperation)>>,
    /// Empty lists for [`Self::synchronise`]. They are used again, so they stop growing.
    idle_lists: Mutex<Vec<Vec<SharedOperation>>>,
    accesses_issued: AtomicU64,
    /// After an error Open MPI may free a request without completing it, and go on using its host copy. Those are not
    /// used again.
    stranded: Mutex<Vec<SharedOperation>>,
    pub staged: Counts,
    pub on_gpus: Counts,
}

/// How often each call of the table went one way.
pub struct Counts([AtomicU64; CALLS.len()]);

impl Counts {
    fn new() -> Self {
        Self([const { AtomicU64::new(0) }; CALLS.len()])
    }

    pub fn count(&self, name: Name) {
        self.0[name as usize].fetch_add(1, Relaxed);
    }

    /// Prints those since the last report, if there are any.
    fn report(&self, title: &str) {
        let mut line = String::new();
        for (call, count) in CALLS.iter().zip(&self.0) {
            if let count @ 1.. = count.swap(0, Relaxed) {
                let _ = write!(line, " {}={count}", call.name);
            }
        }
        if !line.is_empty() {
            log::to_stderr(format_args!("{title}{line}"));
        }
    }
}

static STAGER: OnceLock<Option<Stager>> = OnceLock::new();
/// The operations that have outlived their calls.
static IN_FLIGHT: AtomicUsize = AtomicUsize::new(0);

/// The stager, if this process can have one.
pub fn get() -> Option<&'static Stager> {
    let start = || {
        let session = session::get()?;
        let library = Library::find()
            .inspect_err(|error| session::say(format_args!("cannot stage GPU buffers: {error}")));
        Some(Stager {
            context: StagingContext {
                copier: &session.copier,
                library: library.ok()?,
                pool: Default::default(),
            },
            orphans: Orphans::default(),
            session,
            support: OnceLock::new(),
            idle: Mutex::default(),
            tracked: Mutex::default(),
            accesses: Mutex::default(),
            idle_lists: Mutex::default(),
            accesses_issued: AtomicU64::new(0),
            stranded: Mutex::default(),
            staged: Counts::new(),
            on_gpus: Counts::new(),
        })
    };
    STAGER.get_or_init(start).as_ref()
}

/// The stager, if there is one already.
fn current() -> Option<&'static Stager> {
    STAGER.get()?.as_ref()
}

/// Whether a wait, a start or a synchronisation may concern us. The program orders it after the call that it concerns.
#[inline(always)]
pub fn is_busy() -> bool {
    IN_FLIGHT.load(Relaxed) > 0
}

/// Runs a step for which no call is left to fail, so its error is only logged.
fn unattended(step: impl FnOnce(&Stager) -> Result<()>) -> c_int {
    if let Some(stager) = current() {
        let _ = boundary::guard("completing a freed request", || step(stager));
    }
    0
}

/// Ends the freed requests that are complete.
pub extern "C" fn sweep_orphans() -> c_int {
    unattended(|stager| match stager.orphans.is_empty() || library::is_finalized()? {
        true => Ok(()),
        false => stager.orphans.sweep(&stager.adopter()),
    })
}

/// # Safety
/// Only Open MPI may call it, as it completes the request.
unsafe extern "C" fn deliver_orphan(request: usize) -> c_int {
    unattended(|stager| {
        // SAFETY: Open MPI is running this request's callback, so the request is live.
        let outcome = unsafe { stager.context.library.requests.outcome(request) };
        stager.orphans.deliver(&stager.adopter(), request, outcome)
    })
}

/// Prints the statistics, and frees all host copies. MPI has ended, and its datatypes with it.
pub fn end(session: &Session) {
    let Some(stager) = current() else { return };
    if session.settings.stats {
        stager.staged.report("staged");
        stager.on_gpus.report("on the GPUs");
    }
    lock(&stager.tracked).0.clear();
    lock(&stager.accesses).clear();
    stager.orphans.clear();
    lock(&stager.stranded).clear();
    IN_FLIGHT.store(0, Relaxed);
    stager.context.pool.empty();
}

impl Stager {
    /// What Open MPI can be left, or `None` before it has started.
    pub fn support(&self) -> Option<&Support> {
        if self.support.get().is_none() {
            let (engine, osc) =
                (self.session.engine_knows_gpu.load(Relaxed), settings::variable("OMPI_MCA_osc"));
            let support = Support::new(engine, library::pml()?, &osc, self.session.settings.gpu_windows);
            let delegates_collectives =
                [c"hcoll_init", c"ucc_init_version"].into_iter().any(symbols::has_function);
            let _ = self.support.set(Support { delegates_collectives, ..support });
        }
        self.support.get()
    }

    pub fn new_operation(&self) -> SharedOperation {
        lock(&self.idle).pop().unwrap_or_default()
    }

    /// Ends an operation that has not outlived its call.
    pub fn recycle(&self, operation: SharedOperation) {
        lock(&operation).clear(&self.context);
        // Another thread that still has it finds it empty, and must not find it in new use.
        if !operation.has_other_users() {
            lock(&self.idle).push(operation);
        }
    }

    /// Ends an operation that was in flight.
    fn retire(&self, operation: SharedOperation) {
        IN_FLIGHT.fetch_sub(1, Relaxed);
        self.recycle(operation);
    }

    /// Keeps an operation under the handle of its request or its file.
    pub fn track(&self, handle: usize, operation: SharedOperation) {
        IN_FLIGHT.fetch_add(1, Relaxed);
        lock(&self.tracked).track(handle, operation, None);
    }

    /// The operation of a request that the caller will not free.
    pub fn find(&self, handle: usize) -> Option<SharedOperation> {
        lock(&self.tracked).find(handle)
    }

    /// Gives `claimed` the operations of those of `handles` that have one, with their indices. Each must then be
    /// settled.
    pub fn claim(&self, handles: &[usize], mut claimed: impl FnMut(usize, SharedOperation)) {
        let mut table = lock(&self.tracked);
        for (index, &handle) in handles.iter().enumerate() {
            if let Some(operation) = table.claim(handle) {
                claimed(index, operation);
            }
        }
    }

    pub fn claim_one(&self, handle: usize) -> Option<SharedOperation> {
        lock(&self.tracked).claim(handle)
    }

    /// Ends a claim. `now` is the operation's handle from here on, which a start may have changed. Without one it ends.
    pub fn settle(&self, claimed: usize, operation: SharedOperation, now: Option<usize>) {
        lock(&self.tracked).settle(claimed, &operation, now);
        if now.is_some() {
            return;
        }
        if lock(&operation).state.is_active() {
            IN_FLIGHT.fetch_sub(1, Relaxed);
            lock(&self.stranded).push(operation);
        } else {
            self.retire(operation);
        }
    }

    /// Ends the claim on an active request that the program is freeing, and takes the request over.
    ///
    /// # Safety
    /// The request must be the operation's, and the program must not use it again.
    pub unsafe fn adopt(&self, request: usize, operation: SharedOperation) -> Result<()> {
        lock(&self.tracked).settle(request, &operation, None);
        self.orphans.adopt(&self.adopter(), request, operation)?;
        library::call_on_progress(sweep_orphans)
    }

    fn adopter(&self) -> Adopter<'_, impl Fn(SharedOperation)> {
        // SAFETY: it is used only with our orphans, whose requests `adopt` has been promised.
        unsafe { Adopter::new(&self.context, deliver_orphan, |operation| self.retire(operation)) }
    }

    /// How many one-sided operations have been issued.
    pub fn accesses_issued(&self) -> u64 {
        self.accesses_issued.load(Relaxed)
    }

    /// Keeps a one-sided operation until its request ends, or without one until its window is synchronised.
    pub fn track_access(
        &self,
        request: Option<usize>,
        window: usize,
        target: i32,
        operation: SharedOperation,
    ) {
        // It is numbered under its table's lock, so a synchronisation that counts it also finds it.
        let access = || Access { window, target, number: self.accesses_issued.fetch_add(1, Relaxed) };
        IN_FLIGHT.fetch_add(1, Relaxed);
        if let Some(handle) = request {
            let mut table = lock(&self.tracked);
            table.track(handle, operation, Some(access()));
        } else {
            let mut table = lock(&self.accesses);
            table.push((access(), operation));
        }
    }

    /// Delivers the results of the one-sided operations that a call has completed, and ends those without a request.
    pub fn synchronise(&self, synchronisation: Synchronisation) -> Result<()> {
        let is_complete = |access: &Access| synchronisation.completes(*access);
        let mut list = lock(&self.idle_lists).pop().unwrap_or_default();
        // They stay in the tables meanwhile, so that another thread's flush finds them too, and waits for our copies.
        list.extend(
            lock(&self.accesses)
                .iter()
                .filter(|(access, _)| is_complete(access))
                .map(|(_, operation)| operation.clone()),
        );
        lock(&self.tracked).completed_by(synchronisation, |operation| list.push(operation.clone()));
        let mut delivered = Ok(());
        for operation in list.drain(..) {
            delivered = lock(&operation).deliver(&self.context, CallOutcome::WHOLE).and(delivered);
        }
        list.extend(
            lock(&self.accesses)
                .extract_if(.., |(access, _)| is_complete(access))
                .map(|(_, operation)| operation),
        );
        list.drain(..).for_each(|operation| self.retire(operation));
        lock(&self.idle_lists).push(list);
        delivered
    }
}

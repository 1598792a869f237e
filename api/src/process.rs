//! What all groups of a process share, and what happens to them at fork and exit.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once, Weak};

use putlane_lanes::group::blocking::BlockingGroup;
use putlane_lanes::{Profile, Runtime};
use putlane_platform::{Error, Result, boundary, lock};

/// How many forks lie between this process and the one that first used us.
static FORKS: AtomicU32 = AtomicU32::new(0);
static SHARED: Mutex<ProcessGroups> =
    Mutex::new(ProcessGroups { forks: 0, runtime: Weak::new(), groups: Vec::new() });

struct ProcessGroups {
    /// The count of forks in the process that made them.
    forks: u32,
    runtime: Weak<Runtime>,
    groups: Vec<Weak<BlockingGroup>>,
}

/// A value that only the process which made it may use or drop. A forked child has neither its parent's threads nor
/// its shared mappings.
pub struct ProcessBound<T> {
    forks: u32,
    value: ManuallyDrop<T>,
}

impl<T> ProcessBound<T> {
    pub fn new(value: T) -> Self {
        Self { forks: forks(), value: ManuallyDrop::new(value) }
    }

    /// The value, unless this process is a forked child. `name` is what the error calls it.
    #[inline]
    pub fn get(&self, name: &str) -> Result<&T> {
        if self.forks == FORKS.load(Relaxed) {
            return Ok(&self.value);
        }
        Err(Error::argument(format_args!("the {name} belongs to the process that forked this one")))
    }
}

impl<T> Drop for ProcessBound<T> {
    fn drop(&mut self) {
        if self.forks == FORKS.load(Relaxed) {
            // SAFETY: this is the value's only drop, and nothing uses it afterwards.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

/// The runtime that all groups share, while there are any. A library always gives the same profile.
pub fn runtime(profile: Profile) -> Result<Arc<Runtime>> {
    let (forks, mut shared) = (forks(), lock(&SHARED));
    if shared.forks != forks {
        *shared = ProcessGroups { forks, runtime: Weak::new(), groups: Vec::new() };
    }
    let runtime = shared.runtime.upgrade().map_or_else(|| Runtime::start(profile), Ok)?;
    shared.runtime = Arc::downgrade(&runtime);
    Ok(runtime)
}

/// Has a group's thread stopped at exit.
pub fn enlist(group: &Arc<BlockingGroup>) {
    let mut shared = lock(&SHARED);
    shared.groups.retain(|group| group.strong_count() > 0);
    shared.groups.push(Arc::downgrade(group));
}

fn forks() -> u32 {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers stay loaded, and the one for forks only counts.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(None, None, Some(count_fork));
        libc::atexit(stop_threads);
    });
    FORKS.load(Relaxed)
}

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Relaxed);
}

/// No thread of ours may be inside UCX or CUDA while their destructors run.
extern "C" fn stop_threads() {
    let _ = boundary::guard("exit", || {
        let Some(shared) = SHARED.try_lock().ok().filter(|shared| shared.forks == FORKS.load(Relaxed)) else {
            return Ok(());
        };
        shared.groups.iter().filter_map(Weak::upgrade).for_each(|group| group.member.stop_thread());
        if let Some(runtime) = shared.runtime.upgrade() {
            runtime.stop_janitor();
        }
        Ok(())
    });
}

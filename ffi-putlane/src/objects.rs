//! The objects behind the handles, and what happens to them at fork and exit.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, Once, PoisonError, RwLock, Weak};

use putlane_core::Error::{Full, Stale};
use putlane_core::table::Key;
use putlane_lanes::Runtime;
use putlane_lanes::window::{Group, Import, Map, Window};
use putlane_platform::storage::GrowingTable;
use putlane_platform::{Error, ErrorKind, Result, boundary, lock};

#[derive(Clone)]
pub enum Object {
    Group(Arc<Group>),
    Window(Arc<Window>),
    Map(Arc<Map>),
    Import(Arc<Import>),
}

impl Object {
    fn group(&self) -> &Arc<Group> {
        match self {
            Self::Group(group) => group,
            Self::Window(window) => window.group(),
            Self::Map(map) => &map.group,
            Self::Import(import) => &import.group,
        }
    }
}

/// How many forks lie between this process and the one that first used us. A child has neither its parent's threads
/// nor its shared mappings, so it may neither use nor drop what has an older count.
static FORKS: AtomicU32 = AtomicU32::new(0);
static OBJECTS: LazyLock<RwLock<GrowingTable<(u32, Object)>>> = LazyLock::new(RwLock::default);

/// The runtime that all groups share, while there are any.
pub fn runtime() -> Result<Arc<Runtime>> {
    static RUNTIME: Mutex<(u32, Weak<Runtime>)> = Mutex::new((0, Weak::new()));
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers stay loaded, and the one for forks only counts.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(None, None, Some(count_fork));
        libc::atexit(stop_threads);
    });
    let (mut shared, forks) = (lock(&RUNTIME), FORKS.load(Relaxed));
    if let Some(runtime) = (shared.0 == forks).then(|| shared.1.upgrade()).flatten() {
        return Ok(runtime);
    }
    // A stream may be waiting for a relayed put, so those copies cannot come from the caller's context.
    let runtime = Runtime::new(0)?;
    *shared = (forks, Arc::downgrade(&runtime));
    Ok(runtime)
}

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Relaxed);
}

/// No thread of a live group may be inside UCX or CUDA while their destructors run.
extern "C" fn stop_threads() {
    let _ = boundary::guard("exit", || {
        let Ok(objects) = OBJECTS.try_read() else { return Ok(()) };
        for (_, (born, object)) in objects.iter() {
            if *born == FORKS.load(Relaxed) {
                object.group().stop_thread();
            }
        }
        Ok(())
    });
}

fn key<T>(handle: *mut T) -> Key {
    Key::from_bits(handle.addr() as u64)
}

pub fn add<T>(object: Object) -> Result<*mut T> {
    let added = OBJECTS.write().unwrap_or_else(PoisonError::into_inner).insert((FORKS.load(Relaxed), object));
    Ok(std::ptr::without_provenance_mut(added.map_err(|_| Full("table of handles"))?.to_bits() as usize))
}

/// What `pick` makes of a handle's object. It holds up the making and ending of handles, so it must not wait.
#[inline]
pub fn find<T, R>(handle: *mut T, name: &'static str, pick: impl FnOnce(&Object) -> Option<R>) -> Result<R> {
    match OBJECTS.read().unwrap_or_else(PoisonError::into_inner).get(key(handle)) {
        Some((born, _)) if *born != FORKS.load(Relaxed) => Err(Error::new(
            ErrorKind::Argument,
            format_args!("the {name} belongs to the process that forked this one"),
        )),
        found => found.and_then(|(_, object)| pick(object)).ok_or_else(|| Stale(name).into()),
    }
}

/// Makes a handle stale. Of two threads that try, one fails.
pub fn remove<T>(handle: *mut T, name: &'static str) -> Result<Object> {
    let removed = OBJECTS.write().unwrap_or_else(PoisonError::into_inner).remove(key(handle));
    Ok(removed.ok_or(Stale(name))?.1)
}

/// Makes the handles of a group's windows and maps stale.
pub fn remove_all_of(group: &Arc<Group>) -> Vec<Object> {
    let mut objects = OBJECTS.write().unwrap_or_else(PoisonError::into_inner);
    let owned = objects.iter().filter(|(_, (_, object))| Arc::ptr_eq(object.group(), group));
    let keys: Vec<Key> = owned.map(|(key, _)| key).collect();
    keys.into_iter().filter_map(|key| Some(objects.remove(key)?.1)).collect()
}

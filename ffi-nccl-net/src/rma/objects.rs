//! What NCCL's pointers stand for, and the end of all groups at exit.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, Once, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use nccl_sys::Status;
use nccl_sys::net::Opaque;
use putlane_core::Error as CoreError;
use putlane_lanes::group::Candidate;
use putlane_lanes::group::queued::QueuedGroup;
use putlane_platform::storage::GrowingTable;
use putlane_platform::{Result, boundary, lock};

use crate::{entry, status_of, to_key, to_pointer};

const STALE_COLL: CoreError = CoreError::Stale("collComm or context");
const STALE_LISTENER: CoreError = CoreError::Stale("listener");

putlane_core::key! {
    struct ObjectKey;
}

/// One table holds all kinds, so that none is taken for another.
static OBJECTS: LazyLock<RwLock<GrowingTable<ObjectKey, Object>>> = LazyLock::new(RwLock::default);

enum Object {
    /// `connect` takes its candidate.
    Listener(Box<Mutex<Option<Candidate>>>),
    Coll(Arc<Coll>),
    Context(QueueSet),
}

pub struct Coll {
    pub group: QueuedGroup,
    /// Whether its end needs no more words. NCCL keeps calling after an error.
    is_explained: AtomicBool,
    process: u32,
}

/// Some queues of a coll. Before version 13 the coll itself serves as one.
#[derive(Clone)]
pub struct QueueSet {
    pub coll: Arc<Coll>,
    /// How many it has to each peer.
    pub queues: usize,
}

fn read() -> RwLockReadGuard<'static, GrowingTable<ObjectKey, Object>> {
    OBJECTS.read().unwrap_or_else(PoisonError::into_inner)
}

fn write() -> RwLockWriteGuard<'static, GrowingTable<ObjectKey, Object>> {
    OBJECTS.write().unwrap_or_else(PoisonError::into_inner)
}

fn insert(object: Object) -> Result<Opaque> {
    let inserted = write().insert(object);
    Ok(to_pointer(inserted.map_err(|_| CoreError::Full("table of connections"))?))
}

/// Takes an object out, if it is of the right kind. It is dropped with the table unlocked.
fn remove(pointer: Opaque, is_right: impl Fn(&Object) -> bool) -> Option<Object> {
    let (key, mut objects) = (to_key(pointer), write());
    objects.get(key).is_some_and(is_right).then(|| objects.remove(key))?
}

pub fn add_listener(candidate: Candidate) -> Result<Opaque> {
    insert(Object::Listener(Box::new(Mutex::new(Some(candidate)))))
}

pub fn take_candidate(listener: Opaque) -> Result<Candidate> {
    match read().get(to_key(listener)) {
        Some(Object::Listener(candidate)) => Ok(lock(candidate).take().ok_or(STALE_LISTENER)?),
        _ => Err(STALE_LISTENER.into()),
    }
}

pub fn close_listener(listener: Opaque) -> Result<()> {
    Ok(remove(listener, |object| matches!(object, Object::Listener(_))).map(drop).ok_or(STALE_LISTENER)?)
}

pub fn add_coll(group: QueuedGroup) -> Result<Opaque> {
    static HOOKED: Once = Once::new();
    // SAFETY: this library is never unloaded, and the handler takes no argument.
    HOOKED.call_once(|| _ = unsafe { on_exit(leave_at_exit, std::ptr::null_mut()) });
    insert(Object::Coll(Arc::new(Coll {
        group,
        is_explained: AtomicBool::new(false),
        process: std::process::id(),
    })))
}

/// After an abort NCCL leaves contexts and windows open, and they end here.
pub fn close_coll(coll: Opaque) -> Result<()> {
    let Some(Object::Coll(coll)) = remove(coll, |object| matches!(object, Object::Coll(_))) else {
        return Err(STALE_COLL.into());
    };
    let mut objects = write();
    while let Some(key) =
        objects.find(|object| matches!(object, Object::Context(context) if Arc::ptr_eq(&context.coll, &coll)))
    {
        objects.remove(key);
    }
    drop(objects);
    coll.is_explained.store(true, Relaxed);
    coll.group.leave();
    Ok(())
}

pub fn add_context(context: QueueSet) -> Result<Opaque> {
    insert(Object::Context(context))
}

pub fn close_context(context: Opaque) -> Result<()> {
    Ok(remove(context, |object| matches!(object, Object::Context(_))).map(drop).ok_or(STALE_COLL)?)
}

/// Runs an entry point on a coll or a context. The error that has ended the group is logged only once.
pub fn entry_on(call: &str, pointer: Opaque, body: impl FnOnce(&QueueSet) -> Result<()>) -> Status {
    let mut repeated = None;
    let status = entry(call, || {
        let context = match read().get(to_key(pointer)) {
            Some(Object::Coll(coll)) => QueueSet { coll: coll.clone(), queues: usize::MAX },
            Some(Object::Context(context)) => context.clone(),
            _ => return Err(STALE_COLL.into()),
        };
        let Err(error) = body(&context) else { return Ok(()) };
        if context.coll.group.status().is_ok() || !context.coll.is_explained.swap(true, Relaxed) {
            return Err(error);
        }
        repeated = Some(error.kind);
        Ok(())
    });
    repeated.map_or(status, status_of)
}

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Many programs end without destroying their communicators, and one that succeeds must not look lost to the others.
/// Either way no thread may be inside CUDA or UCX for us while their destructors run.
extern "C" fn leave_at_exit(status: c_int, _: *mut c_void) {
    let _ = boundary::guard("exit", || {
        // A forked child may have inherited the lock from a thread that it does not have.
        let Ok(objects) = OBJECTS.try_read() else { return Ok(()) };
        for (_, object) in objects.iter() {
            if let Object::Coll(coll) = object
                && coll.process == std::process::id()
            {
                coll.is_explained.store(true, Relaxed);
                if status == 0 { coll.group.leave() } else { coll.group.desert() }
            }
        }
        Ok(())
    });
}

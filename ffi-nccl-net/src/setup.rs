//! From `init` to an accepted connection.

use std::ffi::c_int;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use nccl_sys::net::{HANDLE_BYTES, Opaque};
use nccl_sys::{Logger, Status};
use putlane_core::Error as CoreError;
use putlane_core::counted::Counted;
use putlane_core::greeting::Invitation;
use putlane_core::nccl::protocols::{self, Ll128};
use putlane_core::table::Key;
use putlane_lanes::boundary::required;
use putlane_lanes::settings::variable;
use putlane_lanes::storage::GrowingTable;
use putlane_lanes::{Connector, Error, ErrorKind, Listener, Result, Runtime, lock, log};

use crate::comm::{Comm, End};
use crate::{cleared, device_index, entry, logger, to_key, to_pointer};

/// NCCL retries `connect` with the same writable handle, whose last word names the attempt.
const ATTEMPT_AT: usize = HANDLE_BYTES - 8;
const _: () = assert!(Invitation::BYTES <= ATTEMPT_AT);

static RUNTIME: Counted<Arc<Runtime>> = Counted::new();
static CONTEXTS: LazyLock<Mutex<GrowingTable<()>>> = LazyLock::new(Mutex::default);
static LISTENERS: LazyLock<Registry<Listener>> = LazyLock::new(|| Registry::new("listener"));
static ATTEMPTS: LazyLock<Registry<Connector>> = LazyLock::new(|| Registry::new("connection attempt"));

/// Objects by key, each with its context. An abort leaves them open, so `finalize` sweeps them.
struct Registry<T> {
    name: &'static str,
    entries: Mutex<GrowingTable<(Key, Arc<Mutex<T>>)>>,
}

impl<T> Registry<T> {
    fn new(name: &'static str) -> Self {
        Self { name, entries: Mutex::default() }
    }

    fn insert(&self, context: Opaque, object: T) -> Result<Key> {
        let entry = (to_key(context), Arc::new(Mutex::new(object)));
        Ok(lock(&self.entries).insert(entry).map_err(|_| CoreError::Full(self.name))?)
    }

    fn get(&self, key: Key) -> Result<Arc<Mutex<T>>> {
        Ok(lock(&self.entries).get(key).ok_or(CoreError::Stale(self.name))?.1.clone())
    }

    fn remove(&self, key: Key) -> Result<()> {
        let removed = lock(&self.entries).remove(key);
        Ok(removed.map(drop).ok_or(CoreError::Stale(self.name))?)
    }

    fn sweep(&self, context: Key) {
        let owned = |(key, (owner, _)): (Key, &(Key, _))| (*owner == context).then_some(key);
        let keys: Vec<Key> = lock(&self.entries).iter().filter_map(owned).collect();
        keys.into_iter().for_each(|key| _ = self.remove(key));
    }
}

pub fn runtime() -> Result<Arc<Runtime>> {
    RUNTIME.get().ok_or_else(|| Error::new(ErrorKind::Argument, "the plugin is not initialised"))
}

fn runtime_of(context: Opaque) -> Result<Arc<Runtime>> {
    lock(&CONTEXTS).get(to_key(context)).ok_or(CoreError::Stale("context"))?;
    runtime()
}

fn start_runtime() -> Result<Arc<Runtime>> {
    let setting = variable("NCCL_PROTO");
    if protocols::ll128(&setting) == Ll128::Forced {
        let reason = format!(
            "NCCL_PROTO={setting} lets NCCL use LL128, which would give wrong results: no putlane lane writes \
             128 bytes atomically. Unset it, or list only LL and Simple"
        );
        return Err(Error::new(ErrorKind::Usage, reason));
    }
    let runtime = Runtime::new(protocols::longest_ll_message(&variable("NCCL_LL_BUFFSIZE")))?;
    let names: Vec<&str> = runtime.devices.iter().map(|device| device.name.as_str()).collect();
    log::info(format_args!("version {} on {}", env!("CARGO_PKG_VERSION"), names.join(", ")));
    Ok(runtime)
}

pub unsafe extern "C" fn init(
    context: *mut Opaque,
    _id: u64,
    _config: Opaque,
    logger: Logger,
    _: Opaque,
) -> Status {
    entry("init", || {
        logger::install(logger);
        // SAFETY: NCCL's contract.
        let context = unsafe { cleared(context, "ctx") }?;
        RUNTIME.acquire(|| std::thread::sleep(Duration::from_millis(1)), start_runtime)?;
        let Ok(key) = lock(&CONTEXTS).insert(()) else {
            RUNTIME.release(drop)?;
            return Err(CoreError::Full("table of contexts").into());
        };
        *context = to_pointer(key);
        Ok(())
    })
}

pub unsafe extern "C" fn finalize(context: Opaque) -> Status {
    entry("finalize", || {
        // Some releases call this after a failed init.
        if context.is_null() {
            return Ok(());
        }
        lock(&CONTEXTS).remove(to_key(context)).ok_or(CoreError::Stale("context"))?;
        LISTENERS.sweep(to_key(context));
        ATTEMPTS.sweep(to_key(context));
        Ok(RUNTIME.release(drop)?)
    })
}

pub unsafe extern "C" fn listen(
    context: Opaque,
    device: c_int,
    handle: Opaque,
    listener: *mut Opaque,
) -> Status {
    entry("listen", || {
        // SAFETY: NCCL's contract.
        let (out, handle) = unsafe {
            (cleared(listener, "listenComm")?, required(handle.cast::<[u8; HANDLE_BYTES]>(), "handle")?)
        };
        let listener = Listener::new(&runtime_of(context)?, device_index(device)?)?;
        handle.fill(0);
        handle[..Invitation::BYTES].copy_from_slice(&listener.invitation().encode());
        *out = to_pointer(LISTENERS.insert(context, listener)?);
        Ok(())
    })
}

pub unsafe extern "C" fn connect(
    context: Opaque,
    device: c_int,
    handle: Opaque,
    comm: *mut Opaque,
    _: Opaque,
) -> Status {
    entry("connect", || {
        // SAFETY: NCCL's contract.
        let (out, handle) =
            unsafe { (cleared(comm, "sendComm")?, required(handle.cast::<[u8; HANDLE_BYTES]>(), "handle")?) };
        let invitation = Invitation::decode(handle)?;
        let mut key =
            Key::from_bits(u64::from_ne_bytes(std::array::from_fn(|index| handle[ATTEMPT_AT + index])));
        if key.to_bits() == 0 {
            key = ATTEMPTS
                .insert(context, Connector::new(&runtime_of(context)?, device_index(device)?, invitation)?)?;
            handle[ATTEMPT_AT..].copy_from_slice(&key.to_bits().to_ne_bytes());
        }
        let outcome = lock(&*ATTEMPTS.get(key)?).poll();
        if !matches!(outcome, Ok(None)) {
            handle[ATTEMPT_AT..].fill(0);
            ATTEMPTS.remove(key)?;
        }
        if let Some(connection) = outcome? {
            *out = Comm::hand_out(End::Send(connection));
        }
        Ok(())
    })
}

pub unsafe extern "C" fn accept(listener: Opaque, comm: *mut Opaque, _: Opaque) -> Status {
    entry("accept", || {
        // SAFETY: NCCL's contract.
        let out = unsafe { cleared(comm, "recvComm") }?;
        if let Some(connection) = lock(&*LISTENERS.get(to_key(listener))?).accept()? {
            *out = Comm::hand_out(End::Receive(connection));
        }
        Ok(())
    })
}

pub unsafe extern "C" fn close_listen(listener: Opaque) -> Status {
    entry("closeListen", || if listener.is_null() { Ok(()) } else { LISTENERS.remove(to_key(listener)) })
}

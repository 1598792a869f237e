//! From `init` to an accepted connection.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex};

use nccl_sys::net::{CommConfig, HANDLE_BYTES, Opaque};
use nccl_sys::{Logger, Status};
use putlane_core::Error as CoreError;
use putlane_core::base::lanes::LaneId;
use putlane_core::base::table::TableKey;
use putlane_core::link::control::ListenHandle;
use putlane_core::nccl::terms::Terms;
use putlane_lanes::{Connector, Listener};
use putlane_platform::boundary::required;
use putlane_platform::storage::GrowingTable;
use putlane_platform::{Error, ErrorKind, Result, lock};

use crate::comm::{Comm, CommEnd};
use crate::context::{ContextKey, ContextOwner, NetContext, runtime};
use crate::environment::Environment;
use crate::guard::Guard;
use crate::{cleared, entry, fused, gpu_buffers, logger, to_key, to_pointer};

/// NCCL retries `connect` with the same writable handle, whose last word names the attempt.
const ATTEMPT_AT: usize = HANDLE_BYTES - 8;
/// The part of the handle that is left for the listener's terms.
const TERMS: Range<usize> = ListenHandle::BYTES..ATTEMPT_AT;
const _: () = assert!(TERMS.start + Terms::BYTES <= TERMS.end);

putlane_core::key! {
    /// Names a listener or a connection attempt.
    struct SetupKey;
}

static LISTENERS: LazyLock<Registry<Listening>> = LazyLock::new(|| Registry::new("listener"));
static ATTEMPTS: LazyLock<Registry<Connector>> = LazyLock::new(|| Registry::new("connection attempt"));

/// A listener, with the settings under which its handle was made.
struct Listening {
    listener: Listener,
    environment: Option<Environment>,
}

/// An object, with the context that made it.
struct Owned<T> {
    context: ContextKey,
    object: Arc<Mutex<T>>,
}

/// Objects by key, each with its context. An abort leaves them open, so `finalize` sweeps them.
struct Registry<T> {
    name: &'static str,
    entries: Mutex<GrowingTable<SetupKey, Owned<T>>>,
}

impl<T> Registry<T> {
    fn new(name: &'static str) -> Self {
        Self { name, entries: Mutex::default() }
    }

    fn insert(&self, context: Opaque, object: T) -> Result<SetupKey> {
        let entry = Owned { context: to_key(context), object: Arc::new(Mutex::new(object)) };
        Ok(lock(&self.entries).insert(entry).map_err(|_| CoreError::Full(self.name))?)
    }

    fn get(&self, key: SetupKey) -> Result<Arc<Mutex<T>>> {
        Ok(lock(&self.entries).get(key).ok_or(CoreError::Stale(self.name))?.object.clone())
    }

    fn remove(&self, key: SetupKey) -> Result<()> {
        let removed = lock(&self.entries).remove(key);
        Ok(removed.map(drop).ok_or(CoreError::Stale(self.name))?)
    }

    fn sweep(&self, context: ContextKey) {
        let owned = |(key, entry): (SetupKey, &Owned<T>)| (entry.context == context).then_some(key);
        let keys: Vec<SetupKey> = lock(&self.entries).iter().filter_map(owned).collect();
        for key in keys {
            let _ = self.remove(key);
        }
    }
}

/// # Safety
/// `config` must be NULL or NCCL's.
pub unsafe fn traffic_class(config: Opaque) -> Option<u8> {
    // SAFETY: the caller has promised NULL or NCCL's configuration.
    let class = unsafe { config.cast::<CommConfig>().as_ref() }?.traffic_class;
    // NCCL's own transport keeps the low byte too.
    (class >= 0).then_some(class as u8)
}

pub unsafe extern "C" fn init(
    context: *mut Opaque,
    id: u64,
    config: Opaque,
    logger: Logger,
    _: Opaque,
) -> Status {
    entry("init", || {
        logger::install(logger);
        // SAFETY: NCCL passes a writable output and its configuration, or NULL.
        let (context, traffic_class) = unsafe { (cleared(context, "ctx")?, traffic_class(config)) };
        let communicator =
            ContextOwner::Communicator { id, environment: Environment::read(logger)?, traffic_class };
        *context = to_pointer(NetContext::open(communicator)?);
        Ok(())
    })
}

pub unsafe extern "C" fn finalize(context: Opaque) -> Status {
    entry("finalize", || {
        // Some releases call this after a failed init.
        if context.is_null() {
            return Ok(());
        }
        LISTENERS.sweep(to_key(context));
        ATTEMPTS.sweep(to_key(context));
        NetContext::close(to_key(context))
    })
}

pub unsafe extern "C" fn listen(
    context: Opaque,
    device: c_int,
    handle: Opaque,
    listener: *mut Opaque,
) -> Status {
    entry("listen", || {
        // SAFETY: NCCL passes a writable output and room for a whole handle, or NULL.
        let (out, handle) = unsafe {
            (cleared(listener, "listenComm")?, required(handle.cast::<[u8; HANDLE_BYTES]>(), "handle")?)
        };
        let (owner, runtime) = (NetContext::get(to_key(context))?, runtime()?);
        let environment = owner.environment()?;
        let rails = fused::rails(&runtime, device)?;
        let listener =
            Listener::new(&runtime, rails.first())?.over(rails).for_buffers(gpu_buffers::expected(&runtime));
        handle.fill(0);
        handle[..ListenHandle::BYTES].copy_from_slice(&listener.listen_handle().encode());
        if let Some(environment) = environment {
            handle[TERMS][..Terms::BYTES].copy_from_slice(&environment.terms.encode());
        }
        *out = to_pointer(LISTENERS.insert(context, Listening { listener, environment })?);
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
    // SAFETY: NCCL passes a writable output and a whole handle, or NULL.
    unsafe { connect_in_class(context, device, handle, comm, None) }
}

/// Without a class, it takes the context's.
///
/// # Safety
/// As NCCL's contract has it for `connect`.
pub unsafe fn connect_in_class(
    context: Opaque,
    device: c_int,
    handle: Opaque,
    comm: *mut Opaque,
    class: Option<u8>,
) -> Status {
    entry("connect", || {
        // SAFETY: NCCL passes a writable output and room for a whole handle, or NULL.
        let (out, handle) =
            unsafe { (cleared(comm, "sendComm")?, required(handle.cast::<[u8; HANDLE_BYTES]>(), "handle")?) };
        let (listen_handle, owner) = (read_listen_handle(handle)?, NetContext::get(to_key(context))?);
        let runtime = runtime()?;
        let mut key =
            SetupKey::from_bits(u64::from_ne_bytes(std::array::from_fn(|index| handle[ATTEMPT_AT + index])));
        if key.to_bits() == 0 {
            let (rails, class) = (fused::rails(&runtime, device)?, class.or(owner.traffic_class()));
            let connector =
                Connector::new(&runtime, rails.first(), listen_handle)?.over(rails).in_class(class);
            key = ATTEMPTS.insert(context, connector.for_buffers(gpu_buffers::expected(&runtime)))?;
            handle[ATTEMPT_AT..].copy_from_slice(&key.to_bits().to_ne_bytes());
        }
        let outcome = lock(&*ATTEMPTS.get(key)?).poll();
        if !matches!(outcome, Ok(None)) {
            handle[ATTEMPT_AT..].fill(0);
            ATTEMPTS.remove(key)?;
        }
        if let Some(connection) = outcome? {
            let environment = owner.environment()?;
            if let Some(environment) = environment {
                let missed_local_lane = runtime.settings.lanes.has_local() && !connection.lane().is_local();
                environment.notice_peer(&handle[TERMS], missed_local_lane);
            }
            if connection.lane() == LaneId::Ucx {
                gpu_buffers::notice_missing_gpudirect();
            }
            let guard = Guard::with_peer(&runtime, environment, &handle[TERMS]);
            *out = Comm::hand_out(CommEnd::Send(connection), guard);
        }
        Ok(())
    })
}

fn read_listen_handle(handle: &[u8]) -> Result<ListenHandle> {
    ListenHandle::decode(handle).map_err(|error| match error {
        CoreError::Foreign(_) => Error::new(
            ErrorKind::Usage,
            format_args!("{error}: the peer runs without the plugin. Start every rank with `putlane run`"),
        ),
        _ => error.into(),
    })
}

pub unsafe extern "C" fn accept(listener: Opaque, comm: *mut Opaque, _: Opaque) -> Status {
    entry("accept", || {
        // SAFETY: NCCL passes NULL or a writable output.
        let out = unsafe { cleared(comm, "recvComm") }?;
        let listening = LISTENERS.get(to_key(listener))?;
        let Listening { listener, environment } = &mut *lock(&listening);
        if let Some(connection) = listener.accept()? {
            *out = Comm::hand_out(CommEnd::Receive(connection), Guard::new(&*runtime()?, *environment));
        }
        Ok(())
    })
}

pub unsafe extern "C" fn close_listen(listener: Opaque) -> Status {
    entry("closeListen", || if listener.is_null() { Ok(()) } else { LISTENERS.remove(to_key(listener)) })
}

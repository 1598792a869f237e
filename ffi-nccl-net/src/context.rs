//! The plugin's life: one runtime, and a context for each communicator that uses our network.

use std::cell::RefCell;
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::Duration;

use nccl_sys::Logger;
use putlane_core::Error as CoreError;
use putlane_core::base::counted::Counted;
use putlane_core::base::lanes::LaneId;
use putlane_lanes::{Consumer, CopyContext, Profile, Runtime};
use putlane_platform::log::{self, Topic};
use putlane_platform::settings::{self, names_our_network};
use putlane_platform::storage::GrowingTable;
use putlane_platform::{Error, ErrorKind, Result, lock};

use crate::environment::{BUFFER_SIZES, Environment};
use crate::{encryption, logger};

static RUNTIME: Counted<Arc<Runtime>> = Counted::new();
putlane_core::key! {
    /// What NCCL's context pointer stands for.
    pub struct ContextKey;
}

static CONTEXTS: LazyLock<Mutex<GrowingTable<ContextKey, Arc<NetContext>>>> = LazyLock::new(Mutex::default);

thread_local! {
    /// NCCL names no context when it asks for properties, but it asks on the thread that has just opened one.
    static BEING_MADE: RefCell<Weak<NetContext>> = const { RefCell::new(Weak::new()) };
}

/// Whom a context serves.
#[derive(Clone, Copy)]
pub enum ContextOwner {
    /// From version 11, each communicator has its own.
    Communicator { id: u64, environment: Option<Environment>, traffic_class: Option<u8> },
    /// Before that, one serves the whole process.
    Process(Logger),
}

pub struct NetContext {
    owner: ContextOwner,
}

impl NetContext {
    pub fn open(owner: ContextOwner) -> Result<ContextKey> {
        let runtime = RUNTIME.acquire(|| std::thread::sleep(Duration::from_millis(1)), start_runtime)?;
        encryption::keep_private(&runtime, logger::installed());
        let context = Arc::new(Self { owner });
        BEING_MADE.set(Arc::downgrade(&context));
        let opened = lock(&CONTEXTS).insert(context).map_err(|_| CoreError::Full("table of contexts"));
        if opened.is_err() {
            RUNTIME.release(drop)?;
        }
        Ok(opened?)
    }

    pub fn get(key: ContextKey) -> Result<Arc<Self>> {
        Ok(lock(&CONTEXTS).get(key).ok_or(CoreError::Stale("context"))?.clone())
    }

    pub fn close(key: ContextKey) -> Result<()> {
        lock(&CONTEXTS).remove(key).ok_or(CoreError::Stale("context"))?;
        Ok(RUNTIME.release(drop)?)
    }

    pub fn traffic_class(&self) -> Option<u8> {
        if let ContextOwner::Communicator { traffic_class, .. } = self.owner { traffic_class } else { None }
    }

    /// The settings for a connection that is made now.
    pub fn environment(&self) -> Result<Option<Environment>> {
        match self.owner {
            ContextOwner::Communicator { environment, .. } => Ok(environment),
            ContextOwner::Process(logger) => Environment::read(logger),
        }
    }
}

/// Whether a communicator uses our network. NCCL before 2.28 gives it no id.
pub fn is_ours(communicator: Option<u64>) -> bool {
    let is_named = names_our_network();
    let serves = |context: &NetContext| match context.owner {
        // A communicator that was split off may borrow its parent's context. `NCCL_NET` binds that one too.
        _ if is_named == Some(true) => true,
        // NCCL 2.28.3 opens a context even for a communicator that has named another network.
        _ if is_named == Some(false) => false,
        ContextOwner::Communicator { id, .. } => communicator == Some(id),
        ContextOwner::Process(_) => true,
    };
    lock(&CONTEXTS).iter().any(|(_, context)| serves(context))
}

/// The settings of the communicator that this thread is making. One that borrows its parent's context has opened none,
/// and gets those of any.
pub fn environment() -> Result<Option<Environment>> {
    let any = || lock(&CONTEXTS).iter().map(|(_, context)| context.clone()).last();
    BEING_MADE.with_borrow(Weak::upgrade).or_else(any).map_or(Ok(None), |context| context.environment())
}

pub fn runtime() -> Result<Arc<Runtime>> {
    RUNTIME.get().ok_or_else(|| Error::new(ErrorKind::Argument, "the plugin is not initialised"))
}

/// The runtime, if NCCL has chosen our network for any communicator.
pub fn runtime_if_chosen() -> Option<Arc<Runtime>> {
    RUNTIME.get().filter(|_| names_our_network() != Some(false))
}

/// A runtime, even for a communicator that has outlived all that use our network.
pub fn any_runtime() -> Result<Arc<Runtime>> {
    let runtime = RUNTIME.get().map_or_else(start_runtime, Ok)?;
    encryption::keep_private(&runtime, logger::installed());
    Ok(runtime)
}

fn start_runtime() -> Result<Arc<Runtime>> {
    if settings::is_disabled() && names_our_network() == Some(true) {
        let reason = "PUTLANE_DISABLE is on, and NCCL_NET=putlane leaves NCCL no other network; unset NCCL_NET, or \
                      set PUTLANE_DISABLE before `putlane run`";
        return Err(Error::new(ErrorKind::Usage, reason));
    }
    // NCCL's kernels poll LL buffers, read the others next, and spin until our copies are done.
    let polled_up_to = BUFFER_SIZES.longest_ll_message();
    let profile = Profile {
        polled_up_to,
        reader: Consumer::Gpu,
        context: CopyContext::Own,
        stands_in_for_socket: true,
        stays_local: false,
    };
    let runtime = Runtime::start(profile)?;
    log::give_notices(LaneId::ALL.iter().filter(|_| runtime.settings.quiet).map(|&lane| Topic::Lane(lane)));
    let names: Vec<&str> = runtime.devices.iter().map(|device| device.name.as_str()).collect();
    log::info(format_args!("version {} on {}", env!("CARGO_PKG_VERSION"), names.join(", ")));
    Ok(runtime)
}

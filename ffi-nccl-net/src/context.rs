//! The plugin's life: one runtime, and a context for each communicator that uses our network.

use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use nccl_sys::Logger;
use putlane_core::Error as CoreError;
use putlane_core::counted::Counted;
use putlane_core::table::Key;
use putlane_lanes::{CopyContext, Profile, Reader, Runtime};
use putlane_platform::settings::variable;
use putlane_platform::storage::GrowingTable;
use putlane_platform::{Error, ErrorKind, Result, lock, log};

use crate::environment::{BUFFER_SIZES, Environment};

static RUNTIME: Counted<Arc<Runtime>> = Counted::new();
static CONTEXTS: LazyLock<Mutex<GrowingTable<Context>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy)]
pub enum Context {
    /// From version 11, each communicator has its own.
    Communicator { id: u64, environment: Option<Environment> },
    /// Before that, one serves the whole process.
    Process(Logger),
}

impl Context {
    pub fn open(self) -> Result<Key> {
        RUNTIME.acquire(|| std::thread::sleep(Duration::from_millis(1)), start_runtime)?;
        let Ok(key) = lock(&CONTEXTS).insert(self) else {
            RUNTIME.release(drop)?;
            return Err(CoreError::Full("table of contexts").into());
        };
        Ok(key)
    }

    pub fn get(key: Key) -> Result<Self> {
        Ok(*lock(&CONTEXTS).get(key).ok_or(CoreError::Stale("context"))?)
    }

    pub fn close(key: Key) -> Result<()> {
        lock(&CONTEXTS).remove(key).ok_or(CoreError::Stale("context"))?;
        Ok(RUNTIME.release(drop)?)
    }

    /// The settings for a connection that is made now.
    pub fn environment(self) -> Result<Option<Environment>> {
        match self {
            Self::Communicator { environment, .. } => Ok(environment),
            Self::Process(logger) => Environment::read(logger),
        }
    }
}

/// Whether a communicator uses our network. NCCL before 2.28 gives it no id.
pub fn is_ours(communicator: Option<u64>) -> bool {
    let network = variable("NCCL_NET");
    let serves = |context: &Context| match *context {
        // A communicator that was split off may borrow its parent's context. `NCCL_NET` binds that one too.
        _ if network.eq_ignore_ascii_case("putlane") => true,
        // NCCL 2.28.3 opens a context even for a communicator that has named another network.
        _ if !network.is_empty() => false,
        Context::Communicator { id, .. } => communicator == Some(id),
        Context::Process(_) => true,
    };
    lock(&CONTEXTS).iter().any(|(_, context)| serves(context))
}

pub fn runtime() -> Result<Arc<Runtime>> {
    RUNTIME.get().ok_or_else(|| Error::new(ErrorKind::Argument, "the plugin is not initialised"))
}

fn start_runtime() -> Result<Arc<Runtime>> {
    // NCCL's kernels poll LL buffers, read the others next, and spin until our copies are done.
    let polled_up_to = BUFFER_SIZES.longest_ll_message();
    let profile = Profile { polled_up_to, reader: Reader::Gpu, context: CopyContext::Own };
    let runtime = Runtime::start(profile)?;
    let names: Vec<&str> = runtime.devices.iter().map(|device| device.name.as_str()).collect();
    log::info(format_args!("version {} on {}", env!("CARGO_PKG_VERSION"), names.join(", ")));
    Ok(runtime)
}

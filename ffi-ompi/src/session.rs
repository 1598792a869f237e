//! Decides once whether and how to help.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::fmt::Display;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use putlane_core::ompi::{Build, CudaMode};
use putlane_platform::cuda::blocking::BlockingCopier;
use putlane_platform::cuda::driver;
use putlane_platform::log::{self, Level};
use putlane_platform::settings::{self, Settings};

use crate::layout::{Class, Convertor, FillTable};
use crate::symbols::{self, functions};

functions! {
    LIBRARY_VERSION: unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int = c"PMPI_Get_library_version";
    pub REGISTER_TABLE: unsafe extern "C" fn(FillTable) = c"opal_cuda_add_initialization_function";
}

/// The help that this process gets.
pub struct Session {
    /// How Open MPI's own CUDA support is set up, if it has any.
    pub mode: Option<CudaMode>,
    /// Whether that has been done. A libmpi that binds its calls to itself never runs our `mca_pml_base_select`.
    pub engine_knows_gpu: AtomicBool,
    /// Whether the user's parameters leave that support off, so that it would not be there without us.
    pub is_cuda_unasked: AtomicBool,
    pub settings: &'static Settings,
    pub copier: BlockingCopier,
    /// Open MPI's pointer to its convertor for local data. It is there only if the types in `layout` are this
    /// build's: without it no convertor or datatype is touched.
    pub local_convertor: Option<&'static AtomicPtr<Convertor>>,
    /// Whether we know the accelerator's table of functions. Debug builds have the same one.
    pub knows_accelerator: bool,
}

/// The settings as they were at load. A bad one is reported only in a process that turns out to use MPI.
/// Under `PUTLANE_DISABLE` there are none: the others are not even read, since that reports misspelt names.
fn settings_at_load() -> Option<&'static putlane_platform::Result<Settings>> {
    static SETTINGS: OnceLock<Option<putlane_platform::Result<Settings>>> = OnceLock::new();
    SETTINGS.get_or_init(|| (!settings::is_disabled()).then(Settings::from_env)).as_ref()
}

static SESSION: OnceLock<Option<Session>> = OnceLock::new();

/// Runs in every process that inherits `LD_PRELOAD`, so it touches neither CUDA nor MPI.
#[ctor::ctor(unsafe)]
fn arm() {
    let is_on = matches!(settings_at_load(), Some(Ok(settings)) if settings.ompi);
    // None of our functions will be called, so this is the only chance to say it.
    if is_on && symbols::is_shadowed_by_libmpi(c"mca_pml_base_select") {
        say(
            "libputlane-ompi.so does nothing, because it was loaded after libmpi: link it first, or preload it",
        );
    }
}

/// The session, if there is one already.
#[inline(always)]
pub fn current() -> Option<&'static Session> {
    SESSION.get()?.as_ref()
}

thread_local! {
    /// GPU memory that Open MPI is told is host memory, while this thread makes a window of it.
    pub static CONCEALED: Cell<usize> = const { Cell::new(0) };
}

/// The session, if this process can be helped.
pub fn get() -> Option<&'static Session> {
    let decided = SESSION.get_or_init(|| match decide() {
        Ok(session) => Some(session),
        Err(NoHelp::NothingToDo) => None,
        Err(NoHelp::Because(line)) => {
            say(line);
            None
        }
    });
    decided.as_ref()
}

/// Why a process gets no help.
enum NoHelp {
    /// It has no MPI or no CUDA driver, or the user has turned us off.
    NothingToDo,
    /// The user would expect help, and is told this.
    Because(String),
}

fn decide() -> Result<Session, NoHelp> {
    let settings = settings_at_load().ok_or(NoHelp::NothingToDo)?;
    let banner = banner().ok_or(NoHelp::NothingToDo)?;
    let settings = match settings {
        Ok(settings) if settings.ompi => settings,
        Ok(_) => return Err(NoHelp::NothingToDo),
        Err(error) => {
            return Err(NoHelp::Because(format!("libputlane-ompi.so does nothing, because {error}")));
        }
    };
    // SAFETY: the variables have these types in every release.
    let build = unsafe {
        Build {
            banner: &banner,
            with_cuda: symbols::variable(c"opal_built_with_cuda_support").is_some_and(|flag| flag.read()),
            takes_table: REGISTER_TABLE.get().is_ok(),
            has_accelerators: symbols::variable::<()>(c"opal_accelerator").is_some(),
            convertor_fits: symbols::variable::<Class>(c"opal_convertor_t_class")
                .is_some_and(|class| class.as_ref().instance_size == size_of::<Convertor>()),
        }
    };
    let refuse = |reason: &dyn Display| {
        NoHelp::Because(format!("cannot help {} with GPU buffers: {reason}", build.name()))
    };
    let driver = driver::load_uninitialised().map_err(|error| refuse(&error))?.ok_or(NoHelp::NothingToDo)?;
    // Without host copies, turning its CUDA support on would make some reductions return wrong results as a success.
    if !build.allows_staging() {
        return Err(refuse(&"only Open MPI 4 and 5 can be given host copies"));
    }
    let mode = build.mode();
    let local_convertor =
        symbols::variable(c"ompi_mpi_local_convertor").filter(|_| mode.is_some() && build.has_known_layout());
    if mode.is_some() && local_convertor.is_none() {
        say(format_args!("strided GPU data is left to {}, whose internals we do not know", build.name()));
    }
    // SAFETY: the variable is a pointer, and its library stays loaded.
    let local_convertor = local_convertor.map(|variable: NonNull<_>| unsafe { variable.as_ref() });
    Ok(Session {
        mode,
        engine_knows_gpu: AtomicBool::new(false),
        is_cuda_unasked: AtomicBool::new(false),
        settings,
        copier: BlockingCopier::new(Box::leak(Box::new(driver))),
        local_convertor,
        knows_accelerator: build.is_known_series(),
    })
}

fn banner() -> Option<String> {
    // This is far more than Open MPI's MPI_MAX_LIBRARY_VERSION_STRING, and as much as any MPI's.
    let mut text = vec![0u8; 8192];
    // SAFETY: MPI allows this call at any time, and the buffer is long enough.
    unsafe { LIBRARY_VERSION.get().ok()?(text.as_mut_ptr().cast(), &mut 0) };
    Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().into())
}

/// Whether this rank is the first on its machine, or no launcher says.
pub fn is_first_on_machine() -> bool {
    let mut ranks = ["OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"].into_iter().map(settings::variable);
    ranks.find(|rank| !rank.is_empty()).is_none_or(|rank| rank == "0")
}

/// The ranks on one machine would all say the same, so the first speaks for them.
pub fn say(line: impl Display) {
    if is_first_on_machine() {
        log::warn(line);
    }
}

impl Session {
    /// Prints what has moved, if `PUTLANE_STATS` asks for it.
    pub fn report(&self) {
        if self.settings.stats {
            let mode = self.mode.map_or("staging", CudaMode::name);
            let line = format!("ompi mode={mode} {}", self.copier.take_counts());
            log::warnings_to_stderr(Level::Warn, &line);
        }
    }
}

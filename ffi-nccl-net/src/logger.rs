//! Sends our log lines through NCCL's logger, and warnings to standard error too if that would hide them.

use std::ffi::CString;
use std::sync::{LazyLock, Mutex};

use nccl_sys::{LOG_ALL, LOG_INFO, LOG_INIT_AND_NET, LOG_WARN, Logger};
use putlane_platform::lock;
use putlane_platform::log::{self, Level};
use putlane_platform::settings::variable;

static LOGGER: Mutex<Logger> = Mutex::new(None);

pub fn install(logger: Logger) {
    *lock(&LOGGER) = logger;
    log::set_sink(forward);
}

/// The logger of the NCCL that has initialised the plugin last. `None` if the caller is not NCCL.
pub fn installed() -> Logger {
    *lock(&LOGGER)
}

/// Whether NCCL prints warnings where the user sees them.
fn shows_warnings() -> bool {
    static SHOWS: LazyLock<bool> = LazyLock::new(|| {
        let level = variable("NCCL_DEBUG").to_uppercase();
        ["WARN", "INFO", "ABORT", "TRACE"].contains(&level.as_str()) && variable("NCCL_DEBUG_FILE").is_empty()
    });
    *SHOWS
}

fn forward(level: Level, line: &str) {
    let Some(logger) = installed() else { return log::warnings_to_stderr(level, line) };
    if !shows_warnings() {
        log::warnings_to_stderr(level, line);
    }
    let line = CString::new(line.replace('\0', " ")).unwrap_or_default();
    // Like NCCL's own warnings, ours must show whatever `NCCL_DEBUG_SUBSYS` selects.
    let (level, subsystems) =
        if level == Level::Warn { (LOG_WARN, LOG_ALL) } else { (LOG_INFO, LOG_INIT_AND_NET) };
    // SAFETY: NCCL's logger takes a `printf` format, and this one has its one string.
    unsafe { logger(level, subsystems, c"putlane".as_ptr(), 0, c"NET/putlane: %s".as_ptr(), line.as_ptr()) };
}

//! Sends our log lines through NCCL's logger.

use std::ffi::CString;
use std::sync::Mutex;

use nccl_sys::{LOG_INFO, LOG_INIT_AND_NET, LOG_WARN, Logger};
use putlane_lanes::lock;
use putlane_lanes::log::{self, Level};

static LOGGER: Mutex<Logger> = Mutex::new(None);

pub fn install(logger: Logger) {
    *lock(&LOGGER) = logger;
    log::set_sink(forward);
}

fn forward(level: Level, line: &str) {
    let Some(logger) = *lock(&LOGGER) else { return log::warnings_to_stderr(level, line) };
    let line = CString::new(line.replace('\0', " ")).unwrap_or_default();
    let level = if level == Level::Warn { LOG_WARN } else { LOG_INFO };
    // SAFETY: NCCL's logger takes a `printf` format, and this one has its one string.
    unsafe {
        logger(level, LOG_INIT_AND_NET, c"putlane".as_ptr(), 0, c"NET/putlane: %s".as_ptr(), line.as_ptr())
    };
}

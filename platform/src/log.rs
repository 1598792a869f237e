//! Log lines, sent wherever the host wants them.

use std::fmt::Display;
use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use putlane_core::base::lanes::LaneId;

use crate::lock;
use crate::os::signals;

/// How much a line matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// Something failed, or will be slower or less safe than the user asked for.
    Warn,
    /// A choice that was made.
    Info,
}

/// Receives each line.
pub type Sink = fn(Level, &str);

static SINK: Mutex<Sink> = Mutex::new(warnings_to_stderr);

/// Whether choices go to standard error, whatever the host's log level.
static IS_VERBOSE: AtomicBool = AtomicBool::new(false);

pub fn set_verbose(is_verbose: bool) {
    IS_VERBOSE.store(is_verbose, Ordering::Relaxed);
}

/// What a [`notice`] is about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Topic {
    /// A lane's first transfer.
    Lane(LaneId),
    /// The taking of collectives.
    Kernels,
    /// A fall-back that costs speed, or a difference that may end the job. The word tells one kind from another.
    Trouble(&'static str),
}

/// The topics that are closed. `None` in a library that gives no notices.
static NOTICED: Mutex<Option<Vec<Topic>>> = Mutex::new(None);

/// Makes notices go to standard error from now on, except on these topics.
pub fn give_notices(except: impl Iterator<Item = Topic>) {
    lock(&NOTICED).get_or_insert_with(|| except.collect());
}

/// Tells the user something, whatever the host's log level, but only once for each topic.
pub fn notice(topic: Topic, line: impl Display) {
    if let Topic::Trouble(_) = topic {
        remember(&line);
    }
    if let Some(closed) = lock(&NOTICED).as_mut().filter(|closed| !closed.contains(&topic)) {
        closed.push(topic);
        to_stderr(line);
    }
}

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// The first warnings and notices of trouble, each once.
pub fn warnings() -> Vec<String> {
    lock(&WARNINGS).clone()
}

/// Keeps a line for [`warnings`], and shows it to nobody.
pub fn remember(line: impl Display) {
    const MOST: usize = 16;
    let (line, mut warnings) = (line.to_string(), lock(&WARNINGS));
    if warnings.len() < MOST && !warnings.contains(&line) {
        warnings.push(line);
    }
}

/// Replaces the default, which prints warnings to standard error.
pub fn set_sink(sink: Sink) {
    *lock(&SINK) = sink;
}

/// Logs a warning.
pub fn warn(line: impl Display) {
    remember(&line);
    emit(Level::Warn, line);
}

/// Logs a choice.
pub fn info(line: impl Display) {
    emit(Level::Info, line);
}

/// The default sink.
pub fn warnings_to_stderr(level: Level, line: &str) {
    if level == Level::Warn {
        to_stderr(line);
    }
}

/// One write a line, so that ranks which share a terminal do not interleave. Unlike `eprintln!`, it cannot panic.
pub fn to_stderr(line: impl Display) {
    let _ = signals::write_unharmed(|| std::io::stderr().write_all(format!("putlane: {line}\n").as_bytes()));
}

fn emit(level: Level, line: impl Display) {
    if level == Level::Info && IS_VERBOSE.load(Ordering::Relaxed) {
        return to_stderr(line);
    }
    let sink = *lock(&SINK);
    sink(level, &line.to_string());
}

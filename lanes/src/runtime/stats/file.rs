//! Keeps the statistics' file, from a thread of its own. A network file system may stall for as long as it likes.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, Once};
use std::time::{Duration, Instant};
use std::{fs, io};

use putlane_platform::os::{signals, thread};
use putlane_platform::{lock, log};

const PERIOD: Duration = Duration::from_secs(1);
/// A write that has taken this long is no longer waited for.
const LONGEST_WRITE: Duration = Duration::from_secs(2);

struct State {
    /// The contents that are to be written next.
    next: Option<String>,
    given_at: Instant,
    /// When the thread was started, while there is one.
    writing_since: Option<Instant>,
}

pub struct StatsFile {
    path: PathBuf,
    state: Mutex<State>,
    written: Condvar,
}

impl StatsFile {
    pub fn new(path: PathBuf) -> Arc<Self> {
        let state = Mutex::new(State { next: None, given_at: Instant::now(), writing_since: None });
        Arc::new(Self { path, state, written: Condvar::new() })
    }

    /// Whether it is time for new contents.
    pub fn is_due(&self) -> bool {
        lock(&self.state).given_at.elapsed() >= PERIOD
    }

    /// Has the file replaced. The contents are made under its lock, so that older ones never follow newer.
    pub fn replace(self: &Arc<Self>, contents: impl FnOnce() -> String) {
        let mut state = lock(&self.state);
        (state.next, state.given_at) = (Some(contents()), Instant::now());
        if state.writing_since.is_none() {
            let file = self.clone();
            let started = thread::start("putlane-stats", move || file.write_all_given());
            state.writing_since = started.map(|_| Instant::now()).map_err(|cause| self.warn(&cause)).ok();
        }
    }

    /// Waits until the latest contents are in the file, unless that has stalled.
    pub fn wait(&self) {
        let state = lock(&self.state);
        let left = state.writing_since.map(|since| LONGEST_WRITE.saturating_sub(since.elapsed()));
        drop(
            self.written
                .wait_timeout_while(state, left.unwrap_or_default(), |state| state.writing_since.is_some()),
        );
    }

    fn write_all_given(&self) {
        let mut state = lock(&self.state);
        while let Some(contents) = state.next.take() {
            drop(state);
            if let Err(cause) = replace_in_one_step(&self.path, &contents) {
                self.warn(&cause);
            }
            state = lock(&self.state);
        }
        state.writing_since = None;
        self.written.notify_all();
    }

    fn warn(&self, cause: &io::Error) {
        static WARNED: Once = Once::new();
        let path = self.path.display();
        WARNED.call_once(|| log::to_stderr(format_args!("writing {path} for PUTLANE_STATS_DIR: {cause}")));
    }
}

fn replace_in_one_step(path: &Path, contents: &str) -> io::Result<()> {
    let draft = path.with_extension("new");
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let written = signals::write_unharmed(|| fs::write(&draft, contents));
    written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| _ = fs::remove_file(&draft))
}

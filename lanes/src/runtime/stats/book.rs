//! Collects a runtime's counters, and reports them: when its last connection closes, at exit, and in a file.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

use putlane_core::base::lanes::LaneId;
use putlane_platform::{boundary, lock, log};

use super::file::StatsFile;
use super::report::{Parties, TrafficReport};
use crate::runtime::janitor::Tended;

/// The statistics that somebody has asked for, each with its process. A forked child must not report its parent's.
static WANTED: Mutex<Vec<(u32, Weak<Stats>)>> = Mutex::new(Vec::new());

/// The counters of one connection or mapping, which any thread may read.
#[derive(Default)]
pub struct Counters {
    pub parties: Mutex<Parties>,
    pub by_lane: [[AtomicU64; 5]; LaneId::COUNT],
}

#[derive(Default)]
struct Book {
    /// By their address.
    open: HashMap<usize, Arc<Counters>>,
    /// The traffic of closed counters, before and since the lines were last printed.
    printed: TrafficReport,
    unprinted: TrafficReport,
    has_exited: bool,
}

pub struct Stats {
    /// This machine and process.
    pub process: String,
    prints: bool,
    book: Mutex<Book>,
    file: Option<Arc<StatsFile>>,
}

impl Stats {
    pub fn new(process: String, prints: bool, file: Option<PathBuf>) -> Arc<Self> {
        static HOOKED: Once = Once::new();
        let file = file.map(StatsFile::new);
        let stats = Arc::new(Self { process, prints, book: Mutex::default(), file });
        if stats.is_wanted() {
            // SAFETY: the C library runs it before this code is unloaded.
            HOOKED.call_once(|| _ = unsafe { libc::atexit(report_at_exit) });
            let mut wanted = lock(&WANTED);
            wanted.retain(|(_, stats)| stats.strong_count() > 0);
            wanted.push((std::process::id(), Arc::downgrade(&stats)));
        }
        stats
    }

    /// Whether the user will see them.
    pub fn is_wanted(&self) -> bool {
        self.prints || self.file.is_some()
    }

    pub(super) fn open(&self) -> Arc<Counters> {
        let counters = Arc::new(Counters::default());
        lock(&self.book).open.insert(Arc::as_ptr(&counters) as usize, counters.clone());
        counters
    }

    /// Reports when the last counters close, since not every program has a finalize call.
    pub(super) fn close(&self, counters: &Arc<Counters>) {
        let mut book = lock(&self.book);
        book.open.remove(&(Arc::as_ptr(counters) as usize));
        counters.add_to(&mut book.unprinted);
        if book.open.is_empty() && !book.has_exited {
            let report = std::mem::take(&mut book.unprinted);
            if self.file.is_some() {
                book.printed = report.clone().and(&book.printed);
            }
            drop(book);
            report.lines().for_each(if self.prints { log::to_stderr } else { log::info });
            self.finish_file();
        }
    }

    /// Writes the file for a program that may end now.
    fn finish_file(&self) {
        if let Some(file) = &self.file {
            file.replace(|| self.json());
            file.wait();
        }
    }

    fn json(&self) -> String {
        let book = lock(&self.book);
        let report = book.unreported().and(&book.printed);
        drop(book);
        report.json(&self.process)
    }
}

impl Tended for Stats {
    fn tend(&self) -> Option<Duration> {
        if let Some(file) = self.file.as_ref().filter(|file| file.is_due()) {
            file.replace(|| self.json());
        }
        None
    }
}

impl Book {
    fn unreported(&self) -> TrafficReport {
        let mut report = self.unprinted.clone();
        self.open.values().for_each(|counters| counters.add_to(&mut report));
        report
    }
}

impl Counters {
    fn add_to(&self, report: &mut TrafficReport) {
        let parties = lock(&self.parties);
        for (&lane, counts) in LaneId::ALL.iter().zip(&self.by_lane) {
            report.add(&parties, lane, counts.each_ref().map(|count| count.load(Relaxed)));
        }
    }
}

/// Some programs, such as JAX, never close their connections.
extern "C" fn report_at_exit() {
    let _ = boundary::guard("exit", || {
        // In a forked child the lock may be held for good.
        let Ok(wanted) = WANTED.try_lock() else { return Ok(()) };
        let ours = wanted.iter().filter(|(process, _)| *process == std::process::id());
        for stats in ours.filter_map(|(_, stats)| stats.upgrade()) {
            let mut book = lock(&stats.book);
            book.has_exited = true;
            let report = book.unreported();
            drop(book);
            if stats.prints {
                report.lines().for_each(log::to_stderr);
            }
            stats.finish_file();
        }
        Ok(())
    });
}

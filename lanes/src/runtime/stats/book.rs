//! Collects a runtime's counters, and reports them: when its last connection closes, at exit, and in a file.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

use putlane_core::base::lanes::LaneId;
use putlane_platform::launcher::LauncherTask;
use putlane_platform::loaded::own_file;
use putlane_platform::process_name::ProcessName;
use putlane_platform::settings::Settings;
use putlane_platform::{Result, boundary, lock, log, os, usage};

use super::file::StatsFile;
use super::format::{PeakMemory, StatsRecord};
use super::report::{Parties, Traffic, TrafficReport};
use super::stopwatch::Stopwatch;
use crate::runtime::janitor::Tended;

/// The statistics that somebody has asked for, each with its process. A forked child must not report its parent's.
static WANTED: Mutex<Vec<(u32, Weak<Stats>)>> = Mutex::new(Vec::new());

/// The counters of one connection or mapping, which any thread may read.
#[derive(Default)]
pub struct Counters {
    pub parties: Mutex<Parties>,
    pub by_lane: [Traffic<AtomicU64>; LaneId::COUNT],
}

#[derive(Default)]
struct Book {
    /// By their address.
    open: HashMap<usize, Arc<Counters>>,
    /// The traffic of closed counters, before and since the lines were last printed.
    printed: TrafficReport,
    unprinted: TrafficReport,
    has_exited: bool,
    /// What the stopwatches of each peer share.
    timed_until: BTreeMap<ProcessName, Arc<AtomicU64>>,
}

pub struct Stats {
    pub name: ProcessName,
    prints: bool,
    book: Mutex<Book>,
    file: Option<Arc<StatsFile>>,
    /// What stays the same in the file.
    heading: StatsRecord,
}

impl Stats {
    pub fn new(settings: &Settings) -> Result<Arc<Self>> {
        static HOOKED: Once = Once::new();
        let name = ProcessName::ours();
        let (file, heading) = match &settings.stats_directory {
            Some(folder) => (Some(StatsFile::new(folder.join(file_name(&name)?))), heading(&name)),
            None => (None, StatsRecord::default()),
        };
        let stats = Arc::new(Self { name, prints: settings.stats, book: Mutex::default(), file, heading });
        if stats.is_wanted() {
            // SAFETY: the C library runs it before this code is unloaded.
            HOOKED.call_once(|| _ = unsafe { libc::atexit(report_at_exit) });
            let mut wanted = lock(&WANTED);
            wanted.retain(|(_, stats)| stats.strong_count() > 0);
            wanted.push((std::process::id(), Arc::downgrade(&stats)));
        }
        Ok(stats)
    }

    /// Whether the user will see them.
    pub fn is_wanted(&self) -> bool {
        self.prints || self.file.is_some()
    }

    /// One for a connection to this peer, if there is a file to hold its times.
    pub(super) fn stopwatch(&self, peer: ProcessName) -> Option<Stopwatch> {
        self.file
            .as_ref()
            .map(|_| Stopwatch::new(lock(&self.book).timed_until.entry(peer).or_default().clone()))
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
            report.lines(self.name.world_rank).for_each(if self.prints { log::to_stderr } else { log::info });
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
        let record = StatsRecord {
            sent: report.rows().collect(),
            memory: PeakMemory {
                gpu_bytes: usage::GPU_BYTES.peak(),
                pinned_bytes: usage::PINNED_BYTES.peak(),
                shared_bytes: usage::SHARED_BYTES.peak(),
                cuda_contexts: usage::CONTEXTS.peak(),
            },
            warnings: log::warnings(),
            ..self.heading.clone()
        };
        serde_json::to_string_pretty(&record).unwrap_or_default() + "\n"
    }
}

fn file_name(name: &ProcessName) -> Result<String> {
    let id = u64::from_ne_bytes(os::random()?);
    Ok(format!("putlane-{}-{id:016x}.json", name.process.replace(':', "-")))
}

fn heading(name: &ProcessName) -> StatsRecord {
    StatsRecord {
        version: StatsRecord::VERSION,
        process: name.process.clone(),
        process_start: os::process_start(),
        world_rank: name.world_rank,
        world_size: LauncherTask::find().map(|task| task.ranks),
        library: own_file()
            .and_then(|path| Some(path.file_name()?.display().to_string()))
            .unwrap_or_default(),
        ..StatsRecord::default()
    }
}

/// Leaves a file with the warnings so far, for a library that has stepped aside and so has no runtime. A process does so
/// only when it has new ones.
pub fn record_warnings() -> Result<()> {
    static RECORDED: AtomicUsize = AtomicUsize::new(0);
    let count = log::warnings().len();
    if RECORDED.swap(count, Relaxed) != count {
        Stats::new(&Settings::from_env()?)?.finish_file();
    }
    Ok(())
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
                report.lines(stats.name.world_rank).for_each(log::to_stderr);
            }
            stats.finish_file();
        }
        Ok(())
    });
}

//! One rank's mark in the shared directory, and what it has learnt from those of the others.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::nccl::neighbours::{JOB_SIZE_SETTINGS, LAYOUT_SETTINGS, Mark, Neighbours, digest};
use putlane_core::values;
use putlane_platform::log::{self, Topic};
use putlane_platform::os::directory::{self, LocalListener};
use putlane_platform::os::random;
use putlane_platform::settings::variable;
use putlane_platform::{Result, lock};

use crate::environment::{self, MACHINE};

static HAS_MET_WHOLE_JOB: AtomicBool = AtomicBool::new(false);

pub struct Neighbourhood {
    directory: PathBuf,
    mark: Mark,
    /// Without an id, the marks that we find may be those of another job.
    has_id: bool,
    /// The mark is a socket, so that a later process can tell whether its owner has died.
    file: Mutex<Option<LocalListener>>,
    found: Mutex<Neighbours>,
}

impl Neighbourhood {
    /// Leaves this rank's mark. If the directory takes none, the first listener will say so.
    ///
    /// Before NCCL 2.28 a communicator has no id, and the mark then stands for all that have none.
    pub fn enter(directory: &Path, communicator: Option<u64>) -> Result<Self> {
        let id = u64::from_ne_bytes(random()?);
        let node = if environment::has_only_the_network() { id } else { node() };
        let mark = Mark {
            communicator: communicator.unwrap_or(0),
            node,
            layout: digest(LAYOUT_SETTINGS.map(variable)),
            id,
        };
        let file = Mutex::new(LocalListener::bind(directory, mark).ok());
        Ok(Self {
            directory: directory.into(),
            mark,
            has_id: communicator.is_some(),
            file,
            found: Mutex::default(),
        })
    }

    /// Whether NCCL needs the plugin to reach a rank on this machine.
    pub fn has_neighbours(&self) -> bool {
        let mut found = lock(&self.found);
        if lock(&self.file).is_some() {
            let marks = directory::names(&self.directory).filter_map(|name| Mark::parse(&name));
            let now = self.mark.survey(marks);
            if job_size().is_some_and(|size| now.ranks >= size) {
                HAS_MET_WHOLE_JOB.store(true, Relaxed);
            }
            if now.need_the_network {
                *found = now;
            }
        }
        if found.disagree && self.has_id {
            let line = format_args!(
                "ranks on this machine differ in one of {}, as when only some have `putlane run --gpu`. NCCL may \
                 fail or hang; start all ranks alike",
                LAYOUT_SETTINGS.join(", ")
            );
            log::notice(Topic::Trouble("layout"), line);
        }
        found.need_the_network
    }

    /// Removes the mark, once every rank has asked for the devices' properties.
    pub fn withdraw(&self) {
        *lock(&self.file) = None;
    }
}

/// Whether the job may have ranks on other machines. Some of its ranks could be either a communicator of their own
/// or this machine's part of a larger one, so only a communicator of all rules that out. A job whose launcher states
/// no size is taken for a local one.
pub fn job_may_span_machines() -> bool {
    job_size().is_some() && !HAS_MET_WHOLE_JOB.load(Relaxed)
}

/// The ranks of the whole job, if its launcher states them.
pub fn job_size() -> Option<u64> {
    JOB_SIZE_SETTINGS.iter().find_map(|name| values::number(&variable(name)))
}

/// NCCL uses its own transports only between ranks that have one host id and one /dev/shm.
fn node() -> u64 {
    let mut host = variable("NCCL_HOSTID");
    if host.is_empty() {
        host = format!("{} {}", putlane_platform::os::host_name(), *MACHINE);
    }
    let shared_memory = std::fs::metadata("/dev/shm").map_or(0, |folder| folder.dev());
    digest([host, shared_memory.to_string()])
}

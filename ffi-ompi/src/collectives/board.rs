//! The memory in which the ranks of one machine vote, and from which they learn who has the shim.
//!
//! Each rank appends its row to a file before `MPI_Init`, which ends in a barrier. Afterwards a rank without a row has
//! no shim, or is on another machine. A row that comes late is taken for missing, which costs only speed.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{ptr, slice};

use putlane_core::base::codec::digest;
use putlane_core::base::values;
use putlane_core::ompi::collectives::VERSION;
use putlane_core::ompi::vote::Slot;
use putlane_platform::os::directory::{self, MeetingFile};
use putlane_platform::settings::variable;
use putlane_platform::{Error, Result};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::session;

/// Begins each row, so that none is read from behind a write that the disk cut short.
const MAGIC: u64 = u64::from_le_bytes(*b"PLvotes\0");

#[repr(C)]
struct Row {
    magic: AtomicU64,
    /// In `MPI_COMM_WORLD`.
    rank: AtomicU64,
    /// One for each communicator on which it has voted, and which it has not freed.
    slots: [Slot; 255],
}

/// This rank's row in the file. Dropping it removes the file's name.
pub struct Announcement(MeetingFile);

impl Announcement {
    /// `None` if no launcher has said which job and rank this process is.
    pub fn make(folder: &Path) -> Result<Option<Self>> {
        let Some(rank) = values::number(&variable("PMIX_RANK")) else { return Ok(None) };
        // Two launchers may give their jobs one name, but do not share a directory.
        let job = ["PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR"].map(variable).join("\n");
        // A job that failed in `MPI_Init` has left its file behind.
        if session::is_first_on_machine() {
            directory::sweep(folder);
        }
        let mut row = vec![0; size_of::<Row>()];
        row[..16].copy_from_slice([MAGIC, rank].map(u64::to_ne_bytes).as_flattened());
        MeetingFile::join(folder, digest(VERSION, job.as_bytes()), &row).map(|file| Some(Self(file)))
    }

    /// Maps the rows for as long as the process lives.
    pub fn into_board(self) -> Result<Board> {
        let failed = |cause| Error::system("mapping a file in PUTLANE_DIR", cause);
        let count = self.0.file.metadata().map_err(failed)?.len() as usize / size_of::<Row>();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing existing is replaced. The file is not cut while it is
        // mapped, which keeps its lock. Any bytes are a row, and all ranks reach those only atomically.
        unsafe {
            let base = mm::mmap(
                ptr::null_mut(),
                count * size_of::<Row>(),
                access,
                MapFlags::SHARED,
                &self.0.file,
                0,
            );
            Ok(Board(slice::from_raw_parts(base.map_err(|cause| failed(cause.into()))?.cast(), count)))
        }
    }
}

pub struct Board(&'static [Row]);

impl Board {
    /// The slots of a rank of `MPI_COMM_WORLD`, unless it has no row or several claim to be its.
    pub fn slots(&self, rank: i32) -> Option<&'static [Slot]> {
        let mut rows = self
            .0
            .iter()
            .filter(|row| row.magic.load(Relaxed) == MAGIC && row.rank.load(Relaxed) == rank as u64);
        rows.next().filter(|_| rows.next().is_none()).map(|row| &row.slots[..])
    }
}

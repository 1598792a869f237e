//! Ranks of one machine that find each other through a file, without a word to any rank that does not take part.
//!
//! Each announces itself before a step that all ranks take together, such as NCCL's init. Afterwards the file shows
//! whether all have, and they gather through it. It holds records of one length, which are only ever appended.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use putlane_platform::os::directory::MeetingFile;
use putlane_platform::os::wait::Waiter;
use putlane_platform::{Error, ErrorKind, Result};

/// The round, the rank, and that rank's bytes.
const RECORD_BYTES: usize = 512;
const ANNOUNCEMENT: u8 = 0;
const DEPARTURE: u8 = u8::MAX;

/// Dropping it tells the others that this rank gathers no more.
pub struct Meeting {
    shared: MeetingFile,
    round: u8,
}

impl Meeting {
    /// The most that a rank gives to one gathering.
    pub const ROOM: usize = RECORD_BYTES - 2;

    /// Announces this rank to those that have the same key.
    pub fn announce(folder: &Path, key: u64) -> Result<Self> {
        let shared = MeetingFile::join(folder, key, &record(ANNOUNCEMENT, 0, &[]))?;
        Ok(Self { shared, round: ANNOUNCEMENT })
    }

    /// How many have announced themselves. No more may come, so the file loses its name.
    pub fn count(&mut self) -> Result<usize> {
        self.shared.unlink();
        Ok(self.records()?.iter().filter(|record| record[0] == ANNOUNCEMENT).count())
    }

    /// Copies each rank's bytes to its part of `all`. It is an error if one has left, or does not come in time.
    pub fn gather(&mut self, rank: usize, ours: &[u8], all: &mut [u8], limit: Duration) -> Result<()> {
        let (mut waiter, ranks) = (Waiter::new(limit), all.len() / ours.len());
        self.round += 1;
        self.shared.append(&record(self.round, rank as u8, ours))?;
        loop {
            let records = self.records()?;
            let of = |rank| records.iter().find(|record| record[..2] == [self.round, rank as u8]);
            if let Some(records) = (0..ranks).map(of).collect::<Option<Vec<_>>>() {
                let parts = all.chunks_mut(ours.len()).zip(records);
                parts.for_each(|(part, record)| part.copy_from_slice(&record[2..][..ours.len()]));
                return Ok(());
            }
            // One that has left after this round has had all of its records.
            if records.iter().any(|record| record[0] == DEPARTURE) || !waiter.pause() {
                return Err(Error::new(ErrorKind::Remote, "a rank has given up, or did not come in time"));
            }
        }
    }

    fn records(&self) -> Result<Vec<[u8; RECORD_BYTES]>> {
        let read = || {
            let mut records =
                vec![[0; RECORD_BYTES]; self.shared.file.metadata()?.len() as usize / RECORD_BYTES];
            self.shared.file.read_exact_at(records.as_flattened_mut(), 0).map(|()| records)
        };
        read().map_err(|cause| Error::system("reading from PUTLANE_DIR", cause))
    }
}

impl Drop for Meeting {
    fn drop(&mut self) {
        let _ = self.shared.append(&record(DEPARTURE, 0, &[]));
    }
}

fn record(round: u8, rank: u8, bytes: &[u8]) -> [u8; RECORD_BYTES] {
    let mut record = [0; RECORD_BYTES];
    record[..2].copy_from_slice(&[round, rank]);
    record[2..][..bytes.len()].copy_from_slice(bytes);
    record
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use putlane_platform::os::{self, directory};

    use super::*;

    #[test]
    fn the_announcement_of_a_killed_rank_is_not_counted_and_is_swept() {
        let folder = tempfile::tempdir().unwrap();
        let left_by_the_dead = || {
            let (mut file, _) = directory::open_meeting(folder.path(), 7 ^ os::machine_number()).unwrap();
            file.write_all(&[ANNOUNCEMENT; RECORD_BYTES]).unwrap();
        };
        left_by_the_dead();
        let first = Meeting::announce(folder.path(), 7).unwrap();
        directory::sweep(folder.path());
        let second = Meeting::announce(folder.path(), 7).unwrap();
        assert_eq!([first, second].map(|mut meeting| meeting.count().unwrap()), [2, 2]);
        left_by_the_dead();
        directory::sweep(folder.path());
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}

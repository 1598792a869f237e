//! The memory of a packet of writes, and carrying one out in the segment.

use putlane_core::put::ring::channel::{self, MAX_RECORD_WORDS};
use putlane_core::put::ring::packet::{self, Entry, HEADER_BYTES};

use putlane_platform::Result;
use putlane_platform::host::{Segment, Side};

/// The longest packet. Payloads leave the last part free, so that their records can go with them.
pub const CAPACITY: usize = putlane_platform::ucx::LONGEST_ACTIVE_MESSAGE;
const RECORD_RESERVE: usize = 2048;
const _: () = assert!(
    4 + HEADER_BYTES + putlane_core::put::ring::route::NETWORK_PIECE as usize + RECORD_RESERVE <= CAPACITY
);

/// A packet being filled or sent. It never grows past the room that it starts with.
pub struct Packet(Vec<u8>);

impl Packet {
    pub fn new() -> Self {
        Self(Vec::with_capacity(CAPACITY))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// False means that it does not fit.
    pub fn add(&mut self, sequence: u32, entry: Entry) -> bool {
        let limit = if matches!(entry, Entry::Payload(..)) { CAPACITY - RECORD_RESERVE } else { CAPACITY };
        if self.0.len().max(4) + HEADER_BYTES + entry.bytes().len() > limit {
            return false;
        }
        if self.0.is_empty() {
            self.0.extend(sequence.to_le_bytes());
        }
        self.0.extend(entry.header());
        self.0.extend_from_slice(entry.bytes());
        true
    }

    /// Gives back the pages past its bytes.
    pub fn trim(&mut self) {
        let (spare, page) = (self.0.spare_capacity_mut(), rustix::param::page_size());
        let skipped = spare.as_ptr().align_offset(page).min(spare.len());
        let pages = &mut spare[skipped..];
        // SAFETY: these whole pages are ours and hold nothing.
        let _ = unsafe {
            libc::madvise(pages.as_mut_ptr().cast(), pages.len() / page * page, libc::MADV_DONTNEED)
        };
    }
}

/// Carries out the writes of a packet that must have this sequence number, checking the range of each.
/// Returns its question or answer.
pub fn apply(bytes: &[u8], sequence: u32, segment: &Segment, side: Side) -> Result<Option<Entry<'static>>> {
    let mut signal = None;
    packet::read(bytes, sequence, |entry| -> Result<()> {
        match entry {
            Entry::Payload(at, bytes) => {
                let place = segment.staging(at, bytes.len() as u64)?;
                // SAFETY: the range was just checked, and no reference into the staging ring exists.
                unsafe { place.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
            }
            Entry::Record(at, bytes) => {
                let words = bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
                let record: heapless::Vec<u64, MAX_RECORD_WORDS> = words.take(MAX_RECORD_WORDS).collect();
                channel::store(segment.inbox(side), at as usize, &record);
            }
            Entry::Question => signal = Some(Entry::Question),
            Entry::Answer => signal = Some(Entry::Answer),
        }
        Ok(())
    })?;
    Ok(signal)
}

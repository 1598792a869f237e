//! A batch of writes to the peer's segment: a sequence number, then entries of kind, offset, length and bytes.

use putlane_core::Error as CoreError;
use putlane_core::channel::{self, MAX_RECORD_WORDS};
use putlane_core::codec::Reader;
use rustix::mm::{Advice, madvise};

use crate::Result;
use crate::host::{Segment, Side};

/// The longest staged piece.
pub const MAX_PAYLOAD: u32 = 32 << 10;
/// The longest batch. Payloads leave the last part free, so that their records can go with them.
pub const CAPACITY: usize = MAX_PAYLOAD as usize + 4096;
const RECORD_RESERVE: usize = 2048;

const RECORD: u32 = 0;
const PAYLOAD: u32 = 1;
/// Asks the peer to say that it has had everything so far.
const QUESTION: u32 = 2;
const ANSWER: u32 = 3;
const ENTRY_HEADER: usize = 12;

/// How an end that is about to close learns that its last batches have arrived.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    Question,
    Answer,
}

/// A batch being filled or sent. It never grows past the room that it starts with.
pub struct Batch(Vec<u8>);

impl Batch {
    pub fn new() -> Self {
        Self(Vec::with_capacity(CAPACITY))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Adds a record for word `at` of the peer's ring. False means that it does not fit.
    pub fn add_record(&mut self, sequence: u32, at: usize, record: &[u64]) -> bool {
        let fits = self.begin(sequence, [RECORD, at as u32, size_of_val(record) as u32], CAPACITY);
        if fits {
            self.0.extend(record.iter().flat_map(|word| word.to_le_bytes()));
        }
        fits
    }

    /// Adds bytes for `offset` in the peer's staging ring. False means that they do not fit.
    pub fn add_payload(&mut self, sequence: u32, offset: u32, payload: &[u8]) -> bool {
        let fits = self.begin(sequence, [PAYLOAD, offset, payload.len() as u32], CAPACITY - RECORD_RESERVE);
        if fits {
            self.0.extend_from_slice(payload);
        }
        fits
    }

    /// False means that it does not fit.
    pub fn add_signal(&mut self, sequence: u32, signal: Signal) -> bool {
        self.begin(sequence, [if signal == Signal::Question { QUESTION } else { ANSWER }, 0, 0], CAPACITY)
    }

    /// Gives back the pages past its bytes.
    pub fn trim(&mut self) {
        let (spare, page) = (self.0.spare_capacity_mut(), rustix::param::page_size());
        let skipped = spare.as_ptr().align_offset(page).min(spare.len());
        let pages = &mut spare[skipped..];
        // SAFETY: these whole pages are ours and hold nothing.
        let _ =
            unsafe { madvise(pages.as_mut_ptr().cast(), pages.len() / page * page, Advice::LinuxDontNeed) };
    }

    fn begin(&mut self, sequence: u32, header: [u32; 3], limit: usize) -> bool {
        if self.0.len().max(4) + ENTRY_HEADER + header[2] as usize > limit {
            return false;
        }
        if self.0.is_empty() {
            self.0.extend(sequence.to_le_bytes());
        }
        self.0.extend(header.iter().flat_map(|field| field.to_le_bytes()));
        true
    }
}

/// Carries out the writes of a batch that must have this sequence number, checking the range of each, and
/// returns its signal.
pub fn apply(batch: &[u8], sequence: u32, segment: &Segment, side: Side) -> Result<Option<Signal>> {
    let mut signal = None;
    let mut reader = Reader::new(batch, "batch of writes");
    if reader.u32()? != sequence {
        return Err(CoreError::Protocol("a batch out of sequence").into());
    }
    while !reader.is_empty() {
        let (kind, at, len) = (reader.u32()?, reader.u32()?, reader.u32()?);
        let bytes = reader.take(len as usize)?;
        if matches!(kind, QUESTION | ANSWER) {
            signal = Some(if kind == QUESTION { Signal::Question } else { Signal::Answer });
        } else if kind == PAYLOAD {
            let place = segment.staging(at, len.into())?;
            // SAFETY: the range was just checked, and no reference into the staging ring exists.
            unsafe { place.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        } else {
            let words =
                bytes.as_chunks().0.iter().take(MAX_RECORD_WORDS).map(|&word| u64::from_le_bytes(word));
            let record: heapless::Vec<u64, MAX_RECORD_WORDS> = words.collect();
            channel::store(segment.inbox(side), at as usize, &record);
        }
    }
    Ok(signal)
}

//! Records in both directions, through two rings that each side polls and the other writes.
//!
//! The wire may deliver a record's bytes late, in pieces and in any order. A record therefore states its own
//! position and ends in a checksum, and counts as absent until both agree. It takes whole cache lines:
//!
//! | word | low half | high half |
//! |---|---|---|
//! | 0 | position, in lines, wrapping | words in the body |
//! | 1 | lines read from the other ring | the writer's progress counter |
//! | 2.. | body | |
//! | last | checksum | |

use xxhash_rust::xxh3::xxh3_64;

use crate::Error;
use crate::base::sync::{AtomicU64, Ordering};

/// Words in a cache line.
pub const LINE_WORDS: usize = 8;
/// The longest message that can travel inline. Beyond it, a record's checksum costs more than the wait for a ready record.
pub const MAX_INLINE: usize = 2048;
/// The longest body.
pub const MAX_BODY_WORDS: usize = MAX_RECORD_WORDS - FRAME_WORDS;
/// The longest record: an inline message, and a line for the words around it.
pub const MAX_RECORD_WORDS: usize = MAX_INLINE / 8 + LINE_WORDS;
const FRAME_WORDS: usize = 3;

/// Writes to the peer's ring and shows our own.
pub trait Wire {
    /// The ring that the peer writes. Both rings have this many words, a power of two.
    fn inbox(&self) -> &[AtomicU64];

    /// Starts writing `record` at word `at` of the peer's ring, wrapping at its end. False means "not yet".
    ///
    /// Whatever this side wrote to shared memory before must be visible to a peer that sees the whole record.
    fn write(&mut self, at: usize, record: &[u64]) -> bool;
}

/// Stores a record in a ring that another thread or process polls.
#[inline]
pub fn store(ring: &[AtomicU64], at: usize, record: &[u64]) {
    let word = |index: usize| &ring[at.wrapping_add(index) & (ring.len() - 1)];
    for (index, &value) in record.iter().enumerate().skip(1) {
        word(index).store(value, Ordering::Relaxed);
    }
    if let Some(&first) = record.first() {
        // Pairs with the acquire in `Channel::receive`: it publishes the body and any staged payload.
        word(0).store(first, Ordering::Release);
    }
}

/// A record that arrived whole.
pub struct Record {
    words: [u64; MAX_RECORD_WORDS],
    body_len: usize,
}

impl Record {
    /// The writer's progress counter, whose meaning belongs to the layer above.
    pub fn progress(&self) -> u32 {
        split(self.words[1]).1
    }

    /// The body; empty in a record that only returns credit.
    pub fn body(&self) -> &[u64] {
        &self.words[2..2 + self.body_len]
    }
}

/// One side's positions in both rings, counted in lines.
pub struct Channel {
    written: u32,
    read_by_peer: u32,
    read: u32,
    read_reported: u32,
    /// Where a record is put together. It is kept, since clearing it would cost more than a short record does.
    outgoing: [u64; MAX_RECORD_WORDS],
    incoming: Record,
}

impl Channel {
    /// Both sides must start from the same `position`.
    pub fn new(position: u32) -> Self {
        Self {
            written: position,
            read_by_peer: position,
            read: position,
            read_reported: position,
            outgoing: [0; MAX_RECORD_WORDS],
            incoming: Record { words: [0; MAX_RECORD_WORDS], body_len: 0 },
        }
    }

    /// Sends a record of at most [`MAX_BODY_WORDS`]. False means "not yet".
    #[inline]
    pub fn send(&mut self, wire: &mut impl Wire, progress: u32, body: &[u64]) -> bool {
        self.send_with(wire, progress, body.len(), |words| words.copy_from_slice(body))
    }

    /// Sends a record whose body of `len` words `fill` writes in place.
    #[inline]
    pub fn send_with(
        &mut self,
        wire: &mut impl Wire,
        progress: u32,
        len: usize,
        fill: impl FnOnce(&mut [u64]),
    ) -> bool {
        let lines = lines_for(len);
        // The last line is kept for a bare credit, so that two full rings can always drain.
        let needed = lines + u32::from(len > 0);
        if self.written.wrapping_sub(self.read_by_peer) + needed > capacity(wire) {
            return false;
        }
        let (words, end) = (&mut self.outgoing, 2 + len);
        words[0] = join(self.written, len as u32);
        words[1] = join(self.read, progress);
        fill(&mut words[2..end]);
        words[end] = checksum(&words[..end]);
        if !wire.write(first_word(wire, self.written), &words[..=end]) {
            return false;
        }
        self.written = self.written.wrapping_add(lines);
        self.read_reported = self.read;
        true
    }

    /// Takes the next record, if all of it has arrived.
    #[inline]
    pub fn receive(&mut self, wire: &impl Wire) -> Result<Option<&Record>, Error> {
        let (ring, at) = (wire.inbox(), first_word(wire, self.read));
        // Pairs with the release in `store`.
        let first = ring[at].load(Ordering::Acquire);
        let (position, body_len) = split(first);
        let body_len = body_len as usize;
        if position != self.read || body_len > MAX_BODY_WORDS {
            return Ok(None);
        }
        let (words, end) = (&mut self.incoming.words, 2 + body_len);
        words[0] = first;
        for (index, word) in (at + 1..).zip(&mut words[1..=end]) {
            *word = ring[index & (ring.len() - 1)].load(Ordering::Relaxed);
        }
        if words[end] != checksum(&words[..end]) {
            return Ok(None);
        }
        advance(&mut self.read_by_peer, split(words[1]).0, self.written)?;
        self.read = self.read.wrapping_add(lines_for(body_len));
        self.incoming.body_len = body_len;
        Ok(Some(&self.incoming))
    }

    /// The record that the latest [`Self::receive`] has given, if it gave one.
    #[inline]
    pub fn received(&self) -> &Record {
        &self.incoming
    }

    /// The word of the peer's ring that lies this many lines behind the records sent.
    pub fn word_ahead(&self, wire: &impl Wire, lines: u32) -> usize {
        first_word(wire, self.written.wrapping_add(lines))
    }

    /// Whether the peer may soon run out of room unless we send it something.
    pub fn owes_credit(&self, wire: &impl Wire) -> bool {
        self.read.wrapping_sub(self.read_reported) >= capacity(wire) / 4
    }
}

/// Moves a wrapping counter to the value that the peer reports, which must lie between it and `limit`.
pub fn advance(counter: &mut u32, reported: u32, limit: u32) -> Result<(), Error> {
    if reported.wrapping_sub(*counter) > limit.wrapping_sub(*counter) {
        return Err(Error::Protocol("it returned credit that it was never given"));
    }
    *counter = reported;
    Ok(())
}

/// Two halves as one word.
pub fn join(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

/// A word's low and high half.
pub fn split(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

fn capacity(wire: &impl Wire) -> u32 {
    (wire.inbox().len() / LINE_WORDS) as u32
}

fn first_word(wire: &impl Wire, position: u32) -> usize {
    (position & (capacity(wire) - 1)) as usize * LINE_WORDS
}

fn lines_for(body_words: usize) -> u32 {
    (body_words + FRAME_WORDS).div_ceil(LINE_WORDS) as u32
}

#[inline]
fn checksum(words: &[u64]) -> u64 {
    xxh3_64(bytemuck::cast_slice(words))
}

//! A byte stream that is cut into records, each of which is encrypted and authenticated.
//!
//! A record is its length as 16 bits, their complement, and what the [`Cipher`] has made of so many bytes. The cipher
//! would notice a wrong length too, but only after waiting for bytes that may never come.

use core::ops::Range;

use heapless::HistoryBuf;

use crate::Error;

/// By how much a cipher lengthens a record.
pub const TAG_BYTES: usize = 16;
const HEADER_BYTES: usize = 4;
const OVERHEAD: usize = HEADER_BYTES + TAG_BYTES;
/// The most plaintext in one record. With its tag it fits a message of Noise, and it is whole cache lines.
const LONGEST: usize = (1 << 16) - 64;
/// Room for a record, and for the header of the next.
const ROOM: usize = 1 << 16;
/// The records whose lengths are kept. A sender's open blocks are fewer.
const REMEMBERED: usize = 1024;

/// The storage that a [`Sealed`] stream needs. Short records touch little of it.
pub const STORAGE_BYTES: usize = 4 * ROOM;

/// The keys of one stream. Each direction numbers its records, so that none can be dropped, repeated or moved.
pub trait Cipher {
    /// The errors of the stream's socket too.
    type Error: From<Error> + Clone;

    /// Fills the start of `sealed`, which has room for the tag.
    fn seal(&mut self, plain: &[u8], sealed: &mut [u8]) -> Result<(), Self::Error>;
    /// Fills the start of `plain`, which is no shorter than `sealed`. False if the peer did not write these bytes.
    fn open(&mut self, sealed: &[u8], plain: &mut [u8]) -> bool;
}

/// Stands between a socket that never blocks and its user. Each call is handed the socket's own, which returns the number
/// of bytes that it has moved.
pub struct Sealed<C: Cipher, S> {
    cipher: C,
    storage: S,
    /// What the socket has not yet taken of the latest record.
    leaving: Range<usize>,
    /// The plaintext that has been sealed, and not yet reported as written.
    unreported: usize,
    /// The lengths of the plaintext in the records that the socket has taken whole.
    written: HistoryBuf<u16, REMEMBERED>,
    /// The bytes of the next record that have been read.
    arrived: usize,
    /// The plaintext that has been authenticated, and not yet handed out.
    opened: Range<usize>,
    /// Why nothing comes after that.
    ending: Option<C::Error>,
    /// Whether that is a bad record, of which the socket shows nothing.
    is_forged: bool,
}

/// The parts of the storage.
struct Rooms<'a> {
    gathered: &'a mut [u8],
    leaving: &'a mut [u8],
    arrived: &'a mut [u8],
    opened: &'a mut [u8],
}

impl<'a> Rooms<'a> {
    fn of(storage: &'a mut impl AsMut<[u8]>) -> Self {
        let mut rooms = storage.as_mut().chunks_exact_mut(ROOM);
        let [gathered, leaving, arrived, opened] = core::array::from_fn(|_| rooms.next().unwrap_or_default());
        Self { gathered, leaving, arrived, opened }
    }
}

impl<C: Cipher, S: AsMut<[u8]>> Sealed<C, S> {
    /// It takes [`STORAGE_BYTES`].
    pub fn new(cipher: C, mut storage: S) -> Result<Self, Error> {
        if storage.as_mut().len() < STORAGE_BYTES {
            return Err(Error::Full("storage of an encrypted stream"));
        }
        let (leaving, unreported, written, arrived, opened, ending, is_forged) = Default::default();
        Ok(Self { cipher, storage, leaving, unreported, written, arrived, opened, ending, is_forged })
    }

    /// Writes the start of the first part followed by the second, and returns the number of bytes, which may be 0.
    ///
    /// Bytes count as written once the socket has their whole record. So the next call must begin with the rest of these.
    pub fn write(
        &mut self,
        [first, second]: [&[u8]; 2],
        mut socket: impl FnMut(&[u8]) -> Result<usize, C::Error>,
    ) -> Result<usize, C::Error> {
        let (rooms, offered, mut done) = (Rooms::of(&mut self.storage), first.len() + second.len(), 0);
        loop {
            if !self.leaving.is_empty() {
                // A socket that has failed does so again at the next call.
                let taken = socket(&rooms.leaving[self.leaving.clone()]);
                self.leaving.start += taken.or_else(|fault| if done > 0 { Ok(0) } else { Err(fault) })?;
                if !self.leaving.is_empty() {
                    return Ok(done);
                }
                self.written.write((self.leaving.end - OVERHEAD) as u16);
                self.leaving = 0..0;
            }
            let reported = self.unreported.min(offered - done);
            (done, self.unreported) = (done + reported, self.unreported - reported);
            if done == offered {
                return Ok(done);
            }
            let len = LONGEST.min(offered - done);
            let plain = match done.checked_sub(first.len()) {
                Some(at) => &second[at..][..len],
                None if done + len <= first.len() => &first[done..][..len],
                None => {
                    let (head, tail) = rooms.gathered[..len].split_at_mut(first.len() - done);
                    head.copy_from_slice(&first[done..]);
                    tail.copy_from_slice(&second[..tail.len()]);
                    &rooms.gathered[..len]
                }
            };
            let (header, body) = rooms.leaving.split_at_mut(HEADER_BYTES);
            header.copy_from_slice(&header_of(len as u16));
            self.cipher.seal(plain, body)?;
            (self.leaving, self.unreported) = (0..len + OVERHEAD, len);
        }
    }

    /// Of what has been reported as written, the bytes that the peer cannot read while it lacks so many of the socket's.
    pub fn plaintext_behind(&self, unacknowledged: u64) -> u64 {
        let (mut left, mut plaintext) = (unacknowledged.saturating_sub(self.leaving.start as u64), 0);
        for &len in self.written.oldest_ordered().rev() {
            if left == 0 {
                break;
            }
            left = left.saturating_sub(u64::from(len) + OVERHEAD as u64);
            plaintext += u64::from(len);
        }
        plaintext + left
    }

    /// Reads into the first part and then into the second, and returns the number of bytes, which may be 0. None is
    /// handed out before its record has proved to be the peer's.
    pub fn read(
        &mut self,
        parts: [&mut [u8]; 2],
        mut socket: impl FnMut(&mut [u8]) -> Result<usize, C::Error>,
    ) -> Result<usize, C::Error> {
        let (mut done, mut may_have_more) = (0, true);
        for mut part in parts {
            while !part.is_empty() {
                if self.opened.is_empty() {
                    if let Some(ending) = &self.ending {
                        return if done > 0 { Ok(done) } else { Err(ending.clone()) };
                    }
                    if !may_have_more {
                        return Ok(done);
                    }
                    self.read_once(&mut socket).map_or_else(
                        |ending| self.ending = Some(ending),
                        |is_worth_it| may_have_more = is_worth_it,
                    );
                }
                let opened = &Rooms::of(&mut self.storage).opened[self.opened.clone()];
                let (filled, rest) = part.split_at_mut(opened.len().min(part.len()));
                filled.copy_from_slice(&opened[..filled.len()]);
                (self.opened.start, done, part) =
                    (self.opened.start + filled.len(), done + filled.len(), rest);
            }
        }
        Ok(done)
    }

    /// Whether a read would find something that the socket no longer shows.
    pub fn holds_input(&self) -> bool {
        !self.opened.is_empty() || self.is_forged
    }

    /// The storage, while its contents do not matter.
    pub fn unused_storage(&mut self) -> Option<&mut S> {
        (self.leaving.is_empty() && self.arrived == 0 && self.opened.is_empty()).then_some(&mut self.storage)
    }

    /// Reads towards the end of a record, and opens it if it is whole. True if it is worth asking the socket again: after
    /// part of a record it is, since a caller who gets nothing takes the socket for empty, and would miss its end.
    ///
    /// It stops at the next header, so that the socket stays readable for as long as there is a record to open.
    fn read_once(
        &mut self,
        socket: &mut impl FnMut(&mut [u8]) -> Result<usize, C::Error>,
    ) -> Result<bool, C::Error> {
        let Rooms { arrived, opened, .. } = Rooms::of(&mut self.storage);
        let len = (self.arrived >= HEADER_BYTES).then(|| stated_len(arrived)).transpose();
        let len = len.inspect_err(|_| self.is_forged = true)?;
        let end = len.map_or(0, |len| len + OVERHEAD);
        let got = socket(&mut arrived[self.arrived..end + HEADER_BYTES])?;
        self.arrived += got;
        let is_full = self.arrived == end + HEADER_BYTES;
        if let Some(len) = len.filter(|_| self.arrived >= end) {
            self.is_forged = !self.cipher.open(&arrived[HEADER_BYTES..end], opened);
            if self.is_forged {
                return Err(Error::Forged.into());
            }
            arrived.copy_within(end..self.arrived, 0);
            (self.arrived, self.opened) = (self.arrived - end, 0..len);
        }
        Ok(is_full || (got > 0 && self.opened.is_empty()))
    }
}

fn header_of(len: u16) -> [u8; HEADER_BYTES] {
    (u32::from(len) | u32::from(!len) << 16).to_le_bytes()
}

fn stated_len(record: &[u8]) -> Result<usize, Error> {
    let len = u16::from_le_bytes([record[0], record[1]]);
    let is_possible = record[..HEADER_BYTES] == header_of(len) && (1..=LONGEST).contains(&len.into());
    if is_possible { Ok(len.into()) } else { Err(Error::Forged) }
}

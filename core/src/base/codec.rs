//! Little-endian fields, and the sealed envelope that every stored or exchanged format shares.
//!
//! An envelope is: 4 bytes of magic, a 16-bit version, the 16-bit total length, the body, a 64-bit checksum.
//! The first 6 bytes never change, so that any release can refuse any other by name.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::Error;

/// Bytes before an envelope's body. They are enough to learn its length.
pub const HEADER_BYTES: usize = 8;
const CHECKSUM_BYTES: usize = 8;

/// A number that stands for these bytes, under this seed, in every process.
pub fn digest(seed: u64, bytes: &[u8]) -> u64 {
    xxh3_64_with_seed(bytes, seed)
}

/// Reads fields in order. Running out of bytes is an error that names the format.
pub struct Reader<'a> {
    rest: &'a [u8],
    format: &'static str,
}

impl<'a> Reader<'a> {
    /// Reads `bytes`, which hold the named format.
    pub fn new(bytes: &'a [u8], format: &'static str) -> Self {
        Self { rest: bytes, format }
    }

    /// The error for a field with an impossible value.
    pub fn damaged(&self) -> Error {
        Error::Damaged(self.format)
    }

    /// Whether everything has been read.
    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    /// The next `len` bytes.
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Error> {
        self.rest.split_off(..len).ok_or(self.damaged())
    }

    /// The next `N` bytes.
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        self.take(N)?.try_into().map_err(|_| self.damaged())
    }

    /// One byte.
    pub fn u8(&mut self) -> Result<u8, Error> {
        self.array().map(u8::from_le_bytes)
    }

    /// Passes over the next byte if it is this one, and says whether it was.
    pub fn skip(&mut self, byte: u8) -> bool {
        self.rest.strip_prefix(&[byte]).map(|rest| self.rest = rest).is_some()
    }

    /// A 16-bit number.
    pub fn u16(&mut self) -> Result<u16, Error> {
        self.array().map(u16::from_le_bytes)
    }

    /// A 32-bit number.
    pub fn u32(&mut self) -> Result<u32, Error> {
        self.array().map(u32::from_le_bytes)
    }

    /// A 64-bit number.
    pub fn u64(&mut self) -> Result<u64, Error> {
        self.array().map(u64::from_le_bytes)
    }

    /// Bytes behind a 16-bit length.
    pub fn blob(&mut self) -> Result<&'a [u8], Error> {
        let len = self.u16()?;
        self.take(len.into())
    }
}

/// Writes an envelope's body. Overflow is reported once, by [`Format::seal`].
pub struct Writer<'a> {
    out: &'a mut [u8],
    len: usize,
}

impl Writer<'_> {
    /// Appends bytes as they are.
    pub fn put(&mut self, bytes: &[u8]) -> &mut Self {
        if let Some(place) = self.out.get_mut(self.len..self.len + bytes.len()) {
            place.copy_from_slice(bytes);
        }
        self.len += bytes.len();
        self
    }

    /// Appends a 64-bit number.
    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.put(&value.to_le_bytes())
    }

    /// Appends bytes behind a 16-bit length. Longer ones overflow the envelope, whose length has 16 bits too.
    pub fn blob(&mut self, bytes: &[u8]) -> &mut Self {
        self.put(&(bytes.len() as u16).to_le_bytes()).put(bytes)
    }
}

/// One kind of envelope.
pub struct Format {
    /// What errors call it.
    pub name: &'static str,
    /// Its first bytes.
    pub magic: [u8; 4],
    /// The version that this build writes and reads.
    pub version: u16,
}

impl Format {
    /// Writes an envelope at the start of `out` and returns it.
    pub fn seal<'a>(&self, out: &'a mut [u8], body: impl FnOnce(&mut Writer)) -> Result<&'a [u8], Error> {
        let mut writer = Writer { out, len: 0 };
        writer.put(&self.magic).put(&self.version.to_le_bytes()).put(&[0, 0]);
        body(&mut writer);
        let Writer { out, len } = writer;
        let total = u16::try_from(len + CHECKSUM_BYTES).map_err(|_| Error::Full(self.name))?;
        let sealed = out.get_mut(..total.into()).ok_or(Error::Full(self.name))?;
        sealed[6..HEADER_BYTES].copy_from_slice(&total.to_le_bytes());
        let checksum = xxh3_64(&sealed[..len]);
        sealed[len..].copy_from_slice(&checksum.to_le_bytes());
        Ok(sealed)
    }

    /// Writes an envelope whose body is `value` in postcard's encoding at the start of `out`, and returns it.
    pub fn encode<'a>(&self, value: &impl Serialize, out: &'a mut [u8]) -> Result<&'a [u8], Error> {
        self.seal(out, |writer| {
            let room = writer.out.get_mut(writer.len..).unwrap_or_default();
            // A value that does not fit counts as more than any envelope holds.
            writer.len += postcard::to_slice(value, room).map_or(u16::MAX.into(), |body| body.len());
        })
    }

    /// Parses what [`Self::encode`] wrote at the start of `bytes`. The value may borrow from them.
    pub fn decode<'a, T: Deserialize<'a>>(&self, bytes: &'a [u8]) -> Result<T, Error> {
        postcard::from_bytes(self.open(bytes)?.rest).map_err(|_| Error::Damaged(self.name))
    }

    /// The total length that the envelope starting with `header` states.
    pub fn stated_len(&self, header: &[u8]) -> Result<usize, Error> {
        let mut reader = Reader::new(header, self.name);
        if reader.array()? != self.magic {
            return Err(Error::Foreign(self.name));
        }
        let theirs = reader.u16()?;
        if theirs != self.version {
            return Err(Error::Version { of: self.name, theirs, ours: self.version });
        }
        let total = usize::from(reader.u16()?);
        if total < HEADER_BYTES + CHECKSUM_BYTES { Err(reader.damaged()) } else { Ok(total) }
    }

    /// Checks the envelope at the start of `bytes` and returns a reader of its body.
    pub fn open<'a>(&self, bytes: &'a [u8]) -> Result<Reader<'a>, Error> {
        let total = self.stated_len(bytes)?;
        let mut reader = Reader::new(bytes, self.name);
        let checked = reader.take(total - CHECKSUM_BYTES)?;
        if reader.u64()? != xxh3_64(checked) {
            return Err(reader.damaged());
        }
        Ok(Reader::new(&checked[HEADER_BYTES..], self.name))
    }
}

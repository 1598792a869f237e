//! The bodies of the put protocol's records.

use super::{MAX_GROUP, MAX_INLINE, PostedBuffer};
use crate::Error;
use crate::memory::region::{MemoryKind, Span};
use crate::put::ring::channel::{MAX_BODY_WORDS, join, split};

const TARGET_WORDS: usize = 4;
const _: () = assert!(Ready::MAX_WORDS <= MAX_BODY_WORDS && 2 + MAX_INLINE / 8 <= MAX_BODY_WORDS);

/// Receiver to sender: these buffers may be written.
#[derive(Default)]
pub struct Ready {
    pub id: u32,
    /// The receiver wants no delivery record, and has already reported the receive as done.
    pub silent: bool,
    pub targets: heapless::Vec<PostedBuffer, MAX_GROUP>,
}

impl Ready {
    pub const MAX_WORDS: usize = 1 + MAX_GROUP * TARGET_WORDS;

    pub fn encode<'a>(&self, out: &'a mut [u64; Self::MAX_WORDS]) -> &'a [u64] {
        out[0] = join(self.id, self.silent.into());
        for (words, target) in out[1..].chunks_exact_mut(TARGET_WORDS).zip(&self.targets) {
            let tag_and_kind = join(target.tag as u32, target.kind as u32);
            words.copy_from_slice(&[tag_and_kind, target.span.base, target.span.len, target.region]);
        }
        &out[..=self.targets.len() * TARGET_WORDS]
    }

    pub fn decode(body: &[u64]) -> Result<Self, Error> {
        const MALFORMED: Error = Error::Protocol("a malformed ready record");
        let (&first, rest) = body.split_first().ok_or(MALFORMED)?;
        let (targets @ [_, ..], []) = rest.as_chunks::<TARGET_WORDS>() else { return Err(MALFORMED) };
        let (id, silent) = split(first);
        let mut ready = Self { id, silent: silent != 0, ..Self::default() };
        for &[tag_and_kind, base, len, region] in targets {
            let (tag, kind) = split(tag_and_kind);
            let kind = if kind == 0 { MemoryKind::Host } else { MemoryKind::Gpu };
            let target = PostedBuffer { tag: tag as i32, span: Span { base, len }, kind, region };
            ready.targets.push(target).map_err(|_| MALFORMED)?;
        }
        Ok(ready)
    }
}

/// Sender to receiver: a whole message, for a receive of one buffer that may not have been posted yet.
/// The message itself stays in the record.
#[derive(Clone, Copy)]
pub struct Inline {
    pub receive: u32,
    pub tag: i32,
    pub len: usize,
}

impl Inline {
    /// Stands where a delivery has its buffer's index.
    const MARK: u32 = u32::MAX;

    /// The length of a message's body. `None` if it is too long.
    #[inline]
    pub fn words_for(message: &[u8]) -> Option<usize> {
        (message.len() <= MAX_INLINE).then(|| 2 + message.len().div_ceil(8))
    }

    /// `body` has the length that [`Self::words_for`] gives.
    #[inline]
    pub fn encode(receive: u32, tag: i32, message: &[u8], body: &mut [u64]) {
        body[0] = join(receive, Self::MARK);
        body[1] = join(message.len() as u32, tag as u32);
        if let Some(last) = body[2..].last_mut() {
            *last = 0;
        }
        bytemuck::cast_slice_mut(&mut body[2..])[..message.len()].copy_from_slice(message);
    }

    /// `None` if the body is another record's.
    #[inline]
    pub fn decode(body: &[u64]) -> Result<Option<Self>, Error> {
        let &[place, size, ref words @ ..] = body else { return Ok(None) };
        let ((receive, Self::MARK), (len, tag)) = (split(place), split(size)) else { return Ok(None) };
        let inline = Self { receive, tag: tag as i32, len: len as usize };
        if inline.len > MAX_INLINE || words.len() != inline.len.div_ceil(8) {
            return Err(Error::Protocol("a malformed inline record"));
        }
        Ok(Some(inline))
    }

    /// `body` is the one that this was decoded from.
    #[inline]
    pub fn message(self, body: &[u64]) -> &[u8] {
        &bytemuck::cast_slice(&body[2..])[..self.len]
    }
}

/// Where the bytes of a [`Delivery`] are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    /// In their buffer.
    Landed,
    /// In the staging ring.
    Staged,
    /// Still at this address in the sender, which is neither 0 nor 1.
    Source(u64),
}

/// Sender to receiver: the next `len` bytes of a message can be had.
#[derive(Clone, Copy)]
pub struct Delivery {
    pub receive: u32,
    /// Which buffer of the receive.
    pub index: u32,
    /// The real size of the whole message.
    pub total: u64,
    pub len: u64,
    pub placement: Placement,
}

impl Delivery {
    pub fn encode(&self) -> [u64; 4] {
        let placement = match self.placement {
            Placement::Landed => 0,
            Placement::Staged => 1,
            Placement::Source(address) => address,
        };
        [join(self.receive, self.index), self.total, self.len, placement]
    }

    pub fn decode(body: &[u64]) -> Result<Self, Error> {
        let &[place, total, len, placement] = body else {
            return Err(Error::Protocol("a malformed delivery record"));
        };
        let placement = match placement {
            0 => Placement::Landed,
            1 => Placement::Staged,
            address => Placement::Source(address),
        };
        let (receive, index) = split(place);
        Ok(Self { receive, index, total, len, placement })
    }
}

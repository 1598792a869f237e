//! The bodies of the put protocol's two records.

use super::{MAX_GROUP, Target};
use crate::Error;
use crate::channel::{MAX_BODY_WORDS, join, split};
use crate::region::{MemoryKind, Span};

const TARGET_WORDS: usize = 4;
const _: () = assert!(MAX_GROUP * TARGET_WORDS < MAX_BODY_WORDS);

/// Receiver to sender: these buffers may be written.
#[derive(Default)]
pub struct Ready {
    pub id: u32,
    /// The receiver wants no delivery record, and has already reported the receive as done.
    pub silent: bool,
    pub targets: heapless::Vec<Target, MAX_GROUP>,
}

impl Ready {
    pub fn encode<'a>(&self, out: &'a mut [u64; MAX_BODY_WORDS]) -> &'a [u64] {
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
            let target = Target { tag: tag as i32, span: Span { base, len }, kind, region };
            ready.targets.push(target).map_err(|_| MALFORMED)?;
        }
        Ok(ready)
    }
}

/// Sender to receiver: the next `len` bytes of a message are in their buffer, or in the staging ring.
#[derive(Clone, Copy)]
pub struct Delivery {
    pub receive: u32,
    /// Which buffer of the receive.
    pub index: u32,
    /// The real size of the whole message.
    pub total: u64,
    pub len: u64,
    pub staged: bool,
}

impl Delivery {
    pub fn encode(&self) -> [u64; 4] {
        [join(self.receive, self.index), self.total, self.len, self.staged.into()]
    }

    pub fn decode(body: &[u64]) -> Result<Self, Error> {
        let &[place, total, len, staged] = body else {
            return Err(Error::Protocol("a malformed delivery record"));
        };
        let (receive, index) = split(place);
        Ok(Self { receive, index, total, len, staged: staged != 0 })
    }
}

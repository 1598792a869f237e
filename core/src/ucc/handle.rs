//! The block that `ucc_mem_map` hands out and callers ship as it is: our envelope around UCC's own handle.

use crate::Error;
use crate::base::codec::Format;
use crate::link::control::ListenHandle;
use crate::memory::region::Span;

/// The envelope of a [`Wrapped`] handle.
pub const FORMAT: Format = Format { name: "UCC memory handle", magic: *b"PLuh", version: 1 };

/// What a handle says about its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HandleContents {
    /// Differs for every export in a job.
    pub id: u64,
    /// The addresses, in the exporter's process.
    pub span: Span,
    /// An offload mode made it, so only UCC can reach the memory.
    pub offloaded: bool,
}

/// A handle, parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wrapped<'a> {
    /// Our part.
    pub mapping: HandleContents,
    /// The encoded listen handle of a listener that lasts as long as the exporter's context, or zeros.
    pub lifeline: [u8; ListenHandle::BYTES],
    /// UCC's part, as it was at export.
    pub native: &'a [u8],
}

impl<'a> Wrapped<'a> {
    /// The length of the encoded form.
    pub fn encoded_len(&self) -> usize {
        43 + ListenHandle::BYTES + self.native.len()
    }

    /// Writes the handle at the start of `out` and returns it.
    pub fn encode<'o>(&self, out: &'o mut [u8]) -> Result<&'o [u8], Error> {
        let HandleContents { id, span, offloaded } = self.mapping;
        FORMAT.seal(out, |body| {
            body.u64(id).u64(span.base).u64(span.len).put(&[offloaded.into()]);
            body.put(&self.lifeline).blob(self.native);
        })
    }

    /// Parses the handle at the start of `bytes`.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Error> {
        let mut body = FORMAT.open(bytes)?;
        let (id, span) = (body.u64()?, Span { base: body.u64()?, len: body.u64()? });
        let mapping = HandleContents { id, span, offloaded: body.u8()? != 0 };
        Ok(Self { mapping, lifeline: body.array()?, native: body.blob()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_survives_padding_but_no_cut_and_no_flipped_bit() {
        let mapping = HandleContents { id: 7, span: Span { base: 0x1000, len: 4096 }, offloaded: true };
        let handle = Wrapped { mapping, lifeline: [0xcd; ListenHandle::BYTES], native: &[0xab; 91] };
        let mut block = [0xee; 200];
        let len = handle.encode(&mut block).unwrap().len();
        assert_eq!((len, Wrapped::decode(&block)), (handle.encoded_len(), Ok(handle)));
        for at in 0..len {
            assert!(Wrapped::decode(&block[..at]).is_err());
            for bit in 0..8 {
                let mut altered = block;
                altered[at] ^= 1 << bit;
                assert!(Wrapped::decode(&altered).is_err());
            }
        }
    }
}

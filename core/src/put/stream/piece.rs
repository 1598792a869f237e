//! Moves the pieces of one data socket, each raw or compressed.
//!
//! A piece follows a header with the length at which it travels. If that is less than its own, which both ends know from
//! the block's frame, it is compressed. Everything else counts pieces and not bytes, so it need not know.

use crate::Error;
use crate::compress::{self, Effort};

const HEADER_BYTES: usize = 4;
/// The storage that a [`PieceMover`] needs. Raw pieces touch none of it.
pub const MOVER_BYTES: usize = compress::SCRATCH + compress::LONGEST;

/// A data socket. Each call moves the start of its first part followed by its second, and returns the number of bytes,
/// which may be 0. The socket's end is an error.
pub trait PieceSocket {
    type Error: From<Error>;

    fn write(&mut self, parts: [&[u8]; 2]) -> Result<usize, Self::Error>;
    fn read(&mut self, parts: [&mut [u8]; 2]) -> Result<usize, Self::Error>;
}

/// What one step has done for a piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The socket took or gave nothing.
    Blocked,
    /// It took or gave less than was asked.
    Short,
    Moved,
    /// With the length at which the piece has travelled.
    Finished(usize),
}

/// One end of a data socket. It is handed the same piece until that is finished.
pub struct PieceMover<S> {
    storage: S,
    header: [u8; HEADER_BYTES],
    /// The bytes of the header and then of the piece that have been moved.
    moved: usize,
    /// Whether a sender's header is that of its current piece.
    has_begun: bool,
}

impl<S: AsMut<[u8]>> PieceMover<S> {
    /// It takes [`MOVER_BYTES`].
    pub fn new(mut storage: S) -> Result<Self, Error> {
        if storage.as_mut().len() < MOVER_BYTES {
            return Err(Error::Full("storage of a data socket"));
        }
        Ok(Self { storage, header: [0; HEADER_BYTES], moved: 0, has_begun: false })
    }

    /// Settles how a sender's piece travels, unless that has been done. True if it has compressed the piece now.
    pub fn begin(&mut self, piece: &[u8], effort: Option<Effort>) -> bool {
        if core::mem::replace(&mut self.has_begun, true) {
            return false;
        }
        let (scratch, coded) = self.storage.as_mut().split_at_mut(compress::SCRATCH);
        let len = effort.and_then(|effort| compress::encode(piece, coded, scratch, effort));
        self.header = (len.unwrap_or(piece.len()) as u32).to_le_bytes();
        len.is_some()
    }

    /// Writes at most `most` more bytes of a piece. One that has not [begun](Self::begin) goes raw.
    pub fn send<T: PieceSocket>(
        &mut self,
        socket: &mut T,
        piece: &[u8],
        most: usize,
    ) -> Result<Step, T::Error> {
        self.begin(piece, None);
        let (len, header) = (self.stated_len(), self.header.get(self.moved..).unwrap_or_default());
        let bytes =
            if len == piece.len() { piece } else { &self.storage.as_mut()[compress::SCRATCH..][..len] };
        let bytes = &bytes[self.moved.saturating_sub(HEADER_BYTES)..];
        let bytes = &bytes[..bytes.len().min(most)];
        let written = socket.write([header, bytes])?;
        self.moved += written;
        if self.moved < HEADER_BYTES + len {
            return Ok(Step::unfinished(written, header.len() + bytes.len()));
        }
        (self.moved, self.has_begun) = (0, false);
        Ok(Step::Finished(len))
    }

    /// Reads at most `most` more bytes of a piece.
    pub fn receive<T: PieceSocket>(
        &mut self,
        socket: &mut T,
        piece: &mut [u8],
        most: usize,
    ) -> Result<Step, T::Error> {
        if self.moved < HEADER_BYTES {
            self.moved += socket.read([&mut [], &mut self.header[self.moved..]])?;
            if self.moved < HEADER_BYTES {
                return Ok(Step::Blocked);
            }
        }
        let (len, is_raw) = (self.stated_len(), self.stated_len() == piece.len());
        if !is_raw && !(1..piece.len().min(compress::LONGEST)).contains(&len) {
            return Err(Error::Protocol("a piece of an impossible length").into());
        }
        let (scratch, coded) = self.storage.as_mut().split_at_mut(compress::SCRATCH);
        let left = &mut if is_raw { &mut *piece } else { &mut coded[..len] }[self.moved - HEADER_BYTES..];
        // The last read also takes the next piece's header, which saves that a system call.
        let (wanted, mut next) = (left.len().min(most), [0; HEADER_BYTES]);
        let next_bytes = if wanted == left.len() { HEADER_BYTES } else { 0 };
        let read = socket.read([&mut left[..wanted], &mut next[..next_bytes]])?;
        let Some(ahead) = read.checked_sub(left.len()) else {
            self.moved += read;
            return Ok(Step::unfinished(read, wanted));
        };
        (self.header, self.moved) = (next, ahead);
        if !is_raw {
            let damaged = |_| Error::Protocol("a compressed piece that cannot be decoded");
            compress::decode(&coded[..len], piece, scratch).map_err(damaged)?;
        }
        Ok(Step::Finished(len))
    }

    fn stated_len(&self) -> usize {
        u32::from_le_bytes(self.header) as usize
    }
}

impl Step {
    fn unfinished(moved: usize, wanted: usize) -> Self {
        match moved {
            0 => Self::Blocked,
            _ if moved < wanted => Self::Short,
            _ => Self::Moved,
        }
    }
}

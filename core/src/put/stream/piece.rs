//! Moves the pieces of one data socket, through a transform that may change their length.
//!
//! Without a transform a data socket carries bare payload. With one, each piece follows a header that says how it is
//! coded and how long it has become. Everything else counts pieces and not bytes, so it need not know.

use crate::Error;
use crate::memory::region::Span;

const HEADER_BYTES: usize = 5;

/// A piece as it travels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Coded {
    /// The transform's own name for what it has done.
    pub coding: u8,
    pub bytes: Span,
}

/// Turns the pieces of one data socket into others and back, such as by compressing them. It owns the room for one.
pub trait Transform {
    /// Codes a piece, or returns it as it is. `is_backed_up` says that the socket did not take the last one at once.
    fn encode(&mut self, piece: Span, is_backed_up: bool) -> Result<Coded, Error>;
    /// The address to which `len` bytes in this coding are read, which is the piece's own if they need no decoding. It
    /// is an error if they cannot stand for the piece.
    fn room(&mut self, coding: u8, len: u32, piece: Span) -> Result<u64, Error>;
    /// Fills the piece from what has been read there.
    fn decode(&mut self, coded: Coded, piece: Span) -> Result<(), Error>;
}

/// The type of the transform where there is none.
pub enum Untransformed {}

impl Transform for Untransformed {
    fn encode(&mut self, _: Span, _: bool) -> Result<Coded, Error> {
        match *self {}
    }

    fn room(&mut self, _: u8, _: u32, _: Span) -> Result<u64, Error> {
        match *self {}
    }

    fn decode(&mut self, _: Coded, _: Span) -> Result<(), Error> {
        match *self {}
    }
}

/// A data socket. Each call moves the start of its first part followed by its second, and returns the number of bytes,
/// which may be 0. The socket's end is an error.
pub trait PieceSocket {
    type Error: From<Error>;

    fn write(&mut self, header: &[u8], bytes: Span) -> Result<usize, Self::Error>;
    fn read(&mut self, bytes: Span, header: &mut [u8]) -> Result<usize, Self::Error>;
}

/// What one system call has done for a piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The socket took or gave nothing.
    Blocked,
    /// It took or gave less than was asked.
    Short,
    Moved,
    Finished,
}

/// One end of a data socket. It is handed the same piece until that is finished.
pub struct PieceMover<T> {
    transform: Option<T>,
    header: [u8; HEADER_BYTES],
    /// The current piece as it travels, once that is known.
    coded: Option<Coded>,
    /// The bytes of its header and then of itself that have been moved.
    moved: usize,
    is_backed_up: bool,
}

impl<T: Transform> PieceMover<T> {
    pub fn new(transform: Option<T>) -> Self {
        Self { transform, header: [0; HEADER_BYTES], coded: None, moved: 0, is_backed_up: false }
    }

    /// Writes at most `most` more bytes of a piece.
    pub fn send<S: PieceSocket>(&mut self, socket: &mut S, piece: Span, most: u64) -> Result<Step, S::Error> {
        if let (None, Some(transform)) = (self.coded, &mut self.transform) {
            let coded = self.coded.insert(transform.encode(piece, core::mem::take(&mut self.is_backed_up))?);
            let [a, b, c, d] = (coded.bytes.len as u32).to_le_bytes();
            self.header = [a, b, c, d, coded.coding];
        }
        let (header, bytes) = (self.header_left(), self.bytes_left(piece, most));
        let written = socket.write(&self.header[HEADER_BYTES - header..], bytes)?;
        let step = self.advance(piece, written, header + bytes.len as usize);
        self.is_backed_up |= matches!(step, Step::Blocked | Step::Short);
        Ok(step)
    }

    /// Reads at most `most` more bytes of a piece.
    pub fn receive<S: PieceSocket>(
        &mut self,
        socket: &mut S,
        piece: Span,
        most: u64,
    ) -> Result<Step, S::Error> {
        if let (None, Some(transform)) = (self.coded, &mut self.transform) {
            self.moved += socket.read(Span::default(), &mut self.header[self.moved..])?;
            if self.moved < HEADER_BYTES {
                return Ok(Step::Blocked);
            }
            let [a, b, c, d, coding] = self.header;
            let len = u32::from_le_bytes([a, b, c, d]);
            let base = transform.room(coding, len, piece)?;
            self.coded = Some(Coded { coding, bytes: Span { base, len: len.into() } });
        }
        let (coded, bytes) = (self.coded, self.bytes_left(piece, most));
        let read = if bytes.len == 0 { 0 } else { socket.read(bytes, &mut [])? };
        let step = self.advance(piece, read, bytes.len as usize);
        if let (Step::Finished, Some(coded), Some(transform)) = (step, coded, &mut self.transform) {
            transform.decode(coded, piece)?;
        }
        Ok(step)
    }

    fn header_bytes(&self) -> usize {
        if self.transform.is_some() { HEADER_BYTES } else { 0 }
    }

    fn header_left(&self) -> usize {
        self.header_bytes().saturating_sub(self.moved)
    }

    fn bytes_left(&self, piece: Span, most: u64) -> Span {
        let left = self
            .coded
            .map_or(piece, |coded| coded.bytes)
            .after(self.moved.saturating_sub(self.header_bytes()));
        Span { len: left.len.min(most), ..left }
    }

    fn advance(&mut self, piece: Span, moved: usize, wanted: usize) -> Step {
        self.moved += moved;
        if self.header_left() == 0 && self.bytes_left(piece, 1).len == 0 {
            (self.coded, self.moved) = (None, 0);
            return Step::Finished;
        }
        match moved {
            0 => Step::Blocked,
            _ if moved < wanted => Step::Short,
            _ => Step::Moved,
        }
    }
}

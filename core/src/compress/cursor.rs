//! Writes coded bytes in order, within their bounds.

use crate::base::error::Error;

/// The name of the format, for a reader's errors.
pub const NAME: &str = "compressed piece";
/// The error for any coded bytes that cannot be true.
pub const DAMAGED: Error = Error::Damaged(NAME);

/// Its methods return `None` when the room is used up.
pub struct Writer<'a> {
    room: &'a mut [u8],
    len: usize,
}

impl<'a> Writer<'a> {
    pub fn new(room: &'a mut [u8]) -> Self {
        Self { room, len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn written(&self) -> &[u8] {
        &self.room[..self.len]
    }

    /// Appends `len` bytes, for the caller to fill.
    pub fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        let bytes = self.room.get_mut(self.len..self.len + len)?;
        self.len += len;
        Some(bytes)
    }

    pub fn put(&mut self, bytes: &[u8]) -> Option<()> {
        self.reserve(bytes.len())?.copy_from_slice(bytes);
        Some(())
    }

    /// The room that is left. What is written there counts once it is reserved.
    pub fn unused(&mut self) -> &mut [u8] {
        &mut self.room[self.len..]
    }

    /// Takes back all but the first `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.len = len;
    }
}

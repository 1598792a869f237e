//! A process's memory, in which any access outside a live buffer panics, and the bytes that messages hold.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::sync::LazyLock;

use putlane_core::Error;
use putlane_core::memory::region::Span;
use putlane_core::put::stream::{Coded, Transform};

/// The bytes of every message repeat after so many, which lets a transform shorten them.
const PERIOD: usize = 4099;
const LONGEST_MESSAGE: usize = 1 << 20;

/// The bytes of a message.
pub fn contents(message: usize, len: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut random = fastrand::Rng::with_seed(1);
        Vec::from_iter((0..PERIOD).map(|_| random.u8(1..))).repeat(LONGEST_MESSAGE / PERIOD + 2)
    });
    &BYTES[message * 61 % PERIOD..][..len]
}

/// The high half of an address numbers a buffer.
#[derive(Clone, Default)]
pub struct Memory(Rc<RefCell<Vec<Vec<u8>>>>);

impl Memory {
    pub fn add(&self, bytes: Vec<u8>) -> Span {
        let (mut buffers, len) = (self.0.borrow_mut(), bytes.len() as u64);
        buffers.push(bytes);
        Span { base: (buffers.len() as u64) << 32, len }
    }

    pub fn remove(&self, buffer: Span) -> Vec<u8> {
        std::mem::take(&mut self.0.borrow_mut()[(buffer.base >> 32) as usize - 1])
    }

    pub fn bytes(&self, Span { base, len }: Span) -> RefMut<'_, [u8]> {
        RefMut::map(self.0.borrow_mut(), |buffers| match len {
            0 => &mut [][..],
            _ => &mut buffers[(base >> 32) as usize - 1][base as u32 as usize..][..len as usize],
        })
    }

    pub fn copy(&self, to: u64, from: Span) {
        let bytes = self.bytes(from).to_vec();
        self.bytes(Span { base: to, ..from }).copy_from_slice(&bytes);
    }
}

/// Shortens a piece while its socket is backed up, and otherwise lengthens it or leaves it alone in turn.
pub struct Stretcher {
    memory: Memory,
    room: Option<Span>,
    pieces: u32,
}

const RAW: u8 = 0;

impl Stretcher {
    pub fn new(memory: &Memory) -> Self {
        Self { memory: memory.clone(), room: None, pieces: 0 }
    }

    fn take_room(&mut self, bytes: Vec<u8>) -> Span {
        self.room.map(|old| self.memory.remove(old));
        *self.room.insert(self.memory.add(bytes))
    }
}

impl Transform for Stretcher {
    fn encode(&mut self, piece: Span, is_backed_up: bool) -> Result<Coded, Error> {
        self.pieces += 1;
        let bytes = match self.memory.bytes(piece) {
            bytes if is_backed_up && bytes.len() > PERIOD => bytes[..PERIOD].to_vec(),
            bytes if self.pieces.is_multiple_of(2) => [&bytes[..], &[0; 17]].concat(),
            _ => return Ok(Coded { coding: RAW, bytes: piece }),
        };
        Ok(Coded { coding: RAW + 1, bytes: self.take_room(bytes) })
    }

    fn room(&mut self, coding: u8, len: u32, piece: Span) -> Result<u64, Error> {
        Ok(if coding == RAW { piece.base } else { self.take_room(vec![0; len as usize]).base })
    }

    fn decode(&mut self, Coded { coding, bytes }: Coded, piece: Span) -> Result<(), Error> {
        if coding != RAW {
            let coded = self.memory.bytes(bytes).to_vec();
            self.memory
                .bytes(piece)
                .chunks_mut(coded.len())
                .for_each(|part| part.copy_from_slice(&coded[..part.len()]));
        }
        Ok(())
    }
}

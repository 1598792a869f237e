//! A process's memory, in which any access outside a live buffer panics, and the bytes that messages hold.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::sync::LazyLock;

use putlane_core::memory::region::Span;

/// The bytes of every message repeat after so many.
const PERIOD: usize = 4099;
const LONGEST_MESSAGE: usize = 1 << 20;

/// The bytes of a message. Those of every second one can be compressed.
pub fn contents(message: usize, len: usize) -> &'static [u8] {
    static BYTES: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
        let mut random = fastrand::Rng::with_seed(1);
        [u8::MAX, 7].map(|most| {
            Vec::from_iter((0..PERIOD).map(|_| random.u8(1..=most))).repeat(LONGEST_MESSAGE / PERIOD + 2)
        })
    });
    &BYTES[message % 2][message * 61 % PERIOD..][..len]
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

//! How a message is cut into blocks, and a block into pieces for the data sockets.

use crate::put::ring::PIECE_ALIGN;

/// The longest message that stays on the control socket although there are data sockets.
pub const SHORT: u32 = 64 << 10;
/// The most data sockets of one connection.
pub const MAX_DATA_SOCKETS: usize = 8;
/// The most blocks that one end has under way. Each gives a data socket one piece at most.
pub const BLOCKS: usize = 32;
/// The most early messages that the sender may have under way.
pub(super) const MAX_EARLY: usize = 256;

/// A block is what one DMA copy stages, so four of them must fit in the staging ring.
pub(super) fn longest_block(staging_bytes: u32) -> u32 {
    (staging_bytes / 4).min(1 << 20)
}

/// The room that short messages may take in a holding ring of this size. The rest covers the tail that a message skips
/// when it does not fit before the ring's end.
pub(super) fn credit(staging_bytes: u32) -> u32 {
    staging_bytes - SHORT
}

/// Some of a connection's data sockets, with one bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SocketSet(pub u8);

impl SocketSet {
    pub const ALL: Self = Self(u8::MAX);

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn has(self, data_socket: usize) -> bool {
        self.0 >> data_socket & 1 == 1
    }

    #[must_use]
    pub fn with(self, data_socket: usize) -> Self {
        Self(self.0 | 1 << data_socket)
    }

    #[must_use]
    pub fn without(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }

    #[must_use]
    pub fn filter(self, mut keeps: impl FnMut(usize) -> bool) -> Self {
        self.iter().filter(|&data_socket| keeps(data_socket)).fold(Self::default(), Self::with)
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        let last = (u8::BITS - self.0.leading_zeros()) as usize;
        (0..last).filter(move |&data_socket| self.has(data_socket))
    }
}

/// Part of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StreamBlock {
    pub len: u32,
    /// The data sockets that share its bytes. With none, they follow its frame on the control socket.
    pub data_sockets: SocketSet,
}

impl StreamBlock {
    /// Each data socket that carries a piece, with the piece's offset in the block and its length.
    pub fn pieces(self) -> impl Iterator<Item = (usize, u32, u32)> {
        let share = self.len.div_ceil(self.data_sockets.0.count_ones().max(1)).next_multiple_of(PIECE_ALIGN);
        let offsets = (0..self.len).step_by(share.max(1) as usize);
        self.data_sockets
            .iter()
            .zip(offsets)
            .map(move |(data_socket, at)| (data_socket, at, share.min(self.len - at)))
    }
}

/// Chooses the data sockets of each block, so that they take turns.
#[derive(Default)]
pub struct SocketChooser {
    next: usize,
}

impl SocketChooser {
    /// A piece costs two system calls, so none is made shorter than `shortest_piece`.
    pub fn stripe(&mut self, len: u32, open: SocketSet, shortest_piece: u32) -> StreamBlock {
        let in_turn =
            (self.next..self.next + MAX_DATA_SOCKETS).map(|data_socket| data_socket % MAX_DATA_SOCKETS);
        let mut data_sockets = SocketSet::default();
        for data_socket in
            in_turn.filter(|&data_socket| open.has(data_socket)).take((len / shortest_piece).max(1) as usize)
        {
            data_sockets = data_sockets.with(data_socket);
            self.next = data_socket + 1;
        }
        StreamBlock { len, data_sockets }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pieces_cover_a_block_once_and_in_order() {
        for (len, data_sockets) in (1..=255).flat_map(|set| [1, 64, 65, 513, 1 << 20].map(|len| (len, set))) {
            let mut covered = 0;
            for (data_socket, at, piece) in
                (StreamBlock { len, data_sockets: SocketSet(data_sockets) }).pieces()
            {
                assert!(SocketSet(data_sockets).has(data_socket) && at == covered && piece > 0);
                covered += piece;
            }
            assert_eq!(covered, len);
        }
    }

    #[test]
    fn the_open_data_sockets_take_turns() {
        let mut chooser = SocketChooser::default();
        let stripes =
            [100, 250, 100, 900].map(|len| chooser.stripe(len, SocketSet(0b1011_0001), 100).data_sockets.0);
        assert_eq!(stripes, [0b0000_0001, 0b0011_0000, 0b1000_0000, 0b1011_0001]);
        assert!(chooser.stripe(900, SocketSet::default(), 100).data_sockets.is_empty());
    }
}

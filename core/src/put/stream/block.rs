//! How a message is cut into blocks, and a block into pieces for the streams.

use crate::put::ring::PIECE_ALIGN;

/// The longest message that stays on the trunk although there are streams.
pub const SHORT: u32 = 64 << 10;
/// The most streams of one connection.
pub const MAX_STREAMS: usize = 8;
/// The most early messages that the sender may have under way.
pub(super) const MAX_EARLY: usize = 256;

/// A block is what one DMA copy stages, so four of them must fit in the staging ring.
pub fn longest_block(staging_bytes: u32) -> u32 {
    (staging_bytes / 4).min(1 << 20)
}

/// The room that short messages may take in a holding ring of this size. The rest covers the tail that a message skips
/// when it does not fit before the ring's end.
pub(super) fn credit(staging_bytes: u32) -> u32 {
    staging_bytes - SHORT
}

/// Some of a connection's streams, with one bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StreamSet(pub u8);

impl StreamSet {
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn has(self, stream: usize) -> bool {
        self.0 >> stream & 1 == 1
    }

    #[must_use]
    pub fn with(self, stream: usize) -> Self {
        Self(self.0 | 1 << stream)
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..MAX_STREAMS).filter(move |&stream| self.has(stream))
    }
}

/// Part of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Block {
    pub len: u32,
    /// The streams that share its bytes. With none, they follow its frame on the trunk.
    pub streams: StreamSet,
}

impl Block {
    /// Each stream that carries a piece, with the piece's offset in the block and its length.
    pub fn pieces(self) -> impl Iterator<Item = (usize, u32, u32)> {
        let share = self.len.div_ceil(self.streams.0.count_ones().max(1)).next_multiple_of(PIECE_ALIGN);
        let offsets = (0..self.len).step_by(share.max(1) as usize);
        self.streams.iter().zip(offsets).map(move |(stream, at)| (stream, at, share.min(self.len - at)))
    }
}

/// Chooses the streams of each block, so that they take turns.
#[derive(Default)]
pub struct Striper {
    next: usize,
}

impl Striper {
    /// A piece costs two system calls, so none is made shorter than `shortest_piece`.
    pub fn stripe(&mut self, len: u32, open: StreamSet, shortest_piece: u32) -> Block {
        let in_turn = (self.next..self.next + MAX_STREAMS).map(|stream| stream % MAX_STREAMS);
        let mut streams = StreamSet::default();
        for stream in in_turn.filter(|&stream| open.has(stream)).take((len / shortest_piece).max(1) as usize)
        {
            streams = streams.with(stream);
            self.next = stream + 1;
        }
        Block { len, streams }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pieces_cover_a_block_once_and_in_order() {
        for (len, streams) in (1..=255).flat_map(|set| [1, 64, 65, 513, 1 << 20].map(|len| (len, set))) {
            let mut covered = 0;
            for (stream, at, piece) in (Block { len, streams: StreamSet(streams) }).pieces() {
                assert!(StreamSet(streams).has(stream) && at == covered && piece > 0);
                covered += piece;
            }
            assert_eq!(covered, len);
        }
    }

    #[test]
    fn the_open_streams_take_turns() {
        let mut striper = Striper::default();
        let stripes =
            [100, 250, 100, 900].map(|len| striper.stripe(len, StreamSet(0b1011_0001), 100).streams.0);
        assert_eq!(stripes, [0b0000_0001, 0b0011_0000, 0b1000_0000, 0b1011_0001]);
        assert!(striper.stripe(900, StreamSet::default(), 100).streams.is_empty());
    }
}

//! Merges the many small copies of a strided buffer into few runs, and cuts runs into work for a kernel.

use core::ops::DerefMut;

use putlane_kernels::strided::Run;

use crate::memory::region::Span;

/// Where one item of a datatype has its bytes.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// The offset of its lowest byte.
    pub first: i64,
    /// From there to the end of its highest.
    pub len: u64,
    /// From one item to the next.
    pub extent: i64,
}

impl Bounds {
    /// The addresses between which `count` items lie in a buffer at `base`.
    pub fn span(self, base: u64, count: usize) -> Span {
        let last = self.extent.saturating_mul(count.saturating_sub(1) as i64);
        Span {
            base: base.wrapping_add_signed(self.first.saturating_add(last.min(0))),
            len: self.len.saturating_add(last.unsigned_abs()),
        }
    }
}

/// One contiguous copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// The destination.
    pub to: u64,
    /// The source.
    pub from: u64,
    /// The length in bytes.
    pub len: u64,
}

fn row(run: &Run, index: u32) -> Block {
    let (to, from) = run.row(index);
    Block { to, from, len: run.len.into() }
}

/// Takes the block into the run, if it continues the only row or is the next row.
fn absorb(run: &mut Run, block: Block) -> bool {
    if run.rows == 1 {
        let steps = [block.to.wrapping_sub(run.to), block.from.wrapping_sub(run.from)];
        if steps == [run.len.into(); 2] {
            run.len += block.len as u32;
            return true;
        }
        let [Ok(to), Ok(from)] = steps.map(|step| i32::try_from(step as i64)) else { return false };
        (run.to_stride, run.from_stride) = (to, from);
    }
    let follows = row(run, run.rows) == block;
    run.rows += u32::from(follows);
    follows
}

/// A run's copies. Rows that touch on both sides come as one.
pub fn blocks(mut run: Run) -> impl Iterator<Item = Block> {
    if [run.to_stride, run.from_stride] == [run.len as i32; 2] {
        (run.len, run.rows) = (run.bytes(), 1);
    }
    (0..run.rows).map(move |index| row(&run, index))
}

/// Whether a two-dimensional copy can make a run: those take no rows that overlap or go backwards.
pub fn is_pitched(run: &Run) -> bool {
    run.rows > 1 && run.to_stride.min(run.from_stride) >= run.len as i32
}

/// Cuts a run into runs of at most `limit` bytes.
pub fn pieces(run: Run, limit: u32) -> impl Iterator<Item = Run> {
    let rows_each = (limit / run.len).max(1);
    (0..run.rows).step_by(rows_each as usize).flat_map(move |first| {
        let ((to, from), rows) = (run.row(first), rows_each.min(run.rows - first));
        (0..run.len).step_by(limit as usize).map(move |at| Run {
            to: to + u64::from(at),
            from: from + u64::from(at),
            len: limit.min(run.len - at),
            rows,
            ..run
        })
    })
}

/// The most pieces of `limit` bytes that a list can be cut into. Each run has one short piece at most; the
/// others are half full on average.
pub const fn most_pieces(runs: usize, bytes: u32, limit: u32) -> usize {
    runs + 2 * bytes.div_ceil(limit) as usize
}

/// Copies that may be made in any order, merged as they come.
pub struct RunList<S> {
    storage: S,
    used: usize,
    bytes: u32,
    byte_limit: u32,
}

impl<S: DerefMut<Target = [Run]>> RunList<S> {
    /// An empty list that holds as many runs as `storage`, and `byte_limit` bytes, which must be below 2 GiB.
    pub fn new(storage: S, byte_limit: u32) -> Self {
        Self { storage, used: 0, bytes: 0, byte_limit }
    }

    /// Adds a block. `false` means that there is no room for it.
    #[must_use]
    pub fn push(&mut self, block: Block) -> bool {
        if block.len > u64::from(self.byte_limit - self.bytes) {
            return false;
        }
        let Block { to, from, len } = block;
        if len > 0 && !self.storage[..self.used].last_mut().is_some_and(|last| absorb(last, block)) {
            let Some(free) = self.storage.get_mut(self.used) else { return false };
            *free = Run { to, from, len: len as u32, rows: 1, ..Run::default() };
            self.used += 1;
        }
        self.bytes += len as u32;
        true
    }

    /// The runs, in the order of their blocks.
    pub fn runs(&self) -> &[Run] {
        &self.storage[..self.used]
    }

    /// The copies that its runs stand for.
    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        self.runs().iter().copied().flat_map(blocks)
    }

    /// Empties it.
    pub fn clear(&mut self) {
        (self.used, self.bytes) = (0, 0);
    }

    /// Each run as two: into a packed buffer at `staging`, and out of it.
    pub fn through(&self, staging: u64) -> impl Iterator<Item = (Run, Run)> {
        self.runs().iter().scan(staging, |next, &run| {
            let (packed, stride) = (*next, run.len as i32);
            *next += u64::from(run.bytes());
            Some((
                Run { to: packed, to_stride: stride, ..run },
                Run { from: packed, from_stride: stride, ..run },
            ))
        })
    }

    /// Whether a kernel beats a driver copy for each run. Those need no room among the application's kernels,
    /// but cost microseconds a call and nanoseconds a row.
    pub fn wants_kernel(&self) -> bool {
        // A fragment of a vector is the rest of a row, whole rows, and the start of one.
        const FEW_RUNS: usize = 3;
        const FEW_ROWS: u32 = 4096;
        let suits_driver = |run: &Run| run.rows == 1 || (is_pitched(run) && run.rows <= FEW_ROWS);
        self.used > FEW_RUNS || !self.runs().iter().all(suits_driver)
    }

    /// The addresses between which its sources lie, unless those are more than `limit` apart.
    pub fn sources_within(&self, limit: u64) -> Option<Span> {
        let ends = || self.runs().iter().flat_map(|run| [row(run, 0), row(run, run.rows - 1)]);
        let base = ends().map(|row| row.from).min()?;
        let len = ends().map(|row| row.from - base + row.len).max()?;
        (len <= limit).then_some(Span { base, len })
    }
}

/// The steps, of at most `limit` bytes, in which a block whose sides overlap can go through a buffer without
/// overwriting what is still to be read.
pub fn overlapping_steps(block: Block, limit: u64) -> impl Iterator<Item = Block> {
    let steps = block.len.div_ceil(limit);
    (0..steps).map(move |step| {
        let at = limit * if block.to < block.from { step } else { steps - 1 - step };
        Block { to: block.to + at, from: block.from + at, len: limit.min(block.len - at) }
    })
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn list(runs: usize, bytes: u32) -> RunList<Vec<Run>> {
        RunList::new(vec![Run::default(); runs], bytes)
    }

    /// Each byte's destination and source.
    fn bytes(blocks: impl Iterator<Item = Block>) -> Vec<(u64, u64)> {
        blocks.flat_map(|block| (0..block.len).map(move |at| (block.to + at, block.from + at))).collect()
    }

    /// Vectors of any stride, packed one behind the other.
    fn vectors() -> impl Strategy<Value = Vec<Block>> {
        let vector = (prop_oneof![0..64u64, Just(1 << 40)], -40..40i64, 0..40u64, 1..12i64);
        vec(vector, 1..12).prop_map(|vectors| {
            let rows = vectors.into_iter().flat_map(|(start, stride, len, rows)| {
                (0..rows).map(move |row| ((start + 1000).wrapping_add_signed(row * stride), len))
            });
            let packed = |to: &mut u64, (from, len)| {
                *to += len;
                Some(Block { to: *to - len, from, len })
            };
            rows.scan(0, packed).collect()
        })
    }

    #[test]
    fn a_vector_is_one_run_and_touching_blocks_are_one_row() {
        let mut list = list(2, 1 << 20);
        assert!((0..4096).all(|row| list.push(Block { to: 8 * row, from: 24 * row, len: 8 })));
        assert!((1..4).all(|part| list.push(Block { to: 3 * part, from: 3 * part, len: 3 })));
        let shapes: Vec<_> = list.runs().iter().map(|run| (run.rows, run.len, is_pitched(run))).collect();
        assert_eq!(shapes, [(4096, 8, true), (1, 9, false)]);
        assert!(!list.wants_kernel());
    }

    #[test]
    fn a_span_reaches_from_the_lowest_item_to_the_highest() {
        let span = |extent| Bounds { first: -8, len: 20, extent }.span(1000, 3);
        assert_eq!([span(100), span(-100)], [992, 792].map(|base| Span { base, len: 220 }));
    }

    #[test]
    fn backward_rows_want_the_kernel() {
        let mut list = list(1, 64);
        assert!((0..2).all(|row| list.push(Block { to: 8 * row, from: 100 - 16 * row, len: 8 })));
        assert!(list.wants_kernel());
    }

    #[test]
    fn a_full_batch_refuses_and_keeps_what_it_has() {
        let (mut list, first) = (list(1, 10), Block { to: 0, from: 100, len: 4 });
        assert!(list.push(first));
        assert!(!list.push(Block { to: 4, from: 104, len: 7 }), "too many bytes");
        assert!(!list.push(Block { to: 4, from: 200, len: 1 }), "too many runs");
        assert_eq!(blocks(list.runs()[0]).collect::<Vec<_>>(), [first]);
        list.clear();
        assert!(list.push(Block { len: 10, ..first }));
    }

    proptest! {
        #[test]
        fn merging_cutting_and_staging_keep_every_byte(copies in vectors(), limit in 1..100u32) {
            let (mut list, expected) = (list(200, 1 << 20), bytes(copies.iter().copied()));
            prop_assert!(copies.iter().all(|&block| list.push(block)));
            let pieces: Vec<_> = list.runs().iter().flat_map(|&run| pieces(run, limit)).collect();
            prop_assert!(pieces.iter().all(|piece| piece.bytes() <= limit));
            prop_assert!(pieces.len() <= most_pieces(list.runs().len(), expected.len() as u32, limit));
            prop_assert_eq!(&bytes(pieces.into_iter().flat_map(blocks)), &expected);

            let sources = || expected.iter().map(|&(_, from)| from);
            let span = sources().min().zip(sources().max()).map(|(base, last)| Span { base, len: last + 1 - base });
            prop_assert_eq!(list.sources_within(500), span.filter(|span| span.len <= 500));

            let staged = |at: usize| (1 << 50) + at as u64;
            let inward = bytes(list.through(staged(0)).flat_map(|(inward, _)| blocks(inward)));
            let outward = bytes(list.through(staged(0)).flat_map(|(_, outward)| blocks(outward)));
            prop_assert_eq!((inward.len(), outward.len()), (expected.len(), expected.len()));
            for (at, (to, from)) in expected.into_iter().enumerate() {
                prop_assert_eq!((inward[at], outward[at]), ((staged(at), from), (to, staged(at))));
            }
        }

        #[test]
        fn steps_move_as_memmove_does(to in 0..100u64, from in 0..100u64, len in 0..150u64, limit in 1..60u64) {
            let apply = |memory: &mut Vec<u8>, Block { to, from, len }| {
                memory.copy_within(from as usize..(from + len) as usize, to as usize);
            };
            let (mut stepped, mut whole): (Vec<u8>, Vec<u8>) = ((0..250).collect(), (0..250).collect());
            overlapping_steps(Block { to, from, len }, limit).for_each(|step| apply(&mut stepped, step));
            apply(&mut whole, Block { to, from, len });
            prop_assert_eq!(stepped, whole);
        }
    }
}

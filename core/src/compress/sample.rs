//! Counts a few of a plane's bytes, from which its code is chosen.

use fearless_simd::{Level, dispatch};

use super::sizes::{BLOCK, Block};

/// The number of blocks that are sampled.
pub const SPOTS: usize = 16;
/// Half of their bytes are counted, since neighbours tell little more.
pub const SAMPLED: u32 = (SPOTS * BLOCK / 2) as u32;

/// The middles of [`SPOTS`] equal parts of `items`, which must not be empty. They repeat if there are fewer.
pub fn spots<T>(items: &[T]) -> impl Iterator<Item = &T> {
    (0..SPOTS).map(|spot| &items[(2 * spot + 1) * items.len() / (2 * SPOTS)])
}

pub struct Sample {
    /// How often each byte was seen.
    pub counts: [u16; 256],
    /// How likely two of the bytes are to be equal, in percent of that chance in noise. No code saves more bits a byte
    /// than the binary logarithm of that factor.
    pub skew: u32,
}

impl Sample {
    pub fn new(level: Level, blocks: &[Block; SPOTS]) -> Self {
        dispatch!(level, _ => Self::count(blocks))
    }

    /// It is inlined so that the compiler can use the widest vectors on the tables.
    #[inline(always)]
    fn count(blocks: &[Block; SPOTS]) -> Self {
        // With one table, a common byte would always wait for its own last count.
        let mut tables = [[0u8; 256]; 4];
        for &[a, _, b, _, _, c, _, d] in blocks.as_flattened().as_chunks().0 {
            tables[0][usize::from(a)] += 1;
            tables[1][usize::from(b)] += 1;
            tables[2][usize::from(c)] += 1;
            tables[3][usize::from(d)] += 1;
        }
        let (mut counts, mut squares) = ([0; 256], 0);
        for (byte, count) in counts.iter_mut().enumerate() {
            let [a, b, c, d] = &tables;
            *count = u16::from(a[byte]) + u16::from(b[byte]) + u16::from(c[byte]) + u16::from(d[byte]);
            squares += u32::from(*count) * u32::from(*count);
        }
        Self { counts, skew: (squares - SAMPLED) * 100 / (SAMPLED * (SAMPLED - 1) / 256) }
    }
}

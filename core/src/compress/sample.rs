//! Counts a few of a plane's bytes, from which its code is chosen.

use super::words::Layout;

/// Words are counted in groups, so that a sample touches few cache lines.
const GROUP: usize = 8;
const GROUPS: usize = 64;

/// How often each byte was seen.
pub struct Sample {
    pub counts: [u16; 256],
}

impl Sample {
    /// Samples the four planes of `body`, at even distances.
    pub fn of_words(body: &[u8], layout: Layout) -> [Self; 4] {
        let mut samples = [const { Self { counts: [0; 256] } }; 4];
        let (groups, _) = body.as_chunks::<{ 4 * GROUP }>();
        // An odd step does not keep to the same columns of a matrix.
        for group in groups.iter().step_by((groups.len() / GROUPS).saturating_sub(1) | 1).take(2 * GROUPS) {
            for &word in group.as_chunks().0 {
                for (sample, byte) in samples.iter_mut().zip(layout.split_word(word)) {
                    sample.counts[usize::from(byte)] += 1;
                }
            }
        }
        samples
    }

    pub fn len(&self) -> u32 {
        self.counts.iter().map(|&count| u32::from(count)).sum()
    }

    /// How likely two of the bytes are to be equal, in percent of that chance in noise. No code saves more bits a byte
    /// than the binary logarithm of that factor.
    pub fn skew(&self) -> u32 {
        let squares: u32 = self.counts.iter().map(|&count| u32::from(count).pow(2)).sum();
        let len = u64::from(self.len());
        ((u64::from(squares) - len) * 256 * 100 / (len * (len - 1))) as u32
    }
}

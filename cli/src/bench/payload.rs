//! The data that ranks send. Each word follows from its rank and its place, so any rank can check any other's.

use serde::{Deserialize, Serialize};

/// So many gradients share a scale, as those of one row of GPT-2's matrices do.
const ROW: usize = 768;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Payload {
    /// Bell-shaped bf16 values widened to fp32, as a rank has them under autocast
    Gradients,
    /// Bytes that cannot shrink
    Random,
}

impl Payload {
    pub fn title(self) -> &'static str {
        match self {
            Self::Gradients => "float-like gradients (bf16 in fp32)",
            Self::Random => "random bytes",
        }
    }

    /// Word `index` of a rank's source.
    pub fn word(self, rank: usize, index: usize) -> u32 {
        match self {
            Self::Gradients => gradient(rank, index).to_bits(),
            Self::Random => noise(rank, index) as u32,
        }
    }

    /// The sum of that word over so many ranks, as floats for gradients and as integers otherwise.
    pub fn sum(self, ranks: usize, index: usize) -> u32 {
        let words = (0..ranks).map(|rank| self.word(rank, index));
        match self {
            Self::Gradients => words.map(f32::from_bits).sum::<f32>().to_bits(),
            Self::Random => words.fold(0, u32::wrapping_add),
        }
    }
}

/// An output of SplitMix64, whose sequence has a stretch for each rank.
fn noise(rank: usize, index: usize) -> u64 {
    let bits = ((rank as u64 + 1) << 40 | index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ bits >> 31
}

/// A whole number of at most 2^18, over a power of two that all ranks share. The sum of up to 64 of them fits fp32's 24
/// bits, and so is exact in whatever order a collective adds.
fn gradient(rank: usize, index: usize) -> f32 {
    let (bits, row) = (noise(rank, index), index / ROW);
    // The sum of four uniform numbers is close to normal.
    let bell: i32 = [0, 16, 32, 48].into_iter().map(|shift| i32::from((bits >> shift) as i16)).sum();
    // Scales differ between ranks, which fills the low bits of their sums, and between rows, which spreads the exponents.
    let whole = (bell >> 2) << (noise(rank, row) >> 62);
    let halvings = (noise(0, row) as u8).count_ones();
    let bf16 = f32::from_bits(((whole as f32).to_bits() + 0x8000) & 0xFFFF_0000);
    bf16 / (1_u64 << (24 + halvings)) as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As many words as 256 KiB hold.
    const WORDS: usize = 1 << 16;

    /// The most that a code of each byte plane by itself can shrink these words.
    fn best_ratio(word: impl Fn(usize) -> u32) -> f64 {
        let mut counts = [[0_u32; 256]; 4];
        for index in 0..WORDS {
            // The rotation puts a float's exponent into one byte, and its sign beside the high mantissa.
            let [high, low] = [((word(index) >> 16) as u16).rotate_left(1), word(index) as u16];
            let bytes = [high.to_le_bytes(), low.to_le_bytes()].concat();
            counts.iter_mut().zip(bytes).for_each(|(plane, byte)| plane[usize::from(byte)] += 1);
        }
        let shares = counts.as_flattened().iter().map(|&count| f64::from(count) / WORDS as f64);
        32.0 / shares.filter(|&share| share > 0.0).map(|share| -share * share.log2()).sum::<f64>()
    }

    #[test]
    fn random_bytes_cannot_shrink_even_as_sums_or_differences() {
        let word = |index| Payload::Random.word(0, index);
        assert!(best_ratio(word) < 1.001);
        assert!(best_ratio(|index| Payload::Random.sum(2, index)) < 1.001);
        assert!(best_ratio(|index| word(index + 1).wrapping_sub(word(index))) < 1.001);
    }

    #[test]
    fn gradients_shrink_nearly_as_much_as_real_ones_and_no_more() {
        // These are the same bounds for GPT-2's gradients under autocast, summed over so many ranks.
        for (ranks, real) in [(1, 2.93), (2, 2.29), (8, 1.83)] {
            let ratio = best_ratio(|index| Payload::Gradients.sum(ranks, index));
            assert!((0.9 * real..=real).contains(&ratio), "{ranks} ranks: {ratio}");
        }
    }

    #[test]
    fn gradients_are_bf16_and_add_up_without_rounding() {
        for index in 0..WORDS / 8 {
            let words = Vec::from_iter((0..64).map(|rank| Payload::Gradients.word(rank, index)));
            assert!(words.iter().all(|word| word & 0xFFFF == 0));
            let backwards = words.iter().rev().map(|&word| f32::from_bits(word));
            let sum = Payload::Gradients.sum(64, index);
            assert_eq!(backwards.clone().sum::<f32>().to_bits(), sum);
            assert_eq!(backwards.map(f64::from).sum::<f64>(), f64::from(f32::from_bits(sum)));
        }
    }
}

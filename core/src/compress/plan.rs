//! Chooses a plane's code from a sample.

use fearless_simd::Level;

use super::offsets;
use super::sample::{SAMPLED, SPOTS, Sample};
use super::sizes::Block;
use super::tier::{self, Tier};

pub const MOST_TIERS: usize = 4;
/// The most bytes that the tiers of one plan can name.
const MOST_SYMBOLS: usize = MOST_TIERS * tier::symbols(tier::WIDEST);

/// Costs are in 16ths of a bit.
const BIT: u32 = 16;
/// What the time for a byte's pass through a tier is deemed to cost.
const PASS: u32 = 2;

/// Below this [`Sample::skew`], tiers save nothing worth their time.
const SKEW_FOR_TIERS: u32 = 250;
/// Below this one, nor does the entropy coder. Noise stays under it in a sample of 512.
const SKEW_FOR_ENTROPY: u32 = 140;
/// Offsets are tried only in this range, where a plane may be one of exponents.
const SKEW_OF_EXPONENTS: core::ops::Range<u32> = SKEW_FOR_TIERS..128 * 100;

/// How much time the encoder spends for a shorter result. The decoder need not be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// Uses only codes that vector instructions can write and read.
    Fast,
    /// Also tries an entropy coder, which takes about ten times as long at both ends.
    Thorough,
}

/// The codes to try on a plane.
pub struct Plan {
    pub with_offsets: bool,
    pub tiers: heapless::Vec<Tier, MOST_TIERS>,
    pub entropy_coded: bool,
    /// The expected cost of one byte.
    cost: u32,
}

impl Plan {
    /// `blocks` come from all over the plane, and are overwritten.
    pub fn new(level: Level, blocks: &mut [Block; SPOTS], effort: Effort) -> Self {
        let mut sample = Sample::new(level, blocks);
        let entropy_coded = effort == Effort::Thorough && sample.skew >= SKEW_FOR_ENTROPY;
        let mut plan =
            Self { with_offsets: false, tiers: heapless::Vec::new(), entropy_coded, cost: 8 * BIT };
        if SKEW_OF_EXPONENTS.contains(&sample.skew) {
            // Each sampled block stands in for the group around it.
            offsets::subtract(level, blocks, 1, &mut [0; SPOTS]);
            let other = Sample::new(level, blocks);
            if other.skew > sample.skew + sample.skew / 16 {
                (plan.with_offsets, sample) = (true, other);
            }
        }
        if sample.skew >= SKEW_FOR_TIERS {
            plan.choose_tiers(&sample);
        }
        if entropy_coded {
            // Where the skew is too mild for tiers, the entropy coder saves about half its logarithm in bits.
            let saving = (u128::from(sample.skew).pow(BIT / 2) / 100u128.pow(BIT / 2)).ilog2();
            plan.cost = plan.cost.min(8 * BIT - saving);
        }
        plan
    }

    /// The coded length that the sample promises for `len` bytes.
    pub fn expected(&self, len: usize) -> usize {
        len * self.cost as usize / (8 * BIT) as usize
    }

    fn choose_tiers(&mut self, sample: &Sample) {
        // Each entry is a count above its byte, so that sorting puts the commonest bytes first.
        let (mut ranked, mut seen) = ([0u32; 256], 0);
        for (byte, &count) in sample.counts.iter().enumerate() {
            ranked[seen % 256] = u32::from(count) << 8 | byte as u32;
            seen += usize::from(count != 0);
        }
        ranked[..seen].sort_unstable_by(|a, b| b.cmp(a));

        // A byte that was seen once is probably rarer than it seems, so it fills a free code but does not earn a tier.
        let (mut bytes, mut unnamed) = ([0; MOST_SYMBOLS], [SAMPLED; MOST_SYMBOLS + 1]);
        for (rank, entry) in ranked[..MOST_SYMBOLS].iter().enumerate() {
            bytes[rank] = *entry as u8;
            unnamed[rank + 1] = unnamed[rank] - if entry >> 8 > 1 { entry >> 8 } else { 0 };
        }

        let (cost, widths) = cheapest(&unnamed, MOST_TIERS);
        self.cost = cost / SAMPLED;
        let mut bytes = &bytes[..seen.min(MOST_SYMBOLS)];
        self.tiers.extend(widths.to_le_bytes().into_iter().take_while(|&width| width != 0).map(|width| {
            let tier = Tier::new(width, bytes);
            bytes = bytes.get(tier::symbols(width)..).unwrap_or_default();
            tier
        }));
    }
}

/// The least cost with at most `tiers` tiers, and their widths, one in each byte from the lowest on. `unnamed[n]` is how
/// many of the sampled bytes are left once the next `n` commonest have codes.
fn cheapest(unnamed: &[u32], tiers: usize) -> (u32, u32) {
    let raw = unnamed[0] * 8 * BIT;
    let mut best = (raw, 0);
    if tiers == 0 {
        return best;
    }
    for width in 1..=tier::WIDEST {
        let (own, rest) = (unnamed[0] * (u32::from(width) * BIT + PASS), &unnamed[tier::symbols(width)..]);
        // A tier must pay even if its escapes stay raw, and it cannot win if they would have to cost under a bit each.
        if own + rest[0] * 8 * BIT < raw && own + rest[0] * BIT < best.0 {
            let (cost, widths) = cheapest(rest, tiers - 1);
            best = best.min((own + cost, widths << 8 | u32::from(width)));
        }
    }
    best
}

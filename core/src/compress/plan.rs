//! Chooses a plane's code from a sample.

use super::Effort;
use super::sample::Sample;
use super::tier::{self, Tier};

pub const MOST_TIERS: usize = 4;
/// The most bytes that the tiers of one plan can name.
const MOST_SYMBOLS: usize = MOST_TIERS * tier::symbols(tier::WIDEST);

/// Costs are in 16ths of a bit.
const BIT: u32 = 16;
/// What the time for a byte's pass through a tier is deemed to cost.
const PASS: u32 = 1;

/// Below this [`Sample::skew`], tiers save nothing worth their time.
const SKEW_FOR_TIERS: u32 = 250;
/// Below this one, nor does the entropy coder. Noise stays under it in a sample of 512.
const SKEW_FOR_ENTROPY: u32 = 120;

/// The codes to try on a plane.
pub struct Plan {
    pub tiers: heapless::Vec<Tier, MOST_TIERS>,
    pub entropy_coded: bool,
    /// The expected cost of one byte.
    cost: u32,
}

impl Plan {
    pub fn new(sample: &Sample, effort: Effort) -> Self {
        let skew = sample.skew();
        let mut plan = Self { tiers: heapless::Vec::new(), entropy_coded: false, cost: 8 * BIT };
        if skew >= SKEW_FOR_TIERS {
            plan.choose_tiers(sample);
        }
        if effort == Effort::Thorough && skew >= SKEW_FOR_ENTROPY {
            plan.entropy_coded = true;
            plan.cost = plan.cost.min(8 * BIT - BIT / 2);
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
        for (byte, &count) in (0..).zip(&sample.counts) {
            ranked[seen % 256] = u32::from(count) << 8 | byte;
            seen += usize::from(count != 0);
        }
        ranked[..seen].sort_unstable_by(|a, b| b.cmp(a));

        // A byte that was seen once is probably rarer than it seems, so it fills a free code but does not earn a tier.
        let mut unnamed = [sample.len(); MOST_SYMBOLS + 1];
        for (rank, entry) in ranked[..MOST_SYMBOLS].iter().enumerate() {
            unnamed[rank + 1] = unnamed[rank] - if entry >> 8 > 1 { entry >> 8 } else { 0 };
        }

        let (cost, widths) = cheapest(&unnamed, MOST_TIERS);
        self.cost = cost / unnamed[0];
        let mut bytes = ranked[..seen].iter().map(|&entry| entry as u8);
        let widths = widths.to_le_bytes().into_iter().take_while(|&width| width != 0);
        self.tiers.extend(widths.map(|width| Tier::new(width, &mut bytes)));
    }
}

/// The least cost with at most `tiers` tiers, and their widths, one in each byte from the lowest on. `unnamed[n]` is how
/// many of the sampled bytes are left once the next `n` commonest have codes.
fn cheapest(unnamed: &[u32], tiers: usize) -> (u32, u32) {
    let mut best = (unnamed[0] * 8 * BIT, 0);
    for width in 1..=tier::WIDEST {
        let (own, rest) = (unnamed[0] * (u32::from(width) * BIT + PASS), &unnamed[tier::symbols(width)..]);
        if tiers > 0 && own + rest[0] * BIT < best.0 && own + rest[0] * 8 * BIT < unnamed[0] * 8 * BIT {
            let (cost, widths) = cheapest(rest, tiers - 1);
            best = best.min((own + cost, widths << 8 | u32::from(width)));
        }
    }
    best
}

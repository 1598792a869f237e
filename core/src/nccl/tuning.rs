//! Steers NCCL's choice of protocol and channels. Its cost model is for NICs, where neither LL's doubled bytes
//! nor more messages cost CPU time.

/// Columns of NCCL's cost table: LL, LL128, Simple.
pub const PROTOCOLS: usize = 3;
const LL: usize = 0;
const LL128: usize = 1;
/// The cost of a combination that must not be used.
const IGNORE: f32 = -1.0;

/// Bytes for each rank above which Simple beats LL, and the bytes that earn LL another channel.
const LL_LIMIT: u64 = 16 << 10;
/// A channel moves about this much in the time that its messages cost the progress thread. The sum of the two
/// times is least at the square root of the size over this.
const CHANNEL_COST: u64 = 256 << 10;

/// Rules entries of the cost table out, never all of them.
pub fn steer(costs: &mut [[f32; PROTOCOLS]], bytes: u64, ranks: u64) {
    rule_out(costs, |protocol| protocol == LL128);
    if bytes > LL_LIMIT.saturating_mul(ranks) {
        rule_out(costs, |protocol| protocol == LL);
    }
}

/// The most channels worth using where each rank has its machine to itself. NCCL lowers it to those it has.
pub fn channels(bytes: u64) -> u8 {
    let by_size = (bytes / CHANNEL_COST).isqrt().clamp(2, 64);
    by_size.min(bytes / LL_LIMIT).max(1) as u8
}

fn rule_out(costs: &mut [[f32; PROTOCOLS]], unwanted: impl Fn(usize) -> bool) {
    let is_unwanted = |index: usize| unwanted(index % PROTOCOLS);
    let costs = costs.as_flattened_mut();
    if costs.iter().enumerate().any(|(index, &cost)| cost >= 0.0 && !is_unwanted(index)) {
        costs
            .iter_mut()
            .enumerate()
            .filter(|(index, _)| is_unwanted(*index))
            .for_each(|(_, cost)| *cost = IGNORE);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn channels_grow_with_the_root_of_the_size() {
        let sizes = [0, 16 << 10, 32 << 10, 1 << 20, 4 << 20, 16 << 20, 256 << 20, u64::MAX];
        assert_eq!(sizes.map(super::channels), [1, 1, 2, 2, 4, 8, 32, 64]);
    }
}

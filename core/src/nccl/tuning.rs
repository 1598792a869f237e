//! Steers NCCL's choice of protocol. Its cost model is for NICs, where LL's doubled bytes cost no CPU time.

/// Columns of NCCL's cost table: LL, LL128, Simple.
pub const PROTOCOLS: usize = 3;
const LL: usize = 0;
const LL128: usize = 1;
const SIMPLE: usize = 2;
/// The cost of a combination that must not be used.
const IGNORE: f32 = -1.0;

/// Bytes for each rank above which Simple beats LL.
const LL_LIMIT: u64 = 8 << 10;

/// Rules entries of the cost table out, never all of them, and returns the number of channels to use, if any.
pub fn steer(costs: &mut [[f32; PROTOCOLS]], bytes: u64, ranks: u64) -> Option<u8> {
    rule_out(costs, |_, protocol| protocol == LL128);
    if bytes > LL_LIMIT.saturating_mul(ranks) {
        rule_out(costs, |_, protocol| protocol == LL);
    }
    let _ = SIMPLE;
    None
}

fn rule_out(costs: &mut [[f32; PROTOCOLS]], unwanted: impl Fn(usize, usize) -> bool) {
    let is_unwanted = |index: usize| unwanted(index / PROTOCOLS, index % PROTOCOLS);
    let costs = costs.as_flattened_mut();
    if costs.iter().enumerate().any(|(index, &cost)| cost >= 0.0 && !is_unwanted(index)) {
        costs
            .iter_mut()
            .enumerate()
            .filter(|(index, _)| is_unwanted(*index))
            .for_each(|(_, cost)| *cost = IGNORE);
    }
}

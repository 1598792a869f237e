//! Steers NCCL's choice of protocol and channels. Its cost model is for NICs, where neither LL's doubled bytes
//! nor more messages cost CPU time.
//!
//! Every rank must choose alike, so a change to any choice here needs a new version of [`super::terms::FORMAT`].

/// Columns of NCCL's cost table: LL, LL128, Simple.
pub const PROTOCOLS: usize = 3;
const LL: usize = 0;
const LL128: usize = 1;
/// The first of its rows.
const TREE: usize = 0;
/// The cost of a combination that must not be used. NCCL's own mark is -1, but from 2.31 it takes the least cost
/// that a tuner leaves, even that one.
const RULED_OUT: f32 = 1e30;

/// The newest release that has been run, as `ncclGetVersion` gives it. docs/compatibility.md lists them.
pub const NEWEST_RELEASE: u32 = 23207;

/// Bytes in one step above which Simple beats LL.
const LL_LIMIT: u64 = 16 << 10;
/// Bytes for each rank above which LL is slower on a tree than on a ring. The tree has fewer steps, but each carries
/// the whole buffer.
const TREE_LL_LIMIT: u64 = 2 << 10;
/// A channel moves about this much in the time that its messages cost the progress thread. The sum of the two
/// times is least at the square root of the size over this.
const CHANNEL_COST: u64 = 256 << 10;
/// Up to this size, Simple's messages cost a wire more than their bytes do. Between two ranks a tree takes as many steps
/// as a ring, with half as many messages.
const PAIR_TREE_LIMIT: u64 = 256 << 10;

/// A row for each algorithm.
type Costs = [[f32; PROTOCOLS]];

/// How far a communicator on our network is steered. The numbers are part of the terms' format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Steering {
    /// LL128 is kept off, and protocol and channels follow the size.
    Full = 0,
    /// LL128 is kept off, and the user wants no more.
    Off = 1,
    /// LL128 is kept off. More could do harm in a release that has never been run.
    UnknownRelease = 2,
    /// NCCL loads another tuner, or none.
    OtherTuner = 3,
}

impl Steering {
    /// The steering in a process where NCCL loads our tuner. `release` is `None` if NCCL does not show its version.
    pub fn of_our_tuner(is_wanted: bool, release: Option<u32>) -> Self {
        match release {
            Some(..=NEWEST_RELEASE) if is_wanted => Self::Full,
            Some(..=NEWEST_RELEASE) => Self::Off,
            _ => Self::UnknownRelease,
        }
    }
}

/// What NCCL asks the tuner about.
#[derive(Clone, Copy)]
pub struct Call {
    /// Broadcast and reduce pass their buffer along a chain of the ranks.
    pub is_chain: bool,
    pub bytes: u64,
}

/// NCCL offers nothing but LL128 for a collective.
#[derive(Debug, PartialEq, Eq)]
pub struct OnlyLl128;

/// The tuner of one communicator whose traffic crosses our lanes.
pub struct Tuner {
    steering: Steering,
    ranks: u64,
    nodes: u64,
    has_chosen: bool,
}

impl Tuner {
    /// Nothing goes into a choice but these, which are the same on every rank.
    pub fn new(steering: Steering, ranks: u64, nodes: u64) -> Self {
        Self { steering, ranks, nodes, has_chosen: false }
    }

    /// Changes the costs for one collective, and returns the most channels that it should use, if that is ours to say.
    pub fn choose(&mut self, costs: &mut Costs, call: Call) -> Result<Option<u8>, OnlyLl128> {
        if cheapest_algorithm(costs).is_none() {
            return Ok(None);
        }
        if !rule_out(costs, |_, protocol| protocol == LL128) {
            return Err(OnlyLl128);
        }
        let is_first = !core::mem::replace(&mut self.has_chosen, true);
        match self.steering {
            // The limits were measured only between nodes.
            _ if self.nodes == 1 => {}
            Steering::Full => {
                self.steer(costs, call);
                // Where ranks share machines, their channels serve NVLink too.
                return Ok((self.ranks == self.nodes).then(|| channels(call.bytes)));
            }
            Steering::Off if is_first => self.connect_as_if_steered(costs, call),
            _ => {}
        }
        Ok(None)
    }

    /// NCCL connects for an algorithm at its first use, and ranks that chose different ones wait for each other
    /// inside NCCL for ever. With the same one they reach our connections, which name the disagreement.
    fn connect_as_if_steered(&self, costs: &mut Costs, call: Call) {
        let Ok(mut steered) = heapless::Vec::<_, 32>::from_slice(costs) else { return };
        self.steer(&mut steered, call);
        let chosen = cheapest_algorithm(&steered);
        rule_out(costs, |algorithm, _| Some(algorithm) != chosen);
    }

    /// Rules entries of the cost table out, never all of them.
    fn steer(&self, costs: &mut Costs, Call { is_chain, bytes }: Call) {
        // A ring's step carries one rank's part, and a chain's the whole buffer. But each step within a node gains by LL.
        let parts = if is_chain { self.ranks / self.nodes.max(1) } else { self.ranks };
        if bytes > LL_LIMIT.saturating_mul(parts) {
            rule_out(costs, |_, protocol| protocol == LL);
            if self.ranks == 2 && bytes <= PAIR_TREE_LIMIT {
                rule_out(costs, |algorithm, _| algorithm != TREE);
            }
        } else if self.ranks == self.nodes && bytes > TREE_LL_LIMIT.saturating_mul(self.ranks) {
            rule_out(costs, |algorithm, protocol| (algorithm, protocol) == (TREE, LL));
        }
    }
}

/// The most channels worth using where each rank has its machine to itself. NCCL lowers it to those it has.
fn channels(bytes: u64) -> u8 {
    // A second message costs LL more than the bytes that it takes from the first.
    if bytes <= 2 * LL_LIMIT { 1 } else { (bytes / CHANNEL_COST).isqrt().clamp(2, 64) as u8 }
}

fn is_offered(cost: f32) -> bool {
    (0.0..RULED_OUT).contains(&cost)
}

fn cheapest_algorithm(costs: &Costs) -> Option<usize> {
    let offered = costs.as_flattened().iter().enumerate().filter(|&(_, &cost)| is_offered(cost));
    offered.min_by(|(_, a), (_, b)| a.total_cmp(b)).map(|(index, _)| index / PROTOCOLS)
}

/// Rules out the unwanted pairs of algorithm and protocol. If no other is offered, it does nothing and returns false.
fn rule_out(costs: &mut Costs, unwanted: impl Fn(usize, usize) -> bool) -> bool {
    let is_unwanted = |index: usize| unwanted(index / PROTOCOLS, index % PROTOCOLS);
    let costs = costs.as_flattened_mut();
    if !costs.iter().enumerate().any(|(index, &cost)| is_offered(cost) && !is_unwanted(index)) {
        return false;
    }
    for (index, cost) in costs.iter_mut().enumerate() {
        // A cost in place of NCCL's -1 would offer what NCCL cannot run.
        if is_unwanted(index) && is_offered(*cost) {
            *cost = RULED_OUT;
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIMPLE: usize = 2;
    const RING: usize = 1;
    /// NCCL would take the ring with LL128. The best of Simple is the tree's.
    const OFFERED: [[f32; 3]; 3] = [[30.0, 20.0, 60.0], [25.0, 10.0, 90.0], [-1.0; 3]];

    fn all_reduce(bytes: u64) -> Call {
        Call { is_chain: false, bytes }
    }

    fn picked(tuner: &mut Tuner, offered: [[f32; 3]; 3], bytes: u64) -> Result<(usize, usize), OnlyLl128> {
        picked_for(tuner, offered, all_reduce(bytes))
    }

    /// The algorithm and protocol that NCCL takes from 2.31: the least of the costs that it offered.
    fn picked_for(
        tuner: &mut Tuner,
        offered: [[f32; 3]; 3],
        call: Call,
    ) -> Result<(usize, usize), OnlyLl128> {
        let mut costs = offered;
        tuner.choose(&mut costs, call)?;
        let (offered, costs) = (offered.as_flattened(), costs.as_flattened());
        assert!(offered.iter().zip(costs).all(|(before, after)| (*before < 0.0) == (*after < 0.0)));
        let candidates = (0..9).filter(|&index| offered[index] >= 0.0);
        let least = candidates.min_by(|&a, &b| costs[a].total_cmp(&costs[b])).unwrap();
        Ok((least / 3, least % 3))
    }

    fn without(protocols: &[usize]) -> [[f32; 3]; 3] {
        OFFERED.map(|row| core::array::from_fn(|at| if protocols.contains(&at) { -1.0 } else { row[at] }))
    }

    #[test]
    fn ll_ends_at_16_kib_a_rank() {
        let mut tuner = Tuner::new(Steering::Full, 1024, 128);
        assert_eq!(picked(&mut tuner, OFFERED, 16 << 20), Ok((RING, LL)));
        assert_eq!(picked(&mut tuner, OFFERED, (16 << 20) + 1), Ok((TREE, SIMPLE)));
    }

    #[test]
    fn a_pair_takes_the_tree_at_middle_sizes_where_nccl_offers_it() {
        const CHEAP_RING: [[f32; 3]; 3] = [[30.0, 20.0, 60.0], [25.0, 10.0, 50.0], [-1.0; 3]];
        let pick =
            |ranks, offered, bytes| picked(&mut Tuner::new(Steering::Full, ranks, ranks), offered, bytes);
        let sizes = [32 << 10, (32 << 10) + 1, 256 << 10, (256 << 10) + 1];
        let expected = [(RING, LL), (TREE, SIMPLE), (TREE, SIMPLE), (RING, SIMPLE)];
        assert_eq!(sizes.map(|bytes| pick(2, CHEAP_RING, bytes)), expected.map(Ok));
        assert_eq!(pick(3, CHEAP_RING, 64 << 10), Ok((RING, SIMPLE)));
        assert_eq!(pick(2, [[-1.0; 3], CHEAP_RING[RING], [-1.0; 3]], 64 << 10), Ok((RING, SIMPLE)));
    }

    #[test]
    fn the_trees_ll_ends_at_2_kib_a_rank_where_each_is_a_node() {
        const CHEAP_TREE: [[f32; 3]; 3] = [[20.0, 15.0, 60.0], [25.0, 10.0, 90.0], [-1.0; 3]];
        let pick = |nodes, offered, bytes| picked(&mut Tuner::new(Steering::Full, 4, nodes), offered, bytes);
        let above = (8 << 10) + 1;
        assert_eq!(pick(4, CHEAP_TREE, 8 << 10), Ok((TREE, LL)));
        assert_eq!(pick(4, CHEAP_TREE, above), Ok((RING, LL)));
        assert_eq!(pick(2, CHEAP_TREE, above), Ok((TREE, LL)));
        assert_eq!(pick(4, [CHEAP_TREE[TREE], [-1.0; 3], [-1.0; 3]], above), Ok((TREE, SIMPLE)));
        assert_eq!(pick(4, [[20.0, -1.0, -1.0], [-1.0; 3], [-1.0; 3]], above), Ok((TREE, LL)));
    }

    #[test]
    fn a_chains_ll_ends_at_16_kib_for_each_rank_of_a_node() {
        for (ranks, nodes, limit) in [(2, 2, 16 << 10), (64, 64, 16 << 10), (64, 8, 128 << 10)] {
            let (mut tuner, ring) =
                (Tuner::new(Steering::Full, ranks, nodes), [[-1.0; 3], OFFERED[RING], [-1.0; 3]]);
            let picks =
                [limit, limit + 1].map(|bytes| picked_for(&mut tuner, ring, Call { is_chain: true, bytes }));
            assert_eq!(picks, [Ok((RING, LL)), Ok((RING, SIMPLE))]);
        }
    }

    #[test]
    fn ll128_is_never_picked() {
        for steering in [Steering::Full, Steering::Off, Steering::UnknownRelease] {
            for bytes in [8, 1 << 30] {
                let mut tuner = Tuner::new(steering, 4, 4);
                assert_eq!(picked(&mut tuner, without(&[LL]), bytes), Ok((TREE, SIMPLE)));
                assert_eq!(picked(&mut tuner, without(&[SIMPLE]), bytes), Ok((RING, LL)));
                assert_eq!(picked(&mut tuner, without(&[LL, SIMPLE]), bytes), Err(OnlyLl128));
                assert_eq!(tuner.choose(&mut without(&[LL, LL128, SIMPLE]), all_reduce(bytes)), Ok(None));
            }
        }
    }

    #[test]
    fn off_takes_the_steered_algorithm_for_the_first_collective_alone() {
        let mut tuner = Tuner::new(Steering::Off, 4, 4);
        assert_eq!(picked(&mut tuner, OFFERED, 1 << 20), Ok((TREE, LL)));
        assert_eq!(picked(&mut tuner, OFFERED, 1 << 20), Ok((RING, LL)));
    }

    #[test]
    fn a_release_that_was_never_run_is_left_to_choose() {
        let releases = [Some(22803), Some(NEWEST_RELEASE), Some(NEWEST_RELEASE + 1), None];
        let [old, newest, newer, hidden] = releases.map(|release| Steering::of_our_tuner(true, release));
        assert_eq!([old, newest], [Steering::Full; 2]);
        assert_eq!([newer, hidden], [Steering::UnknownRelease; 2]);
        let mut costs = without(&[LL128]);
        assert_eq!(Tuner::new(newer, 2, 2).choose(&mut costs, all_reduce(1 << 20)), Ok(None));
        assert_eq!(costs, without(&[LL128]));
    }

    #[test]
    fn ll_keeps_to_one_channel() {
        let limit = |bytes| Tuner::new(Steering::Full, 2, 2).choose(&mut { OFFERED }, all_reduce(bytes));
        assert_eq!([32 << 10, (32 << 10) + 1].map(limit), [Ok(Some(1)), Ok(Some(2))]);
    }

    #[test]
    fn channels_grow_with_the_root_of_the_size() {
        let sizes = [0, 16 << 10, 32 << 10, 1 << 20, 4 << 20, 16 << 20, 256 << 20, u64::MAX];
        assert_eq!(sizes.map(channels), [1, 1, 1, 2, 4, 8, 32, 64]);
    }
}

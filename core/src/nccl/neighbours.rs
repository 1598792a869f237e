//! Whether GPU buffers would help a communicator.
//!
//! They help between ranks on one machine, and slow short messages to other machines. But NCCL asks about them before it makes any connection. It does ask
//! after every rank has initialised the plugin, though. So each rank leaves a mark in the shared directory at that
//! time, and later looks for those of its neighbours.

use core::fmt;

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// NCCL's settings that `putlane run --gpu` sets, and that must be the same on all ranks.
pub const LAYOUT_SETTINGS: [&str; 4] =
    ["NCCL_BUFFSIZE", "NCCL_P2P_NET_CHUNKSIZE", "NCCL_MIN_NCHANNELS", "NCCL_NCHANNELS_PER_NET_PEER"];

/// Where launchers state a job's number of ranks, innermost first. NCCL does not tell a plugin in time.
pub const JOB_SIZE_SETTINGS: [&str; 4] =
    ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

/// A number that stands for these texts, in every release.
pub fn digest<Text: AsRef<str>>(texts: impl IntoIterator<Item = Text>) -> u64 {
    texts.into_iter().fold(0, |seed, text| xxh3_64_with_seed(text.as_ref().trim().as_bytes(), seed))
}

/// What one rank says about itself, in the name of a file. Another form needs another first word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub communicator: u64,
    /// Equal for ranks that NCCL joins by its own transports.
    pub node: u64,
    /// A digest of its [`LAYOUT_SETTINGS`].
    pub layout: u64,
    /// Tells it from any other.
    pub id: u64,
}

/// What a rank has learnt from the marks of the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Neighbours {
    /// Whether NCCL needs its network to reach a rank that shares our directory.
    pub need_the_network: bool,
    /// Whether any of them has other [`LAYOUT_SETTINGS`].
    pub disagree: bool,
    /// The communicator's ranks that share our directory, this one among them.
    pub ranks: u64,
}

impl Mark {
    /// `None` for a name that is no mark.
    pub fn parse(name: &str) -> Option<Self> {
        let mut numbers =
            name.strip_prefix("rank-")?.split('-').map(|part| u64::from_str_radix(part, 16).ok());
        let mut next = || numbers.next().flatten();
        Some(Self { communicator: next()?, node: next()?, layout: next()?, id: next()? })
    }

    /// Looks for this rank's neighbours among all marks in the directory.
    pub fn survey(self, marks: impl Iterator<Item = Self>) -> Neighbours {
        let mut found = Neighbours::default();
        for other in marks.filter(|other| other.communicator == self.communicator) {
            found.ranks += 1;
            found.need_the_network |= other.node != self.node;
            found.disagree |= other.layout != self.layout;
        }
        found
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank-{:x}-{:x}-{:x}-{:x}", self.communicator, self.node, self.layout, self.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: Mark = Mark { communicator: 1, node: 2, layout: 3, id: u64::MAX };

    #[test]
    fn a_mark_has_this_name() {
        assert_eq!(OURS.to_string(), "rank-1-2-3-ffffffffffffffff");
        assert_eq!(Mark::parse(&OURS.to_string()), Some(OURS));
        assert_eq!(["00ff", "rank-1-2-3", "rank-1-2-3-x"].map(Mark::parse), [None; 3]);
    }

    #[test]
    fn only_another_node_of_our_communicator_is_a_neighbour() {
        let survey = |other: Mark| OURS.survey([OURS, Mark { id: 0, ..other }].into_iter());
        let alone = Neighbours { ranks: 1, ..Neighbours::default() };
        assert_eq!(survey(OURS), Neighbours { ranks: 2, ..alone });
        assert_eq!(survey(Mark { communicator: 9, node: 9, layout: 9, ..OURS }), alone);
        assert_eq!(
            survey(Mark { node: 9, ..OURS }),
            Neighbours { need_the_network: true, disagree: false, ranks: 2 }
        );
        assert!(survey(Mark { node: 9, layout: 9, ..OURS }).disagree);
    }

    #[test]
    fn a_digest_minds_the_order_and_no_spaces() {
        assert_eq!(digest(["1", ""]), digest([" 1\r", ""]));
        assert_ne!(digest(["1", ""]), digest(["", "1"]));
    }
}

//! Collective calls: each member sends every other a vote, and all reach the same verdict from them.

use core::fmt;

use serde::{Deserialize, Serialize};

use crate::memory::region::MemoryKind;

/// The memory that one member gives to a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowPart {
    pub size: u64,
    pub kind: MemoryKind,
}

/// The step of a collective call that a member has come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CollectiveOp {
    /// It waits for the others.
    Barrier,
    /// It offers memory for a window, or cannot.
    Register(Option<WindowPart>),
    /// It has found its route to every member's part of the new window.
    Routed,
    /// It has stopped putting into the window with this number.
    Deregister(u64),
}

/// One member's word in one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    /// What all members must have in common.
    pub op: CollectiveOp,
    /// What may differ among them: the id of the region offered, or whether the sender's puts to the receiver are relayed.
    pub detail: u64,
}

/// Why a step does not go ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disagreement {
    /// This rank is in another call than rank 0, or on another window. The group cannot go on.
    OutOfStep(usize),
    /// This rank could not offer its memory.
    Unable(usize),
    /// This rank is the first to offer another size or kind than rank 0.
    Unequal { rank: usize, theirs: WindowPart, first: WindowPart },
}

/// The verdict on what every member has voted for, by rank.
pub fn agree(ops: impl Iterator<Item = CollectiveOp> + Clone) -> Result<(), Disagreement> {
    use CollectiveOp::Register;

    let Some(first) = ops.clone().next() else { return Ok(()) };
    let is_same_call = |op| op == first || matches!((first, op), (Register(_), Register(_)));
    if let Some(rank) = ops.clone().position(|op| !is_same_call(op)) {
        return Err(Disagreement::OutOfStep(rank));
    }
    if let Some(rank) = ops.clone().position(|op| op == Register(None)) {
        return Err(Disagreement::Unable(rank));
    }
    match (first, ops.enumerate().find(|&(_, op)| op != first)) {
        (Register(Some(first)), Some((rank, Register(Some(theirs))))) => {
            Err(Disagreement::Unequal { rank, theirs, first })
        }
        _ => Ok(()),
    }
}

impl fmt::Display for Disagreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |kind| if kind == MemoryKind::Gpu { "GPU" } else { "host" };
        match *self {
            Self::OutOfStep(rank) => write!(f, "ranks 0 and {rank} are in different collective calls"),
            Self::Unable(rank) => write!(f, "rank {rank} could not register its memory"),
            Self::Unequal { rank, theirs, first } => write!(
                f,
                "rank {rank} registers {} bytes of {} memory, and rank 0 registers {} bytes of {} memory",
                theirs.size,
                name(theirs.kind),
                first.size,
                name(first.kind)
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::CollectiveOp::*;
    use super::*;
    use crate::memory::region::MemoryKind::{Gpu, Host};

    fn verdict<const N: usize>(ops: [CollectiveOp; N]) -> Result<(), Disagreement> {
        agree(ops.into_iter())
    }

    #[test]
    fn the_gravest_difference_decides() {
        let [small, large, on_gpu] =
            [(8, Host), (16, Host), (8, Gpu)].map(|(size, kind)| Some(WindowPart { size, kind }));
        assert_eq!(verdict([Register(small); 3]), Ok(()));
        assert_eq!(verdict([Deregister(1), Deregister(2)]), Err(Disagreement::OutOfStep(1)));
        assert_eq!(verdict([Register(small), Register(None), Barrier]), Err(Disagreement::OutOfStep(2)));
        assert_eq!(verdict([Register(small), Register(large), Register(None)]), Err(Disagreement::Unable(2)));
        for other in [large, on_gpu] {
            let unequal = verdict([Register(small), Register(small), Register(other)]);
            assert!(matches!(unequal, Err(Disagreement::Unequal { rank: 2, .. })));
        }
    }
}

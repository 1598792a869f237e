//! One rank's call of a collective.

use putlane_kernels::collective::{Element, Operation, Reduction};

use crate::Error;

/// What the ranks do together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    /// Every output gets the reduction of all inputs.
    AllReduce(Reduction),
    /// An input has a part for each rank, whose output gets the reduction of those parts.
    ReduceScatter(Reduction),
    /// Both have a part for each rank. Each part of an input goes to its rank, as the sender's part there.
    AllToAll,
    /// An output has a part for each rank, which gets that rank's input.
    AllGather,
    /// Every output gets the input of one rank. The others' inputs are not read.
    Broadcast {
        /// That rank.
        root: u32,
    },
}

/// A collective on this rank's buffers. Where they overlap, one must be the other, or this rank's part of it. A
/// reduce-scatter may put its output on any part of its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// The same on every rank.
    pub collective: Collective,
    /// The address of what is sent.
    pub input: u64,
    /// The address of what is received.
    pub output: u64,
    /// The bytes of a part, or of a whole buffer if neither has parts. It is the same on every rank.
    pub len: u64,
}

impl Call {
    /// The bytes of the input, and of the output.
    pub fn lengths(&self, ranks: u32) -> [u64; 2] {
        let whole = self.len.saturating_mul(ranks.into());
        match self.collective {
            Collective::ReduceScatter(_) => [whole, self.len],
            Collective::AllToAll => [whole; 2],
            Collective::AllGather => [self.len, whole],
            Collective::AllReduce(_) | Collective::Broadcast { .. } => [self.len; 2],
        }
    }

    /// The bytes of the longer buffer, which is how a collective's size is stated.
    pub fn size(&self, ranks: u32) -> u64 {
        let [input, output] = self.lengths(ranks);
        input.max(output)
    }

    /// It is an error if this rank cannot make the call.
    pub fn check(&self, rank: u32, ranks: u32) -> Result<(), Error> {
        let (element, reads) = match self.collective {
            Collective::Broadcast { root } if root >= ranks => {
                return Err(Error::Invalid("the root is no rank"));
            }
            Collective::Broadcast { root } => (Element::U8, root == rank),
            Collective::AllToAll | Collective::AllGather => (Element::U8, true),
            Collective::AllReduce(reduction) | Collective::ReduceScatter(reduction) => {
                (reduction.element, true)
            }
        };
        if self.size(ranks) > isize::MAX as u64 {
            Err(Error::Invalid("no buffer is as long as that count"))
        } else if !self.len.is_multiple_of(element.size()) {
            Err(Error::Invalid("the length is no whole number of elements"))
        } else if self.len > 0 && (self.output == 0 || (reads && self.input == 0)) {
            Err(Error::Invalid("a buffer is NULL"))
        } else {
            Ok(())
        }
    }
}

/// The type with this number in `ncclDataType_t`, whose numbers `putlane.h` shares.
pub fn element_numbered(number: i32) -> Option<Element> {
    use Element::*;
    [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16].into_iter().find(|&element| element as i32 == number)
}

/// The operation with this number in `ncclRedOp_t`, whose numbers `putlane.h` shares. 1 is the product, which we lack.
pub fn operation_numbered(number: i32) -> Option<Operation> {
    use Operation::*;
    [Sum, Average, Min, Max].into_iter().find(|&operation| operation as i32 == number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn impossible_calls_are_refused() {
        let sum = Collective::ReduceScatter(Reduction { element: Element::F32, operation: Operation::Sum });
        let from = |root| Collective::Broadcast { root };
        for (collective, input, output, len, is_possible) in [
            (sum, 1, 1, 4, true),
            (sum, 0, 0, 0, true),
            (sum, 1, 1, 6, false),
            (sum, 1, 1, 1 << 62, false),
            (sum, 0, 1, 4, false),
            (from(0), 0, 1, 3, true),
            (from(1), 0, 1, 3, false),
            (from(0), 1, 0, 3, false),
            (from(4), 1, 1, 3, false),
        ] {
            let call = Call { collective, input, output, len };
            assert_eq!(call.check(1, 4).is_ok(), is_possible, "{call:?}");
        }
    }
}

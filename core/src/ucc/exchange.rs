//! Which bytes an alltoall or an allgather moves.

use crate::Error;
use crate::memory::region::Span;

/// The collectives that run as puts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExchangePattern {
    /// Each rank has one block for every rank.
    Alltoall,
    /// Each rank has one block, which goes to every rank.
    Allgather,
}

/// One buffer of a collective.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// Its first address.
    pub address: u64,
    /// Its elements.
    pub count: u64,
    /// The bytes in one element.
    pub element: u64,
}

/// One rank's part in a collective.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockLayout {
    /// The bytes that go to each rank.
    pub block: u64,
    /// All that is read: one block, or one for each rank.
    pub source: Span,
    /// All that is written: one block from each rank.
    pub target: Span,
}

impl BlockLayout {
    /// Checks the operands. Without a source, the rank's own block of the target is sent. Elements that do
    /// not divide among the ranks are left alone.
    #[inline(always)]
    pub fn new(
        pattern: ExchangePattern,
        source: Option<Operand>,
        target: Operand,
        rank: usize,
        ranks: usize,
    ) -> Result<Self, Error> {
        let share = |operand: Operand| (operand.count / ranks as u64).saturating_mul(operand.element);
        let block = share(target);
        let target = span(target.address, block.saturating_mul(ranks as u64))?;
        let own = Span { base: target.base + block * rank as u64, len: block };
        let source = match (pattern, source) {
            (ExchangePattern::Allgather, None) => own,
            (ExchangePattern::Allgather, Some(source))
                if source.count.saturating_mul(source.element) >= block =>
            {
                span(source.address, block)?
            }
            (ExchangePattern::Alltoall, Some(source)) if share(source) == block => {
                span(source.address, target.len)?
            }
            _ => return Err(Error::Invalid("the sizes of the source and the destination do not agree")),
        };
        if source.overlaps(target) && source != own {
            return Err(Error::Invalid("the source and the destination overlap"));
        }
        Ok(Self { block, source, target })
    }

    /// The block that goes to `rank`.
    pub fn source_for(&self, rank: usize) -> Span {
        let index = if self.source.len == self.block { 0 } else { rank as u64 };
        Span { base: self.source.base + index * self.block, len: self.block }
    }

    /// Where the block from `rank` goes.
    pub fn target_for(&self, rank: usize) -> Span {
        Span { base: self.target.base + rank as u64 * self.block, len: self.block }
    }
}

#[inline]
fn span(base: u64, len: u64) -> Result<Span, Error> {
    match base.checked_add(len) {
        _ if base == 0 => Err(Error::Invalid("a buffer is NULL")),
        None => Err(Error::Invalid("a buffer's count is larger than memory")),
        Some(_) => Ok(Span { base, len }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn floats(address: u64, count: u64) -> Operand {
        Operand { address, count, element: 4 }
    }

    #[test]
    fn blocks_follow_the_pattern() {
        let bytes = Operand { address: 1000, count: 24, element: 1 };
        let alltoall =
            BlockLayout::new(ExchangePattern::Alltoall, Some(bytes), floats(2000, 7), 1, 3).unwrap();
        assert_eq!(
            (alltoall.source_for(2).base, alltoall.target_for(2).base, alltoall.target.len),
            (1016, 2016, 24)
        );
        let allgather =
            BlockLayout::new(ExchangePattern::Allgather, Some(floats(1000, 2)), floats(2000, 6), 1, 3)
                .unwrap();
        assert_eq!(allgather.source_for(2), Span { base: 1000, len: 8 });
        let in_place = BlockLayout::new(ExchangePattern::Allgather, None, floats(2000, 6), 1, 3).unwrap();
        assert_eq!(in_place.source_for(0), in_place.target_for(1));
    }

    #[test]
    fn impossible_operands_are_refused() {
        let target = floats(2000, 6);
        for (pattern, source, target) in [
            (ExchangePattern::Alltoall, floats(1000, 3), target),
            (ExchangePattern::Allgather, floats(1000, 1), target),
            (ExchangePattern::Alltoall, floats(0, 6), target),
            (ExchangePattern::Alltoall, floats(1980, 6), target),
            (ExchangePattern::Allgather, floats(2000, 2), target),
            (ExchangePattern::Alltoall, floats(1000, u64::MAX), floats(2000, u64::MAX)),
        ] {
            assert!(BlockLayout::new(pattern, Some(source), target, 1, 3).is_err(), "{source:?}");
        }
    }
}

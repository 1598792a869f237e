//! The names of registered memory, and the bounds check that every access goes through.

use serde::{Deserialize, Serialize};

use crate::Error;

crate::key! {
    /// Names a region, in its own process and in the handles that peers get.
    #[derive(Serialize, Deserialize)]
    pub struct RegionKey;
}
crate::key! {
    /// Names a region that was registered with one end of a connection.
    pub struct RegistrationKey;
}

impl RegionKey {
    /// A key that no region has.
    pub const NONE: Self = Self(0);
}

/// Where memory lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemoryKind {
    /// The CPU can address it.
    #[default]
    Host,
    /// Only CUDA copies reach it.
    Gpu,
}

/// A range of addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    /// The first address.
    pub base: u64,
    /// The length in bytes.
    pub len: u64,
}

impl Span {
    /// What is left behind its first `len` bytes, which it must have.
    #[inline]
    #[must_use]
    pub fn after(self, len: usize) -> Self {
        Self { base: self.base + len as u64, len: self.len - len as u64 }
    }

    /// The offset of `inner` in this span, if all of it lies inside.
    pub fn offset_of(self, inner: Span) -> Result<u64, Error> {
        inner
            .base
            .checked_sub(self.base)
            .filter(|&offset| offset <= self.len && inner.len <= self.len - offset)
            .ok_or(Error::OutOfRange { start: inner.base, len: inner.len, base: self.base, limit: self.len })
    }

    /// Whether the two share an address.
    pub fn overlaps(self, other: Span) -> bool {
        let starts_in =
            |a: Span, b: Span| a.len > 0 && a.base.checked_sub(b.base).is_some_and(|at| at < b.len);
        starts_in(self, other) || starts_in(other, self)
    }

    /// Whether all of `inner` lies inside.
    pub fn contains(self, inner: Span) -> bool {
        self.offset_of(inner).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(base: u64, len: u64) -> Span {
        Span { base, len }
    }

    #[test]
    fn bounds_hold_at_the_edges_and_under_overflow() {
        let region = span(100, 50);
        assert_eq!(region.offset_of(span(100, 50)), Ok(0));
        assert_eq!(region.offset_of(span(150, 0)), Ok(50));
        for outside in [span(99, 1), span(100, 51), span(151, 0), span(120, u64::MAX), span(u64::MAX, 2)] {
            assert!(!region.contains(outside), "{outside:?}");
        }
    }
}

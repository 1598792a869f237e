//! Registered memory, and the bounds check that every access goes through.

use crate::Error;
use crate::base::table::{Key, Slot, Storage, Table};

/// Names a region, in its own process and in the handles that peers get.
pub type RegionKey = Key;
/// Names a region that was registered with one end of a connection.
pub type RegistrationKey = Key;

/// Where memory lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MemoryKind {
    /// The CPU can address it.
    #[default]
    Host,
    /// Only CUDA copies reach it.
    Gpu,
}

/// A range of addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// The first address.
    pub base: u64,
    /// The length in bytes.
    pub len: u64,
}

impl Span {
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

/// One registration, with whatever the lanes keep for it.
pub struct Region<T> {
    /// The registered addresses.
    pub span: Span,
    /// Where they live.
    pub kind: MemoryKind,
    /// The lanes' own state.
    pub state: T,
}

/// The registrations of one owner. Ranges may overlap; each has its own key.
pub struct RegionTable<T, S>(Table<Key, Region<T>, S>);

impl<T, S: Default> Default for RegionTable<T, S> {
    fn default() -> Self {
        Self(Table::default())
    }
}

impl<T, S: Storage<Slot<Region<T>>>> RegionTable<T, S> {
    const STALE: Error = Error::Stale("memory handle");

    /// Adds a region.
    pub fn register(&mut self, region: Region<T>) -> Result<Key, Error> {
        Span { base: 0, len: u64::MAX }.offset_of(region.span)?;
        self.0.insert(region).map_err(|_| Error::Full("region table"))
    }

    /// Removes a region.
    pub fn deregister(&mut self, key: Key) -> Result<Region<T>, Error> {
        self.0.remove(key).ok_or(Self::STALE)
    }

    /// The region, whatever part of it is meant.
    pub fn get_mut(&mut self, key: Key) -> Result<&mut Region<T>, Error> {
        self.0.get_mut(key).ok_or(Self::STALE)
    }

    /// The region, provided that `access` lies inside it.
    pub fn access(&mut self, key: Key, access: Span) -> Result<&mut Region<T>, Error> {
        let region = self.get_mut(key)?;
        region.span.offset_of(access)?;
        Ok(region)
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

    #[test]
    fn access_needs_a_live_key_and_a_range_inside() {
        let mut table = RegionTable::<(), heapless::Vec<_, 1>>::default();
        let region = |span| Region { span, kind: MemoryKind::Host, state: () };
        assert!(table.register(region(span(u64::MAX, 2))).is_err());
        let key = table.register(region(span(100, 50))).unwrap();
        assert_eq!(table.register(region(span(0, 1))), Err(Error::Full("region table")));
        assert!(table.access(key, span(110, 40)).is_ok());
        assert!(matches!(table.access(key, span(110, 41)), Err(Error::OutOfRange { .. })));
        table.deregister(key).unwrap();
        assert!(matches!(table.access(key, span(110, 1)), Err(Error::Stale(_))));
    }
}

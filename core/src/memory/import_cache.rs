//! Shares one mapping among all users of a peer's allocation.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::base::table::{Slot, Storage, Table};

crate::key! {
    /// Names a mapping in an [`ImportCache`].
    #[derive(Serialize, Deserialize)]
    pub struct MappingKey;
}

/// Identifies an allocation in another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AllocationId {
    /// The library instance that owns it.
    pub owner: u64,
    /// Its address there.
    pub base: u64,
    /// Differs when the owner freed that address and allocated it again.
    pub buffer_id: u64,
}

/// One cached mapping.
pub struct CachedMapping<M> {
    origin: AllocationId,
    users: u32,
    mapping: M,
}

/// Mappings by origin, counted by user.
pub struct ImportCache<M, S>(Table<MappingKey, CachedMapping<M>, S>);

impl<M, S: Default> Default for ImportCache<M, S> {
    fn default() -> Self {
        Self(Table::default())
    }
}

impl<M, S: Storage<Slot<CachedMapping<M>>>> ImportCache<M, S> {
    /// Takes a use of the mapping of `origin`, calling `open` if there is none.
    ///
    /// A mapping of an earlier allocation at the same address is dropped first, and its keys go stale: its
    /// owner has freed that memory, and the driver may refuse to map the new one beside it.
    pub fn acquire<E: From<Error>>(
        &mut self,
        origin: AllocationId,
        open: impl FnOnce() -> Result<M, E>,
    ) -> Result<MappingKey, E> {
        let same_address =
            |old: &CachedMapping<M>| (old.origin.owner, old.origin.base) == (origin.owner, origin.base);
        if let Some(key) = self.0.find(same_address) {
            match self.0.get_mut(key) {
                Some(import) if import.origin == origin => {
                    import.users += 1;
                    return Ok(key);
                }
                _ => drop(self.0.remove(key)),
            }
        }
        let import = CachedMapping { origin, users: 1, mapping: open()? };
        Ok(self.0.insert(import).map_err(|_| Error::Full("import cache"))?)
    }

    /// The mapping, unless its memory has been replaced.
    pub fn get(&self, key: MappingKey) -> Result<&M, Error> {
        self.0.get(key).map(|import| &import.mapping).ok_or(Error::Stale("imported mapping"))
    }

    /// Gives a use back. The last one drops the mapping.
    pub fn release(&mut self, key: MappingKey) {
        if let Some(import) = self.0.get_mut(key) {
            import.users -= 1;
            if import.users == 0 {
                self.0.remove(key);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    type Cache = ImportCache<Rc<()>, heapless::Vec<Slot<CachedMapping<Rc<()>>>, 4>>;
    const ORIGIN: AllocationId = AllocationId { owner: 1, base: 0x1000, buffer_id: 7 };

    #[test]
    fn users_share_one_mapping_until_the_last_leaves() {
        let (mut cache, mapping) = (Cache::default(), Rc::new(()));
        let first = cache.acquire::<Error>(ORIGIN, || Ok(mapping.clone())).unwrap();
        let second = cache.acquire::<Error>(ORIGIN, || panic!("opened twice")).unwrap();
        cache.release(first);
        assert_eq!(Rc::strong_count(&mapping), 2);
        cache.release(second);
        assert_eq!(Rc::strong_count(&mapping), 1);
    }

    #[test]
    fn a_reused_address_closes_the_old_mapping_before_opening_the_new() {
        let (mut cache, old) = (Cache::default(), Rc::new(()));
        let stale = cache.acquire::<Error>(ORIGIN, || Ok(old.clone())).unwrap();
        let other_owner =
            cache.acquire::<Error>(AllocationId { owner: 2, ..ORIGIN }, || Ok(Rc::new(()))).unwrap();
        let open = || {
            assert_eq!(Rc::strong_count(&old), 1);
            Ok(Rc::new(()))
        };
        let fresh = cache.acquire::<Error>(AllocationId { buffer_id: 8, ..ORIGIN }, open).unwrap();
        assert!(cache.get(stale).is_err());
        cache.release(stale);
        assert!(cache.get(fresh).is_ok() && cache.get(other_owner).is_ok());
    }
}

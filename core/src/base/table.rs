//! A generation-checked table: a key stops working when its entry is removed, even if the slot is reused.

use core::marker::PhantomData;
use core::ops::DerefMut;

/// A sequence that the caller provides, of fixed or growing capacity.
pub trait Storage<T>: DerefMut<Target = [T]> {
    /// Appends `item`, or hands it back when there is no room.
    fn append(&mut self, item: T) -> Result<(), T>;

    /// Grows ahead of need, so that appending up to this length allocates nothing. False if it has no room for that.
    fn make_room(&mut self, _len: usize) -> bool {
        true
    }
}

impl<T, const N: usize> Storage<T> for heapless::Vec<T, N> {
    fn append(&mut self, item: T) -> Result<(), T> {
        self.push(item)
    }
}

/// Declares the key type of one kind of table, so that no other table's key can be passed for it.
///
/// A table never gives out a key whose bits are zero, so a key can stand in for a C pointer.
#[macro_export]
macro_rules! key {
    ($(#[$attribute:meta])* $visibility:vis struct $name:ident;) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        $visibility struct $name(u64);

        impl $crate::base::table::TableKey for $name {
            fn to_bits(self) -> u64 {
                self.0
            }

            fn from_bits(bits: u64) -> Self {
                Self(bits)
            }
        }
    };
}

/// Names one entry of a [`Table`]. Declare a type for it with [`key!`](crate::key).
pub trait TableKey: Copy {
    /// The key as one word: the slot's generation, then its index.
    fn to_bits(self) -> u64;

    /// Any word makes a key; the table decides whether it names anything.
    fn from_bits(bits: u64) -> Self;
}

fn key_of<K: TableKey>(index: u32, generation: u32) -> K {
    K::from_bits(u64::from(generation) << 32 | u64::from(index))
}

fn index_and_generation(key: impl TableKey) -> (u32, u32) {
    (key.to_bits() as u32, (key.to_bits() >> 32) as u32)
}

/// One place in a table's storage.
pub struct Slot<T> {
    generation: u32,
    next_vacant: Option<u32>,
    value: Option<T>,
}

/// Values addressed by keys of type `K`, with constant-time insertion, lookup and removal.
pub struct Table<K, T, S> {
    slots: S,
    vacant: Option<u32>,
    values: PhantomData<(K, T)>,
}

impl<K, T, S: Default> Default for Table<K, T, S> {
    fn default() -> Self {
        Self { slots: S::default(), vacant: None, values: PhantomData }
    }
}

impl<K: TableKey, T, S: Storage<Slot<T>>> Table<K, T, S> {
    /// Stores `value`, or hands it back when the storage is full.
    pub fn insert(&mut self, value: T) -> Result<K, T> {
        let index = match self.vacant {
            Some(index) => index,
            None => {
                let Ok(index) = u32::try_from(self.slots.len()) else { return Err(value) };
                if self.slots.append(Slot { generation: 1, next_vacant: None, value: None }).is_err() {
                    return Err(value);
                }
                index
            }
        };
        let slot = &mut self.slots[index as usize];
        self.vacant = slot.next_vacant.take();
        slot.value = Some(value);
        Ok(key_of(index, slot.generation))
    }

    /// Makes room for so many entries in all.
    pub fn reserve(&mut self, entries: usize) -> Result<(), crate::Error> {
        if self.slots.make_room(entries) { Ok(()) } else { Err(crate::Error::Full("memory for a table")) }
    }

    /// The entry, if `key` is still good.
    pub fn get(&self, key: K) -> Option<&T> {
        let (index, generation) = index_and_generation(key);
        self.slots.get(index as usize).filter(|slot| slot.generation == generation)?.value.as_ref()
    }

    /// The entry, if `key` is still good.
    pub fn get_mut(&mut self, key: K) -> Option<&mut T> {
        self.slot_mut(key)?.value.as_mut()
    }

    /// Takes the entry out. Every copy of `key` is stale from then on.
    pub fn remove(&mut self, key: K) -> Option<T> {
        let vacant = self.vacant;
        let slot = self.slot_mut(key)?;
        let value = slot.value.take()?;
        slot.generation = slot.generation.checked_add(1).unwrap_or(1);
        slot.next_vacant = vacant;
        self.vacant = Some(index_and_generation(key).0);
        Some(value)
    }

    /// Every entry with its key.
    pub fn iter(&self) -> impl Iterator<Item = (K, &T)> {
        self.slots
            .iter()
            .zip(0..)
            .filter_map(|(slot, index)| Some((key_of(index, slot.generation), slot.value.as_ref()?)))
    }

    /// The first entry at or after a position, which then moves past it. This walks a table that may change meanwhile.
    pub fn next_from(&self, position: &mut usize) -> Option<&T> {
        self.slots.get(*position..)?.iter().find_map(|slot| {
            *position += 1;
            slot.value.as_ref()
        })
    }

    /// The key of the first entry that `wanted` accepts.
    pub fn find(&self, mut wanted: impl FnMut(&T) -> bool) -> Option<K> {
        self.iter().find(|(_, value)| wanted(value)).map(|(key, _)| key)
    }

    fn slot_mut(&mut self, key: K) -> Option<&mut Slot<T>> {
        let (index, generation) = index_and_generation(key);
        self.slots.get_mut(index as usize).filter(|slot| slot.generation == generation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    key! {
        struct Key;
    }

    type Two = Table<Key, char, heapless::Vec<Slot<char>, 2>>;

    #[test]
    fn a_reused_slot_does_not_answer_to_the_old_key() {
        let mut table = Two::default();
        let old = table.insert('a').unwrap();
        assert_eq!(table.remove(old), Some('a'));
        let new = table.insert('b').unwrap();
        assert_eq!(index_and_generation(new).0, index_and_generation(old).0);
        assert_eq!((table.get(old), table.get(new)), (None, Some(&'b')));
        assert_eq!(table.remove(old), None);
    }

    #[test]
    fn a_full_table_hands_the_value_back() {
        let mut table = Two::default();
        let first = table.insert('a').unwrap();
        table.insert('b').unwrap();
        assert_eq!(table.insert('c'), Err('c'));
        table.remove(first);
        assert!(table.insert('c').is_ok());
    }

    #[test]
    fn null_is_never_a_key() {
        let mut table = Two::default();
        table.insert('a').unwrap();
        table.slots[0].generation = u32::MAX;
        table.remove(table.find(|_| true).unwrap());
        assert_ne!(table.insert('b').unwrap().to_bits(), 0);
        assert_eq!(table.get(Key::from_bits(0)), None);
    }
}

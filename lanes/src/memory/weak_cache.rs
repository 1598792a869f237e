//! Shares a value among its users, for as long as it has any.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};

use putlane_platform::lock;

pub struct WeakCache<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K, V> Default for WeakCache<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V> WeakCache<K, V> {
    pub fn get(&self, key: &K) -> Option<Arc<V>> {
        lock(&self.0).get(key)?.upgrade()
    }

    /// Values are made with no lock held. Of two threads that race, each keeps its own, and later users get the last.
    pub fn insert(&self, key: K, value: V) -> Arc<V> {
        let (value, mut entries) = (Arc::new(value), lock(&self.0));
        if entries.len() == entries.capacity() {
            entries.retain(|_, value| value.strong_count() > 0);
        }
        entries.insert(key, Arc::downgrade(&value));
        value
    }
}

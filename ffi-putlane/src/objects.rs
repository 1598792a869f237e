//! The objects that the handles stand for.

use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use putlane_api::{Collectives, Group, Import, Map, Result, Window};
use putlane_core::Error::{Full, Stale};
use putlane_core::base::table::TableKey;
use putlane_platform::storage::GrowingTable;

pub enum Object {
    Group(Group),
    Window(Arc<Window>),
    Map(Arc<Map>),
    Import(Arc<Import>),
    Collectives(Arc<Collectives>),
}

impl Object {
    fn group(&self) -> &Group {
        match self {
            Self::Group(group) => group,
            Self::Window(window) => window.group(),
            Self::Map(map) => map.group(),
            Self::Import(import) => import.group(),
            Self::Collectives(collectives) => collectives.group(),
        }
    }
}

putlane_core::key! {
    struct ObjectKey;
}

static OBJECTS: LazyLock<RwLock<GrowingTable<ObjectKey, Object>>> = LazyLock::new(RwLock::default);

fn key<T>(handle: *mut T) -> ObjectKey {
    ObjectKey::from_bits(handle.addr() as u64)
}

pub fn add<T>(object: Object) -> Result<*mut T> {
    let added = OBJECTS.write().unwrap_or_else(PoisonError::into_inner).insert(object);
    Ok(std::ptr::without_provenance_mut(added.map_err(|_| Full("table of handles"))?.to_bits() as usize))
}

/// What `pick` makes of a handle's object. It holds up the making and ending of handles, so it must not wait.
#[inline]
pub fn find<T, R>(handle: *mut T, name: &'static str, pick: impl FnOnce(&Object) -> Option<R>) -> Result<R> {
    OBJECTS
        .read()
        .unwrap_or_else(PoisonError::into_inner)
        .get(key(handle))
        .and_then(pick)
        .ok_or_else(|| Stale(name).into())
}

/// Makes a handle stale. Of two threads that try, one fails.
pub fn remove<T>(handle: *mut T, name: &'static str) -> Result<Object> {
    let removed = OBJECTS.write().unwrap_or_else(PoisonError::into_inner).remove(key(handle));
    Ok(removed.ok_or(Stale(name))?)
}

/// Makes the handles of a group's windows, maps and collectives stale.
pub fn remove_all_of(group: &Group) -> Vec<Object> {
    let mut objects = OBJECTS.write().unwrap_or_else(PoisonError::into_inner);
    let keys: Vec<ObjectKey> =
        objects.iter().filter(|(_, object)| object.group() == group).map(|(key, _)| key).collect();
    keys.into_iter().filter_map(|key| objects.remove(key)).collect()
}

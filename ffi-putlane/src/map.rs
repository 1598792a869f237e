//! Maps: memory that one rank exports and others import.

use std::ffi::c_void;
use std::sync::Arc;

use putlane_api::{Handle, Import, Map, RawPut, Result};
use putlane_platform::boundary::{null, required};

use crate::group::{self, putlane_group_t};
use crate::objects::{self, Object};
use crate::status::{entry, putlane_status_t};

/// Memory that this rank has mapped, or has imported from a handle.
pub struct putlane_map_t;

/// An exported map. It is plain bytes with a version and a checksum, to be copied to other ranks by any means.
#[repr(C)]
pub struct putlane_handle_t {
    /// Opaque.
    pub bytes: [u8; 256],
}

pub fn find_import(map: *mut putlane_map_t) -> Result<Arc<Import>> {
    objects::find(map, "imported map", |object| {
        if let Object::Import(import) = object { Some(import.clone()) } else { None }
    })
}

/// Maps `size` bytes of host or GPU memory, so that the ranks which import it can put into it.
///
/// The memory stays the caller's, and must stay allocated until `putlane_unmap`. The caller owns the map until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_map(
    group: *mut putlane_group_t,
    memory: *mut c_void,
    size: usize,
    map: *mut *mut putlane_map_t,
) -> putlane_status_t {
    entry("putlane_map", || {
        // SAFETY: an output is NULL or writable, and the rest is the caller's promise.
        let (output, map) =
            unsafe { (required(map, "map")?, Map::new_raw(&group::find(group)?, memory.cast(), size)?) };
        *output = objects::add(Object::Map(Arc::new(map)))?;
        Ok(())
    })
}

/// Writes the handle of a map that `putlane_map` made. The handle needs no freeing, and is stale once that is unmapped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_export(
    map: *mut putlane_map_t,
    handle: *mut putlane_handle_t,
) -> putlane_status_t {
    entry("putlane_export", || {
        let pick = |object: &Object| if let Object::Map(map) = object { Some(map.clone()) } else { None };
        // SAFETY: an output is NULL or writable.
        unsafe { required(handle, "handle") }?.bytes = objects::find(map, "local map", pick)?.export()?.0;
        Ok(())
    })
}

/// Imports a handle that a rank of this group has exported. That rank's thread answers, whatever the rank is doing.
///
/// The caller owns the map until `putlane_unmap`. To map a peer's GPU memory, this thread needs a current CUDA
/// context or the group some GPU memory of this rank's; otherwise the puts are relayed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_import(
    group: *mut putlane_group_t,
    handle: *const putlane_handle_t,
    map: *mut *mut putlane_map_t,
) -> putlane_status_t {
    entry("putlane_import", || {
        // SAFETY: each is NULL or valid.
        let (handle, output) =
            unsafe { (handle.as_ref().ok_or_else(|| null("handle"))?, required(map, "map")?) };
        let import = Import::new(&group::find(group)?, &Handle(handle.bytes))?;
        *output = objects::add(Object::Import(Arc::new(import)))?;
        Ok(())
    })
}

/// Starts to copy `size` bytes from `source` to `offset` in an imported map. `putlane_put` has the rules.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_map_put(
    map: *mut putlane_map_t,
    offset: usize,
    source: *const c_void,
    size: usize,
) -> putlane_status_t {
    let put = RawPut { offset, source: source.cast(), len: size, signal: None };
    // SAFETY: the header asks the caller to keep the source readable until the put has landed.
    entry("putlane_map_put", || unsafe { find_import(map)?.target()?.put_raw(put) })
}

/// Ends a map of either kind. It needs no other rank.
///
/// A relayed put that is on its way into the memory or out of it, or arrives later, is dropped and ends the group.
/// A peer that has the memory itself mapped can write it until it hears of this, so order the two with
/// `putlane_barrier`. With GPU memory and a group that has ended, it waits for the work in the CUDA context, as
/// `cudaFree` does. No other thread may be in a call on the map.
#[unsafe(no_mangle)]
pub extern "C" fn putlane_unmap(map: *mut putlane_map_t) -> putlane_status_t {
    entry("putlane_unmap", || {
        objects::find(map, "map", |object| {
            matches!(object, Object::Map(_) | Object::Import(_)).then_some(())
        })?;
        if let Object::Map(map) = objects::remove(map, "map")? {
            map.revoke()?;
        }
        Ok(())
    })
}

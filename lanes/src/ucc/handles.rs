//! The memory handles that the application holds, by the address of their block.

use std::collections::hash_map::Entry;

use putlane_core::control::Invitation;
use putlane_core::ucc::handle::Mapping;
use putlane_platform::{Error, Result};
use rustc_hash::FxHashMap;

/// A context, team, request or memory handle of UCC's, by its address.
pub type Address = usize;
/// Every collective looks up several addresses, so the hash is a cheap one.
pub(super) type AddressMap<T> = FxHashMap<Address, T>;

/// What we keep for one block.
#[derive(Clone, Copy)]
pub struct Handle {
    pub mapping: Mapping,
    /// `None` once the context has been destroyed.
    pub context: Option<Address>,
    /// libucc's own handle; NULL if it had no transport to map with.
    pub native: Address,
    pub is_export: bool,
    /// As the block gives it.
    pub lifeline: [u8; Invitation::BYTES],
}

/// Where a mapping stands, which all its handles share.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Ours,
    Theirs,
    Gone,
}

/// A block is never read again after import, so nothing that happens to it can mislead us.
#[derive(Default)]
pub struct Handles {
    by_block: AddressMap<Handle>,
    /// With the number of blocks that name it.
    by_id: FxHashMap<u64, (Standing, usize)>,
}

impl Handles {
    /// The block must not be in the table.
    pub fn insert(&mut self, block: Address, handle: Handle) {
        let standing = if handle.is_export { Standing::Ours } else { Standing::Theirs };
        self.by_id.entry(handle.mapping.id).or_insert((standing, 0)).1 += 1;
        self.by_block.insert(block, handle);
    }

    pub fn remove(&mut self, block: Address) -> Option<Handle> {
        let handle = self.by_block.remove(&block)?;
        if let Entry::Occupied(mut known) = self.by_id.entry(handle.mapping.id) {
            known.get_mut().1 -= 1;
            if known.get().1 == 0 {
                known.remove();
            }
        }
        Some(handle)
    }

    /// Notes that a mapping's owner has unmapped it.
    pub fn mark_gone(&mut self, id: u64) {
        self.by_id.entry(id).and_modify(|(standing, _)| *standing = Standing::Gone);
    }

    /// Cuts a context's handles off from it, and returns them as they were.
    pub fn orphan(&mut self, context: Address) -> Vec<Handle> {
        let handles = self.by_block.values_mut().filter(|handle| handle.context == Some(context));
        handles
            .map(|handle| std::mem::replace(handle, Handle { context: None, native: 0, ..*handle }))
            .collect()
    }

    #[inline]
    pub fn get(&self, block: Address) -> Option<&Handle> {
        self.by_block.get(&block)
    }

    /// A handle that a collective may use.
    #[inline]
    pub fn usable(&self, block: Address) -> Result<&Handle> {
        self.with_standing(block).map(|(handle, _)| handle)
    }

    /// A usable handle of this process's own memory: its export, or an imported copy.
    #[inline]
    pub fn own(&self, block: Address) -> Result<&Handle> {
        match self.with_standing(block)? {
            (handle, Standing::Ours) => Ok(handle),
            _ => Err(Error::argument("the handle is not of memory that this rank has mapped")),
        }
    }

    #[inline(always)]
    fn with_standing(&self, block: Address) -> Result<(&Handle, Standing)> {
        let handle = self.get(block).ok_or_else(|| unknown_handle(block))?;
        match self.by_id.get(&handle.mapping.id) {
            _ if handle.context.is_none() => Err(Error::argument("the handle's context has been destroyed")),
            Some((Standing::Gone, _)) | None => {
                Err(Error::argument("the handle's owner has unmapped its memory"))
            }
            Some(&(standing, _)) => Ok((handle, standing)),
        }
    }

    /// The lifelines of these blocks, with their ranks. Bad handles have none.
    pub fn lifelines(&self, blocks: &[Address]) -> impl Iterator<Item = (usize, Invitation)> {
        let lifeline = |(rank, &block)| Some((rank, Invitation::decode(&self.get(block)?.lifeline).ok()?));
        blocks.iter().enumerate().filter_map(lifeline)
    }
}

#[cold]
pub fn unknown_handle(block: Address) -> Error {
    Error::argument(format_args!(
        "{block:#x} is not a mapped handle: it was never imported, or is already unmapped"
    ))
}

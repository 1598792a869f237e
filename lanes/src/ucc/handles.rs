//! The memory handles that the application holds, by the address of their block.

use std::collections::hash_map::Entry;

use putlane_core::link::control::ListenHandle;
use putlane_core::ucc::handle::HandleContents;
use putlane_platform::{Error, Result};
use rustc_hash::FxHashMap;

/// A context, team, request or memory handle of UCC's, by its address.
pub type Address = usize;
/// Every collective looks up several addresses, so the hash is a cheap one.
pub(super) type AddressMap<T> = FxHashMap<Address, T>;

/// What we keep for one block.
#[derive(Clone, Copy)]
pub struct Handle {
    pub mapping: HandleContents,
    /// `None` once the context has been destroyed.
    pub context: Option<Address>,
    /// libucc's own handle; NULL if it had no transport to map with.
    pub native: Address,
    pub is_export: bool,
    /// As the block gives it.
    pub lifeline: [u8; ListenHandle::BYTES],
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
    /// Each block has a copy of its mapping's standing, so that a collective needs one look for it.
    by_block: AddressMap<(Handle, Standing)>,
    /// The blocks that name each mapping. No list is empty.
    by_id: FxHashMap<u64, Vec<Address>>,
}

impl Handles {
    /// The block must not be in the table.
    pub fn insert(&mut self, block: Address, handle: Handle) {
        let blocks = self.by_id.entry(handle.mapping.id).or_default();
        let standing = match blocks.first().and_then(|first| self.by_block.get(first)) {
            Some(&(_, standing)) => standing,
            None if handle.is_export => Standing::Ours,
            None => Standing::Theirs,
        };
        blocks.push(block);
        self.by_block.insert(block, (handle, standing));
    }

    pub fn remove(&mut self, block: Address) -> Option<Handle> {
        let (handle, _) = self.by_block.remove(&block)?;
        if let Entry::Occupied(mut blocks) = self.by_id.entry(handle.mapping.id) {
            blocks.get_mut().retain(|&other| other != block);
            if blocks.get().is_empty() {
                blocks.remove();
            }
        }
        Some(handle)
    }

    /// Notes that a mapping's owner has unmapped it.
    pub fn mark_gone(&mut self, id: u64) {
        for &block in self.by_id.get(&id).into_iter().flatten() {
            self.by_block.entry(block).and_modify(|(_, standing)| *standing = Standing::Gone);
        }
    }

    /// Cuts a context's handles off from it, and returns them as they were.
    pub fn orphan(&mut self, context: Address) -> Vec<Handle> {
        let handles = self.by_block.values_mut().map(|(handle, _)| handle);
        handles
            .filter(|handle| handle.context == Some(context))
            .map(|handle| std::mem::replace(handle, Handle { context: None, native: 0, ..*handle }))
            .collect()
    }

    #[inline]
    pub fn get(&self, block: Address) -> Option<&Handle> {
        self.by_block.get(&block).map(|(handle, _)| handle)
    }

    /// A handle that a collective may use.
    #[inline]
    pub fn usable(&self, block: Address) -> Result<&Handle> {
        self.with_standing(block).map(|(handle, _)| handle)
    }

    /// A usable handle of this process's own memory: its export, or an imported copy.
    #[inline(always)]
    pub fn own(&self, block: Address) -> Result<&Handle> {
        match self.with_standing(block)? {
            (handle, Standing::Ours) => Ok(handle),
            _ => Err(Error::argument("the handle is not of memory that this rank has mapped")),
        }
    }

    #[inline(always)]
    fn with_standing(&self, block: Address) -> Result<(&Handle, Standing)> {
        match self.by_block.get(&block).ok_or_else(|| unknown_handle(block))? {
            (Handle { context: None, .. }, _) => {
                Err(Error::argument("the handle's context has been destroyed"))
            }
            (_, Standing::Gone) => Err(Error::argument("the handle's owner has unmapped its memory")),
            (handle, standing) => Ok((handle, *standing)),
        }
    }

    /// The lifelines of these blocks, with their ranks. Bad handles have none.
    pub fn lifelines(&self, blocks: &[Address]) -> impl Iterator<Item = (usize, ListenHandle)> {
        let lifeline = |(rank, &block)| Some((rank, ListenHandle::decode(&self.get(block)?.lifeline).ok()?));
        blocks.iter().enumerate().filter_map(lifeline)
    }
}

#[cold]
pub fn unknown_handle(block: Address) -> Error {
    Error::argument(format_args!(
        "{block:#x} is not a mapped handle: it was never imported, or is already unmapped"
    ))
}

//! Maps: memory that one rank exports and others import.

use std::fmt;

use putlane_core::memory::region::Span;
use putlane_lanes::group::blocking::{self as engine, HANDLE_BYTES};

use crate::buffer::{Buffer, owned};
use crate::error::{Error, Result};
use crate::group::Group;
use crate::process::ProcessBound;
use crate::target::Target;

/// An exported map. It is plain bytes with a version and a checksum, to be copied to other ranks by any means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub [u8; HANDLE_BYTES]);

/// Memory of this rank's that the ranks which import it can put into. Making and dropping it need no other rank.
///
/// A relayed put that is on its way when it is dropped, or arrives later, ends the group. So pass a barrier first.
///
/// ```
/// # use putlane_api::{Buffer, Group, Import, Map};
/// # let group = Group::join(0, 1, std::time::Duration::from_secs(10), |ours, all| Ok(all.copy_from_slice(ours)))?;
/// let map = Map::new(&group, Buffer::host(4)?)?;
/// let import = Import::new(&group, &map.export()?)?;
/// import.target()?.put(0, b"data", None)?;
/// group.barrier()?;
///
/// let mut landed = [0; 4];
/// map.read(0, &mut landed)?;
/// assert_eq!(&landed, b"data");
/// drop(map);
/// assert!(import.target()?.put(0, b"late", None).is_err());
/// # Ok::<(), putlane_api::Error>(())
/// ```
pub struct Map {
    // The fields are dropped in this order.
    map: ProcessBound<engine::Map>,
    buffer: Option<Buffer>,
    group: Group,
}

impl Map {
    /// Maps `buffer` for export.
    pub fn new(group: &Group, buffer: Buffer) -> Result<Self> {
        buffer.part(0..0)?;
        // SAFETY: the map keeps the buffer until its own part has been dropped.
        let mut map = unsafe { Self::new_raw(group, buffer.as_ptr(), buffer.size()) }?;
        map.buffer = Some(buffer);
        Ok(map)
    }

    /// Maps host or GPU memory that the caller keeps, for export.
    ///
    /// # Safety
    /// The memory must stay allocated until the map has been dropped and no put of this process is writing it. No
    /// reference into it may be alive while a peer may write there.
    pub unsafe fn new_raw(group: &Group, memory: *mut u8, len: usize) -> Result<Self> {
        // SAFETY: the caller keeps the memory allocated until the map has been dropped.
        let map =
            unsafe { engine::Map::new(group.engine()?, Span { base: memory as u64, len: len as u64 }) }?;
        Ok(Self { map: ProcessBound::new(map), buffer: None, group: group.clone() })
    }

    /// The group that it belongs to.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// The handle from which any member of the group can import it.
    pub fn export(&self) -> Result<Handle> {
        Ok(Handle(self.map.get("map")?.export()?))
    }

    /// Fills `bytes` from `offset`.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        owned(self.buffer.as_ref())?.read(offset, bytes)
    }

    /// Copies `bytes` to `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        owned(self.buffer.as_ref())?.write_shared(offset, bytes)
    }

    /// Ends the map now, as dropping it would.
    pub fn revoke(&self) -> Result<()> {
        self.map.get("map")?.revoke();
        Ok(())
    }
}

impl fmt::Debug for Map {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Map")
            .field("group", &self.group)
            .field("buffer", &self.buffer)
            .finish_non_exhaustive()
    }
}

/// A map of any member's, this one's included.
pub struct Import {
    import: ProcessBound<engine::ImportedMap>,
    group: Group,
}

impl Import {
    /// Imports a handle. Its owner's thread answers, whatever that rank is doing.
    ///
    /// To map a peer's GPU memory, this thread needs a current CUDA context or the group some GPU memory of this
    /// rank's. Otherwise the puts are relayed.
    pub fn new(group: &Group, handle: &Handle) -> Result<Self> {
        let import = engine::ImportedMap::new(group.engine()?, &handle.0)?.ok_or(Error::TimedOut)?;
        Ok(Self { import: ProcessBound::new(import), group: group.clone() })
    }

    /// The group that it belongs to.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// The memory, to put into.
    #[inline]
    pub fn target(&self) -> Result<Target<'_>> {
        let import = self.import.get("map")?;
        Ok(Target { group: &import.group, target: &import.target })
    }
}

impl fmt::Debug for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Import").field("group", &self.group).field("target", &self.target().ok()).finish()
    }
}

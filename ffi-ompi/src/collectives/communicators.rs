//! What is kept of each communicator, as an attribute of it: its id, and this rank's ballot.
//!
//! An id follows from the parent's and from the order in which that had its children. So the ranks agree on it without a
//! message, which a rank that lacks the shim would take for the program's own.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use putlane_core::base::codec::digest;
use putlane_core::collective::MAX_RANKS;
use putlane_core::ompi::operands::Mpi;
use putlane_core::ompi::requests::SUCCESS;
use putlane_core::ompi::vote::{Ballot, CommId, Slot};
use putlane_platform::{Result, lock};
use rustc_hash::FxHashMap;

use super::board::Board;
use crate::library::{self, Library};
use crate::symbols::functions;

type OnCopy = unsafe extern "C" fn(usize, c_int, usize, Attribute, *mut Attribute, *mut c_int) -> c_int;
type OnDelete = unsafe extern "C" fn(usize, c_int, Attribute, usize) -> c_int;
type Attribute = *mut Communicator;

functions! {
    CREATE_KEY: unsafe extern "C" fn(OnCopy, OnDelete, *mut c_int, usize) -> c_int = c"PMPI_Comm_create_keyval";
    SET: unsafe extern "C" fn(usize, c_int, Attribute) -> c_int = c"PMPI_Comm_set_attr";
    GET: unsafe extern "C" fn(usize, c_int, *mut Attribute, *mut c_int) -> c_int = c"PMPI_Comm_get_attr";
    GROUP: unsafe extern "C" fn(usize, *mut usize) -> c_int = c"PMPI_Comm_group";
    TRANSLATE: unsafe extern "C" fn(usize, c_int, *const c_int, usize, *mut c_int) -> c_int =
        c"PMPI_Group_translate_ranks";
    FREE_GROUP: unsafe extern "C" fn(*mut usize) -> c_int = c"PMPI_Group_free";
}

/// The kind of the children that all ranks of their parent make together.
const OF_ALL_RANKS: u64 = 0;
/// In an entry of [`RECENT`], below the handle: the index of a slot, or this for none.
const NO_SLOT: u64 = 0xffff;

/// The slots of the communicators that were voted on last, by their handles. It forgets whatever collides.
static RECENT: [AtomicU64; 256] = [const { AtomicU64::new(0) }; 256];

#[inline(always)]
fn recent(comm: usize) -> &'static AtomicU64 {
    &RECENT[(comm as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) as usize >> 56]
}

/// This rank among those of a communicator, which are all on this machine and have the shim.
pub struct Voter {
    pub ballot: Mutex<Ballot<'static>>,
    slot: usize,
    /// Their ranks in `MPI_COMM_WORLD`.
    pub members: Vec<c_int>,
}

struct Communicator {
    /// One that does not descend from `MPI_COMM_WORLD` or `MPI_COMM_SELF` has none.
    id: Option<CommId>,
    /// How many it has had of each kind.
    children: Mutex<FxHashMap<u64, u64>>,
    voter: OnceLock<Option<Voter>>,
}

impl Communicator {
    fn attribute(id: Option<CommId>) -> Attribute {
        Box::into_raw(Box::new(Self { id, children: Mutex::default(), voter: OnceLock::new() }))
    }

    fn next_child(&self, kind: u64) -> Option<CommId> {
        let (id, mut children) = (self.id?, lock(&self.children));
        let count = children.entry(kind).or_default();
        *count += 1;
        Some(id.child(kind, *count - 1))
    }
}

/// Runs in each way of duplicating a communicator.
unsafe extern "C" fn on_copy(
    _: usize,
    _: c_int,
    _: usize,
    parent: Attribute,
    child: *mut Attribute,
    is_copied: *mut c_int,
) -> c_int {
    // SAFETY: Open MPI passes an attribute of ours, and live outputs.
    unsafe { (*child, *is_copied) = (Communicator::attribute((*parent).next_child(OF_ALL_RANKS)), 1) };
    SUCCESS
}

unsafe extern "C" fn on_delete(comm: usize, _: c_int, attribute: Attribute, _: usize) -> c_int {
    recent(comm).store(0, Relaxed);
    // SAFETY: Open MPI passes an attribute of ours, once, when no call is using its communicator.
    drop(unsafe { Box::from_raw(attribute) });
    SUCCESS
}

pub struct Communicators {
    board: Board,
    own_slots: &'static [Slot],
    key: c_int,
    world: usize,
}

impl Communicators {
    /// MPI must have just started. `None` if the board does not show this rank.
    pub fn start(library: &Library, board: Board) -> Result<Option<Self>> {
        let (world, mut key) = (library::predefined(c"ompi_mpi_comm_world")?, 0);
        let Some(own_slots) = library.group(world).and_then(|group| board.slots(group.rank as i32)) else {
            return Ok(None);
        };
        // SAFETY: MPI is running, and the functions live as long as the process.
        unsafe {
            CREATE_KEY.get()?(on_copy, on_delete, &mut key, 0);
            SET.get()?(world, key, Communicator::attribute(Some(CommId::WORLD)));
            SET.get()?(
                library::predefined(c"ompi_mpi_comm_self")?,
                key,
                Communicator::attribute(Some(CommId::SELF)),
            );
        }
        Ok(Some(Self { board, own_slots, key, world }))
    }

    /// Abstains from the next vote on a communicator, if it has votes. False if [`Self::voter`] must find that out.
    #[inline(always)]
    pub fn abstain_at_once(&self, comm: usize) -> bool {
        let entry = recent(comm).load(Relaxed);
        let is_known = entry >> 16 == comm as u64 && entry != 0;
        if is_known && let Some(slot) = self.own_slots.get((entry & NO_SLOT) as usize) {
            slot.abstain();
        }
        is_known
    }

    /// This rank's part in the votes on a communicator, if it has votes.
    ///
    /// # Safety
    /// The communicator must stay live for as long as the result is used.
    pub unsafe fn voter(&self, library: &Library, comm: usize) -> Result<Option<&Voter>> {
        // SAFETY: the caller keeps the communicator live.
        let (known, members) = unsafe { (self.find(comm)?, || self.members(library, comm)) };
        let open = || {
            let (id, members) = (known.id?, members()?);
            let rows = members.iter().map(|&rank| self.board.slots(rank)).collect::<Option<Vec<_>>>()?;
            let peers = rows.into_iter().filter(|row| !std::ptr::eq(*row, self.own_slots));
            let (slot, ballot) = Ballot::open(id, self.own_slots, peers)?;
            Some(Voter { ballot: Mutex::new(ballot), slot, members })
        };
        let voter = known.voter.get_or_init(open).as_ref();
        recent(comm).store((comm as u64) << 16 | voter.map_or(NO_SLOT, |voter| voter.slot as u64), Relaxed);
        Ok(voter)
    }

    /// Gives its id to what a call has made of `parent`. With a `tag`, only the child's own ranks have made the call.
    ///
    /// # Safety
    /// The parent must be live, and the child live or `MPI_COMM_NULL`.
    pub unsafe fn adopt(
        &self,
        library: &Library,
        parent: usize,
        child: usize,
        tag: Option<c_int>,
    ) -> Result<()> {
        // SAFETY: the caller has promised the communicators, and the new attribute is the child's alone.
        unsafe {
            let among = |tag: c_int| {
                let ranks =
                    Vec::from_iter(self.members(library, child)?.into_iter().flat_map(c_int::to_le_bytes));
                Some(digest(tag as u64, &ranks))
            };
            let parent = self.find(parent)?;
            let id = tag.map_or(Some(OF_ALL_RANKS), among).and_then(|kind| parent.next_child(kind));
            if id.is_some() && library.group(child).is_some() {
                SET.get()?(child, self.key, Communicator::attribute(id));
            }
        }
        Ok(())
    }

    /// One that we have not seen being made gets an attribute now, whose end shows that its handle is free again.
    ///
    /// # Safety
    /// The communicator must stay live for as long as the result is used.
    unsafe fn find(&self, comm: usize) -> Result<&Communicator> {
        static ADDING: Mutex<()> = Mutex::new(());
        let (get, set) = (GET.get()?, SET.get()?);
        let look = || {
            let (mut attribute, mut is_set) = (std::ptr::null_mut(), 0);
            // SAFETY: the caller keeps the communicator live, and the outputs are live locals.
            unsafe { get(comm, self.key, &mut attribute, &mut is_set) };
            (is_set != 0).then_some(attribute)
        };
        let add = || {
            let _alone = lock(&ADDING);
            look().unwrap_or_else(|| {
                let attribute = Communicator::attribute(None);
                // SAFETY: the caller keeps the communicator live.
                unsafe { set(comm, self.key, attribute) };
                attribute
            })
        };
        // SAFETY: an attribute lives as long as its communicator.
        Ok(unsafe { &*look().unwrap_or_else(add) })
    }

    /// The ranks in `MPI_COMM_WORLD` of a communicator that is small enough for the kernels.
    fn members(&self, library: &Library, comm: usize) -> Option<Vec<c_int>> {
        let shape =
            library.group(comm).filter(|shape| shape.remote_size.is_none() && shape.size <= MAX_RANKS)?;
        let (ranks, mut groups) = (Vec::from_iter(0..shape.size as c_int), [0; 2]);
        let (mut members, group, free) = (ranks.clone(), GROUP.get().ok()?, FREE_GROUP.get().ok()?);
        // SAFETY: the library has found the handle to be a communicator's, and both lists have an entry for each rank.
        unsafe {
            group(comm, &mut groups[0]);
            group(self.world, &mut groups[1]);
            TRANSLATE.get().ok()?(
                groups[0],
                ranks.len() as c_int,
                ranks.as_ptr(),
                groups[1],
                members.as_mut_ptr(),
            );
            groups.iter_mut().for_each(|group| _ = free(group));
        }
        Some(members)
    }
}

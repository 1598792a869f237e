//! The allgather, run by libucc, in which a team's ranks learn each other's invitations.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use putlane_core::greeting::Invitation;
use putlane_core::ucc::call::Call;
use putlane_lanes::Runtime;
use putlane_lanes::mesh::Mesh;
use putlane_platform::{Error, ErrorKind, Result};

use crate::abi::{self, Address, BufferInfo, CollectiveArgs, Status};
use crate::team::Place;

/// A rank's invitation, which is zeros if it could not start, and how many descriptors it has to spare.
const CARD: usize = Invitation::BYTES + size_of::<u32>();
/// The most descriptors that a mesh takes, which it does on `ucx`: for itself, and for each peer.
const DESCRIPTORS: (usize, usize) = (32, 24);

pub struct Introduction {
    /// Our card, then everyone's.
    cards: Vec<u8>,
    /// libucc's request, which is finalized with the team.
    pub request: Address,
}

impl Introduction {
    /// Listens for the other ranks. The request is for the caller to make, from [`Self::arguments`].
    pub fn new(runtime: Result<Arc<Runtime>>, place: Place) -> (Self, Result<Mesh>) {
        let mut cards = vec![0; (place.size + 1) * CARD];
        let mesh =
            runtime.and_then(|runtime| Mesh::new(&runtime, place.rank)).map(|(mut mesh, invitation)| {
                mesh.expect(place.size);
                cards[..Invitation::BYTES].copy_from_slice(&invitation.encode());
                mesh
            });
        cards[Invitation::BYTES..CARD].copy_from_slice(&spare_descriptors().to_le_bytes());
        (Self { cards, request: 0 }, mesh)
    }

    pub fn arguments(&mut self) -> CollectiveArgs {
        let (ours, all) = self.cards.split_at_mut(CARD);
        CollectiveArgs::new(Call::ALLGATHER, [ours, all].map(BufferInfo::host_bytes))
    }

    /// Whether libucc may still write the cards. It cannot cancel a request.
    pub fn is_running(&self) -> bool {
        self.status() > abi::OK
    }

    pub fn invitations(&self) -> Result<Vec<Invitation>> {
        let lost = |reason| Error::new(ErrorKind::Remote, reason);
        if self.status() != abi::OK {
            return Err(lost(format!("libucc's allgather of addresses failed with {}", self.status())));
        }
        let decode = |(rank, card)| {
            Invitation::decode(card).map_err(|_| lost(format!("rank {rank} could not start this putlane")))
        };
        self.everyones().map(decode).collect()
    }

    /// Adds the likely cause to a failure to connect. A rank that is out of descriptors cannot say so itself.
    pub fn explain(&self, error: Error) -> Error {
        if self.status() != abi::OK {
            return error;
        }
        let spare = |(rank, card): (usize, &[u8])| Some((u32::from_le_bytes(*card.last_chunk()?), rank));
        let most = DESCRIPTORS.0 + DESCRIPTORS.1 * (self.everyones().count() - 1);
        match self.everyones().filter_map(spare).min().filter(|&(spare, _)| (spare as usize) < most) {
            Some((spare, rank)) => Error::new(
                error.kind,
                format_args!(
                    "{error} (`ulimit -n` left rank {rank} only {spare} descriptors to connect with)"
                ),
            ),
            None => error,
        }
    }

    fn everyones(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.cards.chunks(CARD).skip(1).enumerate()
    }

    fn status(&self) -> Status {
        // SAFETY: a request starts with its status, which libucc sets once the data has come.
        unsafe { AtomicI32::from_ptr(self.request as *mut i32) }.load(Ordering::Acquire)
    }
}

/// The greatest number if it is not known.
fn spare_descriptors() -> u32 {
    let open = match std::fs::read_dir("/proc/self/fd") {
        // One of them is the listing's own.
        Ok(entries) => entries.count().saturating_sub(1),
        Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => return 0,
        Err(_) => return u32::MAX,
    };
    let mut limits = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the structure is a live local.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limits) };
    limits.rlim_cur.saturating_sub(open as u64).try_into().unwrap_or(u32::MAX)
}

//! What each rank of a team gives to the allgather in which the ranks first meet.

use crate::link::control::ListenHandle;

/// The most descriptors that a mesh takes, which it does between machines: for itself, and for each peer.
const OWN_DESCRIPTORS: usize = 32;
const DESCRIPTORS_PER_PEER: usize = 24;

/// One rank's part. It starts with a listen handle, whose version covers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RankInfo {
    /// `None` if the rank could not start, or runs another version.
    pub listen_handle: Option<ListenHandle>,
    pub spare_descriptors: u32,
}

impl RankInfo {
    /// Every version must use the same, since it is the allgather's size.
    pub const BYTES: usize = ListenHandle::BYTES + size_of::<u32>();

    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut out = [0; Self::BYTES];
        if let Some(listen_handle) = self.listen_handle {
            out[..ListenHandle::BYTES].copy_from_slice(&listen_handle.encode());
        }
        out[ListenHandle::BYTES..].copy_from_slice(&self.spare_descriptors.to_le_bytes());
        out
    }

    pub fn decode(bytes: &[u8; Self::BYTES]) -> Self {
        let spare = core::array::from_fn(|index| bytes[ListenHandle::BYTES + index]);
        Self { listen_handle: ListenHandle::decode(bytes).ok(), spare_descriptors: u32::from_le_bytes(spare) }
    }
}

/// The rank with the fewest descriptors to spare, and their number, if they may be too few to connect with.
pub fn short_of_descriptors(ranks: impl ExactSizeIterator<Item = RankInfo>) -> Option<(usize, u32)> {
    let needed = OWN_DESCRIPTORS + DESCRIPTORS_PER_PEER * ranks.len().saturating_sub(1);
    let fewest = ranks.map(|info| info.spare_descriptors).enumerate().min_by_key(|&(_, spare)| spare);
    fewest.filter(|&(_, spare)| (spare as usize) < needed)
}

//! Chooses the lane and the route for each pair of source and destination.

use core::ops::Range;

use crate::base::lanes::{LaneId, LaneSet};
use crate::memory::region::MemoryKind::{self, Gpu, Host};
use crate::put::ring::{PostedBuffer, Route};

/// From this size on, copy threads share a host piece. A shorter one is copied sooner than it is handed over.
pub const SHARED_PIECE: u32 = 64 << 10;
/// The longest staged piece between machines, which travels in one packet.
pub const NETWORK_PIECE: u32 = 32 << 10;
/// A driver call costs as much as moving 250 KiB over PCIe, so DMA pieces are large.
const DMA_PIECE: u32 = 1 << 20;

/// Threads that pull from the same 2 MiB wait for one lock of the kernel's. So these lengths are faster staged, where both
/// sides have threads to share the copies.
const FASTER_STAGED: Range<u64> = 512 << 10..4 << 20;

/// Why a better lane or route was not taken.
pub type Refusal = &'static str;

/// What a connection knows when it routes a message.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// The lane that carries its records.
    pub control: LaneId,
    /// The lanes that the settings allow.
    pub enabled: LaneSet,
    /// The receiver may poll any buffer of up to this size while it is written.
    pub polled_up_to: u64,
    /// The shortest message that the receiver pulls, if it can.
    pub pull_from: Option<u64>,
    /// Whether every rank of the machine has copy threads, and cores for them.
    pub has_spare_cores: bool,
    /// Whether the sender has a queue on a GPU.
    pub has_gpu: bool,
    /// Whether the control lane can put from GPU memory and into it, and into the receiver's staging ring.
    pub has_rails: bool,
}

impl Conditions {
    /// The lane on which `len` bytes can be put straight into the target, provided that its import succeeds.
    pub fn direct(&self, source: MemoryKind, target: &PostedBuffer, len: u64) -> Result<LaneId, Refusal> {
        let is_exported = target.region != 0;
        if !self.control.is_local() {
            // A network writes a put in no promised order, and answers each with a packet of its own.
            let is_worthwhile = target.span.len > self.polled_up_to && len > NETWORK_PIECE.into();
            // A put spares GPU memory a copy, however short it is. NCCL's own transport trusts one with LL data too.
            let has_gpu_side = source == Gpu || target.kind == Gpu;
            let is_direct = is_exported && if has_gpu_side { self.has_rails } else { is_worthwhile };
            return if is_direct { Ok(self.control) } else { Err("the peer does not share PUTLANE_DIR") };
        }
        match target.kind {
            Host if is_exported && source == Host => Ok(LaneId::Shm),
            Host => Err("the destination is host memory"),
            Gpu if !self.enabled.has(LaneId::Cuda) => Err("PUTLANE_LANES lacks cuda"),
            Gpu if !is_exported => Err("the peer does not export the destination"),
            Gpu if source == Host && !self.has_gpu => Err("this side has no GPU buffers"),
            Gpu => Ok(LaneId::Cuda),
        }
    }

    /// The lane and the route of `len` bytes at `address` that cannot be put straight into their target.
    pub fn indirect<P>(
        &self,
        source: MemoryKind,
        address: u64,
        target: MemoryKind,
        len: u64,
    ) -> (LaneId, Route<P>) {
        let lane = staged_lane(self.control, source, target);
        let is_pullable = self.pull_from.is_some_and(|least| len >= least);
        let piece = match lane {
            LaneId::Shm if is_pullable && !(self.has_spare_cores && FASTER_STAGED.contains(&len)) => {
                return (lane, Route::Pulled(address));
            }
            // These are small enough that both sides copy at once and from cache.
            LaneId::Shm if len < SHARED_PIECE.into() => SHARED_PIECE / 2,
            LaneId::Shm if len <= 256 << 10 => SHARED_PIECE,
            LaneId::Shm => 2 * SHARED_PIECE,
            LaneId::CudaStaged => DMA_PIECE,
            _ if self.stages_by_put(source, target, len) => DMA_PIECE,
            _ => NETWORK_PIECE,
        };
        (lane, Route::Staged { piece })
    }

    /// Whether a staged message is put into the receiver's ring, and not carried in packets. That locks the ring's
    /// pages, so it is done only where a GPU needs large pieces.
    pub fn stages_by_put(&self, source: MemoryKind, target: MemoryKind, len: u64) -> bool {
        self.has_rails && (source == Gpu || (target == Gpu && len > NETWORK_PIECE.into()))
    }
}

/// The lane of a message that is staged on a connection with this control lane.
pub fn staged_lane(control: LaneId, source: MemoryKind, target: MemoryKind) -> LaneId {
    match (source, target) {
        _ if !control.is_local() => control,
        (Host, Host) => LaneId::Shm,
        _ => LaneId::CudaStaged,
    }
}

/// The lane of puts into memory of this kind that the origin has mapped.
pub fn mapped_lane(kind: MemoryKind) -> LaneId {
    if kind == Gpu { LaneId::Cuda } else { LaneId::Shm }
}

/// Whether the origin of one-sided puts should try to map a peer's memory. Otherwise its puts are relayed.
pub fn may_map(control: LaneId, enabled: LaneSet, kind: MemoryKind) -> Result<(), Refusal> {
    match kind {
        _ if !control.is_local() => Err("it does not share PUTLANE_DIR"),
        _ if enabled.has(mapped_lane(kind)) => Ok(()),
        Host => Err("PUTLANE_LANES lacks shm"),
        Gpu => Err("PUTLANE_LANES lacks cuda"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::lanes::LaneId::{Cuda, CudaStaged, Shm, Ucx};
    use crate::memory::region::Span;

    fn on(control: LaneId) -> Conditions {
        let enabled = LaneId::ALL.iter().fold(LaneSet::default(), |set, &lane| set.with(lane));
        Conditions {
            control,
            enabled,
            polled_up_to: 64 << 10,
            pull_from: None,
            has_spare_cores: false,
            has_gpu: true,
            has_rails: false,
        }
    }

    fn exported(kind: MemoryKind, len: u64) -> PostedBuffer {
        PostedBuffer { tag: 0, span: Span { base: 4096, len }, kind, region: 1 }
    }

    #[test]
    fn on_one_machine_only_an_exported_target_is_written_directly() {
        for (source, kind, lane) in
            [(Host, Host, Some(Shm)), (Gpu, Host, None), (Host, Gpu, Some(Cuda)), (Gpu, Gpu, Some(Cuda))]
        {
            assert_eq!(on(Shm).direct(source, &exported(kind, 8), 8).ok(), lane);
            assert!(on(Shm).direct(source, &PostedBuffer { region: 0, ..exported(kind, 8) }, 8).is_err());
        }
        assert!(Conditions { has_gpu: false, ..on(Shm) }.direct(Host, &exported(Gpu, 8), 8).is_err());
        let staged_only = Conditions { enabled: LaneSet::default().with(CudaStaged), ..on(Shm) };
        assert_eq!(staged_only.direct(Gpu, &exported(Gpu, 8), 8), Err("PUTLANE_LANES lacks cuda"));
        assert_eq!(may_map(Shm, staged_only.enabled, Gpu), Err("PUTLANE_LANES lacks cuda"));
    }

    #[test]
    fn a_network_puts_only_long_host_messages_that_nobody_polls() {
        let (polled, piece) = (on(Ucx).polled_up_to, u64::from(NETWORK_PIECE));
        assert_eq!(on(Ucx).direct(Host, &exported(Host, polled + 1), piece + 1), Ok(Ucx));
        for (source, posted, len) in
            [(Host, polled, piece + 1), (Host, polled + 1, piece), (Gpu, 1 << 20, 1 << 20)]
        {
            assert!(on(Ucx).direct(source, &exported(Host, posted), len).is_err());
        }
        assert!(may_map(Ucx, on(Ucx).enabled, Host).is_err());
    }

    #[test]
    fn on_rails_a_gpu_message_is_put_directly_or_in_large_pieces() {
        let (rails, long) = (Conditions { has_rails: true, ..on(Ucx) }, u64::from(NETWORK_PIECE) + 1);
        for (source, kind) in [(Gpu, Gpu), (Gpu, Host), (Host, Gpu)] {
            assert_eq!(rails.direct(source, &exported(kind, 8), 8), Ok(Ucx));
            assert!(rails.direct(source, &PostedBuffer { region: 0, ..exported(kind, 8) }, 8).is_err());
            assert_eq!(
                rails.indirect::<()>(source, 0, kind, long),
                (Ucx, Route::Staged { piece: DMA_PIECE })
            );
            assert!(!on(Ucx).stages_by_put(source, kind, long));
        }
        assert!(rails.direct(Host, &exported(Host, 8), 8).is_err());
        assert!(!rails.stages_by_put(Host, Host, long) && !rails.stages_by_put(Host, Gpu, long - 1));
    }

    #[test]
    fn with_spare_cores_middling_messages_are_staged() {
        let is_pulled = |has_spare_cores, len| {
            let conditions = Conditions { pull_from: Some(100), has_spare_cores, ..on(Shm) };
            conditions.indirect::<()>(Host, 4096, Host, len).1 == Route::Pulled(4096)
        };
        assert_eq!([64 << 10, 1 << 20, 16 << 20].map(|len| is_pulled(true, len)), [true, false, true]);
        assert!(is_pulled(false, 1 << 20));
    }

    #[test]
    fn only_host_messages_on_one_machine_are_pulled() {
        let route = |control, source, len| {
            Conditions { pull_from: Some(100), ..on(control) }.indirect::<()>(source, 4096, Host, len)
        };
        assert_eq!(route(Shm, Host, 100), (Shm, Route::Pulled(4096)));
        assert_eq!(route(Shm, Host, 99), (Shm, Route::Staged { piece: SHARED_PIECE / 2 }));
        assert_eq!(route(Shm, Gpu, 100), (CudaStaged, Route::Staged { piece: DMA_PIECE }));
        assert_eq!(route(Ucx, Host, 100), (Ucx, Route::Staged { piece: NETWORK_PIECE }));
    }
}

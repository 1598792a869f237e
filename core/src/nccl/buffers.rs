//! Recognises NCCL's own buffers among a connection's registrations.
//!
//! NCCL never tells a plugin which protocol a message has. But on a connection for collectives, it first registers
//! one buffer for each protocol, in the order LL, LL128, Simple. A connection for sends and receives has no LL128
//! buffer.

use crate::base::values::nccl_number;
use crate::memory::region::{RegistrationKey, Span};

/// The messages that one protocol's buffer holds.
pub const STEPS: u64 = 8;

/// `NCCL_P2P_NET_CHUNKSIZE` where it is not set.
pub const DEFAULT_SEND_CHUNK: u64 = 128 << 10;

/// The bytes of each protocol's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferSizes {
    /// `NCCL_LL_BUFFSIZE`.
    pub ll: u64,
    /// `NCCL_LL128_BUFFSIZE`.
    pub ll128: u64,
    /// `NCCL_BUFFSIZE`.
    pub simple: u64,
}

impl BufferSizes {
    /// NCCL does not say which messages are LL data, so all that fit one step of the LL buffer are treated as if they were.
    pub fn longest_ll_message(&self) -> u64 {
        self.ll.max(Self::DEFAULT.ll) / STEPS
    }

    /// What NCCL takes where nothing is set.
    pub const DEFAULT: Self = Self { ll: 512 << 10, ll128: 4_915_200, simple: 4 << 20 };

    /// The sizes under the variables that `value_of` gives.
    pub fn read<Text: AsRef<str>>(value_of: impl Fn(&str) -> Text) -> Self {
        let read = |name, default| nccl_number(value_of(name).as_ref()).unwrap_or(default);
        Self {
            ll: read("NCCL_LL_BUFFSIZE", Self::DEFAULT.ll),
            ll128: read("NCCL_LL128_BUFFSIZE", Self::DEFAULT.ll128),
            simple: read("NCCL_BUFFSIZE", Self::DEFAULT.simple),
        }
    }
}

/// Whose memory a registration is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// It is one of NCCL's own buffers, without which the connection carries nothing.
    Nccl,
    /// It is the program's, from `ncclCommRegister` or a graph's capture. NCCL can do without it.
    Program,
    /// It is the program's, or else NCCL's for a further rank that shares the connection.
    Unknown,
}

/// What NCCL may register on a connection for sends and receives, besides one pool.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendBuffers {
    /// Whether an LL buffer comes first, as under `NCCL_ALLOC_P2P_NET_LL_BUFFERS`.
    pub has_ll: bool,
    /// Whether other ranks of the node may send through it (PXN), and bring buffers of the same sizes.
    pub may_be_shared: bool,
}

/// The first registrations on one connection.
pub struct ProtocolBuffers {
    sizes: BufferSizes,
    count: usize,
    first: Option<Span>,
    second: Option<(Span, RegistrationKey)>,
}

impl ProtocolBuffers {
    /// Starts on a connection that has no registration yet.
    pub fn new(sizes: BufferSizes) -> Self {
        Self { sizes, count: 0, first: None, second: None }
    }

    /// Takes note of a registration.
    pub fn note(&mut self, span: Span, region: RegistrationKey) {
        self.count = self.count.saturating_add(1);
        if self.first.is_none() {
            self.first = Some(span);
        } else if self.second.is_none() {
            self.second = Some((span, region));
        }
    }

    /// Whose memory the next registration is, if it lies on a GPU. Host memory is always NCCL's.
    pub fn owner_of(&self, span: Span, sends: SendBuffers) -> Owner {
        let Some(first) = self.first else { return Owner::Nccl };
        let is_next_protocol = match self.count {
            1 => first.len == self.sizes.ll && (span.len == self.sizes.ll128 || sends.has_ll),
            2 => self.serves_collectives(),
            _ => false,
        };
        let mut own = [self.first, self.second.map(|(second, _)| second)].into_iter().flatten();
        if is_next_protocol || own.clone().any(|own| own == span) {
            Owner::Nccl
        } else if sends.may_be_shared && !self.serves_collectives() && own.any(|own| own.len == span.len) {
            Owner::Unknown
        } else {
            Owner::Program
        }
    }

    /// Whether the registrations so far are those of a connection for collectives.
    pub fn serves_collectives(&self) -> bool {
        let (Some(first), Some((second, _))) = (self.first, self.second) else { return false };
        (first.len, second.len) == (self.sizes.ll, self.sizes.ll128)
    }

    /// Whether a receive into `region` would hold LL128 data. `is_polled` says that NCCL has marked its completion
    /// as optional, which it does only for LL and LL128.
    pub fn is_ll128(&self, region: RegistrationKey, is_polled: bool) -> bool {
        let (Some(first), Some((second, second_region))) = (self.first, self.second) else { return false };
        // A release with other default sizes, or a plugin that hides the settings from us, still cuts the buffers
        // from one allocation.
        let follows_ll = first.base.checked_add(first.len) == Some(second.base);
        region == second_region && (self.serves_collectives() || (is_polled && follows_ll))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::table::TableKey;

    const NCCL: BufferSizes = BufferSizes::DEFAULT;

    /// Registers buffers of these lengths, `gap` bytes apart, and says which of them take LL128.
    fn recognised<const N: usize>(lengths: [u64; N], gap: u64, is_polled: bool) -> [bool; N] {
        let (mut buffers, mut base) = (ProtocolBuffers::new(NCCL), 1 << 30);
        for (index, len) in lengths.into_iter().enumerate() {
            buffers.note(Span { base, len }, RegistrationKey::from_bits(index as u64));
            base += len + gap;
        }
        core::array::from_fn(|index| buffers.is_ll128(RegistrationKey::from_bits(index as u64), is_polled))
    }

    #[test]
    fn only_the_second_of_nccls_buffers_is_ll128() {
        let with_user_buffer = [NCCL.ll, NCCL.ll128, NCCL.simple, NCCL.ll128];
        for (gap, is_polled) in [(0, false), (0, true), (4096, false)] {
            assert_eq!(recognised(with_user_buffer, gap, is_polled), [false, true, false, false]);
        }
    }

    #[test]
    fn a_user_buffer_of_that_size_behind_the_pool_for_sends_is_not() {
        assert_eq!(recognised([8 << 20, NCCL.ll128], 0, false), [false; 2]);
    }

    #[test]
    fn buffers_of_unknown_sizes_are_told_by_their_layout() {
        assert_eq!(recognised([1 << 20, 9 << 20, 8 << 20], 0, true), [false, true, false]);
        assert_eq!(recognised([1 << 20, 9 << 20, 8 << 20], 16, true), [false; 3]);
    }

    /// Registers buffers of these lengths as the plugin does, and says whose each is taken for.
    fn owners<const N: usize>(lengths: [u64; N], sends: SendBuffers) -> [Owner; N] {
        let mut buffers = ProtocolBuffers::new(NCCL);
        core::array::from_fn(|index| {
            let span = Span { base: (index as u64 + 1) << 32, len: lengths[index] };
            let owner = buffers.owner_of(span, sends);
            if owner == Owner::Nccl {
                buffers.note(span, RegistrationKey::from_bits(index as u64));
            }
            owner
        })
    }

    #[test]
    fn the_programs_buffers_are_told_from_nccls_whatever_their_size() {
        use Owner::{Nccl, Program, Unknown};
        const POOL: u64 = 8 << 20;
        let (plain, shared) = (SendBuffers::default(), SendBuffers { has_ll: false, may_be_shared: true });
        for sends in [plain, shared] {
            let for_collectives = [NCCL.ll, NCCL.ll128, NCCL.simple, NCCL.simple, NCCL.ll];
            assert_eq!(owners(for_collectives, sends), [Nccl, Nccl, Nccl, Program, Program]);
        }
        assert_eq!(owners([POOL, POOL, NCCL.ll128, NCCL.ll], plain), [Nccl, Program, Program, Program]);
        assert_eq!(owners([NCCL.ll, POOL], plain), [Nccl, Program], "a pool may have LL's size");
        assert_eq!(
            owners([NCCL.ll, POOL, POOL], SendBuffers { has_ll: true, ..plain }),
            [Nccl, Nccl, Program]
        );
        assert_eq!(owners([POOL, POOL, 2 * POOL], shared), [Nccl, Unknown, Program]);
    }
}

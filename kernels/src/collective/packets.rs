//! How a warp sends a chunk to the same warp of its peers, and knows when theirs have come.
//!
//! Each thread stores one packet of two words. A GPU promises only that a word lands whole, so every word shows its own
//! arrival: its lowest bit is a phase, which flips whenever that word is written. The data's lowest bits, which this
//! displaces, travel in the packet of the warp's first lane. So a chunk carries 496 bytes in 512, any bytes will do, nothing
//! has to be cleared, and one copy can serve many readers.
//!
//! A mailbox has four buffers, which a warp uses in turn. That is enough, since it sends chunk `k` only once it has
//! every peer's chunk `k - 2`, which the peer sent only once it had read chunk `k - 4`. For this, the first lane of
//! every rank sends in every turn, even where the rank has no data.

use core::mem::offset_of;
use core::sync::atomic::AtomicU64;

use super::peers::{OWN, Seat, choose, each_peer};
use crate::kernel::wait;
use crate::{Bits, Thread, Width};

/// The threads of a warp.
pub const WARP: u32 = 32;
pub(super) const VECTOR: u32 = Width::Sixteen as u32;
/// The data that a warp sends in one turn.
pub const CHUNK_BYTES: u32 = (WARP - 1) * VECTOR;
const BUFFERS: u32 = 4;
/// The room that each warp of a launch takes in a mailbox.
pub const MAILBOX_BYTES_PER_WARP: u64 = (BUFFERS * WARP * VECTOR) as u64;
/// The room that each thread of a launch takes at [`Mailboxes::epochs`].
pub const EPOCH_BYTES: u64 = Width::Eight as u64;

/// [`Control`] lies across the bus, so it is read only once in this many polls.
const POLLS_PER_CHECK: u32 = 256;

/// In [`Control::order`]: a rank is gone, so a kernel that still has to wait is to say that it is stuck.
pub const PEER_LOST: u64 = 1;
/// In [`Control::order`]: kernels are to end instead of waiting. Their results mean nothing.
pub const RELEASED: u64 = 2;

/// Words of host memory that reach a waiting kernel without a call of the driver.
#[repr(C)]
pub struct Control {
    /// 0, [`PEER_LOST`] or [`RELEASED`]. It only grows.
    pub order: AtomicU64,
    /// Set by a kernel that lacks a packet after a rank has gone.
    pub is_stuck: AtomicU64,
}

/// One rank's view of a set of mailboxes. Those and the epochs start as zeroes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Mailboxes<const PEERS: usize> {
    /// Where each thread keeps its turn and its phases between launches, in the rank's own GPU memory.
    pub epochs: u64,
    /// By peer: where packets are stored for it, or 0 if it reads those that are stored for the first.
    pub to: [u64; PEERS],
    /// By peer: where its packets arrive.
    pub from: [u64; PEERS],
}

/// One thread's end of a set of mailboxes.
pub(super) struct Channel<T, const PEERS: usize> {
    thread: T,
    mailboxes: Mailboxes<PEERS>,
    /// The thread's number in the launch.
    number: u32,
    seat: Seat,
    /// A bit for each peer that sends data, and [`OWN`] if this rank does.
    senders: u32,
    /// The buffer that is read next.
    turn: u32,
    /// How many turns have been sent and not yet received.
    ahead: u32,
    /// For each buffer, a byte with a bit for each peer and one for this rank: the phase of its last packet there.
    phases: u32,
}

impl<T: Thread, const PEERS: usize> Channel<T, PEERS> {
    pub fn open(thread: T, mailboxes: Mailboxes<PEERS>, number: u32, seat: Seat, senders: u32) -> Self {
        let [epoch, _] = thread.load(mailboxes.epochs + u64::from(number) * EPOCH_BYTES, Width::Eight);
        Self {
            thread,
            mailboxes,
            number,
            seat,
            senders,
            turn: (epoch >> 32) as u32,
            ahead: 0,
            phases: epoch as u32,
        }
    }

    /// Keeps the epoch for the next launch.
    pub fn close(self) {
        let epoch = u64::from(self.turn) << 32 | u64::from(self.phases);
        self.thread.store(
            self.mailboxes.epochs + u64::from(self.number) * EPOCH_BYTES,
            Width::Eight,
            [epoch, 0],
        );
    }

    fn lane(&self) -> u32 {
        self.number % WARP
    }

    /// Who writes this thread's packet in a turn.
    fn writers(&self, has_data: bool) -> u32 {
        match self.lane() {
            0 => u8::MAX.into(),
            _ if has_data => self.senders & u32::from(u8::MAX),
            _ => 0,
        }
    }

    /// Where in a mailbox this thread's packet lies.
    fn offset(&self, buffer: u32) -> u64 {
        u64::from(((self.number / WARP * BUFFERS + buffer) * WARP + self.lane()) * VECTOR)
    }

    /// The phases of the next packets in a buffer.
    fn next_phases(&self, buffer: u32) -> u32 {
        !self.phases >> (buffer * u8::BITS)
    }

    /// Sends each peer its value, or all the same one. The whole warp must call it, at most twice before [`Self::receive`].
    pub async fn send<const VALUES: usize>(&mut self, has_data: bool, values: [Bits; VALUES]) {
        let lowest_bits = wait!(self.thread.lowest_bits(values));
        let (buffer, own) = ((self.turn + self.ahead) % BUFFERS, u32::from(OWN));
        let (offset, phase) = (self.offset(buffer), u32::from(self.next_phases(buffer) & own != 0));
        let writes = self.writers(has_data) & own != 0;
        each_peer::<PEERS>(|peer| {
            let words = choose(self.lane() == 0, lowest_bits[peer % VALUES], values[peer % VALUES]);
            let (to, packet) = (self.mailboxes.to[peer], words.map(|word| with_lowest_bit(word, phase)));
            self.thread.write_words_if(writes && to != 0, to + offset, packet);
        });
        self.ahead += 1;
    }

    /// Waits for every peer's value. The whole warp must call it. `None` if the kernel has been released.
    pub async fn receive(&mut self, has_data: bool, eager_polls: u32, control: u64) -> Option<[Bits; PEERS]> {
        let (thread, writers) = (self.thread, self.writers(has_data));
        let (mut packets, mut missing) = ([[0; 2]; PEERS], writers & self.seat.peers());
        let (mut polls, mut is_lost, mut looks) = (0u32, false, true);
        loop {
            missing = self.poll(&mut packets, missing, looks);
            let waiting = wait!(thread.ballot(missing != 0));
            if waiting == 0 {
                break;
            }
            polls = polls.wrapping_add(1);
            if polls >= eager_polls {
                // The loss was known before this poll, so the packet cannot have been sent just before its sender left.
                if is_lost && looks && missing != 0 {
                    thread.write_word(control + offset_of!(Control, is_stuck) as u64, 1);
                }
                let checks = polls.is_multiple_of(POLLS_PER_CHECK);
                let order =
                    if checks { thread.read_word(control + offset_of!(Control, order) as u64) } else { 0 };
                if wait!(thread.ballot(order == RELEASED)) != 0 {
                    return None;
                }
                (is_lost, looks) = (order == PEER_LOST, self.lane() == 0 || waiting & 1 == 0);
            }
            wait!(thread.pause());
        }
        self.phases ^= writers << (self.turn * u8::BITS);
        (self.turn, self.ahead) = ((self.turn + 1) % BUFFERS, self.ahead - 1);
        let lowest_bits = wait!(thread.of_first_lane(packets));
        each_peer::<PEERS>(|peer| {
            let bit = |word: usize| lowest_bits[peer][word] as u32 >> self.lane() & 1;
            packets[peer] = [0, 1].map(|word| with_lowest_bit(packets[peer][word], bit(word)));
        });
        Some(packets)
    }

    /// Reads the missing packets, all at once, and says which are still missing.
    fn poll(&self, packets: &mut [Bits; PEERS], missing: u32, looks: bool) -> u32 {
        let (offset, expected, mut stale) = (self.offset(self.turn), self.next_phases(self.turn), 0);
        each_peer::<PEERS>(|peer| {
            let is_wanted = looks && missing >> peer & 1 == 1;
            self.thread.load_fresh_if(is_wanted, self.mailboxes.from[peer] + offset, &mut packets[peer]);
        });
        each_peer::<PEERS>(|peer| {
            let [low, high] = packets[peer].map(|word| word as u32 ^ expected >> peer);
            stale |= ((low | high) & 1) << peer;
        });
        if looks { missing & stale } else { missing }
    }
}

fn with_lowest_bit(word: u64, bit: u32) -> u64 {
    word & !1 | u64::from(bit)
}

//! All-reduce, reduce-scatter, all-gather, broadcast and all-to-all among the ranks of one machine.
//!
//! One kernel runs them all, as one or both of two shots. In the first, every rank sends each peer a part of its input,
//! and reduces what it gets. In the second, ranks share one part with all, or a part of its own with each, and write out
//! what they get.
//!
//! A warp talks only to the same warp of its peers, by the protocol in `packets.rs`, and so past its gate the kernel has no
//! barrier, fence or atomic operation. It takes every so-manyth chunk of a part, and sends the next one before it waits for the
//! last, so that a link works both ways at once. Its counters live in GPU memory, and a graph can replay it.
//!
//! A rank's *peers* are the other ranks in their order, numbered from 0.

mod packets;
mod parts;
mod peers;
mod reduce;

use core::ffi::CStr;

use packets::Channel;
pub use packets::{
    CHUNK_BYTES, Control, EPOCH_BYTES, MAILBOX_BYTES_PER_WARP, Mailboxes, PEER_LOST, RELEASED, WARP,
};
pub use parts::Parts;
use parts::Place;
pub use peers::{MAX_RANKS, OWN, Seat};
pub use reduce::{Element, Operation, Reduction};

use crate::gate::Gate;
use crate::kernel::wait;
use crate::{Grid, Kernel, Thread, Width};

/// The longest part of one launch, whose offsets have 32 bits.
pub const LONGEST_PART: u32 = 1 << 30;

/// The most threads in a block of the instance that serves so many ranks. With more, their packets would not fit the
/// registers.
pub const fn most_threads(ranks: usize) -> u32 {
    match ranks {
        ..=2 => 768,
        3..=4 => 512,
        _ => 256,
    }
}

/// What a launch does, whichever instance runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Work {
    /// The same on every rank. Its threads are a multiple of [`WARP`].
    pub grid: Grid,
    /// The bytes of a part, at most [`LONGEST_PART`].
    pub part_len: u32,
    /// Whether there is a first shot.
    pub reduces: bool,
    /// What that computes.
    pub reduction: Reduction,
    /// A bit for each peer that has data in the second shot, and [`OWN`] if this rank has. Without any, there is no such shot.
    pub sharers: u8,
    /// Whether each peer gets its own part of the input in the second shot. Then there is no first.
    pub deals: bool,
    /// After so many polls for a chunk, only its first packet is looked for. That keeps the link free, and costs a round trip.
    pub eager_polls: u8,
    /// This rank's place among the others.
    pub seat: Seat,
    /// What is sent.
    pub input: Parts,
    /// What is received.
    pub output: Parts,
}

/// One collective of a rank with at most `PEERS` peers, which is 1, 3 or 7.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Exchange<const PEERS: usize> {
    /// What it does.
    pub work: Work,
    /// Those of the first shot.
    pub reducing: Mailboxes<PEERS>,
    /// Those of the second.
    pub sharing: Mailboxes<PEERS>,
    /// The address of a [`Control`].
    pub control: u64,
    /// The address of a word in the rank's own GPU memory that is set once a kernel has been released. Later ones then send
    /// nothing, since their input may rest on that one's output.
    pub spoiled: u64,
    /// Nothing is read, written or sent unless it admits the launch. The gates of all ranks must decide alike.
    pub gate: Gate,
}

impl<const PEERS: usize> Kernel for Exchange<PEERS> {
    const NAME: &CStr = match PEERS {
        1 => c"putlane_exchange_2",
        3 => c"putlane_exchange_4",
        _ => c"putlane_exchange_8",
    };

    fn grid(&self) -> Grid {
        self.work.grid
    }

    /// It works in place too, since a thread writes only bytes that it has already read, and that no other thread reads.
    async fn run(self, thread: impl Thread) {
        if !wait!(self.gate.admits(thread)) {
            return;
        }
        let Work { grid, part_len, reduces, reduction, sharers, deals, eager_polls, seat, input, output } =
            self.work;
        let (number, sharers) = (thread.block() * grid.threads + thread.index(), u32::from(sharers));
        let (mut sent, step) = (number / WARP * CHUNK_BYTES, grid.blocks * grid.threads / WARP * CHUNK_BYTES);
        let contributes = reduces || sharers & u32::from(OWN) != 0;
        let input_len = if contributes { part_len } else { 0 };
        let [spoiled, _] = thread.load(self.spoiled, Width::Eight);
        let mut reducing = Channel::open(thread, self.reducing, number, seat, u32::MAX);
        let mut sharing = Channel::open(thread, self.sharing, number, seat, sharers);
        let mut fetched = input.read::<PEERS>(thread, seat, Place::new(number, sent, input_len));
        // Another warp may be setting it, and this one must leave or stay as a whole.
        if wait!(thread.ballot(spoiled != 0)) != 0 {
            return;
        }
        // A chunk is sent in one pass, reduced and shared in the next, and written out in the one after. A stage rests
        // while its chunk lies beyond the part, as one before the first does by wrapping round.
        let middle_lag = if reduces { step } else { 0 };
        let last_lag = if sharers != 0 { middle_lag + step } else { middle_lag };
        let mut held = [0; 2];
        while sent < part_len + last_lag {
            let (middle, last) = (sent.wrapping_sub(middle_lag), sent.wrapping_sub(last_lag));
            let mut own = fetched.0;
            if reduces {
                if sent < part_len {
                    wait!(reducing.send(Place::new(number, sent, part_len).has_data(), fetched.1));
                }
                (own, held) = (held, own);
            } else if deals && sent < part_len {
                wait!(sharing.send(Place::new(number, sent, part_len).has_data(), fetched.1));
            }
            sent += step;
            if sent < input_len {
                fetched = input.read(thread, seat, Place::new(number, sent, part_len));
            }
            if middle < part_len {
                let place = Place::new(number, middle, part_len);
                if reduces {
                    let Some(theirs) =
                        wait!(reducing.receive(place.has_data(), eager_polls.into(), self.control))
                    else {
                        return thread.write_word(self.spoiled, 1);
                    };
                    own = reduction.apply(thread, seat, own, theirs);
                }
                if sharers != 0 && !deals {
                    wait!(sharing.send(place.has_data(), [own]));
                }
                if contributes {
                    output.write_own(thread, seat, place, own);
                }
            }
            if sharers != 0 && last < part_len {
                let place = Place::new(number, last, part_len);
                let Some(theirs) = wait!(sharing.receive(place.has_data(), eager_polls.into(), self.control))
                else {
                    return thread.write_word(self.spoiled, 1);
                };
                output.write_theirs(thread, seat, place, sharers & seat.peers(), theirs);
            }
        }
        if reduces {
            reducing.close();
        }
        if sharers != 0 {
            sharing.close();
        }
    }
}

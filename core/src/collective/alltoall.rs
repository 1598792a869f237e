//! An all-to-all as puts into a window, in the order of one stream.
//!
//! A window has a signal for each rank, and two halves with a place for each peer. The shares cross in rounds, which use
//! the halves in turn. A rank puts a round only once it has every peer's signal of the last, which that peer gave after it
//! had emptied the one before. So a half is free without being asked for.

use putlane_kernels::collective::{MAX_RANKS, Seat};

use crate::group::rma::Signal;

/// The bytes of each rank's part of the window.
pub const WINDOW_LEN: u64 = 8 << 20;
/// Each signal has a cache line to itself, and each place is as well aligned.
const LINE: u64 = 128;
const SIGNALS_LEN: u64 = LINE * MAX_RANKS as u64;

/// One rank's call. Each buffer has a share for each rank, and the two are the same or lie apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alltoall {
    pub input: u64,
    pub output: u64,
    /// The bytes of a share, the same on every rank.
    pub len: u64,
}

/// What a stream does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Copies to `offset` in a rank's part, and then stores a signal there.
    Put {
        rank: u32,
        offset: u64,
        from: u64,
        len: u64,
        signal: Signal,
    },
    /// Waits for a signal in our own part.
    Wait(Signal),
    Copy {
        to: u64,
        from: u64,
        len: u64,
    },
}

impl Alltoall {
    /// Gives each step to `take`. Our own part lies at `window`, and `rounds` counts those that have passed through it.
    pub fn steps<E>(
        self,
        seat: Seat,
        (window, rounds): (u64, &mut u64),
        mut take: impl FnMut(Step) -> Result<(), E>,
    ) -> Result<(), E> {
        let peers = u64::from(seat.ranks - 1);
        let room = (WINDOW_LEN - SIGNALS_LEN) / 2 / peers / LINE * LINE;
        let share = |buffer: u64, rank: u32| buffer + u64::from(rank) * self.len;
        // Each rank starts with another peer, so that no GPU is written by all at once.
        let others = || (1..seat.ranks).map(|distance| (seat.rank + distance) % seat.ranks);
        for done in (0..self.len).step_by(room as usize) {
            *rounds += 1;
            let (round, len) = (*rounds, room.min(self.len - done));
            let place = |owner: u32, sender: u32| {
                SIGNALS_LEN
                    + (round % 2 * peers + u64::from(Seat { rank: owner, ..seat }.peer_of(sender))) * room
            };
            let signal = |sender: u32| Signal { offset: u64::from(sender) * LINE, value: round };
            for rank in others() {
                let (offset, from) = (place(rank, seat.rank), share(self.input, rank) + done);
                take(Step::Put { rank, offset, from, len, signal: signal(seat.rank) })?;
            }
            if done == 0 && self.input != self.output {
                let [to, from] = [self.output, self.input].map(|buffer| share(buffer, seat.rank));
                take(Step::Copy { to, from, len: self.len })?;
            }
            for rank in others().rev() {
                take(Step::Wait(signal(rank)))?;
                take(Step::Copy {
                    to: share(self.output, rank) + done,
                    from: window + place(seat.rank, rank),
                    len,
                })?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Streams run in a seeded order, over several calls. A rank's memory is its window, its input and its output.
    #[test]
    fn every_share_arrives_however_far_one_stream_runs_ahead() {
        for (seed, ranks, len) in [(0, 2, 9 << 20), (1, 3, 1), (2, 4, (4 << 20) + 3), (3, 8, 1_300_000)] {
            let (mut random, whole) = (fastrand::Rng::with_seed(seed), len * u64::from(ranks));
            let (input, output) = (WINDOW_LEN, WINDOW_LEN + whole);
            let mut memory = vec![vec![0; (output + whole) as usize]; ranks as usize];
            memory.iter_mut().for_each(|own| random.fill(&mut own[input as usize..output as usize]));
            let queue = |rank| {
                let (mut steps, mut rounds) = (VecDeque::new(), 0);
                // The second call, in place, sends every share back.
                for call in [Alltoall { input, output, len }, Alltoall { input: output, output, len }] {
                    let push = |step| Ok::<_, ()>(()).map(|()| steps.push_back(step));
                    call.steps(Seat { rank, ranks }, (0, &mut rounds), push).unwrap();
                }
                steps
            };
            let mut streams = Vec::from_iter((0..ranks).map(queue));
            let range = |start: u64, len: u64| start as usize..(start + len) as usize;
            while streams.iter().any(|steps| !steps.is_empty()) {
                let own = random.usize(..streams.len());
                while let Some(&step) = streams[own].front() {
                    match step {
                        Step::Put { rank, offset, from, len, signal } => {
                            assert!(offset >= SIGNALS_LEN && offset + len <= WINDOW_LEN);
                            let (data, theirs) =
                                (memory[own][range(from, len)].to_vec(), &mut memory[rank as usize]);
                            theirs[range(offset, len)].copy_from_slice(&data);
                            theirs[signal.offset as usize] = signal.value as u8;
                        }
                        Step::Wait(signal)
                            if u64::from(memory[own][signal.offset as usize]) < signal.value =>
                        {
                            break;
                        }
                        Step::Wait(_) => {}
                        Step::Copy { to, from, len } => {
                            memory[own].copy_within(range(from, len), to as usize)
                        }
                    }
                    streams[own].pop_front();
                }
            }
            assert!(
                memory.iter().all(|own| own[range(input, whole)] == own[range(output, whole)]),
                "seed {seed}"
            );
        }
    }
}

//! Tries new collectives on data whose result is known.

use putlane_core::collective::{Call, Collective, Element, Layout, Operation, Reduction, Seat};
use putlane_platform::cuda::OwnStream;
use putlane_platform::{Error, ErrorKind, Result};

use super::calls::Collectives;

/// Between them, these all-reduces take one shot and two, and write to every peer through every set of mailboxes.
const LENGTHS: [usize; 3] = [1000, 48 << 10, LONGEST];
pub const LONGEST: usize = 544 << 10;

fn word(rank: u32, len: usize, index: usize) -> u32 {
    ((index + len) as u32 ^ rank << 28).wrapping_mul(0x9E37_79B1).rotate_left(rank)
}

/// A call that cannot be made, or does not end within the group's time, ends the group.
pub fn run(collectives: &Collectives) -> Result<()> {
    let end_group = |error| {
        collectives.control().release();
        collectives.group.member.fail(error)
    };
    let stream = collectives.new_stream().map_err(end_group)?;
    let is_right = try_all_reduces(collectives, &stream).map_err(end_group)?;
    is_right
        .then_some(())
        .ok_or_else(|| Error::new(ErrorKind::Cuda, "a trial all-reduce gave a wrong result"))
}

fn try_all_reduces(collectives: &Collectives, stream: &OwnStream) -> Result<bool> {
    let seat @ Seat { rank, ranks } = collectives.team.seat;
    let (memory, offset) = (&collectives.gpu.memory, Layout(seat).state_len() as usize);
    let (buffer, mut is_right) = (memory.address() + offset as u64, true);
    let collective = Collective::AllReduce(Reduction { element: Element::U32, operation: Operation::Sum });
    for len in LENGTHS {
        let mut words: Vec<[u8; 4]> =
            (0..len / 4).map(|index| word(rank, len, index).to_ne_bytes()).collect();
        memory.write_by(Some(stream), offset, words.as_flattened())?;
        // SAFETY: the stream and the buffer are ours, and dropping the collectives drains the call.
        unsafe {
            collectives
                .enqueue(Call { collective, input: buffer, output: buffer, len: len as u64 }, stream.raw())
        }?;
        collectives.finish(collectives.group.member.timeout)?;
        memory.read_by(Some(stream), offset, words.as_flattened_mut())?;
        let sum = |index| (0..ranks).fold(0, |sum: u32, rank| sum.wrapping_add(word(rank, len, index)));
        // It goes on after a wrong result, since the others would wait for the next call.
        is_right &= words.iter().enumerate().all(|(index, &bytes)| u32::from_ne_bytes(bytes) == sum(index));
    }
    Ok(is_right)
}

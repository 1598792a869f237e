//! A long, pipelined stream of seeded messages of any size, of which the receiver checks every byte.

use std::collections::VecDeque;

use nccl_sys::host::Outcome;

use crate::conformance::{End, Slice, UNTOUCHED};
use crate::{eventually, pattern};

const IN_FLIGHT: usize = 8;
/// Bytes on each side of a message, which must stay as they were.
const MARGIN: usize = 64;

/// Runs one end until `count` messages have passed or the connection fails. Sizes go up to `1 << bits`.
/// `passed` hears the size of each.
pub fn run(
    end: &mut dyn End,
    sends: bool,
    seed: u64,
    bits: u32,
    count: usize,
    mut passed: impl FnMut(usize),
) -> Outcome<()> {
    let (room, mut random, mut open) = (
        (1 << bits) + 3 * MARGIN,
        fastrand::Rng::with_seed(seed),
        VecDeque::<(usize, Slice, Slice, usize)>::new(),
    );
    let buffer = end.buffer(IN_FLIGHT * room);
    for index in 0..count.saturating_add(IN_FLIGHT) {
        if index >= IN_FLIGHT
            && let Some((request, slot, slice, seed)) = open.pop_front()
        {
            assert_eq!(eventually(|| end.test(request).transpose())?, [slice.len]);
            if !sends {
                end.expect_pattern(slice, seed);
                end.expect_untouched(slot.part(0, slice.offset - slot.offset));
                end.expect_untouched(slice.part(slice.len, MARGIN));
            }
            passed(slice.len);
        }
        if index >= count {
            continue;
        }
        let (limit, shift, seed) = (1 << random.u32(..=bits), random.usize(..MARGIN), random.usize(..));
        let len = random.usize(limit / 2..=limit);
        let slot = buffer.part(index % IN_FLIGHT * room, len + 3 * MARGIN);
        let slice = slot.part(MARGIN + shift, len);
        let request = if sends {
            end.write(slice, &pattern(seed as u64, len));
            eventually(|| end.try_send(slice).transpose())?
        } else {
            end.write(slot, &vec![UNTOUCHED; slot.len]);
            eventually(|| end.try_receive(&[slice], false).transpose())?
        };
        open.push_back((request, slot, slice, seed));
    }
    Ok(())
}

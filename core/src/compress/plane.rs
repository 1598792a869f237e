//! The coded form of a sequence of bytes, whose length the reader knows.
//!
//! | first byte | what follows |
//! |---|---|
//! | 0 | The bytes themselves. |
//! | 1 to 4 | A [tier](super::tier) of that width: its symbols, then the masks and the escapes, each as a sequence of its own. |
//! | 5 | One byte, which all of them equal. |
//! | 6 | Their [entropy code](super::rans). Only a whole plane has this form. |
//! | 7 | The [offsets](super::offsets) of a whole plane, then the plane without them. |
//!
//! So tiers nest: each codes the escapes of the one before. Coding a tier's masks as well lets a plane that is nearly
//! constant cost much less than a bit a byte.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x64};

use super::ahead::Ahead;
use super::cursor::{DAMAGED, Writer};
use super::escapes::Escapes;
use super::plan::{MOST_TIERS, Plan};
use super::sizes::{BLOCK, Block, PLANE};
use super::tier::{self, Tier};
use super::{offsets, rans};
use crate::base::codec::Reader;
use crate::base::error::Error;

const RAW: u8 = 0;
const CONSTANT: u8 = tier::WIDEST + 1;
const ENTROPY_CODED: u8 = CONSTANT + 1;
const WITH_OFFSETS: u8 = CONSTANT + 2;

/// A tier's masks and escapes are together shorter than its bytes. One more plane is ample for rounding to blocks, and
/// for coding the masks.
pub const SCRATCH: usize = (MOST_TIERS + 1) * PLANE;
/// How far tiers may nest. Masks are an eighth as long at each level, so they soon become too short to code.
const DEEPEST: usize = MOST_TIERS + 3;

/// Appends planes to a coded piece.
pub struct Encoder<'a> {
    pub level: Level,
    pub out: Writer<'a>,
    pub ahead: Ahead<'a>,
}

impl Encoder<'_> {
    /// Appends a plane, which is overwritten. The result is `None` if there is no room for it.
    pub fn plane(&mut self, plane: &mut [Block], plan: &Plan, spare: &mut [Block]) -> Option<()> {
        let len = plane.len() * BLOCK;
        if plan.with_offsets && !is_constant(self.level, plane.as_flattened()) {
            self.out.put(&[WITH_OFFSETS])?;
            let room = self.out.reserve(plane.len().div_ceil(offsets::GROUP))?;
            offsets::subtract(self.level, plane, offsets::GROUP, room);
        }
        let start = self.out.len();
        let fitted = self.sequence(plane, len, &plan.tiers, spare);
        let to_beat = fitted.map_or(len, |()| self.out.len() - start - 1);
        // A plane that already costs under half a bit a byte has too little left to gain.
        if plan.entropy_coded && to_beat > len / 16 {
            let mut other = Writer::new(&mut spare.as_flattened_mut()[..to_beat]);
            if rans::encode(plane.as_flattened(), &mut other).is_some() {
                self.out.truncate(start);
                self.out.put(&[ENTROPY_CODED])?;
                return self.out.put(other.written());
            }
        }
        fitted
    }

    /// Appends the first `len` bytes of `room`, and overwrites the rest of their last block.
    fn sequence(
        &mut self,
        room: &mut [Block],
        len: usize,
        tiers: &[Tier],
        spare: &mut [Block],
    ) -> Option<()> {
        if len > 1 && is_constant(self.level, &room.as_flattened()[..len]) {
            return self.out.put(&[CONSTANT, room[0][0]]);
        }
        let start = self.out.len();
        if self.tier(&mut room[..len.div_ceil(BLOCK)], len, tiers, spare).is_some() {
            return Some(());
        }
        self.out.truncate(start);
        self.out.put(&[RAW])?;
        self.out.put(&room.as_flattened()[..len])
    }

    /// The result is `None` unless the first of `tiers` makes the bytes shorter.
    fn tier(&mut self, blocks: &mut [Block], len: usize, tiers: &[Tier], spare: &mut [Block]) -> Option<()> {
        let (tier, later) = tiers.split_first()?;
        let masks_len = tier.masks_len(len);
        // Besides its symbols, a tier has the first bytes of three sequences.
        let most_escapes = len.checked_sub(tier.symbols().len() + 3 + masks_len)?;
        // A symbol fills the last block, since it adds no escape.
        blocks.as_flattened_mut()[len..].fill(tier.symbols()[0]);
        let (masks, spare) = spare.split_at_mut_checked(masks_len.div_ceil(BLOCK))?;
        let mut escapes = Escapes::NONE;
        tier.encode(self.level, blocks, masks.as_flattened_mut(), &mut escapes, &mut self.ahead);
        let count = escapes.count();
        if count > most_escapes {
            return None;
        }
        self.out.put(&[tier.width()])?;
        self.out.put(tier.symbols())?;
        // Where one symbol prevails, most bytes of its mask are full.
        let for_masks = (tier.width() == 1).then(|| Tier::new(1, &[0xff]));
        self.sequence(masks, masks_len, for_masks.as_slice(), spare)?;
        let (row, spare) = spare.split_at_mut_checked(count.div_ceil(BLOCK) + 1)?;
        escapes.gather(self.level, blocks, row.as_flattened_mut(), &mut self.ahead);
        self.sequence(row, count, later, spare)
    }
}

fn is_constant(level: Level, bytes: &[u8]) -> bool {
    let (blocks, rest) = bytes.as_chunks();
    dispatch!(level, simd => {
        let first = u8x64::splat(simd, bytes[0]);
        for block in blocks {
            if u8x64::load_array_ref(simd, block).simd_eq(first).any_false() {
                return false;
            }
        }
        rest.iter().all(|&byte| byte == bytes[0])
    })
}

/// Reads a plane as long as `room`. It is returned from there, or from the input if it is raw.
pub fn decode<'a: 'b, 'b>(
    level: Level,
    input: &mut Reader<'a>,
    room: &'b mut [Block],
    spare: &mut [Block],
) -> Result<&'b [Block], Error> {
    let len = room.len() * BLOCK;
    if input.skip(RAW) {
        return Ok(input.take(len)?.as_chunks().0);
    }
    let offsets =
        input.skip(WITH_OFFSETS).then(|| input.take(room.len().div_ceil(offsets::GROUP))).transpose()?;
    if input.skip(ENTROPY_CODED) {
        rans::decode(input, room.as_flattened_mut(), spare.as_flattened_mut())?;
    } else {
        decode_sequence(level, input, room, len, spare, DEEPEST)?;
    }
    if let Some(offsets) = offsets {
        offsets::add(level, room, offsets);
    }
    Ok(room)
}

/// Reads `len` bytes into `room`, and overwrites the rest of their last block.
fn decode_sequence(
    level: Level,
    input: &mut Reader,
    room: &mut [Block],
    len: usize,
    spare: &mut [Block],
    depth: usize,
) -> Result<(), Error> {
    match input.u8()? {
        RAW => room.as_flattened_mut()[..len].copy_from_slice(input.take(len)?),
        CONSTANT => room.as_flattened_mut()[..len].fill(input.u8()?),
        width @ 1..=tier::WIDEST if depth > 0 => {
            let tier = Tier::new(width, input.take(tier::symbols(width))?);
            let masks_len = tier.masks_len(len);
            let (masks, spare) = spare.split_at_mut_checked(masks_len.div_ceil(BLOCK)).ok_or(DAMAGED)?;
            decode_sequence(level, input, masks, masks_len, spare, depth - 1)?;
            let (blocks, mut escapes) = (&mut room[..len.div_ceil(BLOCK)], Escapes::NONE);
            tier.decode(level, masks.as_flattened(), blocks, &mut escapes);
            let count = escapes.count();
            // The encoder writes only tiers that shorten their bytes, and that rule bounds the work here.
            if masks_len + count >= len {
                return Err(DAMAGED);
            }
            let (row, spare) = spare.split_at_mut_checked(count.div_ceil(BLOCK) + 1).ok_or(DAMAGED)?;
            decode_sequence(level, input, row, count, spare, depth - 1)?;
            escapes.spread(level, row.as_flattened(), blocks);
        }
        _ => return Err(DAMAGED),
    }
    Ok(())
}

//! The coded form of a sequence of bytes, whose length the reader knows.
//!
//! | first byte | what follows |
//! |---|---|
//! | 0 | The bytes themselves. |
//! | 1 to 4 | A [tier](super::tier) of that width: its symbols, the number of escapes in two bytes, then the masks and the escapes, each as a sequence of its own. |
//! | 5 | One byte, which all of them equal. |
//! | 6 | Their [entropy code](super::rans). |
//!
//! So tiers nest: each codes the escapes of the one before. Coding a tier's masks as well lets a plane that is nearly
//! constant cost much less than a bit a byte.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x64};

use super::cursor::{Reader, Writer};
use super::plan::{MOST_TIERS, Plan};
use super::tier::{self, Tier};
use super::{BLOCK, Block, DAMAGED, RUN, rans};
use crate::base::error::Error;

const RAW: u8 = 0;
const CONSTANT: u8 = tier::WIDEST + 1;
const ENTROPY_CODED: u8 = CONSTANT + 1;

/// Each of a plan's tiers holds its escapes, and one more plane is ample for the masks under the last.
pub const SCRATCH: usize = (MOST_TIERS + 2) * RUN / 4;
/// How far sequences may nest. Masks are an eighth as long at each level, so they soon become too short to code.
const DEEPEST: usize = MOST_TIERS + 4;

/// Appends a plane. The result is `None` if `out` has no room for it.
pub fn encode(level: Level, bytes: &[u8], plan: &Plan, out: &mut Writer, spare: &mut [Block]) -> Option<()> {
    let start = out.len();
    encode_sequence(level, bytes, &plan.tiers, out, spare)?;
    let len = out.len() - start;
    // A plane that already costs under half a bit a byte has too little left to gain.
    if plan.entropy_coded && len > bytes.len() / 16 {
        let mut other = Writer::new(&mut spare.as_flattened_mut()[..len - 1]);
        if rans::encode(bytes, &mut other).is_some() {
            let len = other.len();
            out.truncate(start);
            out.put(&[ENTROPY_CODED])?;
            out.put(&spare.as_flattened()[..len])?;
        }
    }
    Some(())
}

fn encode_sequence(
    level: Level,
    bytes: &[u8],
    tiers: &[Tier],
    out: &mut Writer,
    spare: &mut [Block],
) -> Option<()> {
    if bytes.len() > 1 && dispatch!(level, simd => is_constant(simd, bytes)) {
        return out.put(&[CONSTANT, bytes[0]]);
    }
    if let Some((tier, later)) = tiers.split_first() {
        let start = out.len();
        if encode_tier(level, bytes, tier, later, out, spare).is_some() {
            return Some(());
        }
        out.truncate(start);
    }
    out.put(&[RAW])?;
    out.put(bytes)
}

/// The result is `None` if the tier makes the bytes no shorter.
fn encode_tier(
    level: Level,
    bytes: &[u8],
    tier: &Tier,
    later: &[Tier],
    out: &mut Writer,
    spare: &mut [Block],
) -> Option<()> {
    let masks_len = tier.masks_len(bytes.len());
    let most_escapes = bytes.len().checked_sub(tier.symbols().len() + 5 + masks_len)?;
    let (escapes, spare) = spare.split_at_mut_checked(bytes.len().div_ceil(BLOCK))?;
    let (masks, spare) = spare.split_at_mut_checked(masks_len.div_ceil(BLOCK))?;
    let (escapes, masks) = (escapes.as_flattened_mut(), &mut masks.as_flattened_mut()[..masks_len]);
    let count = tier.encode(level, bytes, masks, escapes);
    if count > most_escapes {
        return None;
    }
    out.put(&[tier.width()])?;
    out.put(tier.symbols())?;
    out.put(&(count as u16).to_le_bytes())?;
    // Where one symbol prevails, most bytes of its mask are full.
    let for_masks = (tier.width() == 1).then(|| Tier::new(1, &mut [0xff].into_iter()));
    encode_sequence(level, masks, for_masks.as_slice(), out, spare)?;
    encode_sequence(level, &escapes[..count], later, out, spare)
}

#[inline(always)]
fn is_constant<S: Simd>(simd: S, bytes: &[u8]) -> bool {
    let (blocks, rest) = bytes.as_chunks();
    let first = u8x64::splat(simd, bytes[0]);
    for block in blocks {
        if u8x64::load_array_ref(simd, block).simd_eq(first).any_false() {
            return false;
        }
    }
    rest.iter().all(|&byte| byte == bytes[0])
}

/// Reads a plane as long as `room`. It is returned from there, or from the input if it is raw.
pub fn decode<'a: 'b, 'b>(
    level: Level,
    input: &mut Reader<'a>,
    room: &'b mut [Block],
    spare: &mut [Block],
) -> Result<&'b [Block], Error> {
    let len = room.len() * BLOCK;
    let raw = decode_sequence(level, input, len, room, spare, DEEPEST)?;
    Ok(raw.map_or(room, |raw| raw.as_chunks().0))
}

/// Reads `len` bytes into `room`, unless they are raw: those are returned instead.
fn decode_sequence<'a>(
    level: Level,
    input: &mut Reader<'a>,
    len: usize,
    room: &mut [Block],
    spare: &mut [Block],
    depth: usize,
) -> Result<Option<&'a [u8]>, Error> {
    match input.byte()? {
        RAW => return input.take(len).map(Some),
        CONSTANT => room.as_flattened_mut()[..len].fill(input.byte()?),
        ENTROPY_CODED if depth == DEEPEST => {
            rans::decode(input, room.as_flattened_mut(), spare.as_flattened_mut())?
        }
        width @ 1..=tier::WIDEST if depth > 0 => {
            let tier = Tier::new(width, &mut input.take(tier::symbols(width))?.iter().copied());
            let (count, masks_len) = (input.count()?, tier.masks_len(len));
            if count >= len {
                return Err(DAMAGED);
            }
            let (masks, spare) = spare.split_at_mut_checked(masks_len.div_ceil(BLOCK)).ok_or(DAMAGED)?;
            let masks = decode_sequence(level, input, masks_len, masks, spare, depth - 1)?
                .unwrap_or(&masks.as_flattened()[..masks_len]);
            let (escapes, spare) = spare.split_at_mut_checked(count.div_ceil(BLOCK) + 1).ok_or(DAMAGED)?;
            if let Some(raw) = decode_sequence(level, input, count, escapes, spare, depth - 1)? {
                escapes.as_flattened_mut()[..count].copy_from_slice(raw);
            }
            if tier.decode(level, masks, escapes.as_flattened(), room)? != count {
                return Err(DAMAGED);
            }
        }
        _ => return Err(DAMAGED),
    }
    Ok(None)
}

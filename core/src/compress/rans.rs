//! An entropy coder for bytes: range asymmetric numeral systems (rANS), with fixed frequencies.
//!
//! The code consists of:
//!
//! 1. The frequency of each byte from 0 on, in 4096ths, until they add up to one. A frequency under 128 is one byte.
//!    A larger one is two, the high byte first with its top bit set. A zero is followed by the number of further zeros.
//! 2. The number of digits, in two bytes.
//! 3. Four states of four bytes, which take turns so that the CPU can overlap their work.
//! 4. The 16-bit digits with which the states are refilled.

use core::hint::select_unpredictable;

use super::cursor::{DAMAGED, Writer};
use crate::base::codec::Reader;
use crate::base::error::Error;

const PRECISION: u32 = 12;
const TOTAL: u32 = 1 << PRECISION;
const STATES: usize = 4;
/// A state is at least this, and less than 2^16 times this. The encoder begins with it, so the decoder must end with it.
const LOWEST: u32 = 1 << 15;

/// What the encoder needs to know of a byte.
#[derive(Clone, Copy, Default)]
struct Symbol {
    /// 2^63 over the frequency, rounded up. Multiplying by it divides any state exactly.
    reciprocal: u64,
    /// A state that has reached this sheds a digit first.
    limit: u32,
    /// The sum of the frequencies of all lower bytes.
    start: u16,
    /// The sum of the frequencies of all other bytes.
    others: u16,
}

/// Appends the code of `bytes`, which are whole blocks. The result is `None` if `out` has no room for it.
pub fn encode(bytes: &[u8], out: &mut Writer) -> Option<()> {
    let (turns, _) = bytes.as_chunks::<STATES>();
    let frequencies = frequencies(turns);
    write_frequencies(&frequencies, out)?;
    let (mut symbols, mut start) = ([Symbol::default(); 256], 0);
    for (symbol, &frequency) in symbols.iter_mut().zip(&frequencies).filter(|(_, frequency)| **frequency != 0)
    {
        let (reciprocal, limit) = ((1u64 << 63).div_ceil(frequency.into()), frequency << (31 - PRECISION));
        *symbol = Symbol { reciprocal, limit, start: start as u16, others: (TOTAL - frequency) as u16 };
        start += frequency;
    }

    // The decoder meets the bytes in the opposite order, so the digits are written from the far end of the room.
    let (digits, _) = out.unused().as_chunks_mut::<2>();
    let (mut states, mut first) = ([LOWEST; STATES], digits.len());
    for turn in turns.iter().rev() {
        let window = digits[..first].last_chunk_mut::<STATES>()?;
        let mut shed = 0;
        for lane in (0..STATES).rev() {
            let (state, symbol) = (&mut states[lane], &symbols[usize::from(turn[lane])]);
            let full = *state >= symbol.limit;
            window[STATES - 1 - shed] = (*state as u16).to_le_bytes();
            shed += usize::from(full);
            let kept = select_unpredictable(full, *state >> 16, *state);
            let quotient = ((u128::from(kept << 1) * u128::from(symbol.reciprocal)) >> 64) as u32;
            *state = kept + u32::from(symbol.start) + quotient * u32::from(symbol.others);
        }
        first -= shed;
    }
    let (header, count) = (1 + 2 * STATES, digits.len() - first);
    if first < header {
        return None;
    }
    digits.copy_within(first.., header);
    out.put(&(count as u16).to_le_bytes())?;
    out.put(states.map(u32::to_le_bytes).as_flattened())?;
    out.reserve(2 * count).map(drop)
}

/// Scales the count of each byte so that they add up to [`TOTAL`], and none that occurs gets zero.
fn frequencies(turns: &[[u8; STATES]]) -> [u32; 256] {
    // With one table, a common byte would always wait for its own last count.
    let mut counts = [[0u16; 256]; STATES];
    for turn in turns {
        for lane in 0..STATES {
            counts[lane][usize::from(turn[lane])] += 1;
        }
    }
    let (mut frequencies, len) = ([0; 256], (turns.len() * STATES) as u32);
    for (byte, frequency) in frequencies.iter_mut().enumerate() {
        let count = u32::from(counts[0][byte] + counts[1][byte] + counts[2][byte] + counts[3][byte]);
        if count != 0 {
            *frequency = ((count * TOTAL + len / 2) / len).max(1);
        }
    }
    let mut sum: u32 = frequencies.iter().sum();
    // The commonest bytes make up for the rounding, since they feel it least.
    while sum != TOTAL {
        // A frequency above its byte gives the maximum and its place in one comparison.
        let mut highest = 0;
        for (byte, frequency) in frequencies.iter().enumerate() {
            highest = highest.max(frequency << 8 | byte as u32);
        }
        let largest = &mut frequencies[highest as usize % 256];
        let corrected = (*largest + TOTAL).saturating_sub(sum).max(*largest - *largest / 8 - 1);
        sum = sum - *largest + corrected;
        *largest = corrected;
    }
    frequencies
}

fn write_frequencies(frequencies: &[u32; 256], out: &mut Writer) -> Option<()> {
    let end = frequencies.iter().rposition(|&frequency| frequency != 0)? + 1;
    frequencies[..end].chunk_by(|a, b| a + b == 0).try_for_each(|equal| match equal[0] {
        0 => out.put(&[0, (equal.len() - 1) as u8]),
        small @ 1..128 => out.put(&[small as u8]),
        large => out.put(&(large as u16 | 0x8000).to_be_bytes()),
    })
}

/// For each value of a state's low bits: its byte, above that its distance from the byte's first value, and above that
/// the byte's frequency. The encoder has a shorter form for a constant plane, so a frequency fits twelve bits.
type Slots = [u32; TOTAL as usize];

fn read_frequencies(input: &mut Reader, slots: &mut Slots) -> Result<(), Error> {
    let (mut unfilled, mut byte) = (&mut slots[..], 0);
    while !unfilled.is_empty() {
        let frequency = match input.u8()? {
            0 => {
                byte += u32::from(input.u8()?);
                0
            }
            small @ 1..128 => u32::from(small),
            high => u16::from_be_bytes([high & 0x7f, input.u8()?]).into(),
        };
        if byte > 255 || frequency >= TOTAL {
            return Err(DAMAGED);
        }
        let own = unfilled.split_off_mut(..frequency as usize).ok_or(DAMAGED)?;
        for (distance, slot) in own.iter_mut().enumerate() {
            *slot = frequency << 20 | (distance as u32) << 8 | byte;
        }
        byte += 1;
    }
    Ok(())
}

/// Fills `out`, which is whole blocks.
pub fn decode(input: &mut Reader, out: &mut [u8], spare: &mut [u8]) -> Result<(), Error> {
    let (slots, digits) = spare.split_at_mut(size_of::<Slots>());
    let slots: &mut Slots = bytemuck::from_bytes_mut(slots);
    read_frequencies(input, slots)?;
    let count = usize::from(u16::from_le_bytes([input.u8()?, input.u8()?]));
    let mut states: [u32; STATES] = bytemuck::pod_read_unaligned(input.take(4 * STATES)?);
    // The copy has room after it, so that each turn can read ahead of the digits that it takes.
    let digits = digits.get_mut(..2 * (count + STATES)).ok_or(DAMAGED)?;
    digits[..2 * count].copy_from_slice(input.take(2 * count)?);
    let (mut digits, _) = digits.as_chunks::<2>();

    for turn in out.as_chunks_mut::<STATES>().0 {
        let window = digits.first_chunk::<STATES>().ok_or(DAMAGED)?;
        let mut taken = 0;
        for (lane, state) in states.iter_mut().enumerate() {
            let slot = slots[(*state % TOTAL) as usize];
            turn[lane] = slot as u8;
            let rest = (slot >> 20) * (*state >> PRECISION) + (slot >> 8) % TOTAL;
            let refilled = rest << 16 | u32::from(u16::from_le_bytes(window[taken]));
            *state = select_unpredictable(rest < LOWEST, refilled, rest);
            taken += usize::from(rest < LOWEST);
        }
        digits = &digits[taken..];
    }
    if digits.len() == STATES && states == [LOWEST; STATES] { Ok(()) } else { Err(DAMAGED) }
}

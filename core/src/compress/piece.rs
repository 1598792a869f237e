//! Codes a whole piece, run by run.

use fearless_simd::Level;

use super::ahead::Ahead;
use super::cursor::{DAMAGED, NAME, Writer};
use super::plan::{Effort, Plan};
use super::plane::{self, Encoder};
use super::sample::{self, SPOTS};
use super::sizes::{BLOCK, Block, PLANE, RUN, STRIPE};
use super::words::{self, Layout};
use crate::base::codec::Reader;
use crate::base::error::Error;

/// The longest raw piece.
pub const LONGEST: usize = 1 << 20;
/// Bytes of working storage that a call needs. Their contents and their alignment do not matter.
pub const SCRATCH: usize = BLOCK + 4 * PLANE_ROOM + plane::SCRATCH;

/// The planes are not a power of two apart, at which they would compete for the same sets of the cache.
const PLANE_ROOM: usize = PLANE + 5 * BLOCK;

/// Compresses `raw` into the start of `coded`, which need be no longer than it, and returns the coded length.
///
/// The result is `None` unless the piece shrinks by 3% or more, and a small sample is enough to turn noise down. It is
/// also `None` for a piece longer than [`LONGEST`], and for a `scratch` shorter than [`SCRATCH`].
pub fn encode(raw: &[u8], coded: &mut [u8], scratch: &mut [u8], effort: Effort) -> Option<usize> {
    instruction_set().encode(raw, coded, scratch, effort)
}

/// Restores `raw`, which must have its original length, from exactly the bytes that [`encode`] wrote.
///
/// Any input is safe. After an error, `raw` may be partly written. It is written in no particular order or width, so no
/// other thread may be watching it for flags.
pub fn decode(coded: &[u8], raw: &mut [u8], scratch: &mut [u8]) -> Result<(), Error> {
    instruction_set().decode(coded, raw, scratch)
}

/// The best instruction set of this CPU. Without the feature `std`, it is the best that the compiler may assume.
pub fn instruction_set() -> InstructionSet {
    InstructionSet(Level::try_detect().unwrap_or(Level::baseline()))
}

/// Vector instructions that this CPU has.
#[derive(Clone, Copy, Debug)]
pub struct InstructionSet(Level);

impl InstructionSet {
    /// All that this CPU has, with the best first.
    pub fn all() -> impl Iterator<Item = Self> {
        core::iter::successors(Some(instruction_set()), |set| set.next_best().map(Self))
    }

    fn next_best(self) -> Option<Level> {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => self.0.as_avx2().map(Level::Avx2),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => self.0.as_sse4_2().map(Level::Sse4_2),
            #[cfg(target_arch = "x86_64")]
            Level::Sse4_2(_) => self.0.as_sse2().map(Level::Sse2),
            _ => None,
        }
    }

    /// Its usual name. "AVX-512" includes VBMI2, so a Xeon from before Ice Lake uses AVX2.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Level::Sse4_2(_) => "SSE4.2",
            #[cfg(target_arch = "x86_64")]
            Level::Sse2(_) => "SSE2",
            #[cfg(target_arch = "aarch64")]
            Level::Neon(_) => "NEON",
            _ => "scalar",
        }
    }

    /// Whether it can shuffle bytes. Without that, the codec is too slow to be worth using.
    pub fn is_fast(self) -> bool {
        !matches!(self.name(), "SSE2" | "scalar")
    }

    /// [`encode`] with these instructions.
    pub fn encode(self, raw: &[u8], coded: &mut [u8], scratch: &mut [u8], effort: Effort) -> Option<usize> {
        if !(STRIPE + 1..=LONGEST).contains(&raw.len()) {
            return None;
        }
        let (mut planes, spare) = divide(scratch)?;
        let layout = Layout::guess(self.0, raw.as_chunks().0, effort);
        let (head, rest) = raw.split_at(layout.head());
        let (body, tail) = rest.as_chunks::<STRIPE>();

        let mut sampled = [[[0; BLOCK]; SPOTS]; 4];
        for (spot, stripe) in sample::spots(body).enumerate() {
            let [a, b, c, d] = &mut sampled;
            let mut blocks = [&mut a[spot..], &mut b[spot..], &mut c[spot..], &mut d[spot..]];
            words::split(self.0, layout, core::slice::from_ref(stripe), &mut blocks);
        }
        let plans = sampled.each_mut().map(|blocks| Plan::new(self.0, blocks, effort));
        let longest = raw.len() - raw.len() * 3 / 100;
        if plans.iter().map(|plan| plan.expected(raw.len() / 4)).sum::<usize>() > longest {
            return None;
        }

        let room = longest.min(coded.len());
        let mut encoder = Encoder { level: self.0, out: Writer::new(&mut coded[..room]), ahead: Ahead(&[]) };
        encoder.out.put(&[layout.to_byte()])?;
        encoder.out.put(head)?;
        let mut runs = body.chunks(RUN / STRIPE).peekable();
        while let Some(run) = runs.next() {
            encoder.ahead = Ahead(runs.peek().map_or(&[], |next| next.as_flattened().as_chunks().0));
            words::split(self.0, layout, run, &mut planes);
            for (plane, plan) in planes.iter_mut().zip(&plans) {
                encoder.plane(&mut plane[..run.len()], plan, spare)?;
            }
        }
        encoder.out.put(tail)?;
        Some(encoder.out.len())
    }

    /// [`decode`] with these instructions.
    pub fn decode(self, coded: &[u8], raw: &mut [u8], scratch: &mut [u8]) -> Result<(), Error> {
        if raw.len() > LONGEST {
            return Err(Error::Invalid("a piece is too long to have been compressed"));
        }
        let (mut rooms, spare) = divide(scratch).ok_or(Error::Full("decoder's working storage"))?;
        let mut input = Reader::new(coded, NAME);
        let layout = Layout::from_byte(input.u8()?)?;
        let (head, rest) = raw.split_at_mut_checked(layout.head()).ok_or(DAMAGED)?;
        let (body, tail) = rest.as_chunks_mut::<STRIPE>();

        head.copy_from_slice(input.take(head.len())?);
        for run in body.chunks_mut(RUN / STRIPE) {
            let mut planes: [&[Block]; 4] = [&[]; 4];
            for (plane, room) in planes.iter_mut().zip(&mut rooms) {
                *plane = plane::decode(self.0, &mut input, &mut room[..run.len()], spare)?;
            }
            words::join(self.0, layout, planes, run);
        }
        tail.copy_from_slice(input.take(tail.len())?);
        if input.is_empty() { Ok(()) } else { Err(DAMAGED) }
    }
}

/// Divides working storage into room for four planes and the rest, all aligned to blocks.
fn divide(scratch: &mut [u8]) -> Option<([&mut [Block]; 4], &mut [Block])> {
    let skip = scratch.as_ptr().addr().wrapping_neg() % BLOCK;
    let (blocks, _) = scratch.get_mut(..SCRATCH)?[skip..][..SCRATCH - BLOCK].as_chunks_mut();
    let (planes, spare) = blocks.split_at_mut(4 * PLANE_ROOM / BLOCK);
    let mut planes = planes.chunks_exact_mut(PLANE_ROOM / BLOCK);
    Some(([planes.next()?, planes.next()?, planes.next()?, planes.next()?], spare))
}

//! Bytes like those of real tensors.

use fastrand::Rng;

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Fp32,
    Bf16,
    /// Gradients in bf16, whose rows differ in scale.
    Bf16Rows,
    /// The sum in fp32 of this many bf16 numbers.
    Widened(usize),
    Fp16,
    Fp8,
    /// bf16 in NCCL's LL format.
    Ll,
    /// Rows of zeros, with a few of fp32 between them.
    Embedding,
    /// fp32 in which every other number is a NaN with some payload, an infinity, a subnormal or a zero.
    Specials,
    Noise,
}

use Kind::*;

pub const KINDS: [Kind; 12] =
    [Fp32, Bf16, Bf16Rows, Widened(1), Widened(2), Widened(8), Fp16, Fp8, Ll, Embedding, Specials, Noise];

/// Nearly normal, with a deviation of 0.02. It uses only exact arithmetic, so it is the same on every platform.
fn normal(random: &mut Rng) -> f32 {
    let sum: i32 = (0..6).map(|_| random.i32(-1 << 27..1 << 27)).sum();
    sum as f32 * 1.05e-10
}

fn bf16(number: f32) -> u32 {
    number.to_bits() >> 16
}

/// A normal number in a short format, scaled to lie well within its range.
fn narrow(random: &mut Rng, exponent_bits: u32, mantissa_bits: u32) -> u32 {
    let bits = normal(random).to_bits();
    let lowest = 127 - (1 << exponent_bits);
    let magnitude = (bits << 1 >> (24 - mantissa_bits)).saturating_sub(lowest << mantissa_bits);
    bits >> 31 << (exponent_bits + mantissa_bits) | magnitude
}

fn word(kind: Kind, at: usize, random: &mut Rng) -> u32 {
    let row = at / 1024;
    match kind {
        Fp32 => normal(random).to_bits(),
        Ll if at % 2 == 1 => 1000,
        Bf16 | Ll => bf16(normal(random)) << 16 | bf16(normal(random)),
        Bf16Rows => word(Bf16, at, random) + (row * 5 % 7) as u32 * 0x0080_0080,
        Widened(terms) => {
            (0..terms).map(|_| f32::from_bits(bf16(normal(random)) << 16)).sum::<f32>().to_bits()
        }
        Fp16 => narrow(random, 5, 10) << 16 | narrow(random, 5, 10),
        Fp8 => (0..4).fold(0, |word, _| word << 8 | narrow(random, 4, 3)),
        Embedding if row % 50 == 1 => word(Fp32, at, random),
        Embedding => 0,
        Specials => match random.u8(..8) {
            0 => random.u32(..) | 0x7f80_0000,
            1 => random.u32(..) & 0x8000_0000 | 0x7f80_0000,
            2 => random.u32(..) & 0x807f_ffff,
            3 => random.u32(..) & 0x8000_0000,
            _ => word(Fp32, at, random),
        },
        Noise => random.u32(..),
    }
}

pub fn stream(kind: Kind, len: usize, seed: u64) -> Vec<u8> {
    let mut random = Rng::with_seed(seed);
    (0..).flat_map(|at| word(kind, at, &mut random).to_le_bytes()).take(len).collect()
}

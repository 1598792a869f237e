//! The arithmetic of a reduction, on 16 bytes from each rank.
//!
//! The ranks are taken in order, and 16-bit floats are added in 32 bits and rounded once. So a result depends neither
//! on who computes it nor on how the message was divided.

use core::array::from_fn;
use core::ops::{Add, Mul};

use super::peers::{Seat, choose, each_peer, rotate};
use crate::{Bits, Thread};

/// The type of a buffer's elements. Each has the number of its `ncclDataType_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum Element {
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
    Bf16,
}

impl Element {
    /// The bytes of one element.
    pub const fn size(self) -> u64 {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }
}

/// What is made of the ranks' elements. Each has the number of its `ncclRedOp_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Operation {
    /// Integers wrap round.
    Sum = 0,
    /// Floats are scaled before they are added, so that their sum cannot overflow. The wrapped sum of integers is divided,
    /// and rounded toward zero.
    Average = 4,
    /// A NaN counts only if all are NaNs.
    Min = 3,
    /// A NaN counts only if all are NaNs.
    Max = 2,
}

/// An operation on one type of element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Reduction {
    /// The type.
    pub element: Element,
    /// The operation.
    pub operation: Operation,
}

impl Reduction {
    pub(super) fn apply<const PEERS: usize>(
        self,
        thread: impl Thread,
        seat: Seat,
        own: Bits,
        theirs: [Bits; PEERS],
    ) -> Bits {
        let (operation, values) = (self.operation, Operands::in_order(seat, own, theirs));
        match self.element {
            Element::F32 => {
                let widen = |bits| split::<4>(bits).map(|lane| f32::from_bits(lane as u32));
                join(floats(values, operation, widen).map(|lane| lane.to_bits().into()))
            }
            Element::Bf16 => {
                let widen = |bits| split::<8>(bits).map(|lane| f32::from_bits((lane as u32) << 16));
                join(floats(values, operation, widen).map(to_bf16))
            }
            Element::F16 => {
                let widen = |bits| split::<8>(bits).map(|lane| thread.widen_f16(lane as u16));
                join(floats(values, operation, widen).map(|lane| thread.round_to_f16(lane).into()))
            }
            Element::F64 => floats(values, operation, |bits| bits.map(f64::from_bits)).map(f64::to_bits),
            element => Integers::of(element).reduce(values, operation),
        }
    }
}

/// The ranks' values, in the order of the ranks.
#[derive(Clone, Copy)]
struct Operands<const PEERS: usize> {
    first: Bits,
    others: [Bits; PEERS],
    ranks: u32,
}

impl<const PEERS: usize> Operands<PEERS> {
    fn in_order(Seat { rank, ranks }: Seat, own: Bits, theirs: [Bits; PEERS]) -> Self {
        let mut others = theirs;
        each_peer::<PEERS>(|peer| {
            let below_own = choose(peer as u32 + 1 == rank, own, theirs[(peer + 1).min(PEERS - 1)]);
            others[peer] = choose((peer as u32) < rank, below_own, theirs[peer]);
        });
        Self { first: choose(rank == 0, own, theirs[0]), others, ranks }
    }

    fn fold<T>(mut self, mut total: T, next: impl Fn(T, Bits) -> T) -> T {
        loop {
            (total, self.ranks) = (next(total, rotate(&mut self.others, [0; 2])), self.ranks - 1);
            if PEERS == 1 || self.ranks == 1 {
                return total;
            }
        }
    }
}

/// Cuts 16 bytes into equal lanes, each with the bits of later ones above it.
fn split<const LANES: usize>(bits: Bits) -> [u64; LANES] {
    from_fn(|lane| bits[2 * lane / LANES] >> (lane * 128 / LANES % 64))
}

fn join<const LANES: usize>(lanes: [u64; LANES]) -> Bits {
    let word =
        |first| (0..LANES / 2).fold(0, |word, lane| word | lanes[first + lane] << (lane * 128 / LANES));
    [word(0), word(LANES / 2)]
}

/// Rounds to the nearest, and to even. GPUs before Ampere have no instruction for it.
fn to_bf16(value: f32) -> u64 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7fff } else { ((bits + 0x7fff + (bits >> 16 & 1)) >> 16).into() }
}

trait Float: Copy + Add<Output = Self> + Mul<Output = Self> {
    const ONE: Self;
    fn reciprocal(ranks: u32) -> Self;
    fn lesser(self, other: Self) -> Self;
    fn greater(self, other: Self) -> Self;
}

macro_rules! floats {
    ($($float:ty),*) => {$(
        impl Float for $float {
            const ONE: Self = 1.0;
            fn reciprocal(ranks: u32) -> Self {
                1.0 / ranks as Self
            }
            fn lesser(self, other: Self) -> Self {
                self.min(other)
            }
            fn greater(self, other: Self) -> Self {
                self.max(other)
            }
        }
    )*};
}
floats!(f32, f64);

fn floats<const PEERS: usize, const LANES: usize, F: Float>(
    values: Operands<PEERS>,
    operation: Operation,
    widen: impl Fn(Bits) -> [F; LANES],
) -> [F; LANES] {
    let scale = if operation == Operation::Average { F::reciprocal(values.ranks) } else { F::ONE };
    values.fold(widen(values.first).map(|lane| lane * scale), |total, bits| {
        let next = widen(bits);
        match operation {
            Operation::Sum | Operation::Average => from_fn(|lane| total[lane] + next[lane] * scale),
            Operation::Min => from_fn(|lane| total[lane].lesser(next[lane])),
            Operation::Max => from_fn(|lane| total[lane].greater(next[lane])),
        }
    })
}

/// Integers of any width, side by side in a word.
#[derive(Clone, Copy)]
struct Integers {
    bits: u32,
    /// The highest bit of each.
    tops: u64,
    is_signed: bool,
}

impl Integers {
    fn of(element: Element) -> Self {
        let (bits, tops) = match element {
            Element::I8 | Element::U8 => (8, 0x8080_8080_8080_8080),
            Element::I32 | Element::U32 => (32, 0x8000_0000_8000_0000),
            _ => (64, 1 << 63),
        };
        Self { bits, tops, is_signed: matches!(element, Element::I8 | Element::I32 | Element::I64) }
    }

    fn reduce<const PEERS: usize>(self, values: Operands<PEERS>, operation: Operation) -> Bits {
        let total = values.fold(values.first, |total, next| match operation {
            Operation::Sum | Operation::Average => from_fn(|word| self.add(total[word], next[word])),
            Operation::Min | Operation::Max => from_fn(|word| {
                let (a, b) = (total[word], next[word]);
                let keeps_a = if operation == Operation::Min { self.less(a, b) } else { !self.less(a, b) };
                a & keeps_a | b & !keeps_a
            }),
        });
        if operation == Operation::Average {
            total.map(|word| self.divide(word, values.ranks))
        } else {
            total
        }
    }

    /// The highest bits are added apart, so that no carry reaches a neighbour.
    fn add(self, a: u64, b: u64) -> u64 {
        ((a & !self.tops) + (b & !self.tops)) ^ ((a ^ b) & self.tops)
    }

    /// Has all bits set of each integer that is less in `a` than in `b`.
    fn less(self, a: u64, b: u64) -> u64 {
        let rest_is_less = !((a | self.tops) - (b & !self.tops));
        let top_is_less = if self.is_signed { a & !b } else { !a & b };
        let is_less = (top_is_less | !(a ^ b) & rest_is_less) & self.tops;
        (is_less - (is_less >> (self.bits - 1))) | is_less
    }

    fn divide(self, word: u64, ranks: u32) -> u64 {
        let (mask, mut quotients, mut shift) = (u64::MAX >> (64 - self.bits), 0, 0);
        while shift < 64 {
            let value = word >> shift & mask;
            let is_negative = self.is_signed && value > mask / 2;
            let with_sign = |value: u64| if is_negative { value.wrapping_neg() & mask } else { value };
            quotients |= with_sign(with_sign(value) / u64::from(ranks.max(1))) << shift;
            shift += self.bits;
        }
        quotients
    }
}

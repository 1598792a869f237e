//! Lossless compression of floating-point numbers, of a type that it is not told.
//!
//! The signs and mantissas of a tensor are noise, but its exponents take few values, and numbers that were widened from
//! a shorter type end in zeros. So a piece is read as 32-bit words, and the four bytes of a word go to four planes, each
//! with a code of its own. A coded piece consists of:
//!
//! 1. A byte that says where the exponents are (see `words`), and the raw byte before the first word, if there is one.
//! 2. For each run of 64 KiB, its four planes (see `plane`). The last run may be shorter, by a multiple of 256 bytes.
//! 3. The raw bytes that remain, which are fewer than 256.
//!
//! Every instruction set writes the same bytes. They hold neither the raw length, nor a version, nor a checksum: those
//! are for the protocol that carries them.

mod ahead;
mod cursor;
mod escapes;
mod offsets;
mod piece;
mod plan;
mod plane;
mod rans;
mod sample;
mod sizes;
mod tier;
mod words;

pub use piece::{InstructionSet, LONGEST, SCRATCH, decode, encode, instruction_set};
pub use plan::Effort;

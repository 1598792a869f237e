//! The kernel that gathers and scatters: any number of runs in one launch.

use core::ffi::CStr;
use core::mem::offset_of;

use crate::gate::Gate;
use crate::kernel::wait;
use crate::{Bits, Grid, Kernel, Thread, Width};

/// The most that a run in the table should hold. It is small because each round of loads from the host crosses the bus.
pub const BYTES_PER_BLOCK: u32 = 2048;
const THREADS: u32 = 128;

/// Rows of one length, evenly spaced on each side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C, align(16))]
pub struct Run {
    /// The first row's destination.
    pub to: u64,
    /// The first row's source.
    pub from: u64,
    /// From one row's destination to the next.
    pub to_stride: i32,
    /// From one row's source to the next.
    pub from_stride: i32,
    /// The bytes in a row.
    pub len: u32,
    /// The number of rows.
    pub rows: u32,
}

impl Run {
    /// The bytes in all its rows.
    #[inline]
    pub fn bytes(&self) -> u32 {
        self.len * self.rows
    }

    /// The destination and the source of a row.
    #[inline]
    pub fn row(&self, index: u32) -> (u64, u64) {
        let step =
            |base: u64, stride: i32| base.wrapping_add_signed(i64::from(stride) * i64::from(index as i32));
        (step(self.to, self.to_stride), step(self.from, self.from_stride))
    }

    /// Two loads fetch it, since the table lies across the bus.
    fn load(thread: impl Thread, address: u64) -> Self {
        let halves: [Bits; 2] = [0, 16].map(|offset| thread.load(address + offset, Width::Sixteen));
        let field = |offset: usize| halves[offset / 16][offset / 8 % 2] >> (offset % 8 * 8);
        Self {
            to: field(offset_of!(Self, to)),
            from: field(offset_of!(Self, from)),
            to_stride: field(offset_of!(Self, to_stride)) as i32,
            from_stride: field(offset_of!(Self, from_stride)) as i32,
            len: field(offset_of!(Self, len)) as u32,
            rows: field(offset_of!(Self, rows)) as u32,
        }
    }

    /// The widest access that its addresses, strides and length allow.
    fn width(&self) -> Width {
        let strides = if self.rows > 1 { self.to_stride | self.from_stride } else { 0 };
        let bits = (self.to | self.from) as u32 | self.len | strides as u32;
        match bits.trailing_zeros() {
            4.. => Width::Sixteen,
            3 => Width::Eight,
            2 => Width::Four,
            _ => Width::One,
        }
    }

    /// This thread's share of the copy.
    #[inline(always)]
    fn copy(&self, thread: impl Thread, width: Width) {
        let mut at = thread.index() * width as u32;
        while at < self.bytes() {
            let Some(row) = at.checked_div(self.len) else { return };
            let ((to, from), column) = (self.row(row), u64::from(at - row * self.len));
            thread.store(to + column, width, thread.load(from + column, width));
            at += THREADS * width as u32;
        }
    }
}

/// Each block copies one [`Run`] of a table. It writes the rows, and nothing between them.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CopyRuns {
    /// The table's address.
    pub table: u64,
    /// The runs in the table, at least one.
    pub runs: u32,
    /// Nothing is read or written unless it admits the launch.
    pub gate: Gate,
}

impl Kernel for CopyRuns {
    const NAME: &CStr = c"putlane_copy_runs";

    fn grid(&self) -> Grid {
        Grid { blocks: self.runs, threads: THREADS }
    }

    async fn run(self, thread: impl Thread) {
        if !wait!(self.gate.admits(thread)) {
            return;
        }
        let run = Run::load(thread, self.table + u64::from(thread.block()) * size_of::<Run>() as u64);
        // Each width gets a loop of its own, which then has no choice to make.
        match run.width() {
            Width::Sixteen => run.copy(thread, Width::Sixteen),
            Width::Eight => run.copy(thread, Width::Eight),
            Width::Four => run.copy(thread, Width::Four),
            Width::One => run.copy(thread, Width::One),
        }
    }
}

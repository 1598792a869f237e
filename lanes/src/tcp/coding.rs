//! What an end shares about compression with the threads that work on its data sockets.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::time::{Duration, Instant};

use putlane_core::compress::Effort;
use putlane_core::put::stream::PieceMover;
use putlane_platform::os::pages::Scratch;

use crate::runtime::stats::Savings;

const EFFORTS: [Option<Effort>; 3] = [None, Some(Effort::Fast), Some(Effort::Thorough)];

pub struct Coding {
    /// For the pieces that begin now, as an index into [`EFFORTS`].
    effort: AtomicU8,
    /// The bytes that the sockets have taken.
    pub written: AtomicU64,
    /// The raw bytes that the fast encoder has shortened in the high half, and its nanoseconds in the low one.
    encoded: AtomicU64,
    /// Whether the latest piece travelled compressed.
    is_in_use: AtomicBool,
    savings: Savings,
}

impl Coding {
    pub fn new(savings: Savings) -> Self {
        let (effort, written, encoded, is_in_use) = Default::default();
        Self { effort, written, encoded, is_in_use, savings }
    }

    pub fn set_effort(&self, effort: Option<Effort>) {
        self.effort.store(EFFORTS.iter().position(|&known| known == effort).unwrap_or(0) as u8, Relaxed);
    }

    /// Compresses a sender's piece if it has not begun, and that is wanted now.
    pub fn begin(&self, mover: &mut PieceMover<Scratch>, piece: &[u8]) {
        let effort = EFFORTS[usize::from(self.effort.load(Relaxed))];
        let began = (effort == Some(Effort::Fast)).then(Instant::now);
        if mover.begin(piece, effort)
            && let Some(began) = began
        {
            // At least one byte is counted for every four nanoseconds, so the low half cannot overflow first.
            let nanos = (began.elapsed().as_nanos() as u64).min(4 * piece.len() as u64);
            self.encoded.fetch_add((piece.len() as u64) << 32 | nanos, Relaxed);
        }
    }

    /// Notes that a piece has travelled, shorter by so many bytes.
    pub fn finish(&self, saved: usize, is_sent: bool) {
        self.is_in_use.store(saved > 0, Relaxed);
        if is_sent && saved > 0 {
            self.savings.add(saved as u64);
        }
    }

    pub fn is_in_use(&self) -> bool {
        self.is_in_use.load(Relaxed)
    }

    /// The raw bytes that the fast encoder has shortened since the last call, and the time that it took.
    pub fn take_encoded(&self) -> (u64, Duration) {
        let both = self.encoded.swap(0, Relaxed);
        (both >> 32, Duration::from_nanos(both & u64::from(u32::MAX)))
    }
}

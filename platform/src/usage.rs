//! The most memory that this library has held at once, for the statistics.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Bytes of GPU memory, besides those of contexts.
pub static GPU_BYTES: Gauge = Gauge::new();
/// Bytes of host memory that are pinned for a GPU.
pub static PINNED_BYTES: Gauge = Gauge::new();
/// Bytes of mapped staging rings and windows. A page is taken only once it is used, and both sides count it.
pub static SHARED_BYTES: Gauge = Gauge::new();
/// CUDA contexts of our own.
pub static CONTEXTS: Gauge = Gauge::new();

/// How much of one resource is held.
pub struct Gauge {
    now: AtomicU64,
    peak: AtomicU64,
}

/// An amount that counts as held until this is dropped.
pub struct Held(&'static Gauge, u64);

impl Gauge {
    const fn new() -> Self {
        Self { now: AtomicU64::new(0), peak: AtomicU64::new(0) }
    }

    pub fn hold(&'static self, amount: u64) -> Held {
        self.peak.fetch_max(self.now.fetch_add(amount, Relaxed) + amount, Relaxed);
        Held(self, amount)
    }

    pub fn peak(&self) -> u64 {
        self.peak.load(Relaxed)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.now.fetch_sub(self.1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_is_of_what_was_held_together() {
        static GAUGE: Gauge = Gauge::new();
        drop([GAUGE.hold(3), GAUGE.hold(4)]);
        let _later = GAUGE.hold(5);
        assert_eq!(GAUGE.peak(), 7);
    }
}

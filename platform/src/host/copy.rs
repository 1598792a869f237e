//! Copies between host buffers.
//!
//! Memory that another thread may touch meanwhile is moved by inline assembly, which the compiler must take for relaxed
//! atomic accesses. Rust's own atomics would not do: they have no vectors, and two sizes of them must not race either.

use std::arch::asm;
use std::ptr;

const WORD: usize = 8;
/// What one step of a long copy moves.
const LINE: usize = 64;

/// One copy.
#[derive(Clone, Copy)]
pub struct HostCopy {
    pub to: *mut u8,
    pub from: *const u8,
    pub len: usize,
    pub stores: Stores,
}

// SAFETY: it is only a description. Whoever runs it promises that the ranges are valid.
unsafe impl Send for HostCopy {}

/// How the destination is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stores {
    Plain,
    /// It may be polled meanwhile, as NCCL's LL kernels do. They trust each aligned 8 bytes to appear at once,
    /// which `memcpy` does not promise.
    WholeWords,
    /// Past the cache, for memory that a GPU reads next or that would not fit. Its aligned words are whole too.
    Streaming,
    /// Other threads may read or write this end meanwhile, and each of its aligned words moves at once. Unlike
    /// [`Self::WholeWords`], a long copy is shared among threads, in pieces that are multiples of a word.
    Racing(CopyRange),
}

/// One of a copy's two ranges.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CopyRange {
    Source,
    Destination,
}

impl HostCopy {
    /// # Safety
    /// Both ranges must be valid for `len` bytes and must not overlap.
    #[inline]
    pub unsafe fn run(self) {
        // SAFETY: the caller has promised two valid ranges that do not overlap.
        unsafe {
            match self.stores {
                Stores::Plain => ptr::copy_nonoverlapping(self.from, self.to, self.len),
                Stores::Racing(end) => self.by_words(end),
                Stores::WholeWords | Stores::Streaming => self.by_words(CopyRange::Destination),
            }
        }
    }

    /// Whether [`Stores::Streaming`] would keep this copy's promises.
    pub(super) fn may_stream(&self) -> bool {
        match self.stores {
            Stores::WholeWords => false,
            Stores::Racing(CopyRange::Source) => self.to.addr() % WORD == self.from.addr() % WORD,
            _ => true,
        }
    }

    /// # Safety
    /// Both ranges must be valid for `len` bytes, and must not overlap.
    #[inline]
    unsafe fn by_words(mut self, whole: CopyRange) {
        // SAFETY: the caller has promised two valid ranges that do not overlap, and no step is given more than is left.
        unsafe {
            self.advance::<1>(self.before_multiple_of(WORD, whole), move_byte);
            if self.len >= 2 * LINE {
                self.advance::<WORD>(self.before_multiple_of(LINE, whole), move_word);
                self = self.by_lines();
            }
            self.advance::<WORD>(self.len, move_word);
            self.advance::<1>(self.len, move_byte);
        }
    }

    /// How many of the bytes that are left lie before the end's next such boundary.
    #[inline]
    fn before_multiple_of(&self, alignment: usize, end: CopyRange) -> usize {
        let address = if end == CopyRange::Source { self.from.addr() } else { self.to.addr() };
        (address.wrapping_neg() % alignment).min(self.len)
    }

    /// Makes as many steps of `UNIT` bytes as fit in `len`, and leaves the rest of the copy.
    ///
    /// # Safety
    /// Both ranges must be valid for `len` bytes, and must not overlap. `len` may be at most what is left, and `step`
    /// must move `UNIT` bytes.
    #[inline(always)]
    unsafe fn advance<const UNIT: usize>(&mut self, len: usize, step: unsafe fn(*mut u8, *const u8)) {
        for _ in 0..len / UNIT {
            // SAFETY: the caller has promised that `len` bytes are left in both ranges.
            unsafe { step(self.to, self.from) };
            (self.to, self.from) = (self.to.wrapping_add(UNIT), self.from.wrapping_add(UNIT));
        }
        self.len -= len / UNIT * UNIT;
    }
}

/// Defines a step that is these instructions on each kind of CPU, which have a scratch register `held`.
macro_rules! step {
    ($name:ident, x86_64: $x86_64:literal, aarch64: $aarch64:literal) => {
        /// # Safety
        /// Both addresses must be valid for the bytes that it moves.
        #[inline(always)]
        unsafe fn $name(to: *mut u8, from: *const u8) {
            // SAFETY: the caller has promised that both pointers are valid for this access.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($x86_64, to = in(reg) to, from = in(reg) from, held = out(reg) _, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($aarch64, to = in(reg) to, from = in(reg) from, held = out(reg) _, options(nostack, preserves_flags));
            }
        }
    };
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("copies of shared memory are written for x86-64 and aarch64");

step!(move_byte,
    x86_64: "movzx {held:e}, byte ptr [{from}]; mov [{to}], {held:l}",
    aarch64: "ldrb {held:w}, [{from}]\nstrb {held:w}, [{to}]");
step!(move_word, x86_64: "mov {held}, [{from}]; mov [{to}], {held}", aarch64: "ldr {held}, [{from}]\nstr {held}, [{to}]");

#[cfg(target_arch = "aarch64")]
impl HostCopy {
    /// Moves all whole lines, and returns the rest. The CPU moves each aligned word of a vector at once.
    ///
    /// # Safety
    /// Both ranges must be valid for `len` bytes, and must not overlap.
    unsafe fn by_lines(mut self) -> Self {
        // SAFETY: `advance` passes addresses that have a line left.
        let move_line = |to: *mut u8, from: *const u8| unsafe {
            asm!(
                "ldp {a:q}, {b:q}, [{from}]", "ldp {c:q}, {d:q}, [{from}, #32]",
                "stp {a:q}, {b:q}, [{to}]", "stp {c:q}, {d:q}, [{to}, #32]",
                to = in(reg) to, from = in(reg) from, a = out(vreg) _, b = out(vreg) _, c = out(vreg) _, d = out(vreg) _,
                options(nostack, preserves_flags),
            );
        };
        // SAFETY: the caller has promised two valid ranges that do not overlap.
        unsafe { self.advance::<LINE>(self.len, move_line) };
        self
    }
}

#[cfg(target_arch = "x86_64")]
impl HostCopy {
    /// Moves all whole lines if the CPU has AVX, and returns the rest. Each aligned word of a vector moves at once.
    ///
    /// # Safety
    /// Both ranges must be valid for `len` bytes, and must not overlap. A line or more must be left, and a streamed
    /// destination must start on a line.
    unsafe fn by_lines(self) -> Self {
        if !is_x86_feature_detected!("avx") {
            return self;
        }
        let len = self.len / LINE * LINE;
        // The lines must go in address order. AMD's CPUs stream at an eighth of the speed if several pages take turns.
        macro_rules! lines {
            ($before_each:literal, $store:literal, $after_all:literal) => {
                asm!(
                    "2:",
                    $before_each,
                    "vmovdqu ymm0, [rsi + rcx]; vmovdqu ymm1, [rsi + rcx + 32]",
                    concat!($store, " [rdi + rcx], ymm0; ", $store, " [rdi + rcx + 32], ymm1"),
                    "add rcx, 64; jnz 2b; vzeroupper",
                    $after_all,
                    in("rdi") self.to.add(len), in("rsi") self.from.add(len), inout("rcx") len.wrapping_neg() => _,
                    clobber_abi("C"), options(nostack),
                )
            };
        }
        // SAFETY: the caller has promised two valid ranges that do not overlap, and the CPU has AVX. The index counts
        // up to 0 from the end of the lines.
        unsafe {
            if self.stores == Stores::Streaming {
                // Streamed stores are not otherwise ordered before the flag that announces them.
                lines!("prefetcht0 [rsi + rcx + 512]", "vmovntdq", "sfence");
            } else {
                lines!("", "vmovdqu", "");
            }
        }
        Self { to: self.to.wrapping_add(len), from: self.from.wrapping_add(len), len: self.len - len, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_and_length_copies_exactly() {
        let racing = [CopyRange::Source, CopyRange::Destination].map(Stores::Racing);
        [Stores::Plain, Stores::WholeWords, Stores::Streaming]
            .into_iter()
            .chain(racing)
            .for_each(copies_exactly);
    }

    fn copies_exactly(stores: Stores) {
        let source: Vec<u8> = (1..=255).cycle().take(70_000).collect();
        for (start, len) in
            (0..64).flat_map(|start| (0..270).chain([65_536, 69_001]).map(move |len| (start, len)))
        {
            let mut target = vec![0; len + 128];
            let copy = HostCopy { to: target[start..].as_mut_ptr(), from: source[3..].as_ptr(), len, stores };
            // SAFETY: both vectors are long enough.
            unsafe { copy.run() };
            assert_eq!(target[start..start + len], source[3..3 + len]);
            assert!(target[..start].iter().chain(&target[start + len..]).all(|&byte| byte == 0));
        }
    }
}

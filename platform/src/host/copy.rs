//! Copies between host buffers.

use std::ptr;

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
    /// Past the cache, for memory that a GPU reads next or that would not fit.
    Streaming,
}

impl HostCopy {
    /// # Safety
    /// Both ranges must be valid for `len` bytes and must not overlap.
    pub unsafe fn run(self) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.stores {
                Stores::WholeWords => whole_words(self),
                #[cfg(target_arch = "x86_64")]
                Stores::Streaming if is_x86_feature_detected!("avx2") => stream(self),
                _ => ptr::copy_nonoverlapping(self.from, self.to, self.len),
            }
        }
    }

    /// Copies units of `T` with one aligned store each, until `to` is aligned to `until` or too little is left.
    ///
    /// # Safety
    /// As [`Self::run`]; `to` must be aligned for `T` unless too little is left.
    #[inline(always)]
    unsafe fn store<T>(&mut self, until: Option<usize>) {
        let wanted = until.map_or(self.len, |align| (self.to.addr().wrapping_neg() % align).min(self.len));
        let count = wanted / size_of::<T>();
        let (to, from) = (self.to.cast::<T>(), self.from.cast::<T>());
        for index in 0..count {
            // SAFETY: within both ranges, and aligned by the caller's promise. Volatile keeps the store whole.
            unsafe { to.add(index).write_volatile(from.add(index).read_unaligned()) };
        }
        self.to = to.wrapping_add(count).cast();
        self.from = from.wrapping_add(count).cast();
        self.len -= count * size_of::<T>();
    }

    /// # Safety
    /// As [`Self::run`]. `Wide` is a multiple of 8 bytes that the CPU stores with one instruction.
    #[inline(always)]
    unsafe fn store_all<Wide>(mut self) {
        // SAFETY: each step aligns `to` for the next, or leaves too little for it.
        unsafe {
            self.store::<u8>(Some(8));
            self.store::<u64>(Some(size_of::<Wide>()));
            self.store::<Wide>(None);
            self.store::<u64>(None);
            self.store::<u8>(None);
        }
    }
}

/// # Safety
/// As [`HostCopy::run`].
unsafe fn whole_words(copy: HostCopy) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        unsafe fn wide(copy: HostCopy) {
            // SAFETY: the caller's promise.
            unsafe { copy.store_all::<std::arch::x86_64::__m256i>() }
        }
        // SAFETY: the caller's promise, and the CPU has AVX2.
        return unsafe { wide(copy) };
    }
    // SAFETY: the caller's promise.
    unsafe { copy.store_all::<u64>() }
}

/// # Safety
/// As [`HostCopy::run`], and the CPU must have AVX2.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn stream(HostCopy { to, from, len, .. }: HostCopy) {
    use std::arch::x86_64::*;
    const LINE: usize = 64;
    const PREFETCH_AHEAD: usize = 512;
    let head = to.align_offset(LINE).min(len);
    let tail = len - (len - head) % LINE;
    // SAFETY: every access lies within the caller's ranges, and the streamed ones start on a line of `to`.
    unsafe {
        // The lines must go in address order. AMD's CPUs stream at an eighth of the speed if several pages take turns.
        for line in (head..tail).step_by(LINE) {
            _mm_prefetch(from.wrapping_add(line + PREFETCH_AHEAD).cast(), _MM_HINT_T0);
            for at in [line, line + LINE / 2] {
                _mm256_stream_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()));
            }
        }
        ptr::copy_nonoverlapping(from, to, head);
        ptr::copy_nonoverlapping(from.add(tail), to.add(tail), len - tail);
        // Streamed stores are not otherwise ordered before the flag that announces them.
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_and_length_copies_exactly() {
        [Stores::Plain, Stores::WholeWords, Stores::Streaming].into_iter().for_each(copies_exactly);
    }

    fn copies_exactly(stores: Stores) {
        let source: Vec<u8> = (1..=255).cycle().take(70_000).collect();
        for (start, len) in
            (0..64).flat_map(|start| (0..140).chain([65_536, 69_001]).map(move |len| (start, len)))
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

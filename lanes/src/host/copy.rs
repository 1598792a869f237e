//! Copies between host buffers.

use std::ptr;

/// One copy.
#[derive(Clone, Copy)]
pub struct HostCopy {
    pub to: *mut u8,
    pub from: *const u8,
    pub len: usize,
    /// The destination may be polled while it is written, as NCCL's LL kernels do. They trust each aligned
    /// 8 bytes to appear at once, which `memcpy` does not promise.
    pub polled: bool,
}

impl HostCopy {
    /// # Safety
    /// Both ranges must be valid for `len` bytes and must not overlap.
    pub unsafe fn run(self) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.polled {
                whole_words(self)
            } else {
                ptr::copy_nonoverlapping(self.from, self.to, self.len)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_and_length_copies_exactly() {
        let source: Vec<u8> = (1..=255).cycle().take(70_000).collect();
        for (start, len) in
            (0..64).flat_map(|start| (0..140).chain([65_536, 69_001]).map(move |len| (start, len)))
        {
            let mut target = vec![0; len + 128];
            let copy =
                HostCopy { to: target[start..].as_mut_ptr(), from: source[3..].as_ptr(), len, polled: true };
            // SAFETY: both vectors are long enough.
            unsafe { copy.run() };
            assert_eq!(target[start..start + len], source[3..3 + len]);
            assert!(target[..start].iter().chain(&target[start + len..]).all(|&byte| byte == 0));
        }
    }
}

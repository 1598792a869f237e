//! Memory that is the CPU's for as long as the process lives, so that the driver need not be asked about it.
//!
//! The question costs a third of a small message's latency. Its answer cannot be kept for other mappings: they may
//! be unmapped, and the driver may then put GPU memory at the same address.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The main thread's stack, the program's static data, and the heap below the program break.
pub struct HostMemory {
    /// As far as it had grown. Its mapping never shrinks.
    stack: Range<u64>,
    statics: Range<u64>,
    /// Its start, and the C library's record of its end.
    heap: Option<(u64, &'static AtomicU64)>,
}

impl HostMemory {
    /// Leaves out whatever the system does not show.
    pub fn find() -> Self {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
        // SAFETY: glibc's variable is a pointer that lives as long as the process, and is stored whole.
        let heap_end =
            unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__curbrk".as_ptr()).cast::<AtomicU64>().as_ref() };
        Self {
            stack: mapping(&maps, "[stack]").unwrap_or_default(),
            statics: statics(),
            heap: mapping(&maps, "[heap]").map(|heap| heap.start).zip(heap_end),
        }
    }

    /// Whether one of them holds all from `first` to `last`.
    #[inline(always)]
    pub fn contains(&self, first: u64, last: u64) -> bool {
        self.is_the_programs(first, last) || holds(&self.stack, first, last)
    }

    /// Whether an address is the heap or the static data of a position-independent program. The kernel puts those
    /// terabytes away from the mappings that it makes for anyone else.
    #[inline(always)]
    pub fn is_secluded(&self, address: u64) -> bool {
        address >= 1 << 46 && self.is_the_programs(address, address)
    }

    #[inline(always)]
    fn is_the_programs(&self, first: u64, last: u64) -> bool {
        matches!(self.heap, Some((start, end)) if holds(&(start..end.load(Relaxed)), first, last))
            || holds(&self.statics, first, last)
    }
}

#[inline(always)]
fn holds(range: &Range<u64>, first: u64, last: u64) -> bool {
    range.start <= first && last < range.end
}

fn mapping(maps: &str, name: &str) -> Option<Range<u64>> {
    let line = maps.lines().find(|line| line.split_whitespace().nth(5) == Some(name))?;
    let (start, end) = line.split(' ').next()?.split_once('-')?;
    Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
}

/// The program's last segment, which ends with its zeroed data.
fn statics() -> Range<u64> {
    unsafe extern "C" fn first_object(
        object: *mut libc::dl_phdr_info,
        _: usize,
        found: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a live record with its headers, and the range below.
        unsafe {
            let headers = std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            if let Some(segment) = headers.iter().rfind(|header| header.p_type == libc::PT_LOAD) {
                let start = (*object).dlpi_addr.wrapping_add(segment.p_vaddr);
                *found.cast() = start..start.wrapping_add(segment.p_memsz);
            }
        }
        1
    }
    let mut found: Range<u64> = 0..0;
    // SAFETY: the range outlives the walk.
    unsafe { libc::dl_iterate_phdr(Some(first_object), (&raw mut found).cast()) };
    found
}

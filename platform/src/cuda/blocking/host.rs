//! Memory that is the CPU's for as long as the process lives, so that the driver need not be asked about it.
//!
//! The question costs a third of a small message's latency. Its answer cannot be kept for other mappings: they may
//! be unmapped, and the driver may then put GPU memory at the same address.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The main thread's stack, the program's static data, and the heap below the program break.
pub struct HostMemory {
    /// As far as it had grown. Its mapping never shrinks.
    stack: Range<u64>,
    statics: Range<u64>,
    /// Its start, and the C library's record of its end.
    heap: Option<(u64, &'static AtomicU64)>,
    /// The heaps of other threads, as far as they had grown.
    arenas: OnceLock<Vec<Range<u64>>>,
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
            arenas: OnceLock::new(),
        }
    }

    /// Looks, once, for the arenas that glibc has made for the threads so far. `malloc` hands a block that another thread
    /// allocated and this one freed back to this one, again and again.
    pub fn find_arenas(&self) {
        self.arenas.get_or_init(|| arenas().unwrap_or_default());
    }

    #[inline]
    pub fn is_in_arena(&self, address: u64) -> bool {
        self.arenas.get().is_some_and(|arenas| arenas.iter().any(|arena| arena.contains(&address)))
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
    addresses(maps.lines().find(|line| line.split_whitespace().nth(5) == Some(name))?)
}

fn addresses(line: &str) -> Option<Range<u64>> {
    let (start, end) = line.split(' ').next()?.split_once('-')?;
    Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
}

/// The first heap of each arena, which is never unmapped.
fn arenas() -> std::io::Result<Vec<Range<u64>>> {
    const ALIGNMENT: u64 = 64 << 20;
    // Unlike a load, a read of this file cannot fault on a mapping that has just gone.
    let (maps, memory) =
        (std::fs::read_to_string("/proc/self/maps")?, std::fs::File::open("/proc/self/mem")?);
    let first_heap = |mapped: Range<u64>| {
        let mut header = [[0; 8]; 3];
        memory.read_exact_at(header.as_flattened_mut(), mapped.start).ok()?;
        // A heap begins with the address of its arena, that of the heap before it, and its length. The arena of a first
        // one follows that header.
        let [arena, earlier, len] = header.map(u64::from_ne_bytes);
        let is_first = (32..=64).contains(&arena.wrapping_sub(mapped.start)) && earlier == 0;
        (is_first && len <= mapped.end - mapped.start).then(|| mapped.start..mapped.start + len)
    };
    let anonymous =
        maps.lines().filter(|line| line.contains(" rw-p ") && line.split_whitespace().count() == 5);
    Ok(anonymous
        .filter_map(addresses)
        .filter(|mapped| mapped.start % ALIGNMENT == 0)
        .filter_map(first_heap)
        .collect())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_of_another_thread_is_known_and_one_that_may_be_unmapped_is_not() {
        let [short, long] = std::thread::spawn(|| [100, 64 << 20].map(|len| vec![0u8; len])).join().unwrap();
        let host = HostMemory::find();
        host.find_arenas();
        let is_known = |at: u64| host.is_in_arena(at) || host.contains(at, at);
        assert_eq!([&short, &long].map(|block| is_known(block.as_ptr() as u64)), [true, false]);
    }
}

//! The memory that a launch sees, and its faults.

use std::cell::{Cell, OnceCell, RefCell};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use putlane_kernels::{Bits, Width};

/// One allocation, as a kernel in some context sees it. `area` in driver.h has the same layout.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Area {
    pub base: u64,
    pub len: u64,
    /// Where the CPU finds it. It is aligned as `base` is, and stays valid during a call of `Launch`.
    pub bytes: *mut u8,
    /// Whether it lies in the host or on another GPU.
    pub leaves_gpu: bool,
    pub has_atomics: bool,
    pub loses_writes: bool,
    /// Whether its writes go through [`AddressSpace::land`].
    pub is_watched: bool,
}

/// The memory of a context.
pub trait AddressSpace {
    /// The allocation around an address, if a kernel can reach it.
    fn area(&self, address: u64) -> Option<Area>;

    /// Writes watched memory, `unit` bytes at a time.
    ///
    /// # Safety
    /// The destination must lie in an area that [`Self::area`] has returned.
    unsafe fn land(&self, to: *mut u8, bytes: &[u8], unit: usize);
}

/// Checks and makes a launch's accesses. After a fault, reads give zeroes and writes are dropped.
pub struct Bus {
    space: Box<dyn AddressSpace>,
    known: RefCell<Vec<Area>>,
    pub fault: OnceCell<String>,
    /// How many writes have landed.
    pub writes: Cell<u64>,
}

impl Bus {
    pub fn new(space: Box<dyn AddressSpace>) -> Self {
        Self { space, known: RefCell::default(), fault: OnceCell::new(), writes: Cell::new(0) }
    }

    /// Memory may be freed while a launch waits, so each call of the driver looks it up anew.
    pub fn forget_areas(&self) {
        self.known.borrow_mut().clear();
    }

    #[cold]
    pub fn fail(&self, reason: std::fmt::Arguments) {
        self.fault.get_or_init(|| reason.to_string());
    }

    /// The area of a valid access, and where the CPU makes that.
    #[inline]
    pub fn find(&self, address: u64, width: Width) -> Option<(Area, *mut u8)> {
        let holds = |area: &Area| address >= area.base && address - area.base + width as u64 <= area.len;
        let mut known = self.known.borrow_mut();
        let area = known
            .iter()
            .copied()
            .find(holds)
            .or_else(|| self.space.area(address).filter(holds).inspect(|&area| known.push(area)));
        match area {
            Some(area) if address & (width as u64 - 1) == 0 => {
                return Some((area, area.bytes.wrapping_add((address - area.base) as usize)));
            }
            Some(_) => {
                self.fail(format_args!("a misaligned access of {} bytes at {address:#x}", width as u8))
            }
            None => {
                self.fail(format_args!("an access of {} bytes at {address:#x}, out of reach", width as u8))
            }
        }
        None
    }

    #[inline]
    pub fn read(&self, address: u64, width: Width) -> Bits {
        let Some((_, at)) = self.find(address, width) else { return [0; 2] };
        // SAFETY: `find` has checked that the access is aligned and within a live area.
        unsafe {
            let word = |index| AtomicU64::from_ptr(at.cast::<u64>().add(index)).load(Acquire);
            match width {
                Width::One => [AtomicU8::from_ptr(at).load(Acquire).into(), 0],
                Width::Four => [AtomicU32::from_ptr(at.cast()).load(Acquire).into(), 0],
                Width::Eight => [word(0), 0],
                Width::Sixteen => [word(0), word(1)],
            }
        }
    }

    /// A watcher sees it land `unit` bytes at a time.
    #[inline]
    pub fn write(&self, address: u64, width: Width, bits: Bits, unit: usize) {
        let Some((area, at)) = self.find(address, width).filter(|(area, _)| !area.loses_writes) else {
            return;
        };
        self.writes.set(self.writes.get() + 1);
        // SAFETY: `find` has checked that the access is aligned and within a live area.
        unsafe {
            let word = |index| AtomicU64::from_ptr(at.cast::<u64>().add(index)).store(bits[index], Release);
            match width {
                _ if area.is_watched => {
                    self.space.land(at, &bits.map(u64::to_le_bytes).as_flattened()[..width as usize], unit);
                }
                Width::One => AtomicU8::from_ptr(at).store(bits[0] as u8, Release),
                Width::Four => AtomicU32::from_ptr(at.cast()).store(bits[0] as u32, Release),
                Width::Eight => word(0),
                Width::Sixteen => (0..2).for_each(word),
            }
        }
    }

    /// Changes a word atomically. `is_system_wide` says whether the kernel asked that of memory outside its GPU too.
    pub fn update(&self, address: u64, is_system_wide: bool, change: impl Fn(u64) -> u64) {
        let Some((area, at)) = self.find(address, Width::Eight) else { return };
        if area.leaves_gpu && !(is_system_wide && area.has_atomics) {
            self.fail(format_args!("a write at {address:#x} that would not be atomic"));
        } else if area.is_watched {
            self.write(address, Width::Eight, [change(self.read(address, Width::Eight)[0]), 0], 8);
        } else {
            self.writes.set(self.writes.get() + 1);
            // SAFETY: `find` has checked that the word is aligned and within a live area.
            let _ = unsafe { AtomicU64::from_ptr(at.cast()) }
                .fetch_update(AcqRel, Acquire, |old| Some(change(old)));
        }
    }
}

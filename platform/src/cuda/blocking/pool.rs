//! Host memory for the copies of GPU buffers, kept between calls because pinning it costs more than filling it.
//!
//! The memory is ours and only registered with the driver, so it outlives a context that the application destroys,
//! and still serves, more slowly, where the driver refuses to pin it. It is made of huge pages where the system has
//! them, which shortens the kernel's copies between ranks.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use putlane_core::memory::region::Span;

use super::BlockingCopier;
use crate::cuda::attributes::{attributes, buffer_id};
use crate::cuda::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_CONTEXT;
use crate::cuda::driver::{Driver, sys};
use crate::cuda::{Context, Location, pinned};
use crate::os::pages::Pages;
use crate::usage::Held;
use crate::{Error, ErrorKind, Result, lock, log};

/// Shorter blocks are cut from one of these, and longer ones are made of them.
const HUGE_PAGE: u64 = 2 << 20;
/// Idle large blocks of so many bytes together are kept for good.
const IDLE_BYTES: u64 = 1 << 30;
/// More are kept until they have been idle this long. Pinning them anew then costs little beside the time between uses.
const IDLE_TIME: Duration = Duration::from_secs(60);

/// Memory that is pinned as a whole.
struct Chunk {
    driver: &'static Driver,
    span: Span,
    wants_pinning: AtomicBool,
    is_sparse: bool,
    _pages: Pages,
    /// Also a lock, under which one thread pins it.
    pinned: Mutex<Option<Held>>,
}

// SAFETY: the pages are reached only through their address, and are unmapped only by the last owner.
unsafe impl Sync for Chunk {}

impl Chunk {
    fn new(driver: &'static Driver, len: u64, is_sparse: bool) -> Result<Arc<Self>> {
        let pages = Pages::new((len + HUGE_PAGE) as usize)?;
        let span = Span { base: pages.address().next_multiple_of(HUGE_PAGE), len };
        if !is_sparse {
            pages.prefer_huge();
        }
        let wants_pinning = AtomicBool::new(!is_sparse);
        Ok(Arc::new(Self { driver, span, wants_pinning, is_sparse, _pages: pages, pinned: Mutex::default() }))
    }

    /// Pins it, unless it still is. A registration ends with the context that made it.
    fn pin(&self, copier: &BlockingCopier, place: &Location) -> Result<()> {
        let is_due = || self.wants_pinning.load(Relaxed) && buffer_id(self.driver, self.span.base) == 0;
        if !is_due() {
            return Ok(());
        }
        let mut held = lock(&self.pinned);
        if !is_due() {
            return Ok(());
        }
        let context = copier.context_of(place)?;
        // SAFETY: the range is ours, and is unregistered before it is unmapped.
        let registered = unsafe { pinned::register(&context, self.span, sys::CU_MEMHOSTREGISTER_PORTABLE) };
        if let Err(error) = registered.map(|pinned| *held = Some(pinned)) {
            static SAID: std::sync::Once = std::sync::Once::new();
            SAID.call_once(|| log::warn(format_args!("GPU buffers are staged in pageable memory: {error}")));
            self.wants_pinning.store(false, Relaxed);
        }
        Ok(())
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let [owner] = attributes(self.driver, self.span.base, [CU_POINTER_ATTRIBUTE_CONTEXT]);
        if owner == 0 {
            return;
        }
        // SAFETY: a context that still has a registration lives, and no copy is using the range.
        unsafe {
            pinned::unregister(&Context::borrowed(self.driver, owner as sys::CUcontext, 0), self.span.base)
        };
    }
}

/// A block of host memory. What it holds at first is unspecified.
pub struct HostBlock {
    /// Its addresses.
    pub span: Span,
    /// The shortest length that it is given out for. A block that served any would never grow old.
    shortest: u64,
    chunk: Arc<Chunk>,
}

/// A whole chunk that is not in use.
struct IdleBlock {
    block: HostBlock,
    since: Instant,
}

/// The blocks that are not in use.
#[derive(Default)]
pub struct HostPool {
    /// Parts of a huge page, by their length. They are kept until the pool is emptied.
    small: Mutex<BTreeMap<u64, Vec<HostBlock>>>,
    /// Whole chunks, the longest unused first.
    large: Mutex<Vec<IdleBlock>>,
}

impl HostPool {
    /// A block of at least `len` bytes for copies to and from `place`. A sparse one is resident only where it is used.
    pub fn take(
        &self,
        copier: &BlockingCopier,
        place: &Location,
        len: u64,
        is_sparse: bool,
    ) -> Result<HostBlock> {
        let len = block_len(len).filter(|&len| len <= isize::MAX as u64).ok_or_else(|| {
            Error::new(ErrorKind::System, format_args!("no host copy can have {len} bytes"))
        })?;
        let block = match len < HUGE_PAGE {
            true => self.take_small(copier.driver, len)?,
            false => self.take_large(copier.driver, len, is_sparse)?,
        };
        match block.chunk.pin(copier, place) {
            Ok(()) => Ok(block),
            Err(error) => {
                self.put_back(block);
                Err(error)
            }
        }
    }

    /// Keeps a block for the next call.
    pub fn put_back(&self, block: HostBlock) {
        if block.span.len < HUGE_PAGE {
            lock(&self.small).entry(block.span.len).or_default().push(block);
        } else if !block.chunk.is_sparse || block.span.len <= IDLE_BYTES {
            lock(&self.large).push(IdleBlock { block, since: Instant::now() });
        }
        // Unpinning may wait for the GPU, so the lock is not held for it.
        while let Some(oldest) = self.take_excess() {
            drop(oldest);
        }
    }

    /// Frees the blocks that are not in use.
    pub fn empty(&self) {
        let blocks = (std::mem::take(&mut *lock(&self.small)), std::mem::take(&mut *lock(&self.large)));
        drop(blocks);
    }

    fn take_small(&self, driver: &'static Driver, len: u64) -> Result<HostBlock> {
        let mut small = lock(&self.small);
        let idle = small.entry(len).or_default();
        if let Some(block) = idle.pop() {
            return Ok(block);
        }
        let chunk = Chunk::new(driver, HUGE_PAGE, false)?;
        let part = |index| HostBlock {
            span: Span { base: chunk.span.base + index * len, len },
            shortest: len,
            chunk: chunk.clone(),
        };
        idle.extend((1..HUGE_PAGE / len).rev().map(part));
        Ok(part(0))
    }

    fn take_large(&self, driver: &'static Driver, len: u64, is_sparse: bool) -> Result<HostBlock> {
        let mut large = lock(&self.large);
        let alike = || {
            let blocks = large.iter().map(|idle| &idle.block).enumerate();
            blocks.filter(|(_, block)| block.chunk.is_sparse == is_sparse)
        };
        let fitting = alike().filter(|(_, block)| (block.shortest..=block.span.len).contains(&len));
        if let Some((index, _)) = fitting.rev().min_by_key(|(_, block)| block.span.len) {
            return Ok(large.remove(index).block);
        }
        // A buffer that keeps growing would leave a block of each length behind. The new one takes over the work of the
        // next shorter, so a step that repeats still finds a block for each of its lengths.
        let outgrown = alike().filter(|(_, block)| (len / 2..len).contains(&block.span.len));
        let outgrown = outgrown.max_by_key(|(_, block)| block.span.len).map(|(index, _)| index);
        let outgrown = outgrown.filter(|_| idle_bytes(&large) > IDLE_BYTES).map(|index| large.remove(index));
        drop(large);
        let shortest = outgrown.map_or(len / 2, |idle| idle.block.shortest);
        Chunk::new(driver, len, is_sparse).map(|chunk| HostBlock { span: chunk.span, shortest, chunk })
    }

    fn take_excess(&self) -> Option<IdleBlock> {
        let mut large = lock(&self.large);
        (idle_bytes(&large) > IDLE_BYTES && large[0].since.elapsed() > IDLE_TIME).then(|| large.remove(0))
    }
}

fn idle_bytes(large: &[IdleBlock]) -> u64 {
    large.iter().map(|idle| idle.block.span.len).sum()
}

/// The length of the block that holds `len` bytes. Few lengths make reuse likely, and a large block wastes an eighth at
/// most.
fn block_len(len: u64) -> Option<u64> {
    const SMALLEST: u64 = 256;
    let power = len.max(SMALLEST).checked_next_power_of_two()?;
    Some(if power <= HUGE_PAGE { power } else { len.next_multiple_of((power / 16).max(HUGE_PAGE)) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_long_enough_and_waste_little() {
        let lens = [1, 257, HUGE_PAGE, HUGE_PAGE + 1, 64 << 20, (64 << 20) + 1];
        assert_eq!(lens.map(block_len), [256, 512, HUGE_PAGE, 2 * HUGE_PAGE, 64 << 20, 72 << 20].map(Some));
        assert_eq!(block_len(u64::MAX), None);
    }
}

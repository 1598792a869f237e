//! One connection's local copies, by the CPU or by a GPU copier.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use putlane_core::import_cache::Origin;
use putlane_core::region::MemoryKind;
use putlane_core::table::Key;

use crate::cuda::{self, Access, Direction, GpuCopy, Shared, SharedCopier};
use crate::host::{HostCopy, Jobs, Segment, Stores};
use crate::{Result, Runtime, lock, log};
use putlane_platform::os::random;

/// The segment's flag once either side has pinned it. Trimming would then part the GPU's pages from the CPU's.
const PINNED: u64 = 1;
/// Shorter host pieces are copied by the calling thread, which is sooner done than a handover.
pub const BULK: u32 = 64 << 10;
const DRAIN_LIMIT: Duration = Duration::from_secs(5);

/// Indexes a connection's ports.
pub type PortIndex = usize;

/// A local buffer, resolved for copying.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    pub region: Key,
    /// As the port's copier sees it.
    pub address: u64,
    pub len: u64,
    /// `None` for host memory.
    pub port: Option<PortIndex>,
}

impl Buffer {
    pub fn kind(&self) -> MemoryKind {
        if self.port.is_some() { MemoryKind::Gpu } else { MemoryKind::Host }
    }
}

/// Memory that a copier has mapped, until this is dropped.
pub struct Attachment {
    copier: SharedCopier,
    key: Key,
    pub address: u64,
}

impl Attachment {
    pub fn new(copier: &SharedCopier, memory: &Shared) -> Result<Self> {
        let (key, address) = lock(copier).attach(memory)?;
        Ok(Self { copier: copier.clone(), key, address })
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        lock(&self.copier).detach(self.key);
    }
}

/// A connection's queue on one copier.
struct Port {
    access: Access,
    copier: SharedCopier,
    queue: Key,
    /// The segment, pinned when the first piece is staged.
    segment: Option<Attachment>,
    needs_kick: bool,
}

impl Drop for Port {
    fn drop(&mut self) {
        lock(&self.copier).close_queue(self.queue);
    }
}

/// A local copy in progress.
#[derive(Clone, Copy)]
pub enum LocalCopy {
    Finished,
    Host(usize),
    Gpu(PortIndex, cuda::Ticket),
}

pub struct Copies {
    ports: Vec<Port>,
    jobs: Jobs,
    segment: Arc<Segment>,
    runtime: Arc<Runtime>,
}

impl Copies {
    pub fn new(runtime: Arc<Runtime>, segment: Arc<Segment>) -> Self {
        Self { ports: Vec::new(), jobs: Jobs::default(), segment, runtime }
    }

    pub fn open_port(&mut self, access: Access, copier: SharedCopier) -> Result<PortIndex> {
        if let Some(index) = self.ports.iter().position(|port| port.access == access) {
            return Ok(index);
        }
        let queue = lock(&copier).open_queue()?;
        self.ports.push(Port { access, copier, queue, segment: None, needs_kick: false });
        Ok(self.ports.len() - 1)
    }

    /// The port that can read host memory: the first, if any GPU memory was ever registered.
    pub fn home_port(&self) -> Option<PortIndex> {
        (!self.ports.is_empty()).then_some(0)
    }

    pub fn attach(&self, port: PortIndex, memory: &Shared) -> Result<Attachment> {
        Attachment::new(&self.ports[port].copier, memory)
    }

    /// Starts a copy between `len` bytes at `offset` in a buffer and `staged_at` in the staging ring.
    /// `None` means "not yet".
    ///
    /// # Safety
    /// That part of the buffer must stay valid until the copy is done.
    pub unsafe fn stage(
        &mut self,
        direction: Direction,
        buffer: &Buffer,
        offset: u64,
        staged_at: u32,
        len: u64,
    ) -> Result<Option<LocalCopy>> {
        let staged = match buffer.port {
            Some(port) => self.pinned_segment(port)? + self.segment.staging_offset(staged_at, len)? as u64,
            None => self.segment.staging(staged_at, len)? as u64,
        };
        let inward = direction == Direction::In;
        let (to, from) =
            if inward { (buffer.address + offset, staged) } else { (staged, buffer.address + offset) };
        if let Some(port) = buffer.port {
            // SAFETY: the caller's promise, and the port keeps the segment mapped.
            return unsafe { self.start_on_gpu(port, GpuCopy { to, from, len, direction }) };
        }
        let is_bulk = len >= BULK.into();
        let stores = if inward { self.runtime.stores_into(buffer.len, is_bulk) } else { Stores::Plain };
        let copy = HostCopy { to: to as *mut u8, from: from as *const u8, len: len as usize, stores };
        // SAFETY: the caller's promise, and the connection waits for its copies before it unmaps the segment.
        let slot = unsafe {
            if is_bulk {
                self.runtime.copy_pool().start(&mut self.jobs, copy)
            } else {
                copy.run();
                None
            }
        };
        Ok(Some(slot.map_or(LocalCopy::Finished, LocalCopy::Host)))
    }

    /// # Safety
    /// Both ranges must stay valid until the copy is done.
    pub unsafe fn start_on_gpu(&mut self, index: PortIndex, copy: GpuCopy) -> Result<Option<LocalCopy>> {
        let port = &mut self.ports[index];
        port.needs_kick = true;
        // SAFETY: the caller's promise.
        let ticket = unsafe { lock(&port.copier).start(port.queue, copy) }?;
        Ok(ticket.map(|ticket| LocalCopy::Gpu(index, ticket)))
    }

    pub fn kick(&mut self) -> Result<()> {
        for port in self.ports.iter_mut().filter(|port| port.needs_kick) {
            port.needs_kick = false;
            lock(&port.copier).kick()?;
        }
        Ok(())
    }

    pub fn is_done(&self, copy: LocalCopy) -> Result<bool> {
        match copy {
            LocalCopy::Finished => Ok(true),
            LocalCopy::Host(slot) => Ok(self.runtime.copy_pool().is_done(&self.jobs, slot)),
            LocalCopy::Gpu(port, ticket) => lock(&self.ports[port].copier).is_done(ticket),
        }
    }

    /// Waits for copies, which depend on no peer. A GPU that has stopped is given up on.
    pub fn drain(&mut self, copies: impl Iterator<Item = LocalCopy>) {
        let _ = self.kick();
        let deadline = Instant::now() + DRAIN_LIMIT;
        let mut gave_up = false;
        for copy in copies {
            while matches!(self.is_done(copy), Ok(false)) {
                if matches!(copy, LocalCopy::Gpu(..)) && Instant::now() > deadline {
                    gave_up = true;
                    break;
                }
                std::thread::yield_now();
            }
        }
        if gave_up {
            log::warn(format_args!("a GPU copy did not finish within {DRAIN_LIMIT:?}, and is abandoned"));
        }
    }

    /// Gives the staging ring's pages back. No piece may be staged.
    pub fn trim(&self) {
        if self.segment.flag().load(Ordering::Acquire) != PINNED {
            self.segment.trim();
        }
    }

    fn pinned_segment(&mut self, port: PortIndex) -> Result<u64> {
        if let Some(attachment) = &self.ports[port].segment {
            return Ok(attachment.address);
        }
        // The receiver trims only with no receive open, and this runs only with one open.
        self.segment.flag().store(PINNED, Ordering::Release);
        let memory = Shared {
            origin: Origin { owner: u64::from_ne_bytes(random()?), base: 0, buffer_id: 0 },
            len: self.segment.len() as u64,
            key: Shared::HOST_KEY,
            descriptor: Some(self.segment.file()),
        };
        let attachment =
            self.attach(port, &memory).map_err(|error| error.during("pinning the staging ring"))?;
        Ok(self.ports[port].segment.insert(attachment).address)
    }
}

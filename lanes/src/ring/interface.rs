//! What every lane offers a connection.

use std::fmt::Display;
use std::sync::Arc;

use putlane_core::Error as CoreError;
use putlane_core::base::table::Key;
use putlane_core::link::control::PullProbe;
use putlane_core::memory::export::MemoryHandle;
use putlane_core::memory::region::Span;
use putlane_core::put::ring::PutState;
use putlane_core::put::ring::rdma::MAX_RAILS;
use putlane_platform::host::{HostCopy, Segment, Side};
use putlane_platform::{Error, Result};

use crate::memory::copies::{Copies, LocalBuffer, LocalCopy, QueueIndex};
use crate::memory::{Exporter, Import};

const NO_RAILS: CoreError = CoreError::Protocol("a message that only RDMA has");

/// What the connections of one control lane share on one device.
pub trait Fabric: Exporter {
    /// Makes one end of a connection. On a local lane both ends map the segment. On any other each has its own, and
    /// the lane writes into it what arrives.
    fn open(&self, segment: Arc<Segment>, side: Side) -> Result<Box<dyn Lane>>;

    /// It is an error unless it runs on an RDMA adapter.
    fn require_rdma(&self) -> Result<()> {
        Err(Error::argument("this lane has no RDMA"))
    }
}

/// A buffer in the peer, ready for a direct put.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub region: Key,
    /// As whoever makes the copy sees it.
    pub address: u64,
    /// `None` unless a GPU copier makes it.
    pub queue: Option<QueueIndex>,
}

/// Whether a direct put can be made.
pub enum Resolution<'a> {
    Ready(Place),
    /// The import is under way.
    Pending,
    Refused(&'a dyn Display),
}

/// For each rail, how many operations had been started on it.
pub type Marks = [u32; MAX_RAILS];

/// A piece on its way to the peer.
pub enum Ticket {
    /// A copy that ends in the peer's memory.
    Local(LocalCopy),
    /// What is left of a long host copy, of which each poll makes a step.
    Stepwise(HostCopy),
    /// A copy into our own staging ring, to be sent on from there.
    Bounced { copy: LocalCopy, staged_at: u32, len: u64 },
    /// The lane's own name for a put.
    Numbered(usize),
    /// A put that is done once each rail has come this far.
    OnRails(Marks),
}

impl Ticket {
    /// The copy that must be waited for if the piece is abandoned.
    pub fn local_copy(self) -> Option<LocalCopy> {
        match self {
            Self::Local(copy) | Self::Bounced { copy, .. } => Some(copy),
            Self::Stepwise(_) | Self::Numbered(_) | Self::OnRails(_) => None,
        }
    }
}

/// One end of a connection. No call waits for the peer, and `None` or false means "not yet".
///
/// The defaults suit a lane that holds nothing back and has nothing to connect.
pub trait Lane: Send {
    /// What the peer needs for [`Self::connect`]. A sender asks only after it has connected.
    fn address(&mut self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// The address must come from an admitted peer.
    fn connect(&mut self, _address: &[u8]) -> Result<()> {
        Ok(())
    }

    /// Starts to write a record at word `at` of the peer's ring.
    fn write_record(&mut self, at: usize, record: &[u64]) -> bool;

    /// Pushes out what was held back to go together. True once no record waits on this side.
    fn flush(&mut self) -> bool {
        true
    }

    /// Whether sent data may still need [`Self::pump`] to leave.
    fn holds_output(&self) -> bool {
        false
    }

    /// Sends and receives, for at most so many rounds. It returns why the peer can no longer be reached, if it cannot.
    fn pump(&mut self, _rounds: usize) -> Option<&Error> {
        None
    }

    /// Whether receiving is work that a copy thread can take over.
    fn gains_from_offload(&self) -> bool {
        false
    }

    /// Takes in the key of a region that the peer has exported.
    fn import(&mut self, _handle: &MemoryHandle) -> Result<()> {
        Ok(())
    }

    /// Lets go of an imported region, which no put may still be using.
    fn forget(&mut self, region: Key);

    /// Lets the sender put into the staging ring, and returns that ring's address and keys.
    fn export_staging(&mut self, _copies: &Copies) -> Result<(u64, Vec<u8>)> {
        Err(NO_RAILS.into())
    }

    /// Takes those in.
    fn import_staging(&mut self, _address: u64, _keys: &[u8]) -> Result<()> {
        Err(NO_RAILS.into())
    }

    /// Finds the way from `source` to `target`, which the caller has checked against the import's allocation.
    fn resolve<'a>(
        &'a mut self,
        copies: &Copies,
        import: &'a Import,
        source: &LocalBuffer,
        target: Span,
    ) -> Resolution<'a>;

    /// Starts to put `len` bytes from the start of the source.
    ///
    /// # Safety
    /// The source must stay valid, and the place's import open, until the ticket is done or abandoned.
    unsafe fn put(
        &mut self,
        copies: &mut Copies,
        source: &LocalBuffer,
        len: u64,
        to: Place,
    ) -> Result<Option<Ticket>>;

    /// Starts to copy `len` bytes from `offset` in the source to `staged_at` in the peer's staging ring.
    ///
    /// # Safety
    /// As [`Self::put`].
    unsafe fn stage(
        &mut self,
        copies: &mut Copies,
        source: &LocalBuffer,
        offset: u64,
        len: u64,
        staged_at: u32,
    ) -> Result<Option<Ticket>>;

    /// Advances a ticket.
    ///
    /// # Safety
    /// This lane must have made the ticket, which must not be done yet.
    unsafe fn poll(&mut self, copies: &mut Copies, ticket: &mut Ticket) -> Result<PutState>;

    /// Starts to make what an adapter has written into a GPU buffer visible to kernels. `None` means that there is
    /// nothing to wait for.
    fn start_gpu_flush(&mut self, _buffer: Span) -> Result<Option<u32>> {
        Ok(None)
    }

    fn is_gpu_flushed(&mut self, _flush: u32) -> Result<bool> {
        Ok(true)
    }

    /// Lets the receiver copy out of our memory, and returns what it needs to try that.
    fn grant_pulls(&mut self) -> Result<Option<PullProbe>> {
        Ok(None)
    }

    /// Tries the sender's grant. It is an error if pulls will not work.
    fn accept_pulls(&mut self, _probe: PullProbe) -> Result<()> {
        Err(Error::argument("this lane cannot pull"))
    }

    /// Copies `len` bytes from `from` in the sender, and waits for that.
    ///
    /// # Safety
    /// `to` must be host memory that is writable for `len` bytes.
    unsafe fn pull(&mut self, _to: u64, _from: u64, _len: u64) -> Result<()> {
        Err(CoreError::Protocol("a message to pull that we cannot").into())
    }

    /// Gives back the memory that an idle connection does not need.
    fn trim(&mut self) {}

    /// Waits briefly until the peer has had everything, before this end closes.
    fn linger(&mut self) {}

    /// Cuts the lane without the peer's help. It reads no source afterwards, and lands none of the peer's puts.
    fn sever(&mut self, copies: &mut Copies);
}

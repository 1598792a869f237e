//! How an end moves its messages: through record rings, or on TCP's byte streams.

use std::sync::Arc;
use std::time::Duration;

use putlane_core::base::table::Key;
use putlane_core::memory::region::Span;
use putlane_core::put::ring::{Sizes, Target};
use putlane_core::put::stream::Order;
use putlane_platform::host::Segment;
use putlane_platform::{Error, ErrorKind, Result};

use super::control::Until;
use super::exports::Exports;
use super::imports::Imports;
use super::state::Link;
use crate::memory::copies::LocalBuffer;

/// How often the janitor visits an end whose lane may hold output back.
pub const PUMP_PERIOD: Duration = Duration::from_millis(5);

/// What the paths of both ends do.
pub trait Path: Send {
    fn link(&mut self) -> &mut Link;
    /// Starts a data-path call.
    fn begin_call(&mut self);
    /// Acts on the control messages that have come.
    fn read_control(&mut self, until: Until);
    /// Ends every copy that touches local memory, without the peer's help. Nothing of the peer's lands afterwards.
    fn sever(&mut self);
    /// The janitor's visit. Returns when the next is wanted.
    fn tend(&mut self) -> Option<Duration>;

    /// Waits briefly until the peer has had everything.
    fn close(&mut self) {}

    /// The memory that both ends map, if they are on one machine.
    fn shared_segment(&self) -> Option<Arc<Segment>> {
        None
    }

    /// Ends the connection and tells the peer why.
    fn fail(&mut self, error: Error) -> Error {
        let error = self.link().control.fail(error);
        self.sever();
        error
    }

    fn fail_in_use(&mut self) -> Error {
        self.fail(Error::new(ErrorKind::Usage, "memory was deregistered while a request was using it"))
    }
}

/// The calls of [`SendConnection`](super::SendConnection), once their memory has been checked. The source of a send must
/// stay valid until that is done or the path is severed.
pub trait SendPath: Path {
    fn send(&mut self, source: LocalBuffer, tag: i32, order: Order) -> Result<Option<u32>>;
    /// Advances all sends, and says whether this one is done.
    fn test(&mut self, id: u32) -> Result<bool>;
    fn is_done(&self, id: u32) -> bool;
    fn imports(&mut self) -> &mut Imports;

    fn send_inline(&mut self, _message: &[u8], _tag: i32) -> Result<bool> {
        Ok(false)
    }

    fn allow_pulls(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A buffer as we and the sender see it.
pub type Described = (LocalBuffer, Target);

/// The same for [`ReceiveConnection`](super::ReceiveConnection), and for the buffers of its receives.
pub trait ReceivePath: Path {
    /// A receive that `is_silent` is done as soon as it has been posted.
    fn post(&mut self, buffers: &[Described], is_silent: bool) -> Result<Option<u32>>;
    /// Advances all receives, and ends this one if it is done. With `is_read_elsewhere`, the socket is left to
    /// [`Self::read_ahead`].
    fn test(&mut self, id: u32, is_read_elsewhere: bool) -> Result<Option<Sizes>>;
    fn is_idle(&self) -> bool;
    /// Whether a receive is open in this region.
    fn uses(&self, region: Key) -> bool;
    fn exports(&mut self) -> (&mut Link, &mut Exports);

    fn take_inline(&mut self, _sink: &LocalBuffer, _tag: i32, _looks: u32) -> Result<Option<u64>> {
        Ok(None)
    }

    fn start_gpu_flush(&mut self, _buffer: Span) -> Result<Option<u32>> {
        Ok(None)
    }

    fn is_gpu_flushed(&mut self, _flush: u32) -> Result<bool> {
        Ok(true)
    }

    /// Whether [`Self::read_ahead`] is work that a copy thread can take over.
    fn gains_from_offload(&self) -> bool {
        false
    }

    fn read_ahead(&mut self) {}
}

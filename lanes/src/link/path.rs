//! The seam between an end of a connection and its lane: record rings, or TCP's byte streams.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use putlane_core::base::time::Instant;
use putlane_core::memory::region::RegionKey;
use putlane_core::put::Sizes;
use putlane_core::put::ring::PostedBuffer;
use putlane_core::put::stream::Matching;
use putlane_platform::{Error, ErrorKind, Result};

use super::control::Until;
use super::state::Link;
use crate::memory::copies::LocalBuffer;

/// How often the janitor visits an end whose lane may hold output back.
pub const PUMP_PERIOD: Duration = Duration::from_millis(5);

/// What the paths of both ends do.
pub trait Path: Send {
    fn link(&mut self) -> &mut Link;
    /// Acts on the control messages that have come.
    fn read_control(&mut self, until: Until);
    /// Ends every copy that touches local memory, without the peer's help. Nothing of the peer's lands afterwards.
    fn sever(&mut self);
    /// The janitor's visit. Returns when the next is wanted.
    fn tend(&mut self) -> Option<Duration>;

    /// Starts a data-path call, which now and then reads the control socket.
    fn begin_call(&mut self);

    /// The control socket, for a poller or to ask the kernel about it.
    fn control_socket(&mut self) -> Result<BorrowedFd<'_>> {
        self.link().control.socket()
    }

    /// Sends the control messages that wait, and returns the bytes that the end of this process could still cost the
    /// peer.
    fn send_control(&mut self) -> u64 {
        self.link().control.send_queued()
    }

    /// Loses a peer whose machine has been silent for too long.
    fn check_silence(&mut self, now: Instant) {
        self.link().control.check_silence(now);
    }

    /// Ends the connection and tells the peer why.
    fn fail(&mut self, error: Error) -> Error {
        let error = self.link().control.fail(error);
        self.sever();
        error
    }

    /// Ends the connection because a request has lost its memory.
    fn fail_in_use(&mut self) -> Error {
        self.fail(Error::new(ErrorKind::Usage, "memory was deregistered while a request was using it"))
    }
}

/// Moves the messages of a sending end. Sends with the same tag finish in order.
pub trait SendPath: Path {
    /// Starts a send and returns its id. `None` means "not yet". The end has checked the source, and keeps it valid
    /// until the send is done or the path is severed.
    fn send(&mut self, source: LocalBuffer, tag: i32, order: Matching) -> Result<Option<u32>>;
    /// Advances all sends, and says whether this one is done.
    fn test(&mut self, id: u32) -> Result<bool>;
    /// Whether a send is open in a region, of which this was the latest.
    fn uses(&self, region: RegionKey, last_send: u32) -> bool;
    /// Lets a send be done before it is sure to survive this process, if that saves time.
    fn leave_confirmation_to_user(&mut self) {}
    /// Waits briefly for what the lane still holds of sends that are done, before the end closes.
    fn linger(&mut self) {}
}

/// A buffer as we and the sender see it.
pub type Described = (LocalBuffer, PostedBuffer);

/// Moves the messages of a receiving end.
pub trait ReceivePath: Path {
    /// Posts a receive and returns its id. `None` means "not yet". The end has checked the buffers, and keeps them
    /// writable until the receive is done or the path is severed. One that `is_silent` is done once it has been posted.
    fn post(&mut self, buffers: &[Described], is_silent: bool) -> Result<Option<u32>>;
    /// Advances all receives, and ends this one if it is done.
    fn test(&mut self, id: u32) -> Result<Option<Sizes>>;
    /// Whether a receive is open in this region.
    fn uses(&self, region: RegionKey) -> bool;
}

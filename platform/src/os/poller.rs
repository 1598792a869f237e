//! Watches many sockets at once, so that neither waiting nor looking costs more for each.

use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use super::standard_streams;
use crate::{Error, Result};

const EVENTS_AT_ONCE: usize = 128;

pub struct Poller {
    epoll: OwnedFd,
    interruption: OwnedFd,
}

impl Poller {
    pub fn new() -> Result<Self> {
        standard_streams::reserve();
        let make = || {
            let interruption = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            rustix::io::Result::Ok(Self { epoll: epoll::create(CreateFlags::CLOEXEC)?, interruption })
        };
        make().map_err(|cause| Error::system("watching sockets", cause))
    }

    /// Reports `token` once for each arrival on the socket, so its reader must take all that has come. Closing the
    /// socket ends that.
    ///
    /// A socket that `is_shared` with a data path may have been drained by then, and the kernel drops the report of
    /// one that is no longer ready. So there being writable counts too, which it nearly always is.
    pub fn watch(&self, socket: BorrowedFd, token: usize, is_shared: bool) -> Result<()> {
        let mut flags = EventFlags::IN | EventFlags::ET;
        flags.set(EventFlags::OUT, is_shared);
        let added = epoll::add(&self.epoll, socket, EventData::new_u64(token as u64), flags);
        added.map_err(|cause| Error::system("watching a socket", cause))
    }

    /// Hands over the tokens of sockets on which something has arrived. It does not wait.
    pub fn take_arrivals(&self, mut take: impl FnMut(usize)) {
        let mut room = [MaybeUninit::uninit(); EVENTS_AT_ONCE];
        // An interrupted call leaves the arrivals for the next.
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default())) {
            events.iter().for_each(|event| take(event.data.u64() as usize));
        }
    }

    /// Sleeps until an arrival or an interruption, and at most for `limit` if there is one.
    pub fn sleep(&self, limit: Option<Duration>) {
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let mut watched =
            [PollFd::new(&self.epoll, PollFlags::IN), PollFd::new(&self.interruption, PollFlags::IN)];
        if poll(&mut watched, limit.as_ref()).is_ok() && !watched[1].revents().is_empty() {
            let _ = rustix::io::read(&self.interruption, &mut [0; 8]);
        }
    }

    /// Ends the current or the next sleep.
    pub fn interrupt(&self) {
        let _ = rustix::io::write(&self.interruption, &1u64.to_ne_bytes());
    }
}

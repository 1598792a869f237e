//! The sending path on `tcp`.

use std::os::fd::AsFd;
use std::time::Duration;

use putlane_core::base::lanes::LaneId;
use putlane_core::put::stream::Order;
use putlane_platform::os::tcp;
use putlane_platform::{Result, log};

use crate::link::control::Until;
use crate::link::imports::Imports;
use crate::link::path::{Path, SendPath};
use crate::link::{FIRST_ID, Link};
use crate::memory::copies::LocalBuffer;
use crate::tcp::{Reading, TcpSender};
use putlane_platform::os::wait::Waiter;

const CLOSE_LIMIT: Duration = Duration::from_secs(1);

pub struct TcpSendPath {
    sender: TcpSender,
    imports: Imports,
    link: Link,
}

impl TcpSendPath {
    /// It takes the sizes of the receiver's staging ring and of its own.
    pub fn new(
        mut link: Link,
        tcp: std::sync::Arc<crate::tcp::TcpResources>,
        theirs: u32,
        ours: u32,
    ) -> Self {
        let sender = TcpSender::new(tcp, &mut link.control.socket, [theirs, ours], FIRST_ID);
        Self { sender, imports: Imports::default(), link }
    }

    /// For a call that is about to answer "not yet".
    fn wait_for_peer(&mut self) -> Result<()> {
        self.link.control.note_fault(self.sender.fault());
        self.link.control.note_end();
        self.link.control.check_peer()
    }
}

impl Path for TcpSendPath {
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }

    fn begin_call(&mut self) {
        if self.link.begin_call() {
            self.read_control(Until::Drained);
        }
    }

    fn read_control(&mut self, until: Until) {
        if self.link.control.failure().is_ok()
            && let Err(error) = self.sender.listen(&mut self.link.control.socket, Reading::Everything)
        {
            self.fail(error);
        }
        let Link { control, registry, .. } = &mut self.link;
        control.read(until, |message, _| self.imports.hear(registry, message, None, |_| Ok(())));
        self.imports.forget_revoked(drop);
    }

    fn sever(&mut self) {
        self.sender.sever(&mut self.link.copies);
    }

    fn tend(&mut self) -> Option<Duration> {
        if self.sender.is_wide() && self.link.is_idle() {
            let listened = self.sender.listen(&mut self.link.control.socket, Reading::Needed);
            listened.map_err(|error| self.fail(error)).ok()?;
        }
        None
    }

    /// A frame that reaches a closed socket resets it, and a segment that was lost would then never be sent again.
    fn close(&mut self) {
        let mut waiter = Waiter::new(CLOSE_LIMIT);
        while self.sender.is_idle() && tcp::unconfirmed(self.link.control.socket.as_fd()) > 0 {
            self.read_control(Until::Drained);
            let control = &self.link.control;
            if control.failure().and_then(|()| control.require_peer()).is_err() || !waiter.pause() {
                break;
            }
        }
    }
}

impl SendPath for TcpSendPath {
    fn send(&mut self, source: LocalBuffer, tag: i32, order: Order) -> Result<Option<u32>> {
        let Link { control, copies, tally, .. } = &mut self.link;
        control.failure()?;
        let id = match control.liveness.loss() {
            // An early message would be done at once, and the loss would never be reported.
            Some(_) => None,
            // SAFETY: the trait's contract.
            None => unsafe { self.sender.send(&mut control.socket, copies, source, (tag, order)) }?,
        };
        if id.is_none() {
            return self.wait_for_peer().map(|()| None);
        }
        if tally.count_message(LaneId::Tcp, source.len) {
            log::info(format_args!("sending to {} on lane tcp", control.peer));
        }
        Ok(id)
    }

    fn test(&mut self, id: u32) -> Result<bool> {
        self.link.control.failure()?;
        self.sender.progress(&mut self.link.control.socket, &mut self.link.copies)?;
        let is_done = self.sender.is_done(id);
        if !is_done {
            self.wait_for_peer()?;
        }
        Ok(is_done)
    }

    fn is_done(&self, id: u32) -> bool {
        self.sender.is_done(id)
    }

    fn imports(&mut self) -> &mut Imports {
        &mut self.imports
    }
}

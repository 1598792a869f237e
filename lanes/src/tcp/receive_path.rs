//! The receiving path on `tcp`.

use std::net::IpAddr;
use std::time::Duration;

use putlane_core::base::table::Key;
use putlane_core::put::ring::Sizes;
use putlane_platform::Result;

use crate::link::control::Until;
use crate::link::exports::Exports;
use crate::link::path::{Described, Path, ReceivePath};
use crate::link::{FIRST_ID, Link};
use crate::tcp::{Reading, TcpReceiver};

pub struct TcpReceivePath {
    receiver: TcpReceiver,
    exports: Exports,
    /// Whether a receive was posted since the rings were last trimmed.
    is_used: bool,
    link: Link,
}

impl TcpReceivePath {
    pub fn new(
        mut link: Link,
        tcp: std::sync::Arc<crate::tcp::TcpResources>,
        staging_bytes: u32,
        addresses: Vec<IpAddr>,
    ) -> Result<Self> {
        let (resources, polled_up_to) = (tcp, link.resources.profile.polled_up_to);
        let receiver = TcpReceiver::new(
            resources,
            &mut link.control.socket,
            (staging_bytes, FIRST_ID),
            addresses,
            polled_up_to,
        );
        let receiver = receiver.map_err(|error| link.control.fail(error))?;
        Ok(Self { receiver, exports: Exports::new(link.fabric.id()), is_used: false, link })
    }

    fn progress(&mut self, reading: Reading) -> Result<()> {
        let Link { control, copies, .. } = &mut self.link;
        control.failure()?;
        // SAFETY: the trait's contract, and a path that has been severed has failed or is being dropped.
        unsafe { self.receiver.progress(&mut control.socket, copies, reading) }
    }

    /// For a caller that has nobody to return an error to.
    fn read_everything(&mut self) {
        if let Err(error) = self.progress(Reading::Everything) {
            self.fail(error);
        }
    }

    /// For a call that is about to answer "not yet".
    fn wait_for_peer(&mut self) -> Result<()> {
        self.link.control.note_fault(self.receiver.fault());
        self.link.control.note_end();
        if self.receiver.is_busy() { Ok(()) } else { self.link.control.check_peer() }
    }
}

impl Path for TcpReceivePath {
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }

    fn begin_call(&mut self) {
        if self.link.begin_call() {
            self.read_control(Until::Drained);
        }
    }

    fn read_control(&mut self, until: Until) {
        self.read_everything();
        self.link.control.read(until, |_, _| Ok(None));
    }

    fn sever(&mut self) {
        self.receiver.sever(&mut self.link.copies);
    }

    fn tend(&mut self) -> Option<Duration> {
        if self.link.is_idle() {
            // With a receive open, reading would write the program's memory while it makes no call.
            if self.receiver.is_wide() && self.is_idle() {
                self.read_everything();
            }
            self.is_used = self.is_used && !self.receiver.trim();
        }
        None
    }
}

impl ReceivePath for TcpReceivePath {
    fn post(&mut self, buffers: &[Described], _: bool) -> Result<Option<u32>> {
        self.link.control.failure()?;
        self.is_used = true;
        let id = self
            .receiver
            .protocol
            .post(buffers.iter().map(|&(sink, target)| (sink, target.tag, sink.len)))?;
        if id.is_none() {
            self.progress(Reading::Needed)?;
            self.wait_for_peer()?;
        }
        Ok(id)
    }

    fn test(&mut self, id: u32, _: bool) -> Result<Option<Sizes>> {
        self.progress(Reading::Needed)?;
        let sizes = self.receiver.protocol.take(id)?;
        if sizes.is_none() {
            self.wait_for_peer()?;
        }
        Ok(sizes)
    }

    fn is_idle(&self) -> bool {
        self.receiver.protocol.is_idle()
    }

    fn uses(&self, region: Key) -> bool {
        self.receiver.protocol.open_sinks().any(|buffer| buffer.region == Some(region))
    }

    fn exports(&mut self) -> (&mut Link, &mut Exports) {
        (&mut self.link, &mut self.exports)
    }
}

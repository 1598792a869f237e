//! The receiving path through rings.

use std::sync::Arc;
use std::time::Duration;

use putlane_core::base::table::Key;
use putlane_core::link::control::ControlMessage;
use putlane_core::memory::region::Span;
use putlane_core::put::ring::{Receiver, Sizes};
use putlane_platform::host::Segment;
use putlane_platform::{Result, log};

use super::link::{PIECES, RingLink};
use super::receive_lane::Landing;
use crate::link::Link;
use crate::link::control::Until;
use crate::link::exports::Exports;
use crate::link::path::{Described, Path, ReceivePath};
use crate::memory::copies::LocalBuffer;

/// One handover to a copy thread receives all that has come, up to this many rounds.
const ROUNDS_AHEAD: usize = 4;

pub struct RingReceiver {
    receiver: Box<Receiver<RingLink, PIECES>>,
    rings: RingLink,
    exports: Exports,
    /// Whether a receive was posted since the staging ring was last trimmed.
    is_used: bool,
}

impl RingReceiver {
    pub fn new(rings: RingLink) -> Self {
        let (receiver, exports) =
            (Box::new(Receiver::new(rings.terms())), Exports::new(rings.link.fabric.id()));
        Self { receiver, rings, exports, is_used: false }
    }

    #[cold]
    fn export_staging(&mut self) {
        match self.rings.lane.export_staging(&self.rings.link.copies) {
            Ok((address, keys)) => self.link().control.tell(ControlMessage::Staging(address, &keys), None),
            Err(error) => _ = self.fail(error.during("registering the staging ring")),
        }
    }
}

impl Path for RingReceiver {
    fn link(&mut self) -> &mut Link {
        &mut self.rings.link
    }

    fn begin_call(&mut self) {
        if self.rings.begin_call() {
            self.read_control(Until::Drained);
        }
    }

    fn read_control(&mut self, until: Until) {
        let (control, lane, mut refusal) = (&mut self.rings.link.control, &mut self.rings.lane, None);
        let mut is_staging_wanted = false;
        control.read(until, |message, _| {
            match message {
                ControlMessage::StagingWanted => is_staging_wanted = true,
                ControlMessage::Imported(region) => self.exports.note_imported(region),
                ControlMessage::Pulls(probe) => match lane.accept_pulls(probe) {
                    Ok(()) => return Ok(Some(ControlMessage::Pulls(probe))),
                    Err(error) => refusal = Some(error),
                },
                _ => {}
            }
            Ok(None)
        });
        if let Some(error) = refusal {
            log::info(format_args!("{} will stage its messages: {error}", control.peer));
        }
        if is_staging_wanted {
            self.export_staging();
        }
    }

    fn sever(&mut self) {
        self.rings.link.copies.drain(self.receiver.abandon().filter_map(Landing::local_copy));
        self.rings.sever();
    }

    fn tend(&mut self) -> Option<Duration> {
        self.rings.pump(1);
        if self.is_used && self.receiver.is_idle() && self.link().is_idle() {
            self.is_used = false;
            if !self.link().control.is_watched {
                self.read_control(Until::Drained);
            }
            self.link().copies.trim();
        }
        self.rings.next_visit()
    }

    fn shared_segment(&self) -> Option<Arc<Segment>> {
        self.rings.shared_segment()
    }
}

impl ReceivePath for RingReceiver {
    fn post(&mut self, buffers: &[Described], is_silent: bool) -> Result<Option<u32>> {
        self.is_used = true;
        let id = self.receiver.post(&mut self.rings, buffers, is_silent)?;
        if id.is_none() {
            self.rings.wait_for_peer()?;
        }
        Ok(id)
    }

    fn test(&mut self, id: u32, is_read_elsewhere: bool) -> Result<Option<Sizes>> {
        if !is_read_elsewhere {
            // Ready records go out before anything else: the sender may be waiting for them.
            self.rings.flush();
            self.rings.pump(1);
        }
        let is_busy = self.receiver.progress(&mut self.rings)?;
        let sizes = self.receiver.take(id)?;
        if sizes.is_none() && !is_busy {
            self.link().control.check_peer()?;
        }
        Ok(sizes)
    }

    fn is_idle(&self) -> bool {
        self.receiver.is_idle()
    }

    fn uses(&self, region: Key) -> bool {
        !self.is_idle() && self.receiver.open_sinks().any(|buffer| buffer.region == Some(region))
    }

    fn exports(&mut self) -> (&mut Link, &mut Exports) {
        (&mut self.rings.link, &mut self.exports)
    }

    fn take_inline(&mut self, sink: &LocalBuffer, tag: i32, looks: u32) -> Result<Option<u64>> {
        for _ in 0..looks {
            if let Some(len) = self.receiver.take_inline(&mut self.rings, sink, sink.len, tag)? {
                return Ok(Some(len));
            }
        }
        Ok(None)
    }

    fn start_gpu_flush(&mut self, buffer: Span) -> Result<Option<u32>> {
        self.rings.lane.start_gpu_flush(buffer)
    }

    fn is_gpu_flushed(&mut self, flush: u32) -> Result<bool> {
        self.rings.pump(1);
        self.rings.lane.is_gpu_flushed(flush)
    }

    fn gains_from_offload(&self) -> bool {
        self.rings.lane.gains_from_offload()
    }

    fn read_ahead(&mut self) {
        self.rings.lane.flush();
        self.rings.pump(ROUNDS_AHEAD);
    }
}

//! The queues of control messages whose socket belongs to a path on `tcp`.

use std::collections::VecDeque;

use putlane_core::base::codec::HEADER_BYTES;
use putlane_core::link::control::CONTROL;
use putlane_platform::os::socket::{Envelope, USUAL_FRAME};
use putlane_platform::{Error, Result};

#[derive(Default)]
pub struct Mailbox {
    /// The bytes of the messages that the path has found, and of those that it is to send.
    pub arrived: VecDeque<u8>,
    pub leaving: VecDeque<u8>,
    /// Why nothing will arrive any more, if that is so.
    pub ending: Option<Error>,
    /// The length of the message that was handed out last, which is still at the front.
    handed_out: usize,
}

impl Mailbox {
    /// Usual messages then need no allocation.
    pub fn new(mut unwritten: Vec<u8>) -> Self {
        unwritten.reserve(USUAL_FRAME);
        Self { arrived: VecDeque::with_capacity(USUAL_FRAME), leaving: unwritten.into(), ..Self::default() }
    }

    /// The next message, once all of it is here.
    pub fn receive(&mut self) -> Result<Option<Envelope<'_>>> {
        self.arrived.drain(..std::mem::take(&mut self.handed_out));
        let arrived = self.arrived.make_contiguous();
        let len = if arrived.len() < HEADER_BYTES { HEADER_BYTES } else { CONTROL.stated_len(arrived)? };
        let Some(bytes) = arrived.get(..len) else { return self.ending.clone().map_or(Ok(None), Err) };
        self.handed_out = len;
        Ok(Some(Envelope { bytes, descriptor: None }))
    }
}

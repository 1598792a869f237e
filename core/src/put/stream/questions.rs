//! The sender's side of the rule that the receiver speaks only when it has been asked.

use super::frame::Question;
use crate::Error;

/// The messages in a row that must do without a ready record before the receiver is told to send none. Asking for them
/// again costs a round trip.
const MESSAGES_BEFORE_SILENCE: u32 = 8;

/// One question is open at a time.
#[derive(Default)]
pub struct Questions {
    /// What the sender would ask now, and what it has asked last.
    wanted: Question,
    asked: Question,
    wants_credit: bool,
    is_open: bool,
    messages_without_need: u32,
    /// While the receiver may speak: the offset behind the question that allowed it. It cannot have read that question
    /// without having all the bytes before, so only later ones can be lost to a reset.
    exposed_from: Option<u64>,
}

impl Questions {
    /// A message cannot go on without a ready record.
    pub fn want_ready(&mut self) {
        (self.wanted.wants_ready, self.messages_without_need) = (true, 0);
    }

    /// A message has been admitted that could have done without one.
    pub fn note_no_need(&mut self) {
        self.messages_without_need = self.messages_without_need.saturating_add(1);
        self.wanted.wants_ready &= self.messages_without_need < MESSAGES_BEFORE_SILENCE;
    }

    /// A receiver that sends ready records gives credit too, and needs no question for that.
    pub fn want_credit(&mut self) {
        self.wants_credit |= !self.asked.wants_ready;
    }

    pub fn want_data_sockets(&mut self, count: u8) {
        self.wanted.data_sockets = count;
    }

    /// The question that is to be written now, if any.
    pub fn due(&self) -> Option<Question> {
        let has_news = self.wanted.wants_ready != self.asked.wants_ready || self.wanted.data_sockets > 0;
        Some(self.wanted).filter(|_| !self.is_open && (has_news || self.wants_credit))
    }

    /// That question ends at this offset of the control socket.
    pub fn note_asked(&mut self, offset: u64) {
        (self.asked, self.is_open, self.wants_credit) = (self.wanted, true, false);
        self.wanted.data_sockets = 0;
        self.exposed_from.get_or_insert(offset);
    }

    /// Returns the question that has been answered.
    pub fn note_answer(&mut self) -> Result<Question, Error> {
        if !core::mem::take(&mut self.is_open) {
            return Err(Error::Protocol("an answer to no question"));
        }
        self.exposed_from.take_if(|_| !self.asked.wants_ready);
        Ok(self.asked)
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    pub fn lets_receiver_speak(&self) -> bool {
        self.exposed_from.is_some()
    }

    /// Whether a frame of the receiver's could cost the bytes before this offset, if this process ended now.
    pub fn exposes(&self, offset: u64) -> bool {
        self.exposed_from.is_some_and(|from| offset > from)
    }
}

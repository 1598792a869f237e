//! Decides when a message may leave.

use heapless::Deque;

use super::block::{MAX_EARLY, SHORT, credit, longest_block};
use super::frame::{Frame, Header, Matching};
use super::questions::Questions;
use super::ring::Ring;
use crate::Error;
use crate::put::ring::channel::advance;
use crate::put::{MAX_GROUP, WINDOW};

/// A buffer that the receiver has reported, and that no message has taken.
struct Offered {
    receive: u32,
    tag: i32,
    len: u64,
}

/// A message's leave to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Admission {
    pub header: Header,
    /// False for a short message, and for one that could be stuck there behind an early one.
    pub may_use_data_sockets: bool,
}

/// The sender's view of the receiver's buffers. Messages must leave in the order of their admission.
pub struct Leave {
    offered: Deque<Offered, { WINDOW * MAX_GROUP }>,
    /// Early messages whose buffer is not known yet. They all have `pairing`.
    ahead: u32,
    /// The tag of the first message, or `None` within that if it goes by [`Matching::Next`].
    pairing: Option<Option<i32>>,
    /// Set for good by a message with another pairing. Early messages could then hold up those with other tags.
    is_mixed: bool,
    absorbed: u32,
    spent: u32,
    freed: u32,
    /// The early messages and their room since the sender last asked for credit.
    since_question: (usize, u32),
    staging_bytes: u32,
    longest_block: u32,
}

impl Leave {
    /// `staging_bytes` is the receiver's. Blocks must also fit the sender's own staging ring, which may be shorter.
    pub fn new(staging_bytes: u32, own_staging_bytes: u32) -> Self {
        Self {
            offered: Deque::new(),
            ahead: 0,
            pairing: None,
            is_mixed: false,
            absorbed: 0,
            spent: 0,
            freed: 0,
            since_question: (0, 0),
            staging_bytes,
            longest_block: longest_block(staging_bytes.min(own_staging_bytes)),
        }
    }

    /// Whether messages have had different tags.
    pub fn is_mixed(&self) -> bool {
        self.is_mixed
    }

    /// The length at which messages must be cut.
    pub fn longest_block(&self) -> u32 {
        self.longest_block
    }

    /// Takes a [`Frame::Ready`] or a [`Frame::Credit`].
    pub fn hear(&mut self, frame: Frame) -> Result<(), Error> {
        match frame {
            Frame::Ready { tag, .. }
                if self.ahead > 0 && self.pairing.flatten().is_none_or(|ours| ours == tag) =>
            {
                self.ahead -= 1;
                Ok(())
            }
            Frame::Ready { receive, tag, len } => {
                let pushed = self.offered.push_back(Offered { receive, tag, len });
                pushed.map_err(|_| Error::Protocol("more receives than the window"))
            }
            Frame::Credit { absorbed, freed, .. } => {
                let before = self.absorbed;
                advance(&mut self.absorbed, absorbed, before.wrapping_add(self.ahead))?;
                self.ahead -= absorbed.wrapping_sub(before);
                advance(&mut self.freed, freed, self.spent)
            }
            _ => Err(Error::Protocol("a frame that only a receiver takes")),
        }
    }

    /// Whether a message would be too long for the holding ring, and leave early if there are data sockets to hold it.
    pub fn would_leave_long_and_early(&self, len: u64, tag: i32, order: Matching) -> bool {
        let is_usual = !self.is_mixed && self.pairing.is_none_or(|usual| usual == pairing_of(tag, order));
        len > SHORT.into() && len <= self.longest_block.into() && is_usual && self.offered.is_empty()
    }

    /// `None` means "not yet". If a long message leaves early, data sockets must be open for it.
    pub fn admit(
        &mut self,
        len: u64,
        tag: i32,
        order: Matching,
        has_data_sockets: bool,
        questions: &mut Questions,
    ) -> Result<Option<Admission>, Error> {
        let pairing = pairing_of(tag, order);
        self.is_mixed |= *self.pairing.get_or_insert(pairing) != pairing;
        let (is_short, is_early) = (len <= SHORT.into(), self.offered.is_empty());
        let needs_ready =
            self.is_mixed || !(is_short || (has_data_sockets && len <= self.longest_block.into()));
        let may_leave = match is_early {
            true => !needs_ready && self.spend(if is_short { len as u32 } else { 0 }, questions),
            false => self.take_offered(len, tag, order)?,
        };
        if needs_ready || !may_leave {
            questions.want_ready();
        } else {
            questions.note_no_need();
        }
        let header = Header { tag, total: len, order, is_early };
        let may_use_data_sockets = !is_short && (is_early || self.ahead == 0);
        Ok(may_leave.then_some(Admission { header, may_use_data_sockets }))
    }

    /// Counts one more early message, if the receiver has the room to hold it.
    fn spend(&mut self, held_bytes: u32, questions: &mut Questions) -> bool {
        let (cost, credit) = (Ring::cost(held_bytes), credit(self.staging_bytes));
        let spent = self.spent.wrapping_add(cost);
        if self.ahead as usize >= MAX_EARLY || spent.wrapping_sub(self.freed) > credit {
            return false;
        }
        (self.spent, self.ahead) = (spent, self.ahead + 1);
        self.since_question = (self.since_question.0 + 1, self.since_question.1 + cost);
        // The other half lasts until the answer is here.
        if self.since_question.0 >= MAX_EARLY / 2 || self.since_question.1 >= credit / 2 {
            self.since_question = (0, 0);
            questions.want_credit();
        }
        true
    }

    /// A tag picks a buffer only within the oldest receive.
    fn take_offered(&mut self, len: u64, tag: i32, order: Matching) -> Result<bool, Error> {
        let oldest = self.offered.front().map(|offered| offered.receive);
        let mut group = self.offered.iter().take_while(|offered| Some(offered.receive) == oldest).enumerate();
        match (group.find(|(_, offered)| offered.tag == tag), order) {
            (None, Matching::ByTag) => Ok(false),
            (None | Some((1.., _)), Matching::Next) => Err(Error::OutOfOrder),
            (Some((_, offered)), _) if len > offered.len => {
                Err(Error::SendTooLarge { send: len, receive: offered.len })
            }
            (Some((index, _)), _) => {
                (0..index).rev().for_each(|earlier| self.offered.swap(earlier, earlier + 1));
                self.offered.pop_front();
                Ok(true)
            }
        }
    }
}

/// Messages with the same pairing take their buffers in the order of sending.
fn pairing_of(tag: i32, order: Matching) -> Option<i32> {
    (order == Matching::ByTag).then_some(tag)
}

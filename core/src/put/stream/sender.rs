//! Decides when a message may leave.

use heapless::Deque;

use super::block::{MAX_EARLY, SHORT, credit, longest_block};
use super::frame::{Frame, Header, Matching};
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
pub struct Sender {
    offered: Deque<Offered, { WINDOW * MAX_GROUP }>,
    /// Early messages whose buffer is not known yet. They all have `pairing`.
    ahead: u32,
    /// The tag of the first message, or `None` within that if it goes by [`Matching::Next`].
    pairing: Option<Option<i32>>,
    /// Set for good by a message with another pairing. Early messages could then hold up those with other tags.
    is_mixed: bool,
    /// Whether the receiver reports every buffer, as far as it has been told.
    gets_ready_records: bool,
    absorbed: u32,
    spent: u32,
    freed: u32,
    staging_bytes: u32,
    longest_block: u32,
}

impl Sender {
    /// `staging_bytes` is the receiver's.
    pub fn new(staging_bytes: u32) -> Self {
        Self {
            offered: Deque::new(),
            ahead: 0,
            pairing: None,
            is_mixed: false,
            gets_ready_records: true,
            absorbed: 0,
            spent: 0,
            freed: 0,
            staging_bytes,
            longest_block: longest_block(staging_bytes),
        }
    }

    /// Keeps blocks within the sender's own staging ring too, which may be the shorter one.
    #[must_use]
    pub fn with_own_ring(self, staging_bytes: u32) -> Self {
        Self { longest_block: self.longest_block.min(longest_block(staging_bytes)), ..self }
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
            Frame::Credit { absorbed, freed } => {
                let before = self.absorbed;
                advance(&mut self.absorbed, absorbed, before.wrapping_add(self.ahead))?;
                self.ahead -= absorbed.wrapping_sub(before);
                advance(&mut self.freed, freed, self.spent)
            }
            _ => Err(Error::Protocol("a frame that only a receiver takes")),
        }
    }

    /// `None` means "not yet". `has_data_sockets` must stay true until the message has left.
    pub fn admit(
        &mut self,
        len: u64,
        tag: i32,
        order: Matching,
        has_data_sockets: bool,
    ) -> Result<Option<Admission>, Error> {
        let pairing = (order == Matching::ByTag).then_some(tag);
        let is_usual = *self.pairing.get_or_insert(pairing) == pairing;
        self.is_mixed |= !is_usual;
        let is_short = len <= SHORT.into();
        let fits_data_sockets = has_data_sockets && len <= self.longest_block.into();
        let needs_ready = self.is_mixed || !(is_short || fits_data_sockets);
        let is_early = self.offered.is_empty();
        let may_leave = match is_early {
            true => !needs_ready && self.spend(if is_short { len as u32 } else { 0 }),
            false => self.take_offered(len, tag, order)?,
        };
        if !may_leave {
            return Ok(None);
        }
        self.gets_ready_records = needs_ready;
        let header = Header { tag, total: len, order, is_early, needs_ready };
        Ok(Some(Admission { header, may_use_data_sockets: !is_short && (is_early || self.ahead == 0) }))
    }

    /// Whether a sender that has been refused must now send [`Frame::Ask`], behind every admitted message.
    pub fn ask(&mut self) -> bool {
        !core::mem::replace(&mut self.gets_ready_records, true)
    }

    /// Counts one more early message, if the receiver has the room to hold it.
    fn spend(&mut self, held_bytes: u32) -> bool {
        let spent = self.spent.wrapping_add(Ring::cost(held_bytes));
        let fits =
            (self.ahead as usize) < MAX_EARLY && spent.wrapping_sub(self.freed) <= credit(self.staging_bytes);
        if fits {
            (self.spent, self.ahead) = (spent, self.ahead + 1);
        }
        fits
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

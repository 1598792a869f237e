//! What travels on a control socket. The first byte of a frame says its kind, and so its length.

use heapless::Vec;

use super::block::{MAX_DATA_SOCKETS, SocketSet, StreamBlock};
use crate::Error;
use crate::base::codec::{HEADER_BYTES, Reader};
use crate::link::control::{CONTROL, ListenHandle};

const NAME: &str = "frame of the tcp lane";
/// The length of every frame but an offer. Unused bytes are zero.
const BYTES: usize = 20;
const OFFER: u8 = 6;
const OFFER_BYTES: usize = BYTES + ListenHandle::BYTES;

/// Which buffer a message is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Matching {
    /// The oldest that has its tag.
    #[default]
    ByTag,
    /// The oldest of all. It is an error if that has another tag.
    Next,
}

/// What the first block of a message says about the whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub tag: i32,
    pub total: u64,
    pub order: Matching,
    /// Whether it left without a ready record.
    pub is_early: bool,
}

/// What the sender asks. The receiver makes its offers and then answers with its credit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Question {
    /// Whether the receiver is to report every buffer from now on. Otherwise it is silent after its answer.
    pub wants_ready: bool,
    /// How many data sockets it is to offer. Asking for any says that the earlier ones have been closed.
    pub data_sockets: u8,
}

/// One frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A control message of this length starts here. It is its own frame.
    Control(usize),
    /// The sender begins a message.
    Message(Header, StreamBlock),
    /// The sender goes on with it.
    More(StreamBlock),
    /// The sender lets the receiver speak.
    Ask(Question),
    /// The receiver has posted a buffer, as part of this receive.
    Ready { receive: u32, tag: i32, len: u64 },
    /// The receiver's wrapping counts: of early messages that have found a buffer which it never reported, and of the room
    /// that short ones have given back.
    Credit { absorbed: u32, freed: u32, is_answer: bool },
    /// The receiver waits for one data socket there.
    Offer { data_socket: u8, listen_handle: ListenHandle },
}

impl Frame {
    /// The length of the longest.
    pub const MAX_BYTES: usize = OFFER_BYTES;

    /// The bytes that travel: kind, flags, a small number, a zero, two 32-bit fields and a 64-bit one. They are none for a
    /// control message.
    pub fn encode(&self) -> Vec<u8, { Self::MAX_BYTES }> {
        let (kind, flags, small, first, second, wide) = match *self {
            Self::Control(_) => return Vec::new(),
            Self::Message(Header { tag, total, order, is_early }, block) => {
                let flags = u8::from(order == Matching::Next) | u8::from(is_early) << 1;
                (1, flags, block.data_sockets.0, block.len, tag as u32, total)
            }
            Self::More(block) => (2, 0, block.data_sockets.0, block.len, 0, 0),
            Self::Ask(Question { wants_ready, data_sockets }) => {
                (3, wants_ready.into(), data_sockets, 0, 0, 0)
            }
            Self::Ready { receive, tag, len } => (4, 0, 0, receive, tag as u32, len),
            Self::Credit { absorbed, freed, is_answer } => (5, is_answer.into(), 0, absorbed, freed, 0),
            Self::Offer { data_socket, .. } => (OFFER, 0, data_socket, 0, 0, 0),
        };
        let mut out = Vec::new();
        // The room holds the longest frame.
        for field in
            [&[kind, flags, small, 0][..], &first.to_le_bytes(), &second.to_le_bytes(), &wide.to_le_bytes()]
        {
            let _ = out.extend_from_slice(field);
        }
        if let Self::Offer { listen_handle, .. } = self {
            let _ = out.extend_from_slice(&listen_handle.encode());
        }
        out
    }

    /// The frame at the start of `bytes` and the bytes that it takes, or `None` if not all of it is there.
    pub fn decode(bytes: &[u8]) -> Result<Option<(Self, usize)>, Error> {
        let len = match bytes.first() {
            Some(&kind) if kind == CONTROL.magic[0] && bytes.len() >= HEADER_BYTES => {
                return Ok(Some((Self::Control(CONTROL.stated_len(bytes)?), 0)));
            }
            Some(&OFFER) => OFFER_BYTES,
            _ => BYTES,
        };
        let Some(bytes) = bytes.get(..len) else { return Ok(None) };
        let mut reader = Reader::new(bytes, NAME);
        let [kind, flags, small, _] = reader.array()?;
        let (first, second, wide) = (reader.u32()?, reader.u32()?, reader.u64()?);
        let (block, flag) = (StreamBlock { len: first, data_sockets: SocketSet(small) }, flags & 1 != 0);
        let frame = match kind {
            1 => {
                let order = if flag { Matching::Next } else { Matching::ByTag };
                Self::Message(
                    Header { tag: second as i32, total: wide, order, is_early: flags & 2 != 0 },
                    block,
                )
            }
            2 => Self::More(block),
            3 if usize::from(small) <= MAX_DATA_SOCKETS => {
                Self::Ask(Question { wants_ready: flag, data_sockets: small })
            }
            4 => Self::Ready { receive: first, tag: second as i32, len: wide },
            5 => Self::Credit { absorbed: first, freed: second, is_answer: flag },
            OFFER if usize::from(small) < MAX_DATA_SOCKETS => {
                Self::Offer { data_socket: small, listen_handle: ListenHandle::decode(&bytes[BYTES..])? }
            }
            _ => return Err(Error::Protocol("a frame of no known kind")),
        };
        Ok(Some((frame, len)))
    }
}

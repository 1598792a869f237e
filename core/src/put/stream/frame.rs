//! What travels on a control socket. The first byte of a frame says its kind, and so its length.

use heapless::Vec;

use super::block::{MAX_DATA_SOCKETS, SocketSet, StreamBlock};
use crate::Error;
use crate::base::codec::{HEADER_BYTES, Reader};
use crate::link::control::{CONTROL, ListenHandle};

const NAME: &str = "frame of the tcp lane";
/// The length of every frame but an offer. Unused bytes are zero.
const BYTES: usize = 20;
const OFFER: u8 = 8;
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
    /// Whether a message like it needs a ready record, so that the receiver should go on sending them.
    pub needs_ready: bool,
}

/// One frame. A *round* counts the times that a connection has asked for data sockets, and tells stale answers from
/// new.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A control message of this length starts here. It is its own frame.
    Control(usize),
    /// The sender begins a message.
    Message(Header, StreamBlock),
    /// The sender goes on with it.
    More(StreamBlock),
    /// The sender cannot go on without ready records.
    Ask,
    /// The receiver has posted a buffer, as part of this receive.
    Ready { receive: u32, tag: i32, len: u64 },
    /// The receiver's wrapping counts: of early messages that have found a buffer which it never reported, and of the room
    /// that short ones have given back.
    Credit { absorbed: u32, freed: u32 },
    /// The sender would like so many data sockets.
    OpenSockets { round: u32, data_sockets: u8 },
    /// The receiver waits for one data socket there.
    Offer { round: u32, data_socket: u8, listen_handle: ListenHandle },
    /// The receiver has admitted that data socket.
    Joined { round: u32, data_socket: u8 },
    /// The sender gives its data sockets nothing more. The receiver closes them once it has read what they hold.
    CloseSockets,
}

impl Frame {
    /// The length of the longest.
    pub const MAX_BYTES: usize = OFFER_BYTES;

    /// The bytes that travel: kind, flags, a small number, a zero, two 32-bit fields and a 64-bit one. They are none for a
    /// control message.
    pub fn encode(&self) -> Vec<u8, { Self::MAX_BYTES }> {
        let (kind, flags, small, first, second, wide) = match *self {
            Self::Control(_) => return Vec::new(),
            Self::Message(Header { tag, total, order, is_early, needs_ready }, block) => {
                let flags =
                    u8::from(order == Matching::Next) | u8::from(is_early) << 1 | u8::from(needs_ready) << 2;
                (1, flags, block.data_sockets.0, block.len, tag as u32, total)
            }
            Self::More(block) => (2, 0, block.data_sockets.0, block.len, 0, 0),
            Self::Ask => (3, 0, 0, 0, 0, 0),
            Self::Ready { receive, tag, len } => (4, 0, 0, receive, tag as u32, len),
            Self::Credit { absorbed, freed } => (5, 0, 0, absorbed, freed, 0),
            Self::OpenSockets { round, data_sockets } => (6, 0, data_sockets, round, 0, 0),
            Self::Joined { round, data_socket } => (7, 0, data_socket, round, 0, 0),
            Self::Offer { round, data_socket, .. } => (OFFER, 0, data_socket, round, 0, 0),
            Self::CloseSockets => (9, 0, 0, 0, 0, 0),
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
        let (block, is_data_socket) = (
            StreamBlock { len: first, data_sockets: SocketSet(small) },
            usize::from(small) < MAX_DATA_SOCKETS,
        );
        let frame = match kind {
            1 => {
                let order = if flags & 1 == 0 { Matching::ByTag } else { Matching::Next };
                let (is_early, needs_ready) = (flags & 2 != 0, flags & 4 != 0);
                Self::Message(Header { tag: second as i32, total: wide, order, is_early, needs_ready }, block)
            }
            2 => Self::More(block),
            3 => Self::Ask,
            4 => Self::Ready { receive: first, tag: second as i32, len: wide },
            5 => Self::Credit { absorbed: first, freed: second },
            6 => Self::OpenSockets { round: first, data_sockets: small },
            7 if is_data_socket => Self::Joined { round: first, data_socket: small },
            OFFER if is_data_socket => Self::Offer {
                round: first,
                data_socket: small,
                listen_handle: ListenHandle::decode(&bytes[BYTES..])?,
            },
            9 => Self::CloseSockets,
            _ => return Err(Error::Protocol("a frame of no known kind")),
        };
        Ok(Some((frame, len)))
    }
}

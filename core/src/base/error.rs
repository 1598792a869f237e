//! The core's errors.

use core::fmt;
use core::time::Duration;

use crate::base::limits::MAX_GROUP;

/// What the core refuses, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The named store has no room left.
    Full(&'static str),
    /// The named object was removed, or never existed.
    Stale(&'static str),
    /// An access leaves its region.
    OutOfRange {
        /// First byte of the access.
        start: u64,
        /// Length of the access.
        len: u64,
        /// First byte of the region.
        base: u64,
        /// Length of the region.
        limit: u64,
    },
    /// A send does not fit the receive that it matched.
    SendTooLarge {
        /// Bytes offered.
        send: u64,
        /// Bytes that the receiver has room for.
        receive: u64,
    },
    /// A send that must match the next receive has another tag.
    OutOfOrder,
    /// An argument is impossible, for this reason.
    Invalid(&'static str),
    /// A receive has no buffer, or more than a group holds.
    GroupSize(usize),
    /// The named bytes were not written by putlane.
    Foreign(&'static str),
    /// The named bytes come from a putlane that speaks another version.
    Version {
        /// The format in question.
        of: &'static str,
        /// The version found.
        theirs: u16,
        /// The version that this build speaks.
        ours: u16,
    },
    /// The named bytes are ours, but cut short or altered.
    Damaged(&'static str),
    /// The peer broke the protocol in the named way.
    Protocol(&'static str),
    /// Nothing has come from the peer's machine for so long.
    Silent(Duration),
    /// The peer's machine is heard, and has confirmed nothing of ours for so long.
    Undelivered(Duration),
    /// A data socket has ended before all its bytes had come.
    DataSocketReset,
    /// Bytes on an encrypted socket are not those that the peer wrote.
    Forged,
    /// The member with this rank has left its group.
    Left(usize),
    /// A member left its group before all puts to it had landed.
    LeftEarly,
    /// A peer's block of an exchange has another size than ours.
    UnequalBlocks {
        /// Bytes that it sent.
        sent: u64,
        /// Bytes that this side expects.
        expected: u64,
    },
    /// A CUDA context was destroyed while work was queued in it.
    ContextDestroyed,
    /// The CUDA driver returned this code.
    Driver(u32),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Full(what) => write!(f, "no room left in the {what}"),
            Self::Stale(what) => write!(f, "the {what} is unknown or was already released"),
            Self::OutOfRange { start, len, base, limit } => {
                write!(f, "{len} bytes at {start:#x} lie outside the region of {limit} bytes at {base:#x}")
            }
            Self::SendTooLarge { send, receive } => {
                write!(f, "a send of {send} bytes is larger than its receive of {receive} bytes")
            }
            Self::OutOfOrder => {
                f.write_str("the two sides disagree on the order of their operations, or on the memory")
            }
            Self::Invalid(reason) => f.write_str(reason),
            Self::GroupSize(count) => {
                write!(f, "a receive takes 1 to {} buffers, not {count}", MAX_GROUP)
            }
            Self::Foreign(what) => write!(f, "the {what} was not made by putlane"),
            Self::Version { of, theirs, ours } => {
                write!(f, "the peer's {of} has version {theirs}, and this putlane speaks version {ours}")
            }
            Self::Damaged(what) => write!(f, "the {what} is cut short or altered"),
            Self::Protocol(what) => write!(f, "the peer broke the protocol: {what}"),
            Self::Silent(time) => write!(
                f,
                "Connection timed out: its machine has been silent for {} s; PUTLANE_LINK_TIMEOUT sets the limit",
                time.as_secs()
            ),
            Self::Undelivered(time) => write!(
                f,
                "Connection timed out: its machine is heard, but nothing of ours has reached it for {} s; the \
                 path's MTU is probably below that of the interfaces, or a filter drops one direction",
                time.as_secs()
            ),
            Self::DataSocketReset => f.write_str("a data socket has ended before its bytes had come"),
            Self::Forged => {
                f.write_str("encrypted bytes were altered on their way, or are not from the peer")
            }
            Self::Left(rank) => write!(f, "rank {rank} has left the group"),
            Self::LeftEarly => f.write_str("it left before all puts to it had landed"),
            Self::UnequalBlocks { sent, expected } => {
                write!(f, "it sent {sent} bytes where this rank expects {expected}")
            }
            Self::ContextDestroyed => f.write_str("the CUDA context was destroyed with copies pending"),
            Self::Driver(code) => write!(f, "the CUDA driver reported error {code}"),
        }
    }
}

impl core::error::Error for Error {}

//! One read or write of a socket, for some bytes of our own and some that are known by address.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::BorrowedFd;
use std::slice;

use putlane_core::memory::region::Span;
use putlane_platform::Result;
use putlane_platform::os::socket::{broken, closed};
use rustix::io::{Errno, readv};
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, recv, send, sendmsg};

/// Up to this length, joining the two parts costs less than having the kernel gather them.
const JOINED_BYTES: usize = 512;

/// Writes the start of `first` followed by `second`, and returns the number of bytes, which may be 0.
///
/// # Safety
/// `second` must be readable.
#[inline]
pub unsafe fn write(socket: BorrowedFd, first: &[u8], second: Span, flags: SendFlags) -> Result<usize> {
    let second = match second.len as usize {
        0 => &[],
        // SAFETY: the caller vouches for the range.
        len => unsafe { slice::from_raw_parts(second.base as *const u8, len) },
    };
    let (flags, mut joined) = (flags | SendFlags::NOSIGNAL, heapless::Vec::<u8, JOINED_BYTES>::new());
    let written = match (first, second) {
        (only, []) | ([], only) => send(socket, only, flags),
        _ if [first, second].iter().all(|part| joined.extend_from_slice(part).is_ok()) => {
            send(socket, &joined, flags)
        }
        _ => sendmsg(socket, &[first, second].map(IoSlice::new), &mut SendAncillaryBuffer::default(), flags),
    };
    written
        .or_else(|cause| if matches!(cause, Errno::AGAIN | Errno::INTR) { Ok(0) } else { Err(broken(cause)) })
}

/// Reads into `first` and then into `second`, and returns the number of bytes, which may be 0. The socket's end is an error.
///
/// # Safety
/// `first` must be writable, and must not overlap `second`.
#[inline]
pub unsafe fn read(socket: BorrowedFd, first: Span, second: &mut [u8]) -> Result<usize> {
    let first = match first.len as usize {
        0 => &mut [],
        // SAFETY: the caller vouches for the range.
        len => unsafe { slice::from_raw_parts_mut(first.base as *mut u8, len) },
    };
    bytes_read(match (first, second) {
        (only, []) | ([], only) => recv(socket, only, RecvFlags::empty()).map(|(got, _)| got),
        (first, second) => readv(socket, &mut [first, second].map(IoSliceMut::new)),
    })
}

/// Reads as [`read`] does, and leaves the bytes in the socket.
#[inline]
pub fn peek(socket: BorrowedFd, room: &mut [u8]) -> Result<usize> {
    bytes_read(recv(socket, room, RecvFlags::PEEK).map(|(got, _)| got))
}

#[inline]
fn bytes_read(got: rustix::io::Result<usize>) -> Result<usize> {
    match got {
        Ok(0) => Err(closed()),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        got => got.map_err(broken),
    }
}

//! One read or write of a socket that may be encrypted, in two parts.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::BorrowedFd;
use std::slice;

use putlane_core::memory::region::Span;
use putlane_platform::Result;
use putlane_platform::os::noise::Sealed;
use putlane_platform::os::socket::{broken, closed};
use rustix::io::{Errno, readv};
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, recv, send, sendmsg};

/// Up to this length, joining the two parts costs less than having the kernel gather them.
const JOINED_BYTES: usize = 512;

/// # Safety
/// The range must be empty, or readable for as long as the slice is used.
#[inline]
pub unsafe fn readable<'a>(Span { base, len }: Span) -> &'a [u8] {
    // SAFETY: the caller vouches for the range.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(base as *const u8, len as usize) } }
}

/// # Safety
/// The range must be empty, or writable and ours alone for as long as the slice is used.
#[inline]
pub unsafe fn writable<'a>(Span { base, len }: Span) -> &'a mut [u8] {
    // SAFETY: the caller vouches for the range.
    if len == 0 { &mut [] } else { unsafe { slice::from_raw_parts_mut(base as *mut u8, len as usize) } }
}

/// Writes the start of the first part followed by the second, and returns the number of bytes, which may be 0.
#[inline]
pub fn write(
    socket: BorrowedFd,
    sealed: &mut Option<Sealed>,
    parts: [&[u8]; 2],
    flags: SendFlags,
) -> Result<usize> {
    if let Some(sealed) = sealed {
        return sealed.write(parts, |record| write_bare(socket, [record, &[]], flags));
    }
    write_bare(socket, parts, flags)
}

/// Reads into the first part and then into the second, and returns the number of bytes, which may be 0. The socket's end
/// is an error.
#[inline]
pub fn read(socket: BorrowedFd, sealed: &mut Option<Sealed>, parts: [&mut [u8]; 2]) -> Result<usize> {
    if let Some(sealed) = sealed {
        return sealed.read(parts, |record| read_bare(socket, [record, &mut []]));
    }
    read_bare(socket, parts)
}

/// Reads as [`read`] does without encryption, and leaves the bytes in the socket.
#[inline]
pub fn peek(socket: BorrowedFd, room: &mut [u8]) -> Result<usize> {
    bytes_read(recv(socket, room, RecvFlags::PEEK).map(|(got, _)| got))
}

#[inline]
fn write_bare(socket: BorrowedFd, parts: [&[u8]; 2], flags: SendFlags) -> Result<usize> {
    let (flags, mut joined) = (flags | SendFlags::NOSIGNAL, heapless::Vec::<u8, JOINED_BYTES>::new());
    let written = match parts {
        [only, []] | [[], only] => send(socket, only, flags),
        _ if parts.iter().all(|part| joined.extend_from_slice(part).is_ok()) => send(socket, &joined, flags),
        _ => sendmsg(socket, &parts.map(IoSlice::new), &mut SendAncillaryBuffer::default(), flags),
    };
    written
        .or_else(|cause| if matches!(cause, Errno::AGAIN | Errno::INTR) { Ok(0) } else { Err(broken(cause)) })
}

#[inline]
fn read_bare(socket: BorrowedFd, parts: [&mut [u8]; 2]) -> Result<usize> {
    bytes_read(match parts {
        [only, []] | [[], only] => recv(socket, only, RecvFlags::empty()).map(|(got, _)| got),
        parts => readv(socket, &mut parts.map(IoSliceMut::new)),
    })
}

#[inline]
fn bytes_read(got: rustix::io::Result<usize>) -> Result<usize> {
    match got {
        Ok(0) => Err(closed()),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        got => got.map_err(broken),
    }
}

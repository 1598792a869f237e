//! Where a worker delivers the packets that it receives.

use std::collections::HashMap;
use std::ffi::c_void;
use std::slice;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};

use putlane_core::Error as CoreError;
use putlane_core::put::ring::packet::Entry;
use putlane_platform::host::{Segment, Side};
use putlane_platform::{Error, ErrorKind, Result, boundary, lock};
use ucx_sys::*;

use super::packet;

/// The mailbox of a worker that serves one connection. Its packets have no header.
pub const SOLE_MAILBOX: u64 = 0;

/// A worker's mailboxes, by the header of their packets. Nothing lands in one after it has been taken out.
pub type Mailboxes = Mutex<HashMap<u64, Arc<Mailbox>>>;

/// Where the packets for one end land. Whichever thread progresses the worker fills it, under the lock of the
/// [`Mailboxes`].
pub struct Mailbox {
    segment: Arc<Segment>,
    side: Side,
    received: AtomicU64,
    /// Whether the peer waits to hear that its packets have come.
    pub is_asked: AtomicBool,
    /// Whether it has said the same of ours.
    pub is_answered: AtomicBool,
    pub fault: OnceLock<Error>,
}

impl Mailbox {
    pub fn new(segment: Arc<Segment>, side: Side) -> Self {
        Self {
            segment,
            side,
            received: AtomicU64::new(0),
            is_asked: AtomicBool::new(false),
            is_answered: AtomicBool::new(false),
            fault: OnceLock::new(),
        }
    }

    /// Whether any packet has come.
    pub fn has_heard(&self) -> bool {
        self.received.load(Relaxed) > 0
    }

    fn take(&self, bytes: Option<&[u8]>) -> Result<()> {
        let bytes = bytes.ok_or(CoreError::Protocol("a packet without its bytes"))?;
        let received = self.received.load(Relaxed);
        match packet::apply(bytes, received as u32, &self.segment, self.side)? {
            Some(Entry::Question) => self.is_asked.store(true, Relaxed),
            Some(Entry::Answer) => self.is_answered.store(true, Relaxed),
            _ => {}
        }
        self.received.store(received + 1, Relaxed);
        Ok(())
    }
}

pub unsafe extern "C" fn on_packet(
    mailboxes: *mut c_void,
    header: *const c_void,
    header_len: usize,
    data: *mut c_void,
    len: usize,
    details: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: the argument is the worker's mailboxes, which outlive it. UCX passes valid details, and the header and an
    // eager message's data have these lengths during this call.
    let (mailboxes, id, bytes) = unsafe {
        let is_whole = len > 0 && (*details).recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV == 0;
        (
            &*mailboxes.cast::<Mailboxes>(),
            if header_len == 8 { u64::from_le(header.cast::<u64>().read_unaligned()) } else { SOLE_MAILBOX },
            is_whole.then(|| slice::from_raw_parts(data.cast::<u8>(), len)),
        )
    };
    // A packet for an end that has closed is dropped.
    if let Some(mailbox) = lock(mailboxes).get(&id)
        && boundary::guard("ucx", || mailbox.take(bytes)).is_err()
    {
        let _ = mailbox.fault.set(Error::new(ErrorKind::Remote, "it sent a packet that is not valid"));
    }
    UCS_OK
}

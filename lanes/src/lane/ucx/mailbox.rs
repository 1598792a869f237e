//! What comes back from UCX: packets, the ends of requests, and faults.

use std::cell::{Cell, OnceCell};
use std::ffi::c_void;
use std::slice;
use std::sync::Arc;

use putlane_core::packet::Entry;
use putlane_platform::host::{Segment, Side};
use putlane_platform::ucx::check;
use putlane_platform::{Error, ErrorKind, boundary};
use ucx_sys::*;

use super::packet;

/// What UCX's callbacks reach. They run inside our calls, under the connection's lock.
pub struct Mailbox {
    ucp: &'static Ucp,
    pub segment: Arc<Segment>,
    side: Side,
    received: Cell<u32>,
    /// Whether any packet has come. `received` cannot tell, since it wraps.
    pub has_heard: Cell<bool>,
    /// The peer's latest question or answer.
    pub signal: Cell<Option<Entry<'static>>>,
    pub fault: OnceCell<Error>,
}

/// An operation of UCX's.
pub enum Request {
    Running(handle, &'static Ucp),
    Succeeded,
    Failed,
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Self::Running(request, ucp) = *self {
            // SAFETY: the request is ours, and UCX lets it run on unobserved.
            unsafe { (ucp.ucp_request_free)(request) };
        }
    }
}

impl Mailbox {
    pub fn new(ucp: &'static Ucp, segment: Arc<Segment>, side: Side) -> Box<Self> {
        let (received, has_heard, signal) = (Cell::new(0), Cell::new(false), Cell::new(None));
        Box::new(Self { ucp, segment, side, received, has_heard, signal, fault: OnceCell::new() })
    }

    pub fn request(&self, started: ucs_status_ptr_t) -> Request {
        match started as isize {
            status if (isize::from(UCS_ERR_LAST)..=0).contains(&status) => self.ended(status as ucs_status_t),
            _ => Request::Running(started, self.ucp),
        }
    }

    /// Whether the request has ended well. A later fault does not undo that: a peer may close as soon as it has
    /// everything.
    pub fn has_succeeded(&self, request: &mut Request) -> bool {
        if let Request::Running(raw, _) = *request {
            // SAFETY: a running request is ours until it is dropped.
            let status = unsafe { (self.ucp.ucp_request_check_status)(raw) };
            if status != UCS_INPROGRESS {
                *request = self.ended(status);
            }
        }
        matches!(request, Request::Succeeded)
    }

    fn ended(&self, status: ucs_status_t) -> Request {
        self.note(status);
        if status == UCS_OK { Request::Succeeded } else { Request::Failed }
    }

    fn note(&self, status: ucs_status_t) {
        if status != UCS_OK && self.fault.get().is_none() {
            let _ = check(self.ucp, "UCX reports", status).map_err(|error| self.fault.set(error));
        }
    }
}

pub unsafe extern "C" fn on_error(mailbox: *mut c_void, _: handle, status: ucs_status_t) {
    // SAFETY: the argument is the mailbox that `connect` gave, which outlives the endpoint.
    unsafe { &*mailbox.cast::<Mailbox>() }.note(status);
}

pub unsafe extern "C" fn on_packet(
    mailbox: *mut c_void,
    _header: *const c_void,
    _header_len: usize,
    data: *mut c_void,
    len: usize,
    details: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: the argument is the mailbox that `new` gave, and UCX passes valid details.
    let (mailbox, attributes) = unsafe { (&*mailbox.cast::<Mailbox>(), (*details).recv_attr) };
    let applied = boundary::guard("ucx", || {
        if len == 0 || attributes & UCP_AM_RECV_ATTR_FLAG_RNDV != 0 {
            return Err(putlane_core::Error::Protocol("a packet without its bytes").into());
        }
        // SAFETY: an eager message's data are `len` bytes, valid during this call.
        let bytes = unsafe { slice::from_raw_parts(data.cast::<u8>(), len) };
        packet::apply(bytes, mailbox.received.get(), &mailbox.segment, mailbox.side)
    });
    match applied {
        Ok(signal) => {
            mailbox.received.set(mailbox.received.get().wrapping_add(1));
            mailbox.has_heard.set(true);
            mailbox.signal.set(signal.or(mailbox.signal.get()));
        }
        Err(_) => {
            drop(mailbox.fault.set(Error::new(ErrorKind::Remote, "it sent a packet that is not valid")))
        }
    }
    UCS_OK
}

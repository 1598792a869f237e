//! One connection's UCP worker and endpoint.
//!
//! A worker is not shared. Over TCP, closing an endpoint leaves its socket receiving, so only destroying the
//! worker stops a late put; and UCX pairs the endpoints of two workers by their order of creation, so closing
//! one could cut another connection.
//!
//! On one TCP socket we do without UCX's handling of peer failure; a failed socket is reported anyway. With it, UCX
//! cuts a put into active messages, which both sides copy, and starts its wire-up before the socket is connected.
//! A wire-up message must never wait for the socket: if it then finds the peer gone, a UCX built with assertions,
//! as Debian's is, aborts the process.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, ptr, slice};

use putlane_core::channel::MAX_RECORD_WORDS;
use putlane_core::packet::Entry;
use putlane_core::put::PutState;
use putlane_core::table::Key;
use putlane_platform::host::{Segment, Side};
use putlane_platform::ucx::{Context, check, require_descriptors};
use putlane_platform::{Error, Result};
use ucx_sys::*;

use super::mailbox::{Mailbox, Request, on_error, on_packet};
use super::packet::Packet;

const PACKET_ID: u32 = 0;
const CLOSE_LIMIT: Duration = Duration::from_secs(1);

/// A put and the flush that follows it. It must be dropped before its endpoint.
pub struct Put {
    put: Request,
    flush: Request,
}

// SAFETY: the connection's lock serialises all use of its worker.
unsafe impl Send for Put {}

/// Faults are not returned by each call. They are kept for [`Self::fault`], and what they hit never finishes.
pub struct Endpoint {
    context: Arc<Context>,
    worker: handle,
    raw: handle,
    mailbox: Box<Mailbox>,
    keys: HashMap<Key, handle>,
    filling: Packet,
    /// One packet is in flight at a time, so that none can overtake another.
    leaving: Packet,
    departure: Request,
    sent: u32,
}

// SAFETY: the worker is in serialised mode, and `&mut self` guards every call.
unsafe impl Send for Endpoint {}

impl Endpoint {
    /// A worker that writes what it receives into `side`'s part of the segment.
    pub fn new(context: Arc<Context>, segment: Arc<Segment>, side: Side) -> Result<Self> {
        let ucp = context.ucp();
        let params = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
        };
        require_descriptors()?;
        context.require_lockable_memory()?;
        context.require_ports()?;
        let mut worker = ptr::null_mut();
        // SAFETY: the output is a live local.
        let status = unsafe { (ucp.ucp_worker_create)(context.raw(), &params, &mut worker) };
        context.check_locking("making a UCX worker", status)?;
        let endpoint = Self {
            context,
            worker,
            raw: ptr::null_mut(),
            mailbox: Mailbox::new(ucp, segment, side),
            keys: HashMap::new(),
            filling: Packet::new(),
            leaving: Packet::new(),
            departure: Request::Succeeded,
            sent: 0,
        };
        let handler = ucp_am_handler_param_t {
            field_mask: UCP_AM_HANDLER_PARAM_FIELD_ID
                | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                | UCP_AM_HANDLER_PARAM_FIELD_CB
                | UCP_AM_HANDLER_PARAM_FIELD_ARG,
            id: PACKET_ID,
            flags: UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(on_packet),
            arg: endpoint.mailbox_pointer(),
        };
        // SAFETY: the mailbox outlives the worker.
        check(ucp, "setting a UCX handler", unsafe {
            (ucp.ucp_worker_set_am_recv_handler)(worker, &handler)
        })?;
        Ok(endpoint)
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub fn address(&mut self) -> Result<Vec<u8>> {
        let (ucp, mut address, mut len) = (self.context.ucp(), ptr::null_mut(), 0);
        // SAFETY: on success `address` holds `len` bytes until it is released.
        unsafe {
            check(
                ucp,
                "getting a UCX address",
                (ucp.ucp_worker_get_address)(self.worker, &mut address, &mut len),
            )?;
            let copy = slice::from_raw_parts(address.cast::<u8>(), len).to_vec();
            (ucp.ucp_worker_release_address)(self.worker, address);
            Ok(copy)
        }
    }

    /// UCX's parser survives no bad bytes, so `address` must come from an admitted peer, under a checksum.
    pub fn connect(&mut self, address: &[u8]) -> Result<()> {
        if address.is_empty() {
            return Err(putlane_core::Error::Protocol("it gave no UCX address").into());
        }
        require_descriptors()?;
        let params = ucp_ep_params_t {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr().cast(),
            err_mode: match self.context.is_one_socket {
                true => UCP_ERR_HANDLING_MODE_NONE,
                false => UCP_ERR_HANDLING_MODE_PEER,
            },
            err_handler: ucp_err_handler_t { cb: Some(on_error), arg: self.mailbox_pointer() },
        };
        // SAFETY: the address is one that a UCX worker made, and the mailbox outlives the endpoint.
        let status = unsafe { (self.context.ucp().ucp_ep_create)(self.worker, &params, &mut self.raw) };
        self.context.check_locking("connecting through UCX", status)?;
        // A flush ends once the socket is connected, and no packet leaves before it has.
        if self.context.is_one_socket {
            self.departure = self.start_flush();
        }
        Ok(())
    }

    /// Why the peer can no longer be reached.
    pub fn fault(&self) -> Option<&Error> {
        self.mailbox.fault.get()
    }

    /// True if anything happened.
    pub fn progress(&mut self) -> bool {
        // SAFETY: the worker lives, and the callbacks touch only the mailbox.
        let has_advanced = unsafe { (self.context.ucp().ucp_worker_progress)(self.worker) != 0 };
        if self.mailbox.signal.get() == Some(Entry::Question) && self.signal(Entry::Answer) {
            self.mailbox.signal.set(None);
        }
        has_advanced
    }

    pub fn add_record(&mut self, at: usize, record: &[u64]) -> bool {
        let words: heapless::Vec<_, MAX_RECORD_WORDS> =
            record.iter().map(|word| word.to_le_bytes()).collect();
        self.filling.add(self.sent, Entry::Record(at as u32, words.as_flattened()))
    }

    pub fn add_payload(&mut self, offset: u32, payload: &[u8]) -> bool {
        self.filling.add(self.sent, Entry::Payload(offset, payload))
            || (self.flush() && self.filling.add(self.sent, Entry::Payload(offset, payload)))
    }

    /// Sends the packet being filled, once the one before has left. True when both have.
    pub fn flush(&mut self) -> bool {
        if !self.mailbox.has_succeeded(&mut self.departure) {
            return false;
        }
        if self.filling.bytes().is_empty() {
            return true;
        }
        // It may hold the record of a put that has failed.
        if self.fault().is_some() {
            return false;
        }
        mem::swap(&mut self.filling, &mut self.leaving);
        self.filling.clear();
        self.sent = self.sent.wrapping_add(1);
        let (ucp, bytes, mut params) =
            (self.context.ucp(), self.leaving.bytes(), host_operation(UCP_AM_SEND_FLAG_EAGER));
        // The short path would put off the wire-up until the socket is full.
        if self.sent == 1 {
            params.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        }
        // SAFETY: `leaving` is not touched until the request has ended or the worker is destroyed.
        let started = unsafe {
            (ucp.ucp_am_send_nbx)(
                self.raw,
                PACKET_ID,
                ptr::null(),
                0,
                bytes.as_ptr().cast(),
                bytes.len(),
                &params,
            )
        };
        self.departure = self.mailbox.request(started);
        self.mailbox.has_succeeded(&mut self.departure)
    }

    /// As for [`Self::connect`], the key must come from an admitted peer, under a checksum.
    pub fn import(&mut self, region: Key, key: &[u8]) -> Result<()> {
        let mut unpacked = ptr::null_mut();
        // SAFETY: the key is one that UCX packed.
        let status =
            unsafe { (self.context.ucp().ucp_ep_rkey_unpack)(self.raw, key.as_ptr().cast(), &mut unpacked) };
        check(self.context.ucp(), "unpacking a UCX key", status)?;
        self.keys.insert(region, unpacked);
        Ok(())
    }

    /// No put may still be using the region.
    pub fn forget(&mut self, region: Key) {
        if let Some(key) = self.keys.remove(&region) {
            // SAFETY: the key is ours and is not used again.
            unsafe { (self.context.ucp().ucp_rkey_destroy)(key) };
        }
    }

    /// # Safety
    /// The source must stay valid until the put is done or this endpoint is dropped, and the destination must
    /// lie inside the region: over TCP the peer checks nothing.
    pub unsafe fn put(&mut self, from: *const u8, len: usize, region: Key, to: u64) -> Result<Put> {
        let ucp = self.context.ucp();
        let key =
            *self.keys.get(&region).ok_or(putlane_core::Error::Protocol("it revoked a posted buffer"))?;
        // SAFETY: the caller's promise.
        let put = unsafe { (ucp.ucp_put_nbx)(self.raw, from.cast(), len, to, key, &host_operation(0)) };
        let flush = if self.context.acknowledges_early { Request::Succeeded } else { self.start_flush() };
        Ok(Put { put: self.mailbox.request(put), flush })
    }

    fn start_flush(&mut self) -> Request {
        // SAFETY: the endpoint lives.
        let started = unsafe { (self.context.ucp().ucp_ep_flush_nbx)(self.raw, &Default::default()) };
        self.mailbox.request(started)
    }

    pub fn poll(&mut self, put: &mut Put) -> PutState {
        match (self.mailbox.has_succeeded(&mut put.flush), self.mailbox.has_succeeded(&mut put.put)) {
            (false, _) => PutState::Pending,
            (true, false) => PutState::Ordered,
            (true, true) => PutState::Done,
        }
    }

    /// Waits briefly until the peer has had everything. UCX's own flush logs an error if the peer closes first.
    pub fn drain(&mut self) {
        // Until a packet has come, the sender knows of no receive, so no data is on its way.
        if !self.mailbox.has_heard.get() {
            return;
        }
        let mut has_asked = false;
        self.wait_for(|endpoint| {
            has_asked = has_asked || endpoint.signal(Entry::Question);
            endpoint.flush();
            endpoint.mailbox.signal.get() == Some(Entry::Answer) || endpoint.fault().is_some()
        });
    }

    /// Gives back the pages of its packets, unless an adapter may have them registered.
    pub fn trim(&mut self) {
        if self.context.is_one_socket && self.flush() {
            self.leaving.clear();
            [&mut self.filling, &mut self.leaving].into_iter().for_each(Packet::trim);
        }
    }

    fn signal(&mut self, signal: Entry) -> bool {
        let is_added = self.filling.add(self.sent, signal);
        self.flush();
        is_added
    }

    fn wait_for(&mut self, mut is_over: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + CLOSE_LIMIT;
        while !is_over(self) && Instant::now() < deadline {
            // SAFETY: as in `progress`, which cannot be used once the endpoint is closed.
            if unsafe { (self.context.ucp().ucp_worker_progress)(self.worker) } == 0 {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
    }

    fn mailbox_pointer(&self) -> *mut c_void {
        ptr::from_ref::<Mailbox>(&self.mailbox).cast_mut().cast()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let ucp = self.context.ucp();
        // UCX forces a close only where it handles failure. Elsewhere, destroying the worker does the same.
        if !self.raw.is_null() && !self.context.is_one_socket {
            let force = ucp_request_param_t {
                op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
                flags: UCP_EP_CLOSE_FLAG_FORCE,
                ..Default::default()
            };
            // SAFETY: the endpoint is not used again.
            let closing = unsafe { (ucp.ucp_ep_close_nbx)(self.raw, &force) };
            let mut closing = self.mailbox.request(closing);
            self.wait_for(|endpoint| {
                endpoint.mailbox.has_succeeded(&mut closing) || matches!(closing, Request::Failed)
            });
        }
        self.departure = Request::Failed;
        // SAFETY: the endpoint is closed, so nothing uses the keys, and every request has been released.
        unsafe {
            self.keys.values().for_each(|&key| (ucp.ucp_rkey_destroy)(key));
            (ucp.ucp_worker_destroy)(self.worker);
        }
    }
}

fn host_operation(flags: u32) -> ucp_request_param_t {
    ucp_request_param_t {
        op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        flags,
        memory_type: UCS_MEMORY_TYPE_HOST,
        ..Default::default()
    }
}

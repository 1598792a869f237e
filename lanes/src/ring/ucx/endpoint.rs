//! One connection's UCP endpoint on one rail, and the operations that are open on it.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};
use std::{mem, ptr};

use putlane_core::Error as CoreError;
use putlane_core::memory::region::{MemoryKind, RegionKey, Span};
use putlane_core::put::ring::PutState;
use putlane_platform::ucx::{UcxMemory, check};
use putlane_platform::{Error, Result};
use ucx_sys::*;

use super::worker::{PACKET_ID, RawEndpoint, Worker};

/// More than a sender has puts in flight, or a receiver flushes.
const OPERATIONS: usize = 96;
pub const CLOSE_LIMIT: Duration = Duration::from_secs(1);
/// UCX ends the queue pair of a closed endpoint in steps, each of which takes a call of its progress.
const CLOSING_STEPS: usize = 4;

/// Where reads that only flush leave their byte. Nothing looks at it.
static DISCARD: AtomicU64 = AtomicU64::new(0);

/// One call of UCX's. A running one must be freed under the worker's lock.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Request {
    Running(handle),
    Succeeded,
    Failed,
}

/// A put and the flush that follows it, or a read.
struct Operation {
    requests: [Request; 2],
    /// The key that was unpacked for this operation alone, if any.
    own_key: handle,
    _memory: Option<Arc<UcxMemory>>,
}

// SAFETY: its handles are used only under their worker's lock.
unsafe impl Send for Operation {}

/// Faults are not returned by each call. They are kept for [`Self::fault`], and what they hit never finishes.
pub struct Endpoint {
    handle: RawEndpoint,
    keys: HashMap<RegionKey, handle>,
    /// The operations that have not ended, oldest first.
    operations: VecDeque<Operation>,
    ended: u32,
    /// The sending of the last packet.
    departure: Request,
    pub worker: Arc<Worker>,
}

// SAFETY: its handles are used only under its worker's lock.
unsafe impl Send for Endpoint {}

impl Endpoint {
    pub fn new(worker: &Arc<Worker>, handle: RawEndpoint) -> Self {
        let mut endpoint = Self {
            handle,
            keys: HashMap::new(),
            operations: VecDeque::with_capacity(OPERATIONS),
            ended: 0,
            departure: Request::Succeeded,
            worker: worker.clone(),
        };
        // A flush ends once the socket is connected, and no packet leaves before it has. A wire-up message that waits
        // for the socket and then finds the peer gone aborts a UCX that is built with assertions, as Debian's is.
        if worker.context.is_one_socket {
            let _state = worker.lock();
            endpoint.departure = endpoint.start_flush();
        }
        endpoint
    }

    /// Why the peer can no longer be reached.
    pub fn fault(&self) -> Option<&Error> {
        self.handle.fault.error.get()
    }

    /// Whether the last packet has left.
    pub fn has_departed(&mut self) -> bool {
        if matches!(self.departure, Request::Running(_)) {
            let _state = self.worker.lock();
            self.departure = self.look_at(self.departure);
        }
        self.departure == Request::Succeeded
    }

    /// Starts to send a packet, after the one before has left.
    ///
    /// # Safety
    /// The header and the bytes must stay as they are until it has left, or this endpoint and, over TCP, its worker
    /// have been dropped.
    pub unsafe fn send(&mut self, header: &[u8], bytes: &[u8], is_first: bool) {
        let mut params = host_operation(UCP_AM_SEND_FLAG_EAGER);
        // The short path would put off the wire-up until the socket is full.
        if is_first {
            params.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        }
        let _state = self.worker.lock();
        // SAFETY: the caller leaves the header and the bytes as they are until the packet has left.
        let started = unsafe {
            (self.worker.ucp().ucp_am_send_nbx)(
                self.handle.raw,
                PACKET_ID,
                header.as_ptr().cast(),
                header.len(),
                bytes.as_ptr().cast(),
                bytes.len(),
                &params,
            )
        };
        self.departure = self.request(started);
    }

    /// UCX's parser survives no bad bytes, so the key must come from an admitted peer, under a checksum.
    pub fn import(&mut self, region: RegionKey, key: &[u8]) -> Result<()> {
        let _state = self.worker.lock();
        self.keys.insert(region, self.unpack(key)?);
        Ok(())
    }

    /// No put may still be using the region.
    pub fn forget(&mut self, region: RegionKey) {
        if let Some(key) = self.keys.remove(&region) {
            let _state = self.worker.lock();
            // SAFETY: the key is ours and is not used again.
            unsafe { (self.worker.ucp().ucp_rkey_destroy)(key) };
        }
    }

    pub fn has_room(&self) -> bool {
        self.operations.len() < OPERATIONS
    }

    /// Stands for all operations so far.
    pub fn mark(&self) -> u32 {
        self.ended.wrapping_add(self.operations.len() as u32)
    }

    /// Starts a put, for which there must be room.
    ///
    /// # Safety
    /// The source must lie in `memory`, or else be host memory, and stay valid until the put is done or this endpoint
    /// is dropped. The destination must lie inside the region: over TCP the peer checks nothing.
    pub unsafe fn put(
        &mut self,
        source: Span,
        memory: Option<&Arc<UcxMemory>>,
        region: RegionKey,
        to: u64,
    ) -> Result<()> {
        let key = *self.keys.get(&region).ok_or(CoreError::Protocol("it revoked a posted buffer"))?;
        let params = memory.map_or(host_operation(0), |memory| ucp_request_param_t {
            op_attr_mask: match memory.kind {
                MemoryKind::Host => UCP_OP_ATTR_FIELD_MEMH,
                // UCX's shortcut for a short put looks at no handle, and would read the GPU's address on the CPU.
                MemoryKind::Gpu => UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
            },
            memh: memory.raw(),
            ..Default::default()
        });
        let (from, len, _state) = (source.base as *const _, source.len as usize, self.worker.lock());
        // SAFETY: the caller keeps the source valid, and has checked the destination against the region of this key.
        let put = unsafe { (self.worker.ucp().ucp_put_nbx)(self.handle.raw, from, len, to, key, &params) };
        let put = self.request(put);
        let flush =
            if self.worker.context.acknowledges_early { Request::Succeeded } else { self.start_flush() };
        let operation =
            Operation { requests: [put, flush], own_key: ptr::null_mut(), _memory: memory.cloned() };
        self.operations.push_back(operation);
        Ok(())
    }

    /// Starts to read a byte of our own memory, on an endpoint to its own worker. There must be room.
    pub fn read_back(&mut self, memory: &Arc<UcxMemory>, address: u64) -> Result<()> {
        let _state = self.worker.lock();
        let (own_key, to) = (self.unpack(&memory.key)?, DISCARD.as_ptr().cast());
        // SAFETY: the byte goes to a static that nothing reads, and the adapter checks the address against the key.
        let get = unsafe {
            (self.worker.ucp().ucp_get_nbx)(self.handle.raw, to, 1, address, own_key, &host_operation(0))
        };
        let requests = [self.request(get), Request::Succeeded];
        self.operations.push_back(Operation { requests, own_key, _memory: Some(memory.clone()) });
        Ok(())
    }

    /// How far the operations before a mark have come. A later fault does not undo their success: a peer may close as
    /// soon as it has everything.
    pub fn state(&mut self, mark: u32) -> PutState {
        let is_open = |endpoint: &Self| (mark.wrapping_sub(endpoint.ended) as i32) > 0;
        while is_open(self) && self.end_oldest() {}
        match is_open(self) {
            false => PutState::Done,
            true if self.worker.context.acknowledges_early => PutState::Ordered,
            true => PutState::Pending,
        }
    }

    fn end_oldest(&mut self) -> bool {
        let Some(oldest) = self.operations.front() else { return false };
        let state = self.worker.lock();
        let requests = oldest.requests.map(|request| self.look_at(request));
        self.operations[0].requests = requests;
        let ended = if requests == [Request::Succeeded; 2] { self.operations.pop_front() } else { None };
        let Some(ended) = ended else { return false };
        self.ended = self.ended.wrapping_add(1);
        self.destroy(ended.own_key);
        // The last user of a registration ends it, which should hold up no other connection.
        drop(state);
        true
    }

    /// Cuts the endpoint, and waits briefly until its adapter neither reads nor writes for it.
    fn close(&mut self) {
        let force = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        let worker = self.worker.clone();
        let state = worker.lock();
        // UCX wants the keys destroyed before their endpoint. An operation reads its key only during progress, which the
        // lock keeps out until the close has cancelled it.
        self.destroy_keys();
        // SAFETY: the endpoint is not used again.
        let mut closing =
            self.request(unsafe { (self.worker.ucp().ucp_ep_close_nbx)(self.handle.raw, &force) });
        drop(state);
        let (deadline, mut operations) = (Instant::now() + CLOSE_LIMIT, mem::take(&mut self.operations));
        for step in 1.. {
            let has_advanced = self.worker.progress();
            let (state, mut departure, mut is_running) = (self.worker.lock(), self.departure, false);
            let requests = operations.iter_mut().flat_map(|operation| &mut operation.requests);
            for request in requests.chain([&mut closing, &mut departure]) {
                *request = self.look_at(*request);
                is_running |= matches!(request, Request::Running(_));
            }
            self.departure = departure;
            if (step >= CLOSING_STEPS && !is_running) || Instant::now() > deadline {
                self.abandon(closing);
                break;
            }
            drop(state);
            if is_running && !has_advanced {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
        self.operations = operations;
    }

    // The rest needs the worker's lock.

    fn start_flush(&self) -> Request {
        // SAFETY: the endpoint lives.
        self.request(unsafe { (self.worker.ucp().ucp_ep_flush_nbx)(self.handle.raw, &Default::default()) })
    }

    fn unpack(&self, key: &[u8]) -> Result<handle> {
        let (ucp, mut unpacked) = (self.worker.ucp(), ptr::null_mut());
        // SAFETY: the key is one that UCX packed.
        let status = unsafe { (ucp.ucp_ep_rkey_unpack)(self.handle.raw, key.as_ptr().cast(), &mut unpacked) };
        check(ucp, "unpacking a UCX key", status).map(|()| unpacked)
    }

    fn destroy(&self, key: handle) {
        if !key.is_null() {
            // SAFETY: the key is ours, and no operation that can still start uses it.
            unsafe { (self.worker.ucp().ucp_rkey_destroy)(key) };
        }
    }

    /// The worker must make no progress between this and the end of the endpoint.
    fn destroy_keys(&mut self) {
        let own_keys = self.operations.iter().map(|operation| operation.own_key);
        own_keys.chain(self.keys.values().copied()).for_each(|key| self.destroy(key));
        self.keys.clear();
        self.operations.iter_mut().for_each(|operation| operation.own_key = ptr::null_mut());
    }

    fn request(&self, started: ucs_status_ptr_t) -> Request {
        match started as isize {
            status if (isize::from(UCS_ERR_LAST)..=0).contains(&status) => {
                self.ended_with(status as ucs_status_t)
            }
            _ => Request::Running(started),
        }
    }

    /// What has become of a request. One that has ended is freed, so the result must take its place.
    fn look_at(&self, request: Request) -> Request {
        let Request::Running(raw) = request else { return request };
        // SAFETY: a running request is ours until it is freed.
        match unsafe { (self.worker.ucp().ucp_request_check_status)(raw) } {
            UCS_INPROGRESS => request,
            status => {
                self.abandon(request);
                self.ended_with(status)
            }
        }
    }

    /// Frees a request. UCX lets one that is running go on unobserved. True if it was.
    fn abandon(&self, request: Request) -> bool {
        let Request::Running(raw) = request else { return false };
        // SAFETY: the request is ours, and is not used again.
        unsafe { (self.worker.ucp().ucp_request_free)(raw) };
        true
    }

    fn ended_with(&self, status: ucs_status_t) -> Request {
        self.handle.fault.note(status);
        if status == UCS_OK { Request::Succeeded } else { Request::Failed }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // UCX forces a close only where it handles failure. Elsewhere, destroying the worker does the same.
        let is_closed = !self.worker.context.is_one_socket;
        if is_closed {
            self.close();
        } else {
            let worker = self.worker.clone();
            let _state = worker.lock();
            self.destroy_keys();
        }
        let operations = mem::take(&mut self.operations);
        let mut state = self.worker.lock();
        let mut is_running = self.abandon(self.departure);
        for operation in &operations {
            is_running |= operation.requests.map(|request| self.abandon(request)) != [false; 2];
        }
        if is_running || !is_closed {
            state.kept.push(Box::new((operations, self.handle.fault.clone())));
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

//! A UCP worker, and the making of its endpoints.
//!
//! UCX pairs the endpoints of two workers by their order of creation, and closing one cuts its partner. So that each
//! pair is one connection, a rail has one worker for sending ends and one for receiving ends. A sender makes its
//! endpoint first and states its ordinal. The receiver then makes all up to that one, and keeps the others for the
//! connections that they belong to.
//!
//! Over TCP a worker is not shared: closing an endpoint leaves its socket receiving, so only destroying the worker
//! stops a late put. On one TCP socket we also do without UCX's handling of peer failure; a failed socket is reported
//! anyway. With it, UCX cuts a put into active messages, which both sides copy, and starts its wire-up before the
//! socket is connected.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::{ptr, slice};

use putlane_core::Error as CoreError;
use putlane_core::put::ring::rdma::address::RailAddress;
use putlane_platform::os::random;
use putlane_platform::ucx::{UcxContext, check, require_descriptors};
use putlane_platform::{Error, Result, lock};
use ucx_sys::*;

use super::mailbox::{Mailboxes, on_packet};

pub const PACKET_ID: u32 = 0;
/// More connections than one worker can have under way to another.
const MOST_UNCLAIMED: u32 = 1 << 14;

/// The first error on one endpoint.
pub struct Fault {
    ucp: &'static Ucp,
    pub error: OnceLock<Error>,
}

impl Fault {
    pub fn note(&self, status: ucs_status_t) {
        if self.error.get().is_none()
            && let Err(error) = check(self.ucp, "UCX reports", status)
        {
            let _ = self.error.set(error);
        }
    }
}

/// An endpoint as UCX has made it. Its fault must be kept until it is closed, or its worker is destroyed.
pub struct RawEndpoint {
    pub raw: handle,
    pub fault: Arc<Fault>,
}

// SAFETY: it is used only under its worker's lock.
unsafe impl Send for RawEndpoint {}

/// The endpoints to one other worker.
#[derive(Default)]
struct Pairing {
    made: u32,
    /// By ordinal, those whose connection has not said hello yet.
    unclaimed: HashMap<u32, RawEndpoint>,
}

#[derive(Default)]
pub struct WorkerTables {
    pairings: HashMap<u64, Pairing>,
    /// What UCX may still refer to, of endpoints that are gone.
    pub kept: Vec<Box<dyn Send>>,
}

pub struct Worker {
    raw: handle,
    /// Tells it from any other, in any process.
    pub id: u64,
    pub address: Vec<u8>,
    pub mailboxes: Box<Mailboxes>,
    /// Its lock serialises every call on the worker, its endpoints, their keys and their requests.
    state: Mutex<WorkerTables>,
    pub context: Arc<UcxContext>,
}

// SAFETY: the worker is in serialised mode, and is called only under its lock.
unsafe impl Send for Worker {}
// SAFETY: every call through a shared reference takes that lock first.
unsafe impl Sync for Worker {}

impl Worker {
    pub fn new(context: &Arc<UcxContext>) -> Result<Arc<Self>> {
        let (ucp, id, mut raw) = (context.ucp(), u64::from_ne_bytes(random()?), ptr::null_mut());
        let params = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
        };
        require_descriptors()?;
        context.require_lockable_memory()?;
        context.require_ports()?;
        // SAFETY: the output is a live local.
        let status = unsafe { (ucp.ucp_worker_create)(context.raw(), &params, &mut raw) };
        context.check_set_up("making a UCX worker", status)?;
        let mut worker = Self {
            raw,
            id,
            address: Vec::new(),
            mailboxes: Box::default(),
            state: Mutex::default(),
            context: context.clone(),
        };
        let handler = ucp_am_handler_param_t {
            field_mask: UCP_AM_HANDLER_PARAM_FIELD_ID
                | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                | UCP_AM_HANDLER_PARAM_FIELD_CB
                | UCP_AM_HANDLER_PARAM_FIELD_ARG,
            id: PACKET_ID,
            flags: UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(on_packet),
            arg: ptr::from_ref::<Mailboxes>(&worker.mailboxes).cast_mut().cast(),
        };
        let (mut address, mut len) = (ptr::null_mut(), 0);
        // SAFETY: the mailboxes outlive the worker, and on success `address` holds `len` bytes until it is released.
        unsafe {
            check(ucp, "setting a UCX handler", (ucp.ucp_worker_set_am_recv_handler)(raw, &handler))?;
            check(ucp, "getting a UCX address", (ucp.ucp_worker_get_address)(raw, &mut address, &mut len))?;
            worker.address = slice::from_raw_parts(address.cast::<u8>(), len).to_vec();
            (ucp.ucp_worker_release_address)(raw, address);
        }
        Ok(Arc::new(worker))
    }

    pub fn ucp(&self) -> &'static Ucp {
        self.context.ucp()
    }

    pub fn lock(&self) -> MutexGuard<'_, WorkerTables> {
        lock(&self.state)
    }

    /// True if anything happened.
    pub fn progress(&self) -> bool {
        let _state = self.lock();
        // SAFETY: the worker lives and is locked, and the callbacks touch only mailboxes and faults.
        unsafe { (self.ucp().ucp_worker_progress)(self.raw) != 0 }
    }

    /// Makes the next endpoint to a worker, and returns it with its ordinal.
    ///
    /// UCX's parser survives no bad bytes, so the address must come from an admitted peer, under a checksum.
    pub fn dial(&self, peer: RailAddress) -> Result<(RawEndpoint, u32)> {
        self.make_endpoint(self.lock().pairings.entry(peer.worker).or_default(), peer.packed)
    }

    /// The partner of an endpoint that the peer has dialled. Its address too must come from an admitted peer.
    pub fn answer(&self, peer: RailAddress) -> Result<RawEndpoint> {
        let mut state = self.lock();
        let pairing = state.pairings.entry(peer.worker).or_default();
        while peer.ordinal.wrapping_sub(pairing.made) < MOST_UNCLAIMED {
            let (endpoint, ordinal) = self.make_endpoint(pairing, peer.packed)?;
            pairing.unclaimed.insert(ordinal, endpoint);
        }
        let endpoint = pairing.unclaimed.remove(&peer.ordinal);
        Ok(endpoint.ok_or(CoreError::Protocol("it named a UCX endpoint out of turn"))?)
    }

    fn make_endpoint(&self, pairing: &mut Pairing, address: &[u8]) -> Result<(RawEndpoint, u32)> {
        if address.is_empty() {
            return Err(CoreError::Protocol("it gave no UCX address").into());
        }
        require_descriptors()?;
        let (fault, mut raw) = (Arc::new(Fault { ucp: self.ucp(), error: OnceLock::new() }), ptr::null_mut());
        let params = ucp_ep_params_t {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr().cast(),
            err_mode: match self.context.is_one_socket {
                true => UCP_ERR_HANDLING_MODE_NONE,
                false => UCP_ERR_HANDLING_MODE_PEER,
            },
            err_handler: ucp_err_handler_t { cb: Some(on_error), arg: Arc::as_ptr(&fault).cast_mut().cast() },
        };
        // UCX counts an attempt that fails, too.
        let ordinal = pairing.made;
        pairing.made = ordinal.wrapping_add(1);
        // SAFETY: a pairing is reached only under the lock, and the address is one that a UCX worker made.
        let status = unsafe { (self.ucp().ucp_ep_create)(self.raw, &params, &mut raw) };
        self.context.check_set_up("connecting through UCX", status)?;
        Ok((RawEndpoint { raw, fault }, ordinal))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: each endpoint in use holds a reference, so only unclaimed ones are left, and those go with the worker.
        unsafe { (self.ucp().ucp_worker_destroy)(self.raw) };
    }
}

unsafe extern "C" fn on_error(fault: *mut c_void, _: handle, status: ucs_status_t) {
    // SAFETY: the argument is the endpoint's fault, which is kept for as long as UCX may call.
    unsafe { &*fault.cast::<Fault>() }.note(status);
}

//! Stops a connection before it carries collectives that would hang or go wrong.
//!
//! NCCL passes an error of `regMr` straight to the program, but one of `irecv` only to those that poll for it. So
//! whatever can be foreseen is refused when NCCL registers its buffers for collectives. Sends and receives need none
//! of these checks, and their connections are never refused.

use std::sync::Mutex;

use putlane_core::base::values::is_on_for_nccl;
use putlane_core::memory::region::{MemoryKind, RegistrationKey, Span};
use putlane_core::nccl::buffers::{Owner, ProtocolBuffers, SendBuffers};
use putlane_lanes::{Message, Runtime};
use putlane_platform::devices::has_rdma;
use putlane_platform::settings::variable;
use putlane_platform::{Error, ErrorKind, Result, lock};

use crate::environment::{BUFFER_SIZES, Environment};

/// The error for LL128 that cannot be kept off, for this reason.
pub fn refuse_ll128(reason: &str) -> Error {
    let advice = "LL128 would give wrong results, since no putlane lane writes 128 bytes atomically. Set \
                  NCCL_PROTO=^LL128";
    Error::new(ErrorKind::Usage, format_args!("{reason}. {advice}"))
}

pub struct Guard {
    buffers: Mutex<ProtocolBuffers>,
    /// `None` for a caller that is not NCCL, which has no buffers but its own.
    sends: Option<SendBuffers>,
    /// Why this connection must not carry collectives.
    objection: Option<Error>,
}

impl Guard {
    /// Makes the guard of the listening side, which does not learn the peer's terms. The peer compares them.
    pub fn new(runtime: &Runtime, environment: Option<Environment>) -> Self {
        let lets_ll128_through = environment.is_some_and(|environment| environment.lets_ll128_through);
        let reason =
            "NCCL_PROTO allows LL128, and NCCL has a tuner other than putlane's, which would keep it off";
        Self {
            buffers: Mutex::new(ProtocolBuffers::new(*BUFFER_SIZES)),
            sends: environment.map(|_| SendBuffers {
                has_ll: is_on_for_nccl(&variable("NCCL_ALLOC_P2P_NET_LL_BUFFERS")),
                // PXN needs a device with a place on the PCI bus.
                may_be_shared: has_rdma(&runtime.devices),
            }),
            objection: lets_ll128_through.then(|| refuse_ll128(reason)),
        }
    }

    /// Makes the guard of the connecting side, from the encoded terms of the listener.
    pub fn with_peer(runtime: &Runtime, environment: Option<Environment>, theirs: &[u8]) -> Self {
        let mut guard = Self::new(runtime, environment);
        if let Some(ours) = environment
            && let Err(disagreement) = ours.terms.check(theirs)
        {
            guard.objection = Some(Error::new(ErrorKind::Usage, disagreement));
        }
        guard
    }

    pub fn owner_of(&self, span: Span, kind: MemoryKind) -> Owner {
        match self.sends {
            Some(sends) if kind == MemoryKind::Gpu => lock(&self.buffers).owner_of(span, sends),
            _ => Owner::Nccl,
        }
    }

    pub fn admit_registration(&self, span: Span, region: RegistrationKey) -> Result<()> {
        let mut buffers = lock(&self.buffers);
        buffers.note(span, region);
        match &self.objection {
            Some(objection) if buffers.serves_collectives() => Err(objection.clone()),
            _ => Ok(()),
        }
    }

    pub fn serves_collectives(&self) -> bool {
        lock(&self.buffers).serves_collectives()
    }

    /// No byte is sent before its receive is posted, so this is the last place where LL128 can be stopped.
    pub fn admit_receive(&self, messages: &[Message], completion_optional: bool) -> Result<()> {
        let buffers = lock(&self.buffers);
        if messages.iter().any(|message| buffers.is_ll128(message.region, completion_optional)) {
            return Err(refuse_ll128("NCCL chose LL128 where putlane's tuner could not keep it off"));
        }
        Ok(())
    }
}

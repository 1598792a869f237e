//! Launches the kernel of the collectives, and reaches it while it waits.

use std::ffi::CStr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use putlane_core::collective::{Launch, Layout, MailboxSet};
use putlane_kernels::collective::{Control, Exchange, PEER_LOST, RELEASED};
use putlane_kernels::gate::Gate;
use putlane_kernels::ptx;

use super::words::PinnedWords;
use crate::cuda::driver::sys::CUstream;
use crate::cuda::{Context, KernelFunction, Module};
use crate::{Result, lock};

/// By the id of their context. A module has no state, so all share it, and it goes only with its context.
static LOADED: Mutex<Vec<(u64, ExchangeKernel)>> = Mutex::new(Vec::new());

/// The instance of the kernel that serves some number of ranks.
#[derive(Clone, Copy)]
pub enum ExchangeKernel {
    Two(KernelFunction<Exchange<1>>),
    UpToFour(KernelFunction<Exchange<3>>),
    UpToEight(KernelFunction<Exchange<7>>),
}

/// Where a rank's kernels find its memory.
#[derive(Clone, Copy)]
pub struct Addresses<'a> {
    pub layout: Layout,
    /// Of each rank's part of the window.
    pub parts: &'a [u64],
    pub state: u64,
    pub control: &'a KernelControl,
    pub gate: Gate,
}

impl ExchangeKernel {
    /// The first call for an instance has the driver compile it, which takes some tenths of a second unless it has that cached.
    pub fn load(context: &Arc<Context>, ranks: u32) -> Result<Self> {
        fn function<const PEERS: usize>(
            context: &Arc<Context>,
            ptx: &CStr,
        ) -> Result<KernelFunction<Exchange<PEERS>>> {
            let mut module = Module::load(context, ptx)?;
            module.function().inspect(|_| module.forget())
        }
        let id = context.id()?;
        let suits = |(owner, kernel): &&(u64, Self)| {
            *owner == id
                && matches!(
                    (kernel, ranks),
                    (Self::Two(_), ..=2) | (Self::UpToFour(_), 3..=4) | (Self::UpToEight(_), 5..)
                )
        };
        if let Some(&(_, kernel)) = lock(&LOADED).iter().find(suits) {
            return Ok(kernel);
        }
        let kernel = match ranks {
            ..=2 => Self::Two(function(context, ptx::COLLECTIVE_2)?),
            3..=4 => Self::UpToFour(function(context, ptx::COLLECTIVE_4)?),
            _ => Self::UpToEight(function(context, ptx::COLLECTIVE_8)?),
        };
        lock(&LOADED).push((id, kernel));
        Ok(kernel)
    }

    /// Queues a launch on a stream.
    ///
    /// # Safety
    /// The kernel's context must be current, and the stream a live one of it. The addresses and the launch's buffers must
    /// be valid until it has ended, and no other launch with these addresses may run beside it.
    pub unsafe fn launch(self, stream: CUstream, launch: Launch, addresses: Addresses) -> Result<()> {
        // SAFETY: the module is never unloaded, and the caller has promised the rest.
        unsafe {
            match self {
                Self::Two(function) => function.launch(stream, addresses.arguments(launch)),
                Self::UpToFour(function) => function.launch(stream, addresses.arguments(launch)),
                Self::UpToEight(function) => function.launch(stream, addresses.arguments(launch)),
            }
        }
    }
}

impl Addresses<'_> {
    fn arguments<const PEERS: usize>(self, Launch { work, sharing }: Launch) -> Exchange<PEERS> {
        let (Self { layout, parts, state, gate, .. }, words) = (self, &self.control.words);
        Exchange {
            work,
            reducing: layout.mailboxes(MailboxSet::First, parts, state),
            sharing: layout.mailboxes(sharing, parts, state),
            control: words.for_kernels(&words.order),
            spoiled: state + layout.spoiled(),
            gate,
        }
    }
}

/// What becomes of waiting kernels when their group fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnFailure {
    /// They end, and the program must ask the group before it trusts their results.
    Release,
    /// They wait on and say that they are stuck, so that no wrong result reaches a program that does not ask.
    Report,
}

/// Reaches a rank's kernels without a call of the driver, and so from any thread and under any lock.
pub struct KernelControl {
    words: PinnedWords<Control>,
    on_failure: OnFailure,
}

impl KernelControl {
    pub fn new(context: &Arc<Context>, on_failure: OnFailure) -> Result<Self> {
        // SAFETY: a `Control` is two atomic words.
        Ok(Self { words: unsafe { PinnedWords::zeroed(context) }?, on_failure })
    }

    pub fn note_failure(&self) {
        self.words
            .order
            .fetch_max(if self.on_failure == OnFailure::Release { RELEASED } else { PEER_LOST }, Release);
    }

    /// Ends every wait, now and from now on.
    pub fn release(&self) {
        self.words.order.store(RELEASED, Release);
    }

    /// Whether a kernel lacks a packet that can no longer come.
    pub fn is_stuck(&self) -> bool {
        self.words.is_stuck.load(Acquire) != 0
    }

    /// It is an error if the application has reset or destroyed the context.
    pub fn check_context(&self) -> Result<()> {
        self.words.check_context()
    }
}

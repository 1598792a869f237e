//! A copier that many connections share. Its lock is never held while the helper is waited for.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use putlane_core::base::table::TableKey;
use putlane_core::gpu::events::QueueKey;
use putlane_core::group::rma::Update;

use super::helper::Helper;
use crate::cuda::memory::allocation::Mapped;
use crate::cuda::stream::{DRAIN_LIMIT, drain};
use crate::cuda::{Context, CopyEngine, CopyTicket, GpuCopy, SharedMemory};
use crate::{Error, Result, lock, log};

const ANSWER_PERIOD: Duration = Duration::from_micros(100);

enum Backend {
    Engine(Box<CopyEngine>),
    Helper(Box<Helper>),
}

/// Makes asynchronous copies on one GPU, in one context or in the helper process.
#[derive(Clone)]
pub struct SharedCopier(Arc<Mutex<Backend>>);

impl PartialEq for SharedCopier {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl SharedCopier {
    /// A copier that copies in this context.
    pub fn in_context(context: Arc<Context>) -> Self {
        Self(Arc::new(Mutex::new(Backend::Engine(Box::new(CopyEngine::new(context))))))
    }

    /// Starts the helper process on a GPU.
    pub fn in_helper(device: i32) -> Result<Self> {
        Ok(Self(Arc::new(Mutex::new(Backend::Helper(Box::new(Helper::start(device)?))))))
    }

    /// Starts to map memory for this copier. Users of the same allocation share one mapping.
    pub fn attach(&self, memory: &SharedMemory) -> Attachment {
        let state = match &mut *lock(&self.0) {
            Backend::Engine(engine) => engine.attach(memory).map(State::Mapped),
            Backend::Helper(helper) => helper.request_attach(memory).map(State::Requested),
        };
        Attachment { copier: self.clone(), state: state.unwrap_or_else(State::Refused) }
    }

    /// Its context, unless that is the helper's.
    pub fn context(&self) -> Option<Arc<Context>> {
        if let Backend::Engine(engine) = &*lock(&self.0) { Some(engine.context().clone()) } else { None }
    }

    /// Makes now what the first update would otherwise have to.
    pub fn prepare_updates(&self) -> Result<()> {
        if let Backend::Engine(engine) = &mut *lock(&self.0) { engine.prepare_updates() } else { Ok(()) }
    }

    /// Takes an update of a word on the copier's GPU, to be made after all its earlier ones. `None` means "not yet". It may
    /// start only at the next [`Self::is_updated`], together with those that were taken meanwhile.
    ///
    /// Without MPS the word is read before it is written, so nothing else may write the word meanwhile.
    ///
    /// # Safety
    /// The word must stay valid until the update is done.
    pub unsafe fn update(&self, update: Update) -> Result<Option<u32>> {
        // SAFETY: the caller keeps the word valid until the update is done.
        unsafe {
            match &mut *lock(&self.0) {
                Backend::Engine(engine) => engine.update(update),
                Backend::Helper(helper) => helper.update(update),
            }
        }
    }

    /// A copy's ticket among the updates, if all later ones wait for it. They do for the copies of our kernel.
    pub fn ticket_among_updates(&self, copy: CopyTicket) -> Option<u32> {
        match (&*lock(&self.0), copy) {
            (Backend::Engine(_), CopyTicket::Numbered(ticket)) => Some(ticket),
            _ => None,
        }
    }

    /// Whether an update has been made. It is an error if it never will be.
    pub fn is_updated(&self, ticket: u32) -> Result<bool> {
        match &mut *lock(&self.0) {
            Backend::Engine(engine) => engine.is_updated(ticket),
            Backend::Helper(helper) => helper.is_done(CopyTicket::Numbered(ticket)),
        }
    }

    /// Waits for an update, unless the GPU has stopped.
    pub fn drain_update(&self, ticket: u32) {
        wait_or_abandon(|| self.is_updated(ticket), Instant::now());
    }

    /// Copies on different queues may overlap.
    pub fn open_queue(&self) -> Result<CopyQueue> {
        let key = match &mut *lock(&self.0) {
            Backend::Engine(engine) => engine.open_queue()?,
            Backend::Helper(_) => QueueKey::from_bits(0),
        };
        Ok(CopyQueue { copier: self.clone(), key })
    }
}

enum State {
    Requested(u64),
    Mapped(Mapped),
    Refused(Error),
}

/// Memory that a copier maps. Dropping this does not wait for the unmap, so any lock but the copier's may be held.
pub struct Attachment {
    copier: SharedCopier,
    state: State,
}

impl Attachment {
    /// Its address for the copier, or why it was refused. `None` while the helper has not answered.
    pub fn poll(&mut self) -> std::result::Result<Option<u64>, &Error> {
        if let State::Requested(request) = self.state
            && let Backend::Helper(helper) = &mut *lock(&self.copier.0)
            && let Some(answer) = helper.poll_attach(request)
        {
            self.state = answer.map_or_else(State::Refused, State::Mapped);
        }
        match &self.state {
            State::Requested(_) => Ok(None),
            State::Mapped(mapped) => Ok(Some(mapped.address)),
            State::Refused(error) => Err(error),
        }
    }

    /// The GPU that holds the memory, once it is mapped.
    pub fn device(&self) -> Option<i32> {
        if let State::Mapped(mapped) = self.state { mapped.device } else { None }
    }

    /// Waits for its address. The helper has a minute to answer.
    pub fn wait(&mut self) -> Result<u64> {
        loop {
            if let Some(address) = self.poll().map_err(Error::clone)? {
                return Ok(address);
            }
            std::thread::sleep(ANSWER_PERIOD);
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        match (&mut *lock(&self.copier.0), &self.state) {
            (Backend::Engine(engine), &State::Mapped(Mapped { key, .. })) => engine.detach(key),
            (Backend::Helper(helper), &State::Mapped(Mapped { key, .. })) => helper.detach(key),
            (Backend::Helper(helper), &State::Requested(request)) => helper.cancel_attach(request),
            _ => {}
        }
    }
}

/// One user's queue on a copier.
pub struct CopyQueue {
    copier: SharedCopier,
    key: QueueKey,
}

impl CopyQueue {
    /// Whose queue it is.
    pub fn copier(&self) -> &SharedCopier {
        &self.copier
    }

    /// Starts a copy. `None` means "not yet".
    ///
    /// # Safety
    /// Both ranges must stay valid until the copy is done.
    pub unsafe fn start(&mut self, copy: GpuCopy) -> Result<Option<CopyTicket>> {
        // SAFETY: the caller keeps both ranges valid until the copy is done.
        unsafe {
            match &mut *lock(&self.copier.0) {
                Backend::Engine(engine) => engine.start(self.key, copy),
                Backend::Helper(helper) => helper.start_copy(copy),
            }
        }
    }

    /// Starts a copy to or from host memory that the copier has attached. `None` means "not yet".
    ///
    /// # Safety
    /// Both ranges must stay valid until the copy is done.
    pub unsafe fn start_staged(&mut self, copy: GpuCopy) -> Result<Option<CopyTicket>> {
        // SAFETY: the caller keeps both ranges valid until the copy is done.
        unsafe {
            match &mut *lock(&self.copier.0) {
                Backend::Engine(engine) => engine.start_staged(self.key, copy),
                Backend::Helper(helper) => helper.start_copy(copy),
            }
        }
    }

    /// Whether a copy has finished. It is an error if it never will.
    pub fn is_done(&self, ticket: CopyTicket) -> Result<bool> {
        match &mut *lock(&self.copier.0) {
            Backend::Engine(engine) => engine.is_done(ticket),
            Backend::Helper(helper) => helper.is_done(ticket),
        }
    }

    /// Waits for a copy as one of those that have been waited for since `began`. False if the GPU was given up on.
    pub fn drain(&mut self, ticket: CopyTicket, began: Instant) -> bool {
        wait_or_abandon(|| self.is_done(ticket), began)
    }
}

/// False if the GPU was given up on. Work that has failed is over.
fn wait_or_abandon(is_done: impl Fn() -> Result<bool>, began: Instant) -> bool {
    let is_over = drain(began, DRAIN_LIMIT, is_done).unwrap_or(true);
    if !is_over {
        log::warn(format_args!("a GPU copy did not finish within {DRAIN_LIMIT:?}, and is abandoned"));
    }
    is_over
}

impl Drop for CopyQueue {
    fn drop(&mut self) {
        if let Backend::Engine(engine) = &mut *lock(&self.copier.0) {
            engine.close_queue(self.key);
        }
    }
}

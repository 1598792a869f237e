//! A member whose calls may wait: joining, its GPU, the waits for puts and gets, and leaving.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use putlane_core::Error as CoreError;
use putlane_core::gpu::gpu_pair::Rules;
use putlane_core::group::rma::Receipt;
use putlane_core::group::{CollectiveOp, Contact, MemberInfo};
use putlane_platform::cuda::ordered::{self, Gpu};
use putlane_platform::cuda::{Allocation, Context, finish_unmaps};
use putlane_platform::host::Jobs;
use putlane_platform::os::wait::Waiter;
use putlane_platform::{Error, ErrorKind, Result};

use super::gates::Gates;
use super::ticket::Ticket;
use crate::connection::Runtime;
use crate::group::candidate::{Candidate, check_rank, connect_to_self};
use crate::group::doorbell::Doorbell;
use crate::group::member::Member;
use crate::group::member_memory::GpuMapper;
use crate::group::peer::PeerConnections;

/// One member of a group. Any thread may call it, and it must [leave](Self::leave).
pub struct BlockingGroup {
    pub(super) gpu: OnceLock<Arc<Gpu>>,
    /// By rank: the doorbell to ring after we store a signal there, if that member is on this machine.
    pub(super) doorbells_to_ring: Vec<Option<Doorbell>>,
    /// Where all who may store a signal here look for sleepers.
    pub(super) own_doorbells: Vec<Doorbell>,
    /// How many windows have been registered. Only a collective call changes it.
    pub(super) windows: AtomicU64,
    /// For long copies that the pool's threads share. Nobody waits for it.
    pub(super) jobs: Mutex<Jobs>,
    /// It has gates once the group uses a GPU.
    pub member: Arc<Member<Option<Gates>>>,
}

impl BlockingGroup {
    /// Joins the other members. `allgather` is called once, with this member's bytes and room for everyone's, even
    /// if this member cannot start, so that all fail together.
    pub fn join(
        runtime: Result<Arc<Runtime>>,
        rank: usize,
        ranks: usize,
        timeout: Duration,
        allgather: impl FnOnce(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<Arc<Self>> {
        check_rank(rank, ranks)?;
        let candidate = runtime.and_then(|runtime| Candidate::new(runtime, ranks));
        let ours = MemberInfo { rank, ranks, contact: candidate.as_ref().ok().map(Candidate::contact) };
        let mut all = vec![0; ranks * MemberInfo::BYTES];
        allgather(&ours.encode(), &mut all)?;
        let joined = candidate?.join(rank, &read_contacts(&all, ranks)?, timeout, || false)?;
        let (mut doorbells_to_ring, mut own_doorbells) = (vec![None; ranks], vec![joined.doorbell.clone()]);
        doorbells_to_ring[rank] = Some(joined.doorbell.clone());
        for pair in &joined.pairs {
            doorbells_to_ring[pair.rank] = pair.sending.shared_segment().map(Doorbell::Shared);
            own_doorbells.extend(pair.receiving.shared_segment().map(Doorbell::Shared));
        }
        let (member, (gpu, windows, jobs)) = (Member::start(joined, None)?, Default::default());
        Ok(Arc::new(Self { gpu, doorbells_to_ring, own_doorbells, windows, jobs, member }))
    }

    /// Waits until one put has landed, so that its source is free, or until the data of one get has come.
    pub fn wait_for(&self, ticket: Ticket, limit: Duration) -> Result<bool> {
        self.member.status()?;
        let (rank, receipt) = match ticket {
            Ticket::Landed => return Ok(true),
            Ticket::OnGpu(number) if self.gpu.get().is_some_and(|gpu| gpu.has_given(number)) => {
                return self.await_gpu(&mut Waiter::new(limit), |gpu| gpu.has_passed(number));
            }
            Ticket::OnGpu(_) => return Err(CoreError::Stale("ticket").into()),
            Ticket::Relayed { rank, mark } => (rank, Receipt::Landed(mark)),
            Ticket::Fetched { rank, count } => (rank, Receipt::Fetched(count)),
        };
        self.wait_for_receipt(rank, receipt, limit)
    }

    pub(super) fn wait_for_receipt(&self, rank: usize, receipt: Receipt, limit: Duration) -> Result<bool> {
        let ended = self.member.wait(&mut Waiter::new(limit), |state| {
            Ok(state.relay.protocol.is_over(rank, receipt)?.then_some(()))
        });
        Ok(ended?.is_some())
    }

    /// Takes the result of a wait for a put or a get, and ends the group unless that is over. The caller's memory is then
    /// used only by the GPU, until it has settled.
    pub fn end_in_time(&self, waited: Result<bool>) -> Result<()> {
        let late = || Error::new(ErrorKind::Remote, "a put or a get did not end in the group's time");
        waited
            .and_then(|is_over| is_over.then_some(()).ok_or_else(late))
            .map_err(|cause| self.member.fail(cause))
    }

    /// Waits for every put and get that was started before. Puts on a stream count once it has passed them.
    pub fn flush(&self, limit: Duration) -> Result<bool> {
        let mut waiter = Waiter::new(limit);
        let is_relayed = self.member.flush_relay(&mut waiter)?;
        Ok(self.await_gpu(&mut waiter, Gpu::is_idle)? && is_relayed)
    }

    /// Returns once all members have called it, and every put that they had started has landed.
    pub fn barrier(&self) -> Result<()> {
        self.meet(CollectiveOp::Barrier, self.member.timeout)
    }

    /// A collective call that flushes, and then waits for the others.
    pub fn meet(&self, op: CollectiveOp, limit: Duration) -> Result<()> {
        let (_alone, mut waiter) = (self.member.begin_collective()?, Waiter::new(limit));
        if !self.flush(waiter.left())? {
            let late = Error::new(ErrorKind::Remote, "our puts did not land in the time allowed");
            return Err(self.member.fail(late));
        }
        self.member.vote(&mut waiter, op, |_| 0).map(drop)
    }

    /// Leaves the group without the others' help. They carry on, unless our last puts cannot land.
    pub fn leave(&self) {
        self.member.say_farewell_after(|waiter| self.flush(waiter.left()));
        self.desert();
    }

    /// Leaves the group and ends it for the others.
    pub fn desert(&self) {
        self.member.close();
        self.settle_gpu();
        finish_unmaps();
    }

    /// Makes sure that we can relay to ourselves. The first call is slow.
    pub(super) fn link_to_self(&self) -> Result<()> {
        let Member { rank, timeout, poller, runtime, .. } = &*self.member;
        if self.member.state().relay.links.peers[*rank].is_some() {
            return Ok(());
        }
        let pair = connect_to_self(runtime, *rank, *timeout)?;
        let mut state = self.member.state();
        state.failure()?;
        if let vacant @ None = &mut state.relay.links.peers[*rank] {
            *vacant = Some(PeerConnections::new(pair, poller)?);
        }
        Ok(())
    }

    /// Ends the group if the error is the GPU's, since the others would wait for what it was to do.
    pub(super) fn fail_on_gpu(&self, error: Error) -> Error {
        if error.kind == ErrorKind::Cuda { self.member.fail(error) } else { error }
    }

    /// Starts the group's GPU for memory that is being registered. It is an error if the group has another.
    pub(super) fn start_gpu(&self, allocation: &Allocation) -> Result<()> {
        let context = &self.gpu_in(|| ordered::context_of(allocation))?.context;
        if context.device != allocation.device || ![0, context.raw() as usize].contains(&allocation.context) {
            let reason = "a rank's GPU memory in one group must belong to one GPU and one context";
            return Err(Error::argument(reason));
        }
        Ok(())
    }

    /// Peers' GPU memory is mapped in the group's context, which is the calling thread's if there is none yet.
    pub(super) fn gpu_mapper(&self) -> Result<GpuMapper<'_>> {
        let lacking = || Error::new(ErrorKind::Cuda, "this thread has no CUDA context");
        let gpu = self.gpu_in(|| ordered::current_context().ok_or_else(lacking))?;
        let limit = self.member.runtime.resources.gpu_limit();
        Ok((&gpu.imports, &gpu.context, Rules { limit, avoids_turns: false }))
    }

    /// The group's GPU, which is started in this context if there is none yet.
    fn gpu_in(&self, context: impl FnOnce() -> Result<Arc<Context>>) -> Result<&Gpu> {
        if let Some(gpu) = self.gpu.get() {
            return gpu.check_context().map(|()| &**gpu);
        }
        // If another thread is first, this one is dropped after the lock.
        let started = Arc::new(Gpu::new(context()?)?);
        // It is set under the lock, so that a failure cannot miss it.
        let mut state = self.member.state();
        let gpu = self.gpu.get_or_init(|| started.clone());
        state.front.get_or_insert_with(|| Gates::new(gpu.clone()));
        state.failure().map(|()| &**gpu)
    }

    /// Waits for the GPU work that may touch memory which is about to go.
    pub fn settle_gpu(&self) {
        let (Some(gpu), member) = (self.gpu.get(), &self.member) else { return };
        if member.status().is_ok()
            && matches!(self.await_gpu(&mut Waiter::new(member.timeout), Gpu::is_settled), Ok(false))
        {
            member.fail(Error::new(ErrorKind::Cuda, "the GPU did not finish our puts in the group's time"));
        }
        if member.status().is_err() {
            gpu.drain();
        }
    }

    /// Waits until `is_done` holds for the group's GPU, if it has one. False if the time ran out.
    pub(super) fn await_gpu(
        &self,
        waiter: &mut Waiter,
        is_done: impl Fn(&Gpu) -> Result<bool>,
    ) -> Result<bool> {
        let Some(gpu) = self.gpu.get() else { return Ok(true) };
        while !is_done(gpu).map_err(|error| self.member.fail(error))? {
            if !waiter.pause() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn read_contacts(all: &[u8], ranks: usize) -> Result<Vec<Contact>> {
    let read = |(rank, bytes)| {
        let unreadable = |error| Error::new(ErrorKind::Usage, format_args!("rank {rank}: {error}"));
        let info = MemberInfo::decode(bytes, rank, ranks).map_err(unreadable)?;
        info.contact.ok_or_else(|| Error::new(ErrorKind::Remote, format_args!("rank {rank} could not start")))
    };
    all.chunks(MemberInfo::BYTES).enumerate().map(read).collect()
}

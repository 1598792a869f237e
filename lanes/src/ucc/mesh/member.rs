//! One member of a mesh.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use putlane_core::Error as CoreError;
use putlane_core::base::time::Instant;
use putlane_core::link::control::{ListenHandle, MeshMessage};
use putlane_core::memory::region::MemoryKind;
use putlane_core::ucc::schedule::{Exchange, ExchangeMemory};
use putlane_platform::memory::{Hint, classify};
use putlane_platform::os::clock;
use putlane_platform::storage::GrowingTable;
use putlane_platform::{Error, ErrorKind, Result};

use super::own_block::OwnBlock;
use super::peer::{MeshBacklog, Peer, Prepared, TargetKey};
use crate::connection::{Runtime, UserMessage};
use crate::join::{Joining, Pair};
use crate::memory::{Exporter, Region, Role};
use crate::ucc::lifeline::LifelineWatch;

/// One member's connections.
pub struct Mesh {
    rank: usize,
    joining: Option<Box<Joining>>,
    /// The others' lifelines, until their listen handles are known.
    watch: Option<LifelineWatch>,
    /// Empty until all are connected, and after a failure.
    peers: Vec<Peer>,
    own_block: OwnBlock,
    backlog: MeshBacklog,
    /// Exchanges that follow the backlog, since they were posted before all were connected, could not be prepared, or
    /// are held or behind one that is.
    unprepared: VecDeque<Exchange>,
    /// The numbers of those that are held.
    held: Vec<u64>,
    fabrics: Vec<Arc<dyn Exporter>>,
    /// One region for each mapping that has been a target, for all peers.
    regions: GrowingTable<TargetKey, Region>,
    /// By mapping, and by whether it was used as GPU memory.
    targets: BTreeMap<(u64, bool), TargetKey>,
    /// The regions of sources, by mapping. They are registered only so that an RDMA adapter can read them.
    sources: BTreeMap<(u64, bool), Region>,
    /// Messages from before all were connected.
    untold: Vec<MeshMessage>,
    /// The tick of the clock in which the sockets were last read.
    listened: Instant,
    failure: Option<Error>,
    runtime: Arc<Runtime>,
}

impl Mesh {
    /// Starts to listen for the others of `ranks` members. All must then learn each other's listen handle, and call
    /// [`Self::join`].
    pub fn new(runtime: &Arc<Runtime>, rank: usize, ranks: usize) -> Result<(Self, ListenHandle)> {
        let joining = Box::new(Joining::new(runtime, ranks)?);
        let listen_handle = joining.listen_handle();
        let mesh = Self {
            rank,
            joining: Some(joining),
            watch: None,
            peers: Vec::new(),
            own_block: OwnBlock::new(runtime.resources.clone()),
            backlog: MeshBacklog::default(),
            unprepared: VecDeque::new(),
            held: Vec::new(),
            fabrics: Vec::new(),
            regions: GrowingTable::default(),
            targets: BTreeMap::new(),
            sources: BTreeMap::new(),
            untold: Vec::new(),
            listened: Instant::default(),
            failure: None,
            runtime: runtime.clone(),
        };
        Ok((mesh, listen_handle))
    }

    /// Until [`Self::join`], the end of any of these lifelines fails the mesh. Each comes with
    /// its rank.
    pub fn watch(&mut self, lifelines: impl Iterator<Item = (usize, ListenHandle)>) {
        self.watch = Some(LifelineWatch::new(lifelines.filter(|&(rank, _)| rank != self.rank)));
    }

    /// Starts to connect, given every member's listen handle by rank.
    pub fn join(&mut self, listen_handles: &[ListenHandle]) -> Result<()> {
        self.watch = None;
        let joined = self.joining.as_mut().map_or(Ok(()), |joining| joining.dial(self.rank, listen_handles));
        joined.map_err(|error| self.fail(error))
    }

    /// Whether connections are still being made.
    #[inline]
    pub fn is_joining(&self) -> bool {
        self.joining.is_some()
    }

    /// The error that ended the mesh, if one has.
    #[inline]
    pub fn failure(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Queues an exchange and returns its number. Nothing moves before the next [`Self::progress`].
    ///
    /// # Safety
    /// Its memory must be as described, and stay valid until it has finished or the mesh has ended. A mapping must
    /// stay valid until [`Self::unmap`].
    #[inline]
    pub unsafe fn post(&mut self, exchange: Exchange) -> u64 {
        let number = self.posted();
        // An error is left for the next progress to meet again, and to report.
        if !self.is_caught_up() || self.queue(&exchange).is_err() {
            self.unprepared.push_back(exchange);
        }
        number
    }

    /// Gives an exchange its place in the order, and returns its number. Until [`Self::release`] its memory is neither
    /// read nor written, and later exchanges wait behind it.
    ///
    /// # Safety
    /// The buffers must stay valid until the exchange has ended.
    pub(crate) unsafe fn hold(&mut self, exchange: Exchange) -> u64 {
        let number = self.posted();
        self.unprepared.push_back(exchange);
        self.held.push(number);
        number
    }

    /// Lets the held exchanges go whose numbers `is_due` picks.
    pub(crate) fn release(&mut self, is_due: impl Fn(u64) -> bool) {
        self.held.retain(|&number| !is_due(number));
    }

    #[inline]
    pub(crate) fn is_held(&self, number: u64) -> bool {
        self.held.contains(&number)
    }

    /// Posts an exchange and makes progress, which is all that a short one usually needs. An error is kept for
    /// [`Self::failure`].
    ///
    /// # Safety
    /// The buffers must stay valid until the exchange has ended.
    #[inline]
    pub unsafe fn start(&mut self, exchange: &Exchange) -> u64 {
        if exchange.is_short_on_host() && self.backlog.is_empty() && self.is_caught_up() {
            let number = self.finished();
            if let Err(error) = self.start_short(exchange) {
                self.fail(error);
            }
            return number;
        }
        // SAFETY: the caller keeps the buffers valid until the exchange has ended.
        let number = unsafe { self.post(*exchange) };
        let _ = self.progress();
        number
    }

    /// How many exchanges have finished: their source is free, and all their blocks have arrived.
    #[inline]
    pub fn finished(&self) -> u64 {
        self.backlog.finished()
    }

    /// Does what can be done without waiting. A long copy takes several calls.
    #[inline]
    pub fn progress(&mut self) -> Result<()> {
        self.failure()?;
        self.advance().map_err(|error| self.fail(error))
    }

    /// Ends the mesh and tells the others why. No local copy touches an exchange's memory afterwards.
    #[cold]
    pub fn fail(&mut self, error: Error) -> Error {
        self.peers.drain(..).for_each(|peer| peer.pair.abort(&error));
        self.own_block.abandon();
        self.watch = None;
        if let Some(joining) = self.joining.take() {
            joining.abort(&error);
        }
        self.failure.get_or_insert(error).clone()
    }

    /// Tells the others that this member will not post what it calls `label`, now or later.
    pub fn decline(&mut self, label: u64) {
        self.tell(MeshMessage::Declined { label, posted: self.posted() });
    }

    /// Ends a mapping's registration, and tells the others if they have put into it. If an open exchange uses it,
    /// the mesh fails.
    pub fn unmap(&mut self, mapping: u64) {
        let prepared = (self.finished()..).map_while(|number| Some(&self.backlog.get(number)?.exchange));
        if prepared.chain(&self.unprepared).any(|exchange| exchange.uses(mapping)) {
            self.fail(Error::new(ErrorKind::Usage, "memory was unmapped while a collective was using it"));
        }
        self.sources.retain(|&(id, _), _| id != mapping);
        let keys = [false, true].map(|is_gpu| self.targets.remove(&(mapping, is_gpu)));
        for region in keys.into_iter().flatten().filter_map(|key| self.regions.remove(key)) {
            for peer in &self.peers {
                // No receive is open in it, so this cannot fail.
                let _ = peer.pair.receiving.revoke(region.id);
            }
        }
        if keys.iter().any(Option::is_some) {
            self.tell(MeshMessage::Unmapped { mapping, posted: self.posted() });
        }
    }

    /// The next message from another member, with its rank. It also closes the imports of memory that the others
    /// have unmapped. Most calls cost only a look at the clock.
    #[inline]
    pub fn next_note(&mut self) -> Option<(usize, MeshMessage)> {
        let now = clock::last_tick();
        if now == self.listened { None } else { self.listen(now) }
    }

    fn listen(&mut self, now: Instant) -> Option<(usize, MeshMessage)> {
        let message =
            self.peers.iter().find_map(|peer| Some((peer.pair.rank, peer.pair.receiving.next_note()?)));
        if message.is_none() {
            for peer in &self.peers {
                // A member that has left matters only to an exchange, which finds that out by itself.
                let _ = peer.pair.sending.check_peer();
            }
            self.listened = now;
        }
        message
    }

    #[inline]
    fn posted(&self) -> u64 {
        self.backlog.posted() + self.unprepared.len() as u64
    }

    fn tell(&mut self, message: MeshMessage) {
        if self.is_joining() {
            self.untold.push(message);
        }
        self.peers.iter().for_each(|peer| peer.pair.sending.tell(UserMessage::Mesh(message)));
    }

    /// Whether a new exchange can go straight into the backlog.
    #[inline]
    fn is_caught_up(&self) -> bool {
        self.joining.is_none() && self.failure.is_none() && self.unprepared.is_empty()
    }

    /// The exchange enters the backlog only if a block could not be sent or has not come.
    #[inline]
    fn start_short(&mut self, exchange: &Exchange) -> Result<()> {
        let target = self.target_region(exchange.target)?;
        let prepared = Prepared { exchange: *exchange, target, gpu_source: None };
        let Self { peers, regions, .. } = self;
        let mut is_done = true;
        for peer in peers.iter_mut() {
            is_done &= peer.step(regions, |schedule, link| schedule.send_at_once(link, &prepared))?;
        }
        self.own_block.copy_at_once(&prepared, self.rank)?;
        for peer in peers.iter_mut() {
            is_done =
                is_done && peer.step(regions, |schedule, link| schedule.receive_at_once(link, &prepared))?;
        }
        if is_done {
            self.backlog.skip();
            return Ok(());
        }
        self.backlog.push(prepared)?;
        self.advance()
    }

    /// Readies an exchange's memory, and adds it to the backlog.
    #[inline]
    fn queue(&mut self, exchange: &Exchange) -> Result<()> {
        let target = self.target_region(exchange.target)?;
        self.register_source(exchange.source)?;
        let gpu = classify(exchange.layout.source, Hint::Stated(exchange.source.kind))?;
        let gpu_source = gpu.map(|allocation| self.runtime.gpu_source(allocation)).transpose()?;
        Ok(self.backlog.push(Prepared { exchange: *exchange, target, gpu_source })?)
    }

    #[inline]
    fn register_source(&mut self, memory: ExchangeMemory) -> Result<()> {
        let on_rails = || self.fabrics.iter().map(Arc::as_ref).filter(|fabric| fabric.id().shares_workers);
        if let Some(mapping) = memory.mapping.filter(|_| on_rails().next().is_some())
            && let Entry::Vacant(entry) = self.sources.entry((mapping.id, memory.kind == MemoryKind::Gpu))
        {
            let registry = &self.runtime.registry;
            let described = registry.describe(mapping.span, Hint::Stated(memory.kind))?;
            entry.insert(registry.register(described, Role::Source, on_rails())?);
        }
        Ok(())
    }

    #[inline]
    fn target_region(&mut self, memory: ExchangeMemory) -> Result<TargetKey> {
        let mapping = memory.mapping.ok_or(CoreError::Invalid("the destination is not mapped"))?;
        let name = (mapping.id, memory.kind == MemoryKind::Gpu);
        if let Some(&key) = self.targets.get(&name) {
            return Ok(key);
        }
        let (registry, fabrics) = (&self.runtime.registry, self.fabrics.iter().map(Arc::as_ref));
        let region = registry.register(
            registry.describe(mapping.span, Hint::Stated(memory.kind))?,
            Role::Target,
            fabrics,
        )?;
        registry.prepare_copies(&region)?;
        let key = self.regions.insert(region).map_err(|_| CoreError::Full("region table"))?;
        self.targets.insert(name, key);
        Ok(key)
    }

    /// False while the members are still connecting.
    #[cold]
    fn catch_up(&mut self) -> Result<bool> {
        if let Some(joining) = &mut self.joining {
            let Some(pairs) = joining.poll()? else {
                return self
                    .watch
                    .as_mut()
                    .map_or(Ok(()), |watch| watch.check(&self.runtime))
                    .map(|()| false);
            };
            self.fabrics = Pair::fabrics(&pairs);
            (self.peers, self.joining) = (pairs.into_iter().map(Peer::new).collect(), None);
            std::mem::take(&mut self.untold).into_iter().for_each(|message| self.tell(message));
        }
        while let Some(&exchange) = self.unprepared.front().filter(|_| !self.is_held(self.backlog.posted())) {
            self.queue(&exchange)?;
            self.unprepared.pop_front();
        }
        Ok(true)
    }

    fn advance(&mut self) -> Result<()> {
        if (self.is_joining() || !self.unprepared.is_empty()) && !self.catch_up()? {
            return Ok(());
        }
        let Self { peers, regions, backlog, own_block, .. } = self;
        // What the others are waiting for goes first, and our own block hides the wait for them.
        for peer in peers.iter_mut() {
            peer.step(regions, |schedule, link| {
                schedule.send_short(link, backlog)?;
                schedule.post_receives(link, backlog)
            })?;
        }
        if own_block.is_due(backlog) {
            peers
                .iter_mut()
                .try_for_each(|peer| peer.step(regions, |schedule, link| schedule.send(link, backlog)))?;
        }
        loop {
            own_block.advance(backlog, self.rank)?;
            peers
                .iter_mut()
                .try_for_each(|peer| peer.step(regions, |schedule, link| schedule.send(link, backlog)))?;
            peers
                .iter_mut()
                .try_for_each(|peer| peer.step(regions, |schedule, link| schedule.receive(link)))?;
            if !own_block.is_between_parts() {
                break;
            }
        }
        let finished = peers.iter().map(|peer| peer.schedule.finished()).fold(own_block.copied, u64::min);
        backlog.finish_up_to(finished);
        Ok(())
    }
}

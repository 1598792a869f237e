//! What the connections on one set of rails share: contexts, workers and registrations.

use std::sync::{Arc, Mutex, Weak};

use putlane_core::base::lanes::LaneId;
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_platform::devices::Device;
use putlane_platform::host::Side;
use putlane_platform::log::{self, Topic};
use putlane_platform::settings::Settings;
use putlane_platform::ucx::UcxContext;
use putlane_platform::{Result, lock};

use super::registrations::{Registration, Registrations};
use super::worker::Worker;
use crate::memory::{Exporter, FabricId, LaneKey, LocalMemory, Role};

pub struct UcxFabric {
    pub(super) id: FabricId,
    /// By rail.
    pub(super) contexts: Vec<Arc<UcxContext>>,
    pub(super) speeds: Vec<u32>,
    pub(super) registrations: Registrations,
    /// By side and then by rail. Each goes with its last connection.
    workers: [Mutex<Vec<Weak<Worker>>>; 2],
}

impl UcxFabric {
    /// `devices` are those of the id's rails.
    pub fn new(id: FabricId, devices: &[&Device], settings: &Settings) -> Result<Self> {
        let contexts = match id.shares_workers {
            true => devices
                .iter()
                .map(|device| UcxContext::for_rail(device, id.traffic_class))
                .collect::<Result<_>>()?,
            false => vec![UcxContext::for_private_workers(devices[0], settings)?],
        };
        let speeds = devices.iter().map(|device| device.speed.unwrap_or(1)).collect();
        let workers = [(); 2].map(|()| Mutex::new(devices.iter().map(|_| Weak::new()).collect()));
        Ok(Self { id, contexts, speeds, registrations: Registrations::default(), workers })
    }

    /// It is an error unless it runs on an RDMA adapter.
    pub fn require_rdma(&self) -> Result<()> {
        self.contexts[0].require_rdma()
    }

    /// The workers for one more end, by rail.
    pub(super) fn workers(&self, side: Side) -> Result<Vec<Arc<Worker>>> {
        if !self.id.shares_workers {
            return Ok(vec![Worker::new(&self.contexts[0])?]);
        }
        let mut known = lock(&self.workers[side as usize]);
        let find_or_make = |(known, context): (&mut Weak<Worker>, &Arc<UcxContext>)| {
            let worker = known.upgrade().map_or_else(|| Worker::new(context), Ok)?;
            *known = Arc::downgrade(&worker);
            Ok(worker)
        };
        known.iter_mut().zip(&self.contexts).map(find_or_make).collect()
    }
}

impl Exporter for UcxFabric {
    fn id(&self) -> FabricId {
        self.id
    }

    /// A source is registered too, so that no put has to do that.
    fn extent(&self, memory: &LocalMemory, _: Role) -> Option<Span> {
        Some(memory.span)
    }

    fn make_key(&self, memory: &LocalMemory) -> Result<Option<LaneKey>> {
        let Self { id, contexts, registrations, .. } = self;
        let kind = if memory.gpu.is_some() { MemoryKind::Gpu } else { MemoryKind::Host };
        let registration = match Registration::new(contexts, memory.span, kind) {
            Err(error) if kind == MemoryKind::Gpu => {
                if contexts[0].is_on_port {
                    let line = format!(
                        "GPU buffers are staged on their way to the adapter, which is slower: {error}"
                    );
                    log::info(&line);
                    log::notice(Topic::Trouble("gpudirect"), line);
                }
                return Ok(None);
            }
            outcome => outcome?,
        };
        let bytes = match (id.shares_workers, contexts[0].takes_puts) {
            (true, _) => registration.keys(),
            (false, true) => registration.memory[0].key.clone(),
            (false, false) => Vec::new(),
        };
        let _registration = Some(Box::new(registrations.list(registration)) as Box<dyn Send + Sync>);
        Ok(Some(LaneKey { lane: LaneId::Ucx, bytes, descriptor: None, _registration }))
    }
}

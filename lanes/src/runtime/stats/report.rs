//! Adds up traffic, and shows it as lines.

use std::collections::BTreeMap;

use putlane_core::base::lanes::LaneId;
use putlane_platform::process_name::ProcessName;

use super::format::Sent;

/// Who sends to whom. The ranks are those that the host has told us.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Parties {
    pub peer: ProcessName,
    pub rank: Option<usize>,
    pub peer_rank: Option<usize>,
}

/// One lane's numbers, in the order of [`Count`](super::Count).
pub type Traffic<Number = u64> = [Number; 6];

#[derive(Clone, Default, PartialEq)]
pub struct TrafficReport(BTreeMap<(Parties, usize), Traffic>);

impl TrafficReport {
    pub fn add(&mut self, parties: &Parties, lane: LaneId, more: Traffic) {
        if more != Traffic::<u64>::default() {
            let total = self.0.entry((parties.clone(), lane as usize)).or_default();
            *total = std::array::from_fn(|count| total[count] + more[count]);
        }
    }

    /// Adds the traffic of another report.
    pub fn and(mut self, other: &Self) -> Self {
        other.0.iter().for_each(|((parties, lane), &traffic)| self.add(parties, LaneId::ALL[*lane], traffic));
        self
    }

    pub fn lines(&self, world_rank: Option<usize>) -> impl Iterator<Item = String> {
        fn field(name: &str, value: Option<impl std::fmt::Display>) -> String {
            value.map(|value| format!(" {name}={value}")).unwrap_or_default()
        }
        self.rows().map(move |sent| {
            let Sent { peer, lane, messages, bytes, direct, pulled, after_compression, .. } = &sent;
            let ranks = field("rank", sent.rank) + &field("peer_rank", sent.peer_rank);
            let parts = field("direct", (*direct > 0).then_some(direct))
                + &field("pulled", (*pulled > 0).then_some(pulled))
                + &field("after_compression", (after_compression < bytes).then_some(after_compression));
            let world = field("world_rank", world_rank) + &field("peer_world_rank", sent.peer_world_rank);
            format!("sent peer={peer}{world}{ranks} lane={lane} messages={messages}{parts} bytes={bytes}")
        })
    }

    pub fn rows(&self) -> impl Iterator<Item = Sent> {
        self.0.iter().map(|((parties, lane), &[messages, bytes, direct, pulled, saved, busy])| Sent {
            peer: parties.peer.process.clone(),
            rank: parties.rank,
            peer_rank: parties.peer_rank,
            peer_world_rank: parties.peer.world_rank,
            lane: LaneId::ALL[*lane].name().into(),
            messages,
            bytes,
            direct,
            pulled,
            after_compression: bytes.saturating_sub(saved),
            busy_seconds: busy as f64 / 1e9,
        })
    }
}

//! The statistics as lines and as JSON.

use std::collections::BTreeMap;
use std::fmt::Display;

use putlane_core::base::lanes::LaneId;
use serde_json::json;

/// Who sends to whom. The ranks are those that the host has told us.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Parties {
    pub peer: String,
    pub rank: Option<usize>,
    pub peer_rank: Option<usize>,
}

/// One lane's numbers, in the order of [`Count`](super::Count).
pub type Traffic = [u64; 5];

#[derive(Clone, Default, PartialEq)]
pub struct TrafficReport(BTreeMap<(Parties, usize), Traffic>);

impl TrafficReport {
    pub fn add(&mut self, parties: &Parties, lane: LaneId, more: Traffic) {
        if more != Traffic::default() {
            let total = self.0.entry((parties.clone(), lane as usize)).or_default();
            *total = std::array::from_fn(|count| total[count] + more[count]);
        }
    }

    /// Adds the traffic of another report.
    pub fn and(mut self, other: &Self) -> Self {
        other.rows().for_each(|(parties, lane, traffic)| self.add(parties, lane, traffic));
        self
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        fn field(name: &str, value: Option<impl Display>) -> String {
            value.map(|value| format!(" {name}={value}")).unwrap_or_default()
        }
        self.rows().map(
            |(Parties { peer, rank, peer_rank }, lane, [messages, bytes, direct, pulled, saved])| {
                let ranks = field("rank", *rank) + &field("peer_rank", *peer_rank);
                let parts = field("direct", (direct > 0).then_some(direct))
                    + &field("pulled", (pulled > 0).then_some(pulled))
                    + &field("after_compression", (saved > 0).then(|| bytes.saturating_sub(saved)));
                format!(
                    "sent peer={peer}{ranks} lane={} messages={messages}{parts} bytes={bytes}",
                    lane.name()
                )
            },
        )
    }

    pub fn json(&self, process: &str) -> String {
        let sent = self.rows().map(
            |(Parties { peer, rank, peer_rank }, lane, [messages, bytes, direct, pulled, saved])| {
                json!({
                    "peer": peer, "rank": rank, "peer_rank": peer_rank, "lane": lane.name(),
                    "messages": messages, "bytes": bytes, "direct": direct, "pulled": pulled,
                    "after_compression": bytes.saturating_sub(saved),
                })
            },
        );
        format!("{:#}\n", json!({ "version": 1, "process": process, "sent": sent.collect::<Vec<_>>() }))
    }

    fn rows(&self) -> impl Iterator<Item = (&Parties, LaneId, Traffic)> {
        self.0.iter().map(|((parties, lane), traffic)| (parties, LaneId::ALL[*lane], *traffic))
    }
}

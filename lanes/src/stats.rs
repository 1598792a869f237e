//! What each lane carried, by peer.

use std::collections::BTreeMap;

use putlane_core::lanes::LaneId;
use putlane_platform::log;

/// The traffic of one lane.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
    /// Those of the bytes that went straight into shareable host memory.
    pub shareable: u64,
    /// Those that the receiver copied straight out of their source.
    pub pulled: u64,
}

/// Traffic indexed by [`LaneId`].
pub type Counters = [Traffic; LaneId::COUNT];

/// Collects the counters of closed connections.
#[derive(Default)]
pub struct Stats {
    open_connections: usize,
    sent: BTreeMap<String, Counters>,
}

impl Stats {
    pub fn opened(&mut self) {
        self.open_connections += 1;
    }

    /// Reports when the last connection closes, since not every program has a finalize call.
    pub fn closed(&mut self, peer: &str, counters: &Counters, print: bool) {
        for (total, more) in self.sent.entry(peer.into()).or_default().iter_mut().zip(counters) {
            total.messages += more.messages;
            total.bytes += more.bytes;
            total.shareable += more.shareable;
            total.pulled += more.pulled;
        }
        self.open_connections -= 1;
        if self.open_connections > 0 {
            return;
        }
        for (peer, counters) in std::mem::take(&mut self.sent) {
            for (lane, Traffic { messages, bytes, shareable, pulled }) in LaneId::ALL.iter().zip(counters) {
                if messages > 0 {
                    let part =
                        |name, bytes| if bytes > 0 { format!(" {name}={bytes}") } else { String::new() };
                    let parts = part("direct", shareable) + &part("pulled", pulled);
                    let line = format!(
                        "sent peer={peer} lane={} messages={messages}{parts} bytes={bytes}",
                        lane.name()
                    );
                    if print { log::to_stderr(line) } else { log::info(line) }
                }
            }
        }
    }
}

//! What the `PUTLANE_STATS` lines of the ranks' log add up to.

use std::collections::BTreeMap;

use putlane_lanes::stats::Sent;
use serde::Serialize;

/// Put before the name of a lane whose bytes are those of collectives that ran as our kernels.
pub const KERNELS: &str = "collectives-";

#[derive(Default, Serialize)]
pub struct SentBytes {
    /// The bytes that each lane carried. Those of our kernels are under `collectives-LANE`.
    pub bytes_by_lane: BTreeMap<String, u64>,
    tcp_bytes_before_compression: u64,
    tcp_bytes_after_compression: u64,
}

impl SentBytes {
    pub fn in_log(log: &str) -> Self {
        let mut sums = Self::default();
        for line in log.lines().filter(|line| line.starts_with("putlane: ")) {
            let count = |name| field(line, name).and_then(|value| value.parse().ok()).unwrap_or(0_u64);
            if let Some(lane) = field(line, "lane").filter(|_| is_counter(line)) {
                let carrier = if field(line, "peer") == Some(Sent::COLLECTIVES) { KERNELS } else { "" };
                *sums.bytes_by_lane.entry(format!("{carrier}{lane}")).or_default() += count("bytes");
                if lane == "tcp" {
                    let is_compressed = field(line, "after_compression").is_some();
                    sums.tcp_bytes_before_compression += count("bytes");
                    sums.tcp_bytes_after_compression +=
                        count(if is_compressed { "after_compression" } else { "bytes" });
                }
            }
        }
        sums
    }

    /// How many times shorter `tcp` made its bytes, if it counted any.
    pub fn compression(&self) -> Option<f64> {
        let (before, after) = (self.tcp_bytes_before_compression, self.tcp_bytes_after_compression);
        (before > 0 && after > 0).then(|| before as f64 / after as f64)
    }
}

pub fn is_counter(line: &str) -> bool {
    line.starts_with("putlane: sent ")
}

fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split(' ').find_map(|field| field.strip_prefix(name)?.strip_prefix('='))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counters_of_all_ranks_add_up() {
        let tcp = "putlane: sent peer=a lane=tcp messages=2";
        let kernels = "putlane: sent peer=collectives lane=shm messages=1 bytes=8";
        let sent = SentBytes::in_log(&format!(
            "{tcp} after_compression=450 bytes=1400\n{kernels}\nother: sent lane=tcp bytes=1\n\
             {tcp} bytes=500\n"
        ));
        assert_eq!(sent.bytes_by_lane, [("collectives-shm".into(), 8), ("tcp".into(), 1900)].into());
        assert_eq!(sent.compression(), Some(2.0));
        assert_eq!(SentBytes::in_log(kernels).compression(), None);
    }
}

//! The rate of a link, as people type and read it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::Serialize;

/// What may follow the G or the M, in any letter case.
const BITS: [&str; 9] = ["", "b", "b/s", "bps", "be", "bit", "bits", "bit/s", "bits/s"];
/// Spelt exactly so, these mean bytes, and taking them for bits would be wrong by a factor of eight.
const BYTES: [&str; 3] = ["B", "B/s", "Bps"];

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(transparent)]
pub struct LinkRate {
    pub mbps: u32,
}

impl LinkRate {
    /// How long so many bytes take at the whole rate.
    pub fn time_for(self, bytes: u64) -> Duration {
        Duration::from_secs_f64(bytes as f64 * 8e-6 / f64::from(self.mbps))
    }
}

impl FromStr for LinkRate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let read = || {
            let (number, unit) = text.split_at(text.find(['G', 'g', 'M', 'm'])?);
            let (prefix, unit) = unit.trim().split_at(1);
            let is_bits = !BYTES.contains(&unit) && BITS.iter().any(|bits| bits.eq_ignore_ascii_case(unit));
            let factor = if prefix.eq_ignore_ascii_case("g") { 1e3 } else { 1.0 };
            let mbps = (number.trim().parse::<f64>().ok()? * factor).round();
            (is_bits && (10.0..=400e3).contains(&mbps)).then_some(Self { mbps: mbps as u32 })
        };
        read().ok_or("a rate is in bits a second, from 10M to 400G, such as 10G, 2.5Gb/s or 100mbit")
    }
}

impl fmt::Display for LinkRate {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.mbps {
            mbps @ ..1000 => write!(out, "{mbps} Mb/s"),
            mbps => write!(out, "{} Gb/s", f64::from(mbps) / 1e3),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_read_as_people_type_it() {
        let read = |text: &str| text.parse::<LinkRate>().map(|rate| rate.to_string());
        for text in ["10G", "10g", "10gbit", "10GBIT", "10Gb/s", " 10 Gbps ", "10GbE", "10Gbit/s", "10000M"] {
            assert_eq!(read(text).as_deref(), Ok("10 Gb/s"), "{text}");
        }
        assert_eq!(read("2.5G").as_deref(), Ok("2.5 Gb/s"));
        assert_eq!(read("0.1G").as_deref(), Ok("100 Mb/s"));
    }

    #[test]
    fn a_doubtful_rate_is_refused() {
        for text in
            ["", "10", "G", "10GB/s", "10GB", "10GiB", "10K", "0G", "-1G", "9M", "401G", "nanG", "1Gé"]
        {
            assert!(text.parse::<LinkRate>().is_err(), "{text}");
        }
    }
}

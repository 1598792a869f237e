//! The spellings that settings accept. Letter case and surrounding spaces never matter.

use core::ops::RangeInclusive;

use crate::base::lanes::{LaneId, LaneSet};

fn is_one_of(text: &str, names: &[&str]) -> bool {
    names.iter().any(|name| text.trim().eq_ignore_ascii_case(name))
}

/// `on`, `1`, `true`, `yes` and their opposites.
pub fn switch(text: &str) -> Option<bool> {
    if is_one_of(text, &["1", "on", "true", "yes", "y"]) {
        Some(true)
    } else {
        is_one_of(text, &["0", "off", "false", "no", "n"]).then_some(false)
    }
}

/// A whole number.
pub fn number(text: &str) -> Option<u64> {
    text.trim().parse().ok()
}

fn scaled(text: &str, units: &[(&[&str], u64)]) -> Option<u64> {
    let text = text.trim();
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let (_, factor) = units.iter().find(|(names, _)| is_one_of(unit, names))?;
    number(digits)?.checked_mul(*factor)
}

/// Bytes, with an optional binary unit: `512`, `64k`, `4M`, `1 GiB`.
pub fn size(text: &str) -> Option<u64> {
    scaled(
        text,
        &[
            (&["", "b"], 1),
            (&["k", "kb", "kib"], 1 << 10),
            (&["m", "mb", "mib"], 1 << 20),
            (&["g", "gb", "gib"], 1 << 30),
        ],
    )
}

/// Seconds, with an optional unit: `30`, `30s`, `2m`.
pub fn seconds(text: &str) -> Option<u64> {
    scaled(text, &[(&["", "s"], 1), (&["m", "min"], 60), (&["h"], 3600)])
}

/// One or more lane names, separated by commas.
pub fn lanes(text: &str) -> Option<LaneSet> {
    let mut names = text.split(',').filter(|name| !name.trim().is_empty());
    let set = names.try_fold(LaneSet::default(), |set, name| {
        LaneId::ALL.iter().copied().find(|lane| is_one_of(name, &[lane.name()])).map(|lane| set.with(lane))
    })?;
    (set != LaneSet::default()).then_some(set)
}

/// One TCP port, or the first and the last of a range: `50000-50099`. A colon or a space may stand for the dash.
pub fn ports(text: &str) -> Option<RangeInclusive<u16>> {
    let text = text.trim();
    let (first, last) = text.split_once(['-', ':']).or(text.split_once([' ', '\t'])).unwrap_or((text, text));
    let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
    (*range.start() > 0 && !range.is_empty()).then_some(range)
}

/// Where the user wants NCCL's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferPlace {
    /// On the host, unless an RDMA adapter reads and writes GPU memory itself.
    Auto,
    /// On the GPU, wherever NCCL will put them there.
    Gpu,
    /// On the host, with no GPU copy of ours for any purpose.
    Host,
}

/// `auto`, `gpu` or `host`.
pub fn buffer_place(text: &str) -> Option<BufferPlace> {
    let names = [("auto", BufferPlace::Auto), ("gpu", BufferPlace::Gpu), ("host", BufferPlace::Host)];
    names.into_iter().find(|(name, _)| is_one_of(text, &[name])).map(|(_, place)| place)
}

/// A number as NCCL reads it, which is as C's `strtoll` does: hexadecimal after `0x`, octal after `0`, and up to the
/// first character that is no digit.
pub fn nccl_number(text: &str) -> Option<u64> {
    let text = text.trim().trim_start_matches('+');
    let (text, radix) = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => (digits, 16),
        None if text.starts_with('0') => (text, 8),
        None => (text, 10),
    };
    let digits = text.split(|letter: char| !letter.is_digit(radix)).next()?;
    u64::from_str_radix(digits, radix).ok()
}

/// Whether NCCL takes a variable with this value for "on". It reads a number, so `true` and `yes` are off.
pub fn is_on_for_nccl(text: &str) -> bool {
    nccl_number(text.trim().trim_start_matches('-')).is_some_and(|number| number != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loose_spellings_are_accepted() {
        assert_eq!(
            [" ON", "1", "True\r", "off ", "0"].map(switch),
            [true, true, true, false, false].map(Some)
        );
        assert_eq!(["4M", " 4 mib ", "4096k", "4194304"].map(size), [Some(4 << 20); 4]);
        assert_eq!(["120", "120S", "2 min"].map(seconds), [Some(120); 3]);
        assert_eq!(
            ["7-9", " 7 - 9\r", "7:9", "7\t9", "7"].map(ports),
            [7..=9, 7..=9, 7..=9, 7..=9, 7..=7].map(Some)
        );
        let expected = LaneSet::default().with(LaneId::CudaStaged).with(LaneId::Ucx);
        assert_eq!(lanes(" UCX , cuda-Staged,"), Some(expected));
    }

    #[test]
    fn anything_else_is_refused() {
        assert_eq!(["2", "", "enabled"].map(switch), [None; 3]);
        assert_eq!(["M", "-1", "1.5M", "4X", "99999999999999G", "4é"].map(size), [None; 6]);
        assert_eq!(["", ",", "shm,udp", "shm ucx"].map(lanes), [None; 4]);
        assert_eq!(["", "0-9", "9-8", "1-65536", "1-", "1-2-3"].map(ports), [const { None }; 6]);
    }

    #[test]
    fn sizes_are_read_as_nccl_reads_them() {
        assert_eq!(
            ["4096", " 0x1000\r", "010000", "4096 # bytes", "+4096"].map(nccl_number),
            [Some(4096); 5]
        );
        assert_eq!(["", "-2", "lots"].map(nccl_number), [None; 3]);
        assert_eq!(
            ["1", "2", " -1", "0", "", "true"].map(is_on_for_nccl),
            [true, true, true, false, false, false]
        );
    }
}

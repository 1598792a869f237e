//! NCCL's polling protocols. LL trusts 8-byte writes to be atomic, and LL128 128-byte ones, which no lane promises.

const COLLECTIVES: [&str; 5] = ["Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce"];

/// The standing of LL128, taking the collective where it is most permitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ll128 {
    /// NCCL will not use it.
    Off,
    /// NCCL uses it if the network device lies close to the GPU.
    ByTopology,
    /// NCCL may use it whatever the topology. Any list that does not rule it out has this effect, `^LL` too.
    Forced,
}

/// Reads `NCCL_PROTO`: lists separated by `;`, each for every collective or for the one before its `:`.
pub fn ll128(nccl_proto: &str) -> Ll128 {
    let mut standing = [Ll128::ByTopology; COLLECTIVES.len()];
    for entry in nccl_proto.split(';').map(str::trim).filter(|entry| !entry.is_empty()) {
        let (only, list) =
            entry.split_once(':').map_or((None, entry), |(name, list)| (Some(name.trim()), list));
        let (inverted, list) = list.trim().strip_prefix('^').map_or((false, list), |rest| (true, rest));
        let listed = list.split(',').any(|name| name.trim().eq_ignore_ascii_case("LL128"));
        for (standing, collective) in standing.iter_mut().zip(COLLECTIVES) {
            if only.is_none_or(|name| name.eq_ignore_ascii_case(collective)) {
                *standing = if listed == inverted { Ll128::Off } else { Ll128::Forced };
            }
        }
    }
    standing.into_iter().fold(Ll128::Off, Ll128::max)
}

/// The longest message that may be LL data: one of the 8 steps of the buffer that `NCCL_LL_BUFFSIZE` sets.
/// NCCL does not say which messages are, so all up to this size are treated as if they were.
pub fn longest_ll_message(nccl_ll_buffsize: &str) -> u64 {
    const DEFAULT_BUFFER: u64 = 512 << 10;
    let text = nccl_ll_buffsize.trim();
    let buffer = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => crate::values::number(text),
    };
    buffer.unwrap_or(0).max(DEFAULT_BUFFER) / 8
}

#[cfg(test)]
mod tests {
    use super::Ll128::*;
    use super::{ll128, longest_ll_message};

    #[test]
    fn a_larger_ll_buffer_raises_the_limit() {
        assert_eq!(
            ["", "4096", "4194304", "0x400000"].map(longest_ll_message),
            [65536, 65536, 524288, 524288]
        );
    }

    #[test]
    fn every_way_to_enable_ll128_is_seen() {
        for (setting, expected) in [
            ("", ByTopology),
            ("Simple", Off),
            ("ll,simple", Off),
            ("^LL128", Off),
            ("ll128", Forced),
            ("^LL", Forced),
            ("Simple,LL128", Forced),
            ("allreduce:Simple", ByTopology),
            ("^LL128;allreduce:LL128", Forced),
            ("LL,Simple;allreduce:^LL", Forced),
            ("Simple;broadcast:LL", Off),
        ] {
            assert_eq!(ll128(setting), expected, "{setting}");
        }
    }
}

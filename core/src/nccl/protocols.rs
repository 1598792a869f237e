//! NCCL's polling protocols. LL trusts 8-byte writes to be atomic, and LL128 128-byte ones, which no lane promises.

use super::buffers::BufferSizes;
use super::tuning::Steering;
use crate::base::values::nccl_number;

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

/// Whether `NCCL_PROTO` turns a protocol on for each collective; `None` where it leaves NCCL's default. The setting
/// is lists separated by `;`, each for every collective or for the one before its `:`.
fn choices(nccl_proto: &str, protocol: &str) -> [Option<bool>; COLLECTIVES.len()] {
    let mut choices = [None; COLLECTIVES.len()];
    for entry in nccl_proto.split(';').map(str::trim).filter(|entry| !entry.is_empty()) {
        let (only, list) =
            entry.split_once(':').map_or((None, entry), |(name, list)| (Some(name.trim()), list));
        let (inverted, list) = list.trim().strip_prefix('^').map_or((false, list), |rest| (true, rest));
        let listed = list.split(',').any(|name| name.trim().eq_ignore_ascii_case(protocol));
        for (choice, collective) in choices.iter_mut().zip(COLLECTIVES) {
            if only.is_none_or(|name| name.eq_ignore_ascii_case(collective)) {
                *choice = Some(listed != inverted);
            }
        }
    }
    choices
}

/// The standing of LL128 under a value of `NCCL_PROTO`.
pub fn ll128(nccl_proto: &str) -> Ll128 {
    let standing = |choice| match choice {
        Some(false) => Ll128::Off,
        None => Ll128::ByTopology,
        Some(true) => Ll128::Forced,
    };
    choices(nccl_proto, "LL128").into_iter().map(standing).fold(Ll128::Off, Ll128::max)
}

/// One bit for each collective that may use LL, and one for each that may use Simple. Two values of `NCCL_PROTO`
/// with the same bits mean the same on our lanes, however they are spelt.
pub fn carried(nccl_proto: &str) -> u16 {
    let all = ["LL", "Simple"].into_iter().flat_map(|protocol| choices(nccl_proto, protocol));
    all.fold(0, |bits, choice| bits << 1 | u16::from(choice.unwrap_or(true)))
}

/// Whether `NCCL_PROTO` takes both LL and Simple from some collective.
pub fn needs_ll128(nccl_proto: &str) -> bool {
    let mut pairs = choices(nccl_proto, "LL").into_iter().zip(choices(nccl_proto, "Simple"));
    pairs.any(|pair| pair == (Some(false), Some(false)))
}

/// Why LL128 might be used on a device close to the GPU, if it might. `is_named` says that `NCCL_NET` names our network.
pub fn risk_of_ll128(
    nccl_proto: &str,
    steering: Steering,
    release: Option<u32>,
    is_named: bool,
) -> Option<&'static str> {
    // An old release that hides its number is taken for 2.27.99.
    let may_lack_tuner = release.is_some_and(|release| release < 22200 || release == 22799);
    match steering {
        _ if ll128(nccl_proto) == Ll128::Off => None,
        Steering::OtherTuner => Some("it has a tuner other than putlane's, which keeps LL128 off"),
        _ if may_lack_tuner => Some("it may be too old for the tuner that keeps LL128 off"),
        _ if !is_named => {
            Some("without NCCL_NET=putlane the tuner cannot keep LL128 off a split communicator")
        }
        _ => None,
    }
}

/// The longest message that may be LL data: one of the 8 steps of the buffer that `NCCL_LL_BUFFSIZE` sets.
/// NCCL does not say which messages are, so all up to this size are treated as if they were.
pub fn longest_ll_message(nccl_ll_buffsize: &str) -> u64 {
    BufferSizes { ll: nccl_number(nccl_ll_buffsize).unwrap_or(0), ..BufferSizes::DEFAULT }
        .longest_ll_message()
}

#[cfg(test)]
mod tests {
    use super::Ll128::*;
    use super::{Steering, carried, ll128, longest_ll_message, needs_ll128, risk_of_ll128};

    #[test]
    fn a_close_device_is_safe_only_under_our_tuner_or_without_ll128() {
        for (steering, release, is_named, is_safe) in [
            (Steering::Full, Some(22200), true, true),
            (Steering::Off, Some(23207), true, true),
            (Steering::UnknownRelease, None, true, true),
            (Steering::Full, Some(22105), true, false),
            (Steering::Full, Some(22799), true, false),
            (Steering::Full, Some(23207), false, false),
            (Steering::OtherTuner, Some(23207), true, false),
        ] {
            let are_safe =
                ["", "^LL", "^LL128"].map(|list| risk_of_ll128(list, steering, release, is_named).is_none());
            assert_eq!(are_safe, [is_safe, is_safe, true], "{steering:?} on {release:?}");
        }
    }

    #[test]
    fn allowing_ll128_is_not_needing_it() {
        assert_eq!(["", "^LL", "Simple,LL128", "LL,LL128"].map(needs_ll128), [false; 4]);
        assert_eq!(["LL128", "^LL,Simple", "Simple;allreduce:LL128"].map(needs_ll128), [true; 3]);
    }

    #[test]
    fn spellings_that_differ_only_in_ll128_are_carried_alike() {
        assert_eq!(["^LL128", "LL,Simple", "ll,LL128,simple"].map(carried), [carried(""); 3]);
        assert_eq!(["^LL", "Simple,LL128"].map(carried), [carried("Simple"); 2]);
        for other in ["Simple", "LL", "allreduce:Simple", "broadcast:^Simple"] {
            assert_ne!(carried(other), carried(""), "{other}");
        }
    }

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

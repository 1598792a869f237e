//! A site's settings for its RDMA network, read as NCCL's own IB transport reads them.

use crate::base::values::nccl_number;

/// The variables that [`RdmaSite::read`] follows.
pub const VARIABLES: [&str; 6] =
    ["NCCL_IB_GID_INDEX", "NCCL_IB_TC", "NCCL_IB_SL", "NCCL_IB_PKEY", "NCCL_IB_TIMEOUT", "NCCL_IB_RETRY_CNT"];

/// NCCL's `NCCL_IB_TIMEOUT` where it is not set: 4.3 s. A large fabric can outlast UCX's own second.
pub const DEFAULT_TIMEOUT_NANOSECONDS: u64 = timeout_nanoseconds(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    InfiniBand,
    Ethernet,
}

impl LinkLayer {
    /// Takes a port's `link_layer` in sysfs. A port that states none is InfiniBand, as it is for libibverbs.
    pub fn parse(text: &str) -> Option<Self> {
        match text {
            "" | "InfiniBand" => Some(Self::InfiniBand),
            "Ethernet" => Some(Self::Ethernet),
            _ => None,
        }
    }
}

/// `None` leaves a choice to UCX.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RdmaSite {
    pub gid_index: Option<u64>,
    pub traffic_class: Option<u64>,
    pub service_level: Option<u64>,
    /// A place in the port's table. UCX wants the key that stands there.
    pub partition_index: Option<u64>,
    pub timeout_nanoseconds: Option<u64>,
    pub retries: Option<u64>,
}

impl RdmaSite {
    /// `class` is the communicator's traffic class, which is a service level on InfiniBand. The variables override it.
    pub fn read<Text: AsRef<str>>(
        value_of: impl Fn(&str) -> Text,
        link: LinkLayer,
        class: Option<u8>,
    ) -> Self {
        // A negative number, which is NCCL's "not set", is none.
        let [gid_index, traffic_class, service_level, partition_index, timeout, retries] =
            VARIABLES.map(|name| nccl_number(value_of(name).as_ref()));
        let class_on = |layer| class.filter(|_| link == layer).map(u64::from);
        // NCCL hands the numbers on unchecked, and the adapter keeps the bits that its fields have.
        Self {
            gid_index,
            traffic_class: traffic_class.or(class_on(LinkLayer::Ethernet)).map(|class| class & 0xff),
            service_level: service_level.or(class_on(LinkLayer::InfiniBand)).map(|level| level & 0xf),
            partition_index,
            timeout_nanoseconds: timeout.map(timeout_nanoseconds),
            retries: retries.map(|count| count.min(7)),
        }
    }
}

/// Exponents of 0 and from 32 mean no limit, as any time of 2^32 units does to UCX.
const fn timeout_nanoseconds(exponent: u64) -> u64 {
    4096 << if exponent == 0 || exponent > 32 { 32 } else { exponent }
}

/// The reliably connected (RC) transports that a value of `UCX_TLS` allows, as such a value. Only closing an RC
/// endpoint stops its peer's puts and no other's.
pub fn connected_transports(ucx_tls: &str) -> Option<&'static str> {
    let (is_inverted, list) = inversion(ucx_tls);
    let allows = |own_names: [&str; 2]| {
        let is_listed =
            entries(list).any(|name| ["all", "ib", "rc"].contains(&name) || own_names.contains(&name));
        list.is_empty() || is_listed != is_inverted
    };
    match (allows(["rc_v", "rc_verbs"]), allows(["rc_x", "rc_mlx5"])) {
        (true, true) => Some("rc"),
        (true, false) => Some("rc_v"),
        (false, true) => Some("rc_x"),
        (false, false) => None,
    }
}

/// Whether a value of `UCX_NET_DEVICES` allows a port such as `mlx5_0:1`.
pub fn allows_port(ucx_net_devices: &str, port: &str) -> bool {
    let (is_inverted, list) = inversion(ucx_net_devices);
    let adapter = port.split(':').next().unwrap_or(port);
    list.is_empty() || entries(list).any(|name| ["all", port, adapter].contains(&name)) != is_inverted
}

fn inversion(list: &str) -> (bool, &str) {
    list.trim().strip_prefix('^').map_or((false, list.trim()), |rest| (true, rest))
}

fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(|name| name.trim().trim_start_matches('\\'))
}

#[cfg(test)]
mod tests {
    use super::LinkLayer::{Ethernet, InfiniBand};
    use super::*;

    fn site(values: [&'static str; 6], link: LinkLayer, class: Option<u8>) -> RdmaSite {
        RdmaSite::read(|name| values[VARIABLES.iter().position(|&known| known == name).unwrap()], link, class)
    }

    #[test]
    fn the_variables_override_the_communicators_class() {
        let unset = ["", "-1", "-1", "", "", ""];
        assert_eq!(
            site(unset, Ethernet, Some(3)),
            RdmaSite { traffic_class: Some(3), ..RdmaSite::default() }
        );
        assert_eq!(
            site(unset, InfiniBand, Some(3)),
            RdmaSite { service_level: Some(3), ..RdmaSite::default() }
        );
        let expected = RdmaSite {
            gid_index: Some(3),
            traffic_class: Some(160),
            service_level: Some(5),
            partition_index: Some(1),
            timeout_nanoseconds: Some(17_179_869_184),
            retries: Some(7),
        };
        for link in [Ethernet, InfiniBand] {
            assert_eq!(site(["3", "0xa0", "5", "1", "22", "13"], link, Some(9)), expected);
        }
        assert_eq!([0, 32, 99].map(timeout_nanoseconds), [4096 << 32; 3]);
    }

    #[test]
    fn a_list_of_transports_is_narrowed_to_rc() {
        for (list, expected) in [
            ("", Some("rc")),
            ("all", Some("rc")),
            ("rc,sm,self,cuda_copy", Some("rc")),
            ("^tcp", Some("rc")),
            ("\\rc_verbs,ud_verbs", Some("rc_v")),
            ("^rc_mlx5,dc", Some("rc_v")),
            ("dc_x, rc_x", Some("rc_x")),
            ("dc,sm", None),
            ("tcp", None),
            ("^ib", None),
        ] {
            assert_eq!(connected_transports(list), expected, "{list}");
        }
    }

    #[test]
    fn a_list_of_devices_allows_the_ports_that_it_names() {
        let allows = |list| allows_port(list, "mlx5_1:1");
        assert_eq!(["", "all", "mlx5_0:1,mlx5_1:1", "mlx5_1", "^mlx5_0:1"].map(allows), [true; 5]);
        assert_eq!(["lo", "mlx5_10:1", "mlx5_1:2", "^mlx5_1:1"].map(allows), [false; 4]);
    }
}

//! The device lists of `NCCL_SOCKET_IFNAME` and `NCCL_IB_HCA`.

/// Whether `list` selects a device. Entries are name prefixes with an optional `:port`. A leading `^` inverts
/// the list, and a `=` after it asks for whole names. An empty list selects everything.
pub fn selects(list: &str, name: &str, port: Option<u32>) -> bool {
    let list = list.trim();
    let (inverted, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
    let (exact, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
    let mut entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty()).peekable();
    if entries.peek().is_none() {
        return true;
    }
    let listed = entries.any(|entry| {
        let mut fields = entry.split(':');
        let wanted = fields.next().unwrap_or_default();
        let wanted_port = fields.next().and_then(|field| field.parse::<u32>().ok());
        let name_matches = if exact { name == wanted } else { name.starts_with(wanted) };
        name_matches && port.zip(wanted_port).is_none_or(|(port, wanted)| port == wanted)
    });
    listed != inverted
}

#[cfg(test)]
mod tests {
    use super::selects;

    #[test]
    fn lists_read_as_nccl_reads_them() {
        for (list, name, port, expected) in [
            ("", "eth0", None, true),
            ("eth", "eth10", None, true),
            ("=eth1", "eth10", None, false),
            ("ib, eth1", "eth1", None, true),
            ("^docker,lo", "lo", None, false),
            ("^=eth1", "eth10", None, true),
            ("mlx5_0:1", "mlx5_0", Some(1), true),
            ("mlx5_0:1", "mlx5_0", Some(2), false),
            ("^mlx5_0:2", "mlx5_0", Some(1), true),
        ] {
            assert_eq!(selects(list, name, port), expected, "{list} on {name}");
        }
    }
}

//! NCCL's settings as a program that is started from here will have them.

use std::path::PathBuf;

use putlane_platform::settings::variable;

/// Its files, in the order in which they count.
pub struct NcclSettings(Vec<String>);

impl NcclSettings {
    pub fn read() -> Self {
        let own = match variable("NCCL_CONF_FILE") {
            named if named.is_empty() => PathBuf::from(variable("HOME")).join(".nccl.conf"),
            named => named.into(),
        };
        let files = [own, "/etc/nccl.conf".into()].into_iter().filter_map(|path| std::fs::read(path).ok());
        Self(files.map(|bytes| String::from_utf8_lossy(&bytes).into()).collect())
    }

    /// A variable's value, from the environment or else from a file. It is empty if none sets it.
    pub fn get(&self, name: &str) -> String {
        let mut lines = self.0.iter().flat_map(|text| text.lines());
        match variable(name) {
            set if !set.is_empty() => set,
            // NCCL takes a line only if the name is at its very start, with no space before the sign.
            _ => lines.find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default().into(),
        }
    }

    /// The setting that names a network or a net plugin other than ours, as `NAME=VALUE`.
    pub fn other_network(&self) -> Option<String> {
        let (network, plugin) = (self.get("NCCL_NET"), self.get("NCCL_NET_PLUGIN"));
        if !network.is_empty() && !network.eq_ignore_ascii_case("putlane") {
            return Some(format!("NCCL_NET={network}"));
        }
        // A plugin that is linked into the program has no name of its own.
        let is_linked = plugin.eq_ignore_ascii_case("STATIC_PLUGIN") && !network.is_empty();
        (!plugin.is_empty() && !plugin.contains("putlane") && !is_linked)
            .then(|| format!("NCCL_NET_PLUGIN={plugin}"))
    }
}

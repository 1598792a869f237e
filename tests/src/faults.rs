//! Faults of the network, for a process that runs in a network namespace of the test's own.

use std::process::Command;

/// The rule that drops everything.
pub const CUT: &str = "drop";

/// Applies a rule of nftables to all that reaches this machine.
pub fn filter_input(rule: &str) {
    nft(&format!(
        "add table inet fault; add chain inet fault in {{ type filter hook input priority 0; }}; add rule inet fault in {rule}"
    ));
}

pub fn lift_filter() {
    nft("delete table inet fault");
}

fn nft(commands: &str) {
    assert!(Command::new("nft").arg(commands).status().unwrap().success());
}

//! The example, as the manual runs it.

use std::process::Command;

#[test]
fn the_message_passes_every_rank() {
    // Cargo builds a package's examples along with its tests, in a folder beside theirs.
    let ring = std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples").join("ring");
    let output = Command::new(ring).arg("12").env("NCCL_SOCKET_IFNAME", "lo").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let ranks: Vec<u8> = (0..12).collect();
    assert_eq!(String::from_utf8_lossy(&output.stdout), format!("the message has passed ranks {ranks:?}\n"));
}

//! The statistics: whom they name, and when they appear.

use std::path::Path;

use putlane_api::{Buffer, Window};
use putlane_tests::conformance::End;
use putlane_tests::eventually;
use putlane_tests::group::{PATIENCE, join};
use putlane_tests::plugin::{Comm, start, transfer};
use putlane_tests::process::{Setup, isolated, two_sided};
use serde_json::Value;
use tempfile::TempDir;

/// What the one file in the folder says was sent.
fn sent_in(folder: &Path) -> Option<Value> {
    let mut paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let path = paths.find(|path| path.extension().is_some_and(|ending| ending == "json"))?;
    Some(serde_json::from_slice::<Value>(&std::fs::read(path).unwrap()).unwrap()["sent"][0].clone())
}

#[test]
fn a_program_that_never_closes_has_its_figures_while_it_runs_and_at_exit() {
    let folder = TempDir::new().unwrap();
    let report = isolated(&Setup::default().set("PUTLANE_STATS_DIR", folder.path()), || {
        let (plugin, folder) = (start(), std::env::var("PUTLANE_STATS_DIR").unwrap());
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to) = (sender.buffer(1000).tagged(3), receiver.buffer(1000).tagged(3));
        transfer(&mut sender, from, &mut receiver, to, 1);
        eventually(|| sent_in(folder.as_ref()).filter(|sent| sent["bytes"] == 1000));
        transfer(&mut sender, from, &mut receiver, to, 2);
        // SAFETY: the child only exits, which must not report its parent's figures.
        unsafe {
            match libc::fork() {
                0 => libc::exit(0),
                child => assert_eq!(libc::waitpid(child, &mut 0, 0), child),
            }
        }
        std::mem::forget((sender, receiver));
    });
    assert_eq!(report.text.matches(" rank=3 lane=shm messages=2 bytes=2000\n").count(), 1, "{}", report.text);
    let sent = sent_in(folder.path()).unwrap();
    assert!(sent["rank"] == 3 && sent["lane"] == "shm" && sent["bytes"] == 2000, "{sent}");
}

#[test]
fn a_directory_that_cannot_be_written_is_named_once_and_stops_nothing() {
    let report = isolated(&Setup::default().set("PUTLANE_STATS_DIR", "/nowhere"), || {
        let plugin = start();
        for seed in 0..2 {
            let (mut sender, mut receiver) = Comm::pair(&plugin);
            let (from, to) = (sender.buffer(8), receiver.buffer(8));
            transfer(&mut sender, from, &mut receiver, to, seed);
        }
    });
    assert_eq!(report.text.matches("for PUTLANE_STATS_DIR").count(), 1, "{}", report.text);
}

fn a_group_names_both_ranks(setup: Setup, lane: &str) {
    let report = two_sided(&setup, &setup, |side| {
        let group = join(&side);
        let window = Window::register(&group, Buffer::host(64).unwrap()).unwrap();
        window.target(1 - group.rank()).unwrap().put(0, b"data", None).unwrap();
        window.deregister(PATIENCE).unwrap();
    });
    report.assert_says(&format!(" rank=0 peer_rank=1 lane={lane} "));
    report.assert_says(&format!(" rank=1 peer_rank=0 lane={lane} "));
}

#[test]
fn mapped_puts_name_both_ranks() {
    a_group_names_both_ranks(Setup::default(), "shm");
}

#[test]
fn relayed_puts_name_both_ranks() {
    a_group_names_both_ranks(putlane_tests::lanes::tcp(), "tcp");
}

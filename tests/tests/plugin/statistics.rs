//! The statistics: whom they name, and when they appear.

use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use nccl_sys::REMOTE_ERROR;
use putlane_api::{Buffer, Window};
use putlane_tests::conformance::End;
use putlane_tests::eventually;
use putlane_tests::faults::{CUT, filter_input};
use putlane_tests::group::{PATIENCE, join};
use putlane_tests::lanes::tcp;
use putlane_tests::needs::has_firewall;
use putlane_tests::plugin::{Comm, start, transfer};
use putlane_tests::process::{Setup, isolated, two_sided};
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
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
    let report = isolated(&Setup::default().set("PUTLANE_STATS_DIR", "/proc/nowhere"), || {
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
    a_group_names_both_ranks(tcp(), "tcp");
}

#[test]
fn a_limit_on_file_size_kills_nobody_and_leaves_no_draft() {
    let folder = TempDir::new().unwrap();
    isolated(&tcp().set("PUTLANE_STATS_DIR", folder.path()), || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to) = (sender.buffer(8), receiver.buffer(8));
        transfer(&mut sender, from, &mut receiver, to, 1);
        // The lines on standard error go to a file too.
        let limit =
            |current| setrlimit(Resource::Fsize, Rlimit { current, ..getrlimit(Resource::Fsize) }).unwrap();
        limit(Some(10));
        drop((sender, receiver));
        let folder = std::env::var("PUTLANE_STATS_DIR").unwrap();
        assert!(
            Path::new(&folder)
                .read_dir()
                .unwrap()
                .all(|file| file.unwrap().path().extension().unwrap() == "json")
        );
        limit(None);
    });
}

#[test]
fn a_folder_that_stalls_hides_no_cut_link_and_holds_up_no_exit() {
    if !has_firewall() {
        return;
    }
    let folder = TempDir::new().unwrap();
    let setup = tcp().set("PUTLANE_STATS_DIR", folder.path()).set("PUTLANE_LINK_TIMEOUT", "2s");
    let report = isolated(&setup.own_network(), || {
        let (plugin, folder) = (start(), std::env::var("PUTLANE_STATS_DIR").unwrap());
        let (mut sender, _receiver) = Comm::pair(&plugin);
        let (from, files) =
            (sender.buffer(8), || Path::new(&folder).read_dir().unwrap().map(|file| file.unwrap().path()));
        // Opening a FIFO waits for its reader.
        let make_fifo = |file: PathBuf| mkfifoat(CWD, file.with_extension("new"), Mode::RWXU).ok();
        eventually(|| files().filter(|file| file.extension().unwrap() == "json").find_map(make_fifo));
        filter_input(CUT);
        sender.send_pattern(from, 1);
        // Only the janitor watches, and it resets the socket that it gives up.
        let sockets = || std::fs::read_to_string("/proc/net/tcp").unwrap().matches(" 01 0").count();
        eventually(|| {
            sleep(Duration::from_millis(50));
            (sockets() < 2).then_some(())
        });
        assert_eq!(sender.try_send(from), Err(REMOTE_ERROR));
    });
    report.assert_says("timed out");
}

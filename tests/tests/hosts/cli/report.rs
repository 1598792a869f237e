//! `putlane report`, on the files of real processes and on made-up ones.

use std::path::Path;

use putlane_tests::command::{putlane, succeeds};
use putlane_tests::conformance::End;
use putlane_tests::plugin::{Comm, start};
use putlane_tests::process::{Report, Setup, two_sided};
use putlane_tests::storage::Memory;
use serde_json::{Value, json};
use tempfile::TempDir;

fn report(folder: &Path, options: &[&str]) -> Report {
    putlane(Setup::default(), &[&["report", folder.to_str().unwrap()], options].concat())
}

/// Ranks 3 and 1 of four send 64 MiB that can be compressed, as rank 0 of their communicator.
fn job(setup: Setup, memory: Memory) -> (Report, Report) {
    let scratch = TempDir::new().unwrap();
    let folder = scratch.path().join("not yet made");
    let rank =
        |rank| setup.clone().set("PUTLANE_STATS_DIR", &folder).set("RANK", rank).set("WORLD_SIZE", "4");
    let job = two_sided(&rank("3"), &rank("1"), |side| {
        let plugin = start();
        let mut comm = Comm::open(&plugin, &side, memory);
        // The first messages may pass before there is a data socket, and so go raw.
        (0..16).for_each(|_| _ = comm.pass_message(side.sends, 4 << 20));
        side.meet();
    });
    (job, report(&folder, &[]))
}

#[test]
fn a_real_job_is_told_in_world_ranks() {
    let (job, report) =
        job(Setup::default().set("PUTLANE_LANES", "tcp").set("PUTLANE_COMPRESS", "on"), Memory::Host);
    job.assert_says(" (rank 3) sends on lane tcp");
    job.assert_says(" world_rank=3 peer_world_rank=1 rank=0 lane=tcp ");
    assert!(report.status.success());
    for words in [
        "There are no statistics from ranks 0, 2.",
        ": ranks 1, 3\n",
        "rank 3 to rank 1 on tcp: 64.00 MiB\n",
        "tcp: 64.00 MiB in 16 messages, compressed to ",
        " GB/s\n",
        "Fall-backs and errors\n  none\n",
    ] {
        report.assert_says(words);
    }
}

#[test]
fn fall_backs_and_memory_are_told() {
    let (_, report) = job(Setup::default().fake_gpu().set("PUTLANE_BUFFERS", "gpu"), Memory::Vmm);
    for words in [
        "rank 3 to rank 1 on cuda-staged",
        "further CUDA contexts: 1",
        "pinned host memory: 4.06 MiB",
        "rank 3: GPU buffers are staged through host memory",
    ] {
        report.assert_says(words);
    }
}

/// A ring of eight ranks a host, whose link out of rank 15 is the slow one.
fn record(rank: usize, ranks: usize) -> Value {
    let name = |rank: usize| format!("node{}:7", rank / 8);
    let (next, seconds) = ((rank + 1) % ranks, if rank == 15 { 4.0 } else { 1.0 });
    json!({
        "version": 1, "process": name(rank), "process_start": 1, "world_rank": rank, "world_size": ranks,
        "sent": [
            {"peer": name(next), "peer_world_rank": next, "lane": "tcp", "messages": 1000,
             "bytes": 2_000_000_000, "after_compression": 1_000_000_000, "busy_seconds": seconds},
            {"peer": "collectives", "lane": "shm", "messages": 5, "bytes": 1024, "after_compression": 1024},
        ],
    })
}

fn folder_of(ranks: usize) -> TempDir {
    let folder = TempDir::new().unwrap();
    for rank in 0..ranks {
        std::fs::write(folder.path().join(format!("putlane-{rank}.json")), record(rank, ranks).to_string())
            .unwrap();
    }
    folder
}

#[test]
fn a_large_job_is_summed_up_and_drawn() {
    let folder = folder_of(64);
    let svg = folder.path().join("traffic.svg");
    let short = report(folder.path(), &["--svg", svg.to_str().unwrap()]);
    for words in [
        "node7: ranks 56-63\n",
        "and 49 more, which --all shows",
        "in 64000 messages, compressed to 59.60 GiB (2.00x)",
        "ranks 0-63: 5 calls, of 1.00 KiB together",
        "rank 15 to rank 16 on tcp: 0.50 GB/s; the median of 64 on that lane is 2.00",
    ] {
        short.assert_says(words);
    }
    // The page, the frame, the key, and a cell for each link.
    assert_eq!(std::fs::read_to_string(svg).unwrap().matches("<rect ").count(), 3 + 64);
    let twice = folder.path().join(".");
    let whole = succeeds(
        Setup::default(),
        &["report", "--all", folder.path().to_str().unwrap(), twice.to_str().unwrap()],
    );
    whole.assert_says("rank 63 to rank 0 on tcp: 1.86 GiB");
}

#[test]
fn two_jobs_in_one_folder_are_noticed_even_if_their_processes_had_one_id() {
    let (folder, mut again) = (folder_of(2), record(1, 2));
    again["process_start"] = 2.into();
    std::fs::write(folder.path().join("putlane-again.json"), again.to_string()).unwrap();
    report(folder.path(), &[]).assert_says("Several processes call themselves rank 1:");
}

#[test]
fn a_bad_file_is_named_and_the_rest_still_read() {
    let folder = folder_of(2);
    let mut later = record(0, 2);
    later["version"] = 2.into();
    for (name, contents) in [("later", later.to_string()), ("cut", "{\"version\": 1,".into())] {
        std::fs::write(folder.path().join(format!("putlane-{name}.json")), contents).unwrap();
    }
    let report = report(folder.path(), &[]);
    for words in ["putlane-later.json: it has version 2", "putlane-cut.json: EOF", "node0: ranks 0-1"] {
        report.assert_says(words);
    }
    assert_eq!(report.status.code(), Some(1));
}

#[test]
fn a_folder_without_statistics_says_how_to_get_them() {
    let report = report(folder_of(0).path(), &[]);
    report.assert_says("start the job with PUTLANE_STATS_DIR");
    assert_eq!(report.status.code(), Some(1));
}

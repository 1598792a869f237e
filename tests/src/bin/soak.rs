//! `make soak`: streams random messages on each lane in turn, and kills either side at a random moment.
//! Every message that arrives must be right, and the survivor must get the remote error within 5 s.

use std::io::{BufRead, BufReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use nccl_sys::REMOTE_ERROR;
use putlane_tests::plugin::{Comm, start};
use putlane_tests::process::Side;
use putlane_tests::{lanes, stream};
use tempfile::TempDir;

const LANES: [&str; 10] = [
    "shm",
    "cuda",
    "cuda_staged",
    "tcp",
    "tcp_compressed",
    "tcp_encrypted",
    "tcp_transformed",
    "tcp_gpu",
    "system_ucx",
    "conda_forge_ucx",
];

fn one_side(lane: &str, sends: bool, seed: u64) {
    let side = Side { sends, socket: std::io::stdin().as_fd().try_clone_to_owned().unwrap().into() };
    let (plugin, mut messages, mut bytes) = (start(), 0, 0);
    let mut comm = Comm::open(&plugin, &side, lanes::on(lane).unwrap().memory);
    println!("connected");
    let outcome = stream::run(&mut comm, sends, seed, 23, usize::MAX, |len| {
        (messages, bytes) = (messages + 1, bytes + len)
    });
    assert_eq!(outcome, Err(REMOTE_ERROR));
    drop(comm);
    plugin.finalize().unwrap();
    println!("{messages} {bytes}");
}

/// The messages and bytes that the survivor saw pass.
fn round(lane: &str, seed: u64) -> Option<[u64; 2]> {
    let (mut random, scratch) = (fastrand::Rng::with_seed(seed), TempDir::new().unwrap());
    let setup = lanes::on(lane)?.setup.set("PUTLANE_COPY_THREADS", random.u8(..3).to_string());
    let setup = setup.set("PUTLANE_TCP_THREADS", random.u8(..4).to_string());
    let setup = setup.set("PUTLANE_TCP_STREAMS", random.u8(..=8).to_string());
    let setup = setup.set("PUTLANE_STAGING", ["256K", "4M"][random.usize(..2)]);
    let mut sends = false;
    let mut sides: [Child; 2] = <[UnixStream; 2]>::from(UnixStream::pair().unwrap()).map(|socket| {
        sends = !sends;
        let mut command = setup.command(&std::env::current_exe().unwrap(), &scratch);
        command.args([lane, &sends.to_string(), &seed.to_string()]).stdin(OwnedFd::from(socket));
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    });
    let mut outputs = sides.each_mut().map(|side| BufReader::new(side.stdout.take().unwrap()).lines());
    outputs.iter_mut().for_each(|lines| _ = lines.next());
    std::thread::sleep(Duration::from_millis(random.u64(..2000)));
    let (victim, killed) = (random.usize(..2), Instant::now());
    let was_running = sides.iter_mut().all(|side| side.try_wait().unwrap().is_none());
    sides[victim].kill().unwrap();
    let counts = outputs[1 - victim].by_ref().map(Result::unwrap).last().unwrap_or_default();
    let (took, mut log) = (killed.elapsed(), String::new());
    let ended_well = sides.each_mut().map(|side| side.wait().unwrap().success())[1 - victim];
    sides.iter_mut().for_each(|side| _ = side.stderr.take().unwrap().read_to_string(&mut log));
    let is_right = was_running && ended_well && !log.contains("panicked");
    assert!(is_right && took < Duration::from_secs(5), "{lane}, seed {seed}, after {took:?}:\n{log}");
    let (messages, bytes) = counts.split_once(' ').unwrap();
    Some([messages, bytes].map(|count| count.parse().unwrap()))
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [lane, sends, seed] = &arguments[..] {
        return one_side(lane, sends.parse().unwrap(), seed.parse().unwrap());
    }
    let deadline = Instant::now() + Duration::from_secs(arguments[0].parse().unwrap());
    let mut totals = [[0; 3]; LANES.len()];
    while Instant::now() < deadline {
        for (lane, total) in LANES.into_iter().zip(&mut totals) {
            if let Some([messages, bytes]) = round(lane, fastrand::u64(..)) {
                *total = [total[0] + 1, total[1] + messages, total[2] + bytes];
            }
        }
    }
    for (lane, [kills, messages, bytes]) in LANES.into_iter().zip(totals) {
        println!("{lane}: {kills} kills, {messages} messages, {} MiB, no wrong byte", bytes >> 20);
    }
}

//! Times puts of the Rust API into host memory, beside plain TCP sockets that are polled. `make bench-all` runs it.
//!
//! `bench-api RANKS BYTES...` passes messages round a ring of threads, one or many at a time, and prints for each case
//! the messages at a time, their length, and the microseconds of a hop for us and for the sockets.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use putlane_api::{Buffer, Group, Signal, Window};
use putlane_tests::group::PATIENCE;
use putlane_tests::{assert_same, pattern};

const BATCHES: usize = 5;
const BATCH_TIME: Duration = Duration::from_millis(20);
const MANY: usize = 64;
/// Many messages at a time are timed only while they have at most so many bytes together.
const MOST_AT_A_TIME: usize = 8 << 20;
/// The window begins with its signal.
const DATA: usize = 64;

/// What the ranks share outside the group.
struct Meeting {
    barrier: Barrier,
    parts: Mutex<Vec<Vec<u8>>>,
    listeners: Vec<TcpListener>,
}

impl Meeting {
    fn gather(&self, rank: usize, ours: &[u8]) -> Vec<u8> {
        self.parts.lock().unwrap()[rank] = ours.into();
        self.barrier.wait();
        let all = self.parts.lock().unwrap().concat();
        self.barrier.wait();
        all
    }

    /// The median time of a hop on rank 0, if `lap` takes a message round once.
    fn time(&self, rank: usize, mut lap: impl FnMut()) -> f64 {
        let mut batch = |laps: u32| {
            let began = Instant::now();
            (0..laps).for_each(|_| lap());
            began.elapsed() / laps
        };
        batch(3);
        let laps = (BATCH_TIME.div_duration_f64(batch(3)) as u32).max(2);
        let laps = u32::from_ne_bytes(*self.gather(rank, &laps.to_ne_bytes()).first_chunk().unwrap());
        let mut times = [(); BATCHES].map(|()| batch(laps));
        times.sort();
        times[BATCHES / 2].as_secs_f64() * 1e6 / self.listeners.len() as f64
    }
}

/// Repeats a call on a socket that does not block until it has moved so many bytes.
fn poll(len: usize, mut call: impl FnMut(usize) -> std::io::Result<usize>) {
    let mut done = 0;
    while done < len {
        match call(done) {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            moved => done += Some(moved.unwrap()).filter(|&moved| moved > 0).expect("the peer has gone"),
        }
    }
}

fn run_rank(meeting: &Meeting, rank: usize, lengths: &[usize]) {
    let ranks = meeting.listeners.len();
    let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    let group = Group::join(rank, ranks, PATIENCE, |ours, all| {
        all.copy_from_slice(&meeting.gather(rank, ours));
        Ok(())
    });
    let (group, to) =
        (group.unwrap(), TcpStream::connect(meeting.listeners[next].local_addr().unwrap()).unwrap());
    let (from, _) = meeting.listeners[rank].accept().unwrap();
    for socket in [&to, &from] {
        socket.set_nodelay(true).and_then(|()| socket.set_nonblocking(true)).unwrap();
    }
    let cases = lengths.iter().flat_map(|&len| [(1, len), (MANY, len)]);
    for (count, len) in cases.filter(|&(count, len)| count == 1 || count * len <= MOST_AT_A_TIME) {
        let [sent, expected] = [rank, previous].map(|sender| pattern(sender as u64, count * len));
        let window = Window::register(&group, Buffer::host(DATA + sent.len()).unwrap()).unwrap();
        let (target, mut signal, mut got) =
            (window.target(next).unwrap(), Signal { offset: 0, value: 0 }, vec![0; sent.len()]);
        let ours = meeting.time(rank, || {
            signal.value += 1;
            (rank > 0).then(|| window.wait(signal, PATIENCE).unwrap());
            for (index, message) in sent.chunks(len).enumerate() {
                target.put(DATA + index * len, message, (index + 1 == count).then_some(signal)).unwrap();
            }
            (rank == 0).then(|| window.wait(signal, PATIENCE).unwrap());
        });
        window.read(DATA, &mut got).unwrap();
        assert_same(&got, &expected);
        window.deregister(PATIENCE).unwrap();
        got.fill(0);
        let theirs = meeting.time(rank, || {
            (rank > 0).then(|| poll(got.len(), |done| (&from).read(&mut got[done..])));
            sent.chunks(len).for_each(|message| poll(len, |done| (&to).write(&message[done..])));
            (rank == 0).then(|| poll(got.len(), |done| (&from).read(&mut got[done..])));
        });
        assert_same(&got, &expected);
        (rank == 0).then(|| println!("{count} {len} {ours:.3} {theirs:.3}"));
    }
}

fn main() {
    let numbers = Vec::from_iter(std::env::args().skip(1).map(|word| word.parse::<usize>().unwrap()));
    let (&ranks, lengths) = numbers.split_first().expect("usage: bench-api RANKS BYTES...");
    let listeners = (0..ranks).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
    let meeting =
        &Meeting { barrier: Barrier::new(ranks), parts: Mutex::new(vec![Vec::new(); ranks]), listeners };
    // The other ranks would wait for ever for one that has failed.
    std::panic::set_hook(Box::new(|cause| {
        eprintln!("{cause}");
        std::process::exit(1)
    }));
    thread::scope(|scope| {
        (0..ranks).for_each(|rank| _ = scope.spawn(move || run_rank(meeting, rank, lengths)))
    });
}

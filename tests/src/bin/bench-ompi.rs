//! Times the Open MPI shim against the stock host. `make bench-ompi` runs it; it needs a GPU.
//!
//! One launch can be some percent off for its whole life, so each variant is launched several times. All the jobs
//! stay up, and take turns on the same two cores.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Child;

use putlane_tests::eventually;
use putlane_tests::ompi::{DEBIAN, Job, V4_1_6, V5_0};
use tempfile::TempDir;

const LAUNCHES: usize = 3;
/// Orders for the client, without their trips, that use host buffers. Each has the trips of one round.
const ON_HOST: [(&str, i32); 6] = [
    ("heap double 1", 1000),
    ("heap vector 64", 300),
    ("heap Waitall 8", 1000),
    ("heap Allreduce 8", 1000),
    ("mmap double 1", 1000),
    ("mmap vector 64", 300),
];
const STRIDED: [&str; 2] = ["GPU vector 4096", "GPU indexed 4096"];

struct Launch {
    mpirun: Child,
    listener: UnixListener,
    ranks: Vec<UnixStream>,
    _scratch: TempDir,
}

impl Launch {
    fn start(job: &Job) -> Self {
        let scratch = TempDir::new().unwrap();
        let socket = scratch.path().join("timing");
        let listener = UnixListener::bind(&socket).unwrap();
        listener.set_nonblocking(true).unwrap();
        let job = job
            .clone()
            .set("TIMING_SOCKET", socket)
            .set("PUTLANE_STATS", "off")
            .mca("mpi_yield_when_idle", "0");
        let mpirun = job.command(&["timing"], &scratch).stdout(std::process::Stdio::null()).spawn().unwrap();
        Self { mpirun, listener, ranks: Vec::new(), _scratch: scratch }
    }

    /// Microseconds for one call, or for one way of a ping-pong.
    fn time(&mut self, order: &str, trips: i32) -> f64 {
        while self.ranks.len() < 2 {
            self.ranks.push(eventually(|| {
                assert_eq!(self.mpirun.try_wait().unwrap(), None, "the job ended early");
                self.listener.accept().ok().map(|(rank, _)| rank)
            }));
        }
        self.ranks.iter_mut().for_each(|rank| writeln!(rank, "{order} {trips}").unwrap());
        let answer = |rank: &mut UnixStream| {
            let mut seconds = [0; 8];
            rank.read_exact(&mut seconds).expect("a rank failed");
            f64::from_ne_bytes(seconds) * 1e6
        };
        self.ranks.iter_mut().map(answer).fold(0.0, f64::max)
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The launches of one job.
struct Variant(Vec<Launch>);

impl Variant {
    fn start(job: Job) -> Self {
        Self((0..LAUNCHES).map(|_| Launch::start(&job)).collect())
    }
}

impl Drop for Variant {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|launch| launch.ranks.clear());
        for launch in &mut self.0 {
            assert!(launch.mpirun.wait().unwrap().success() || std::thread::panicking());
        }
    }
}

/// The median time of each variant for its order and its trips.
fn race<const N: usize>(rounds: usize, entries: [(&mut Variant, &str, i32); N]) -> [f64; N] {
    let mut turns = Vec::new();
    for (place, (variant, order, trips)) in entries.into_iter().enumerate() {
        turns.extend(variant.0.iter_mut().map(|launch| (place, launch, order, trips)));
    }
    let mut times = [const { Vec::new() }; N];
    for round in 0..=rounds {
        fastrand::shuffle(&mut turns);
        for (place, launch, order, trips) in &mut turns {
            // Round 0 warms up.
            let time = launch.time(order, *trips);
            times[*place].extend((round > 0).then_some(time));
        }
    }
    times.map(median)
}

fn percent_more(time: f64, peer: f64) -> f64 {
    100.0 * (time / peer - 1.0)
}

/// The stock host copies block by block, so it can afford one trip.
fn compare_strided(name: &str, shim: &mut Variant, stock_with_cuda: &mut Variant) {
    for order in STRIDED {
        let [ours, stock] = race(2, [(shim, order, 20), (stock_with_cuda, order, 1)]);
        println!(
            "{name}, {order}: shim {ours:.1} us; CUDA support on {stock:.1} us, {:.0}x as fast",
            stock / ours
        );
    }
}

/// The system's build, which has no CUDA, against a program that copies for itself.
fn compare_staged(pml: &str, stock_with_cuda: &mut Variant) {
    let stock = Job::stock(DEBIAN).expect("install libopenmpi-dev").on_shared_memory(pml);
    let [mut packaged, mut shim] = [stock.clone(), stock.preloaded()].map(Variant::start);
    let name = format!("system {pml}");
    for (order, trips) in ON_HOST {
        let [ours, stock] = race(40, [(&mut shim, order, trips), (&mut packaged, order, trips)]);
        println!(
            "{name}, {order}: shim {ours:.3} us; as packaged {stock:.3} us, {:+.1}%",
            percent_more(ours, stock)
        );
    }
    for (len, rounds, trips) in [(8, 10, 100), (1 << 20, 10, 20), (64 << 20, 3, 3)] {
        for call in ["Sendrecv", "Allreduce"] {
            let [direct, by_hand] = ["GPU", "by_hand"].map(|place| format!("{place} {call} {len}"));
            let [ours, stock] = race(rounds, [(&mut shim, &direct, trips), (&mut packaged, &by_hand, trips)]);
            println!(
                "{name}, {direct}: shim {ours:.1} us; by hand {stock:.1} us, {:.2}x as fast",
                stock / ours
            );
        }
    }
    compare_strided(&name, &mut shim, stock_with_cuda);
}

/// A build of conda-forge's: as packaged, which crashes on GPU buffers, with CUDA support on, and under the shim.
fn compare_cured(host: &'static str, pml: &str) {
    let stock = with_tcp(host, pml);
    let [mut packaged, mut on, mut shim] =
        [stock.clone(), stock.clone().mca("opal_cuda_support", "1"), stock.preloaded()].map(Variant::start);
    let name = format!("{host} {pml}");
    for (order, trips) in ON_HOST {
        let [ours, on, packaged] =
            race(40, [&mut shim, &mut on, &mut packaged].map(|variant| (variant, order, trips)));
        let [over_on, over_packaged] = [on, packaged].map(|peer| percent_more(ours, peer));
        println!(
            "{name}, {order}: shim {ours:.3} us; CUDA support on {on:.3} us, {over_on:+.1}%; \
             as packaged {packaged:.3} us, {over_packaged:+.1}%"
        );
    }
    if pml == "ucx" {
        compare_strided(&name, &mut shim, &mut on);
    }
}

/// The tcp BTL is what makes the stock 4.x set CUDA up.
fn with_tcp(host: &'static str, pml: &str) -> Job {
    let btls = if host == V5_0 { "self,sm,tcp" } else { "self,vader,tcp" };
    Job::stock(host).expect("run `make hosts`").mca("pml", pml).mca("btl", btls)
}

fn main() {
    for pml in ["ob1", "ucx"] {
        compare_staged(pml, &mut Variant::start(with_tcp(V4_1_6, "ucx").mca("opal_cuda_support", "1")));
        compare_cured(V4_1_6, pml);
        compare_cured(V5_0, pml);
    }
}

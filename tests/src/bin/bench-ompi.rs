//! Times the Open MPI shim against the stock host. `make bench-ompi` runs it; it needs a GPU.
//!
//! One launch can be a quarter off for its whole life, so each variant is launched several times. All the jobs
//! stay up, and take turns on the same cores.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Child;

use putlane_tests::eventually;
use putlane_tests::ompi::{DEBIAN, Job, V4_1_6, V5_0};
use tempfile::TempDir;

const LAUNCHES: usize = 9;
/// The stock host with CUDA on is so much slower that one launch will do.
const SLOW_LAUNCHES: usize = 1;
/// Orders for the client, without their trips, that use host buffers. Each has the trips of one round.
const ON_HOST: [(&str, i32); 9] = [
    ("heap double 1", 1000),
    ("heap vector 64", 300),
    ("heap Waitall 8", 1000),
    ("heap Allreduce 8", 1000),
    ("heap Allgather 8", 1000),
    ("heap Alltoallv 8", 1000),
    ("mmap double 1", 1000),
    ("mmap Alltoallv 8", 1000),
    ("mmap vector 64", 300),
];
const ROUND_MICROSECONDS: f64 = 4000.0;
const STRIDED: [&str; 2] = ["GPU vector 4096", "GPU indexed 4096"];

struct Launch {
    mpirun: Child,
    listener: UnixListener,
    size: usize,
    ranks: Vec<UnixStream>,
    scratch: TempDir,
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
        let mpirun =
            job.command(&["early", "timing"], &scratch).stdout(std::process::Stdio::null()).spawn().unwrap();
        Self { mpirun, listener, size: job.ranks, ranks: Vec::new(), scratch }
    }

    /// Microseconds for one call, or for one way of a ping-pong.
    fn time(&mut self, order: &str, trips: i32) -> f64 {
        while self.ranks.len() < self.size {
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
    fn start(job: Job, launches: usize) -> Self {
        Self((0..launches).map(|_| Launch::start(&job)).collect())
    }
}

impl Drop for Variant {
    fn drop(&mut self) {
        // The ranks end when their sockets are closed.
        let jobs: Vec<_> = self.0.drain(..).map(|launch| (launch.mpirun, launch.scratch)).collect();
        for (mut mpirun, _scratch) in jobs {
            assert!(mpirun.wait().unwrap().success() || std::thread::panicking());
        }
    }
}

/// The median time of each variant for its order and its trips.
fn race<const N: usize>(rounds: usize, mut entries: [(&mut Variant, &str, i32); N]) -> [f64; N] {
    // This warms up.
    for (variant, order, trips) in &mut entries {
        variant.0.iter_mut().for_each(|launch| _ = launch.time(order, *trips));
    }
    race_all(rounds, entries.into()).try_into().unwrap()
}

fn race_all(rounds: usize, entries: Vec<(&mut Variant, &str, i32)>) -> Vec<f64> {
    let (mut turns, mut times) = (Vec::new(), vec![Vec::new(); entries.len()]);
    for (place, (variant, order, trips)) in entries.into_iter().enumerate() {
        turns.extend(variant.0.iter_mut().map(|launch| (place, launch, order, trips)));
    }
    for _ in 0..rounds {
        fastrand::shuffle(&mut turns);
        for (place, launch, order, trips) in &mut turns {
            times[*place].push(launch.time(order, *trips));
        }
    }
    times.into_iter().map(median).collect()
}

/// The stock host copies block by block, so it can afford one trip.
fn compare_strided(name: &str, shim: &mut Variant, stock_with_cuda: &mut Variant) {
    for order in STRIDED {
        let [ours, stock] = race(3, [(shim, order, 10), (stock_with_cuda, order, 1)]);
        println!(
            "{name}, {order}: shim {ours:.1} us; CUDA support on {stock:.1} us, {:.0}x as fast",
            stock / ours
        );
    }
}

/// Against a program that copies for itself.
fn compare_staged(name: &str, shim: &mut Variant, packaged: &mut Variant) {
    for (len, rounds, trips) in [(8, 3, 50), (1 << 20, 5, 20), (64 << 20, 1, 2)] {
        for call in ["Sendrecv", "Allreduce"] {
            let [direct, by_hand] = ["GPU", "by_hand"].map(|place| format!("{place} {call} {len}"));
            let [ours, stock] = race(rounds, [(shim, &direct, trips), (packaged, &by_hand, trips)]);
            println!(
                "{name}, {direct}: shim {ours:.1} us; by hand {stock:.1} us, {:.2}x as fast",
                stock / ours
            );
        }
    }
}

/// Against the build as it is packaged, which crashes on GPU buffers.
fn compare_on_host(name: &str, shim: &mut Variant, packaged: &mut Variant) {
    for (order, trips) in ON_HOST {
        let [ours, stock] = race(10, [(shim, order, trips), (packaged, order, trips)]);
        let percent_more = 100.0 * (ours / stock - 1.0);
        println!("{name}, {order}: shim {ours:.3} us; as packaged {stock:.3} us, {percent_more:+.1}%");
    }
}

/// The tcp BTL is what makes the stock 4.x set CUDA up.
fn stock(host: &'static str, pml: &str) -> Job {
    let btls = if host == V5_0 { "self,sm,tcp" } else { "self,vader,tcp" };
    Job::stock(host).expect("run `make hosts`, and install libopenmpi-dev").mca("pml", pml).mca("btl", btls)
}

/// Messages and host buffers, on two ranks.
fn time_messages(host: &'static str) {
    let with_cuda = stock(if host == DEBIAN { V4_1_6 } else { host }, "ucx").mca("opal_cuda_support", "1");
    let mut with_cuda = Variant::start(with_cuda, SLOW_LAUNCHES);
    for pml in ["ob1", "ucx"] {
        let (name, job) = (format!("{host} {pml}"), stock(host, pml));
        let [mut shim, mut packaged] =
            [job.clone().preloaded(), job].map(|job| Variant::start(job, LAUNCHES));
        if host == DEBIAN {
            compare_staged(&name, &mut shim, &mut packaged);
        }
        if host == DEBIAN || pml == "ucx" {
            compare_strided(&name, &mut shim, &mut with_cuda);
        }
    }
}

fn time_host_buffers(host: &'static str) {
    for pml in ["ob1", "ucx"] {
        let job = stock(host, pml);
        let [mut shim, mut packaged] =
            [job.clone().preloaded(), job].map(|job| Variant::start(job, LAUNCHES));
        compare_on_host(&format!("{host} {pml}"), &mut shim, &mut packaged);
    }
}

/// Against copying by hand, against the shim with its collectives off and always on, and against the build's own CUDA support.
/// `SIZES` and `RANKS` list other lengths and numbers of ranks, and `OTHER_SHIM` names another build to stand in for `off`.
fn time_collectives(host: &'static str) {
    let list = |name, usual: &str| {
        Vec::from_iter(
            std::env::var(name).unwrap_or(usual.into()).split(' ').map(|word| word.parse::<usize>().unwrap()),
        )
    };
    let sizes = list("SIZES", "16 3000 100000 1048576 7000000 67108864");
    let pmls = if host == DEBIAN { &["ob1"][..] } else { &["ob1", "ucx"] };
    for (ranks, &pml) in
        list("RANKS", "2 4").into_iter().flat_map(|ranks| pmls.iter().map(move |pml| (ranks, pml)))
    {
        let mut job = stock(host, pml).ranks(ranks);
        if host != DEBIAN {
            job = job.mca("opal_cuda_support", "1").mca("btl", "self,smcuda");
        }
        let off = job.clone().preloaded().set("PUTLANE_COLLECTIVES", "off");
        let off = std::env::var_os("OTHER_SHIM").map_or(off, |path| job.clone().set("LD_PRELOAD", path));
        let mut jobs = vec![("shim", job.clone().preloaded()), ("by_hand", job.clone()), ("off", off)];
        if host != DEBIAN {
            jobs.extend([("stock", job.clone()), ("on", job.preloaded().set("PUTLANE_COLLECTIVES", "on"))]);
        }
        // MPS serves no more than 48 processes.
        let launches = if host == DEBIAN { 3 } else { 1 };
        let mut variants =
            Vec::from_iter(jobs.into_iter().map(|(name, job)| (name, Variant::start(job, launches))));
        let names = Vec::from_iter(variants.iter().map(|&(name, _)| name));
        // The client's Sendrecv is between two ranks.
        let calls = ["Allreduce", "Reduce_scatter_block", "Allgather", "Bcast", "Alltoall", "Sendrecv"];
        for call in calls.into_iter().filter(|&call| ranks == 2 || call != "Sendrecv") {
            for &len in &sizes {
                let [direct, by_hand] = ["GPU", "by_hand"].map(|place| format!("{place} {call} {len}"));
                let entries = variants.iter_mut().map(|(name, variant)| {
                    let order = if *name == "by_hand" { &*by_hand } else { &*direct };
                    // These warm up, and show how many calls fill a round.
                    let warm_up = |launch: &mut Launch| [(); 2].map(|()| launch.time(order, 1))[1];
                    let once = variant.0.iter_mut().map(warm_up).fold(f64::MAX, f64::min);
                    (variant, order, (ROUND_MICROSECONDS / once).ceil() as i32)
                });
                let times = race_all(if len > 4 << 20 { 3 } else { 9 } / launches, entries.collect());
                print!("{host} {pml}, {ranks} ranks, {call} {len}: shim {:.1} us", times[0]);
                for (name, time) in names.iter().zip(&times).skip(1) {
                    print!("; {name} {time:.1} us, {:.2}x", time / times[0]);
                }
                println!();
            }
        }
    }
}

/// The first argument says what to time. The others, if any, name the hosts.
fn main() {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let time = match words.first().map(String::as_str) {
        Some("messages") => time_messages,
        Some("host") => time_host_buffers,
        Some("collectives") => time_collectives,
        _ => panic!("usage: bench-ompi messages|host|collectives [HOST...]"),
    };
    let is_wanted = |host: &&str| words.len() == 1 || words.iter().any(|name| name == host);
    [DEBIAN, V4_1_6, V5_0].into_iter().filter(is_wanted).for_each(time);
}

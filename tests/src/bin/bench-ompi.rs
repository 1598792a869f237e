//! Times the Open MPI shim against the stock host. `make bench-ompi` runs it; it needs a GPU.
//!
//! One launch can be some percent off for its whole life, so each variant is launched several times. All the jobs
//! stay up, and take turns on the same two cores.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Child;

use putlane_tests::eventually;
use putlane_tests::ompi::{Job, V4_1_6, V5_0};
use tempfile::TempDir;

const LAUNCHES: usize = 3;
/// The client's messages, in its order: a name, and the rounds and the round trips a round that each job gets.
const MESSAGES: [(&str, usize, i32); 6] = [
    ("heap, 8 bytes", 40, 1000),
    ("heap, vector of 64 blocks", 40, 300),
    ("mmap, 8 bytes", 40, 1000),
    ("mmap, vector of 64 blocks", 40, 300),
    ("GPU, vector of 4096 blocks", 2, 1),
    ("GPU, 4096 irregular blocks", 2, 1),
];
const ON_HOST: usize = 4;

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

    /// Microseconds one way.
    fn time(&mut self, message: usize, trips: i32) -> f64 {
        while self.ranks.len() < 2 {
            self.ranks.push(eventually(|| {
                assert_eq!(self.mpirun.try_wait().unwrap(), None, "the job ended early");
                self.listener.accept().ok().map(|(rank, _)| rank)
            }));
        }
        let order = [message as i32, trips].map(i32::to_ne_bytes).concat();
        self.ranks.iter_mut().for_each(|rank| rank.write_all(&order).unwrap());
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

fn compare(name: &str, stock: Job, messages: usize) {
    // As packaged, with CUDA support on, and under the shim. The first crashes on GPU buffers.
    let variants = [stock.clone(), stock.clone().mca("opal_cuda_support", "1"), stock.preloaded()];
    let mut launches: Vec<_> =
        (0..LAUNCHES * 3).map(|index| (index % 3, Launch::start(&variants[index % 3]))).collect();
    for (message, (what, rounds, trips)) in MESSAGES.into_iter().enumerate().take(messages) {
        let mut times: [Vec<f64>; 3] = Default::default();
        for round in 0..=rounds {
            fastrand::shuffle(&mut launches);
            for (variant, launch) in
                launches.iter_mut().filter(|(variant, _)| message < ON_HOST || *variant > 0)
            {
                // Round 0 warms up. The shim is quick enough on the GPU to afford more trips.
                let time = launch.time(message, if message >= ON_HOST && *variant == 2 { 20 } else { trips });
                times[*variant].extend((round > 0).then_some(time));
            }
        }
        let [packaged, on, shim] = times.map(|times| if times.is_empty() { f64::NAN } else { median(times) });
        let verdict = match message < ON_HOST {
            true => {
                let [over_on, over_packaged] = [on, packaged].map(|peer| 100.0 * (shim / peer - 1.0));
                format!("{over_on:+.1}%; as packaged {packaged:.3} us, {over_packaged:+.1}%")
            }
            false => format!("{:.0}x as fast", on / shim),
        };
        println!("{name}, {what}: shim {shim:.3} us; CUDA support on {on:.3} us, {verdict}");
    }
    launches.iter_mut().for_each(|(_, launch)| launch.ranks.clear());
    for (_, launch) in &mut launches {
        assert!(launch.mpirun.wait().unwrap().success());
    }
}

fn main() {
    for (host, shared) in [(V4_1_6, "vader"), (V5_0, "sm")] {
        // tcp is what makes the stock 4.x set CUDA up.
        let (stock, btls) = (Job::stock(host).expect("run `make hosts`"), format!("self,{shared},tcp"));
        compare(&format!("{host} ucx"), stock.clone().mca("btl", &btls), MESSAGES.len());
        compare(&format!("{host} ob1"), stock.ob1(&btls), ON_HOST);
    }
}

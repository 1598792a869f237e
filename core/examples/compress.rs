//! Prints the codec's ratio and speed on files, for each effort and each instruction set of this CPU.
//!
//! `cargo run --release -p putlane-core --example compress -- [--piece-kib N] FILE...`
//!
//! Each file is cut into pieces, 256 KiB by default, and each piece is coded alone and checked. One that does not shrink
//! counts with its raw length, and takes no time to decode. Speeds are in GB/s of raw bytes on one core. They come from
//! each piece's best time of several, so its bytes are in the cache.

use std::error::Error;
use std::time::{Duration, Instant};

use putlane_core::compress::{self, Effort, InstructionSet};

const USAGE: &str = "usage: compress [--piece-kib N] FILE..., where N is from 1 to 1024";
const REPEATS: usize = 9;

#[derive(Default)]
struct Totals {
    coded: usize,
    encoding: Duration,
    decoding: Duration,
}

/// Returns what `work` returns, and adds its best time to `total`.
fn timed<T>(total: &mut Duration, mut work: impl FnMut() -> T) -> T {
    let times = (0..REPEATS).map(|_| {
        let start = Instant::now();
        std::hint::black_box(work());
        start.elapsed()
    });
    *total += times.min().unwrap_or_default();
    work()
}

fn measure(
    bytes: &[u8],
    piece: usize,
    set: InstructionSet,
    effort: Effort,
) -> Result<Totals, Box<dyn Error>> {
    let (mut coded, mut back) = (vec![0; compress::bound(piece)], vec![0; piece]);
    let (mut scratch, mut totals) = (vec![0; compress::SCRATCH], Totals::default());
    for raw in bytes.chunks(piece) {
        let len = timed(&mut totals.encoding, || set.encode(raw, &mut coded, &mut scratch, effort));
        totals.coded += len.unwrap_or(raw.len());
        if let Some(len) = len {
            let back = &mut back[..raw.len()];
            timed(&mut totals.decoding, || set.decode(&coded[..len], back, &mut scratch))?;
            if back != raw {
                return Err("a piece came back changed".into());
            }
        }
    }
    Ok(totals)
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1).peekable();
    let kib = match args.next_if_eq("--piece-kib") {
        Some(_) => args.next().and_then(|kib| kib.parse().ok()).ok_or(USAGE)?,
        None => 256,
    };
    if !(1..=compress::LONGEST >> 10).contains(&kib) || args.peek().is_none() {
        return Err(USAGE.into());
    }

    println!("{:<32} {:<8} {:<8} {:>7} {:>7} {:>7}", "file", "effort", "set", "ratio", "encode", "decode");
    for path in args {
        let bytes = std::fs::read(&path).map_err(|error| format!("{path}: {error}"))?;
        let name = path.rsplit('/').next().unwrap_or(&path);
        let speed = |time: Duration| match time.as_nanos() {
            0 => "-".to_owned(),
            nanos => format!("{:.2}", bytes.len() as f64 / nanos as f64),
        };
        for (effort, label) in [(Effort::Fast, "fast"), (Effort::Thorough, "thorough")] {
            for set in InstructionSet::all() {
                let totals = measure(&bytes, kib << 10, set, effort)?;
                let ratio = bytes.len() as f64 / totals.coded as f64;
                let (encode, decode) = (speed(totals.encoding), speed(totals.decoding));
                println!("{name:<32} {label:<8} {:<8} {ratio:>7.3} {encode:>7} {decode:>7}", set.name());
            }
        }
    }
    Ok(())
}

//! Prints the codec's ratio and speed on files, for each effort and each instruction set of this CPU.
//!
//! `cargo run --release -p putlane-core --example compress -- [--piece-kib N] FILE...`
//!
//! Each file is cut into pieces, 256 KiB by default, and each piece is coded alone and checked. One that does not shrink
//! counts with its raw length, and takes no time to decode. Speeds are in GB/s of raw bytes on one core. They come from
//! each piece's best time in several passes over the file, so that other work on the machine matters little.

use std::error::Error;
use std::time::{Duration, Instant};

use putlane_core::compress::{self, Effort, InstructionSet};

const USAGE: &str = "usage: compress [--piece-kib N] FILE..., where N is from 1 to 1024";
/// The passes over a file go on until both of these are reached.
const PASSES: usize = 3;
const TIME: Duration = Duration::from_millis(200);

/// What one piece took, or all of them.
#[derive(Clone, Copy, Default)]
struct Cost {
    coded: usize,
    encoding: Duration,
    decoding: Duration,
}

fn measure(bytes: &[u8], piece: usize, set: InstructionSet, effort: Effort) -> Result<Cost, Box<dyn Error>> {
    let (mut coded, mut back) = (vec![0; piece], vec![0; piece]);
    let mut scratch = vec![0; compress::SCRATCH];
    let unmeasured = Cost { coded: 0, encoding: Duration::MAX, decoding: Duration::MAX };
    let (mut best, began) = (vec![unmeasured; bytes.len().div_ceil(piece)], Instant::now());
    for _ in (0..).take_while(|&pass| pass < PASSES || began.elapsed() < TIME) {
        for (raw, best) in bytes.chunks(piece).zip(&mut best) {
            let start = Instant::now();
            let len = set.encode(raw, &mut coded, &mut scratch, effort);
            best.encoding = best.encoding.min(start.elapsed());
            let Some(len) = len else {
                (best.coded, best.decoding) = (raw.len(), Duration::ZERO);
                continue;
            };
            let (back, start) = (&mut back[..raw.len()], Instant::now());
            set.decode(&coded[..len], back, &mut scratch)?;
            (best.coded, best.decoding) = (len, best.decoding.min(start.elapsed()));
            if back != raw {
                return Err("a piece came back changed".into());
            }
        }
    }
    Ok(best.iter().fold(Cost::default(), |sum, cost| Cost {
        coded: sum.coded + cost.coded,
        encoding: sum.encoding + cost.encoding,
        decoding: sum.decoding + cost.decoding,
    }))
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
                let cost = measure(&bytes, kib << 10, set, effort)?;
                let ratio = bytes.len() as f64 / cost.coded as f64;
                let (encode, decode) = (speed(cost.encoding), speed(cost.decoding));
                println!("{name:<32} {label:<8} {:<8} {ratio:>7.3} {encode:>7} {decode:>7}", set.name());
            }
        }
    }
    Ok(())
}

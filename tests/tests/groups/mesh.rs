//! A mesh whose members are threads of one process.

use std::sync::{Arc, Barrier};

use putlane_core::memory::region::{MemoryKind, Span};
use putlane_core::put::ring::MAX_INLINE;
use putlane_core::ucc::exchange::{BlockLayout, ExchangePattern, Operand};
use putlane_core::ucc::schedule::{Exchange, ExchangeMemory, MappedRange};
use putlane_lanes::ucc::mesh::Mesh;
use putlane_lanes::{Profile, Runtime};
use putlane_platform::host::shareable;
use putlane_tests::lanes::{compressed, encrypted};
use putlane_tests::process::{Report, Setup, isolated};
use putlane_tests::{assert_same, eventually, pattern};

const RANKS: usize = 3;
/// Several windows' worth, so that a member which runs ahead meets every limit.
const EXCHANGES: usize = 800;
/// The members wait for each of these exchanges, so that short ones finish without being queued.
const IN_STEP: std::ops::Range<usize> = 300..500;

fn meshes(runtime: &Arc<Runtime>) -> Vec<Mesh> {
    let (mut meshes, listen_handles): (Vec<_>, Vec<_>) =
        (0..RANKS).map(|rank| Mesh::new(runtime, rank, RANKS).unwrap()).unzip();
    meshes.iter_mut().for_each(|mesh| mesh.join(&listen_handles).unwrap());
    meshes
}

/// Long runs of inline blocks, with others between them.
fn block_sizes() -> Vec<usize> {
    let mut rng = fastrand::Rng::with_seed(1);
    let size = |_| match rng.u8(..60) {
        0 => rng.usize(MAX_INLINE + 1..300_000),
        1 => MAX_INLINE + 1,
        2..30 => MAX_INLINE,
        _ => rng.usize(1..MAX_INLINE),
    };
    (0..EXCHANGES).map(size).collect()
}

fn block(exchange: usize, from: usize, to: usize, len: usize) -> Vec<u8> {
    pattern(((exchange * RANKS + from) * RANKS + to) as u64, len)
}

/// Posts in random bursts, so that the members drift apart. Rank 0 receives into shareable memory.
fn member(mut mesh: Mesh, rank: usize, done: &Barrier) {
    let sizes = block_sizes();
    let all = |block: &dyn Fn(usize, usize, usize) -> Vec<u8>| -> Vec<u8> {
        let exchange = |(index, &len)| (0..RANKS).flat_map(move |peer| block(index, peer, len));
        sizes.iter().enumerate().flat_map(exchange).collect()
    };
    let source = all(&|index, peer, len| block(index, rank, peer, len));
    let mut private = vec![0; source.len()];
    let target = if rank == 0 { shareable::allocate(source.len()).unwrap() } else { private.as_mut_ptr() };
    let mapping =
        MappedRange { id: rank as u64, span: Span { base: target as u64, len: source.len() as u64 } };
    let (mut rng, mut offset) = (fastrand::Rng::with_seed(rank as u64), 0);
    for (tag, len) in (0..).zip(&sizes) {
        let count = (len * RANKS) as u64;
        let operand = |base: u64| Operand { address: base + offset, count, element: 1 };
        let (from, to) = (operand(source.as_ptr() as u64), operand(target as u64));
        let layout = BlockLayout::new(ExchangePattern::Alltoall, Some(from), to, rank, RANKS).unwrap();
        let target = ExchangeMemory { kind: MemoryKind::Host, mapping: Some(mapping) };
        let exchange = Exchange { tag, layout, source: ExchangeMemory::default(), target };
        // SAFETY: both buffers outlive the last exchange.
        let number = unsafe { if rng.u8(..4) == 0 { mesh.post(exchange) } else { mesh.start(&exchange) } };
        mesh.progress().unwrap();
        if rng.u8(..80) == 0 || IN_STEP.contains(&(tag as usize)) || tag as usize == EXCHANGES - 1 {
            eventually(|| mesh.progress().map(|()| mesh.finished() > number).unwrap().then_some(()));
        }
        offset += count;
    }
    // SAFETY: it has that length, and nothing writes it any more.
    let received = unsafe { std::slice::from_raw_parts(target, source.len()) };
    assert_same(received, &all(&|index, peer, len| block(index, peer, rank, len)));
    done.wait();
}

fn exchange_on(lane: &str) {
    exchange(Setup::default(), lane);
}

fn exchange(setup: Setup, lane: &str) -> Report {
    let report = isolated(&setup.set("PUTLANE_LANES", lane).set("PUTLANE_PULL_FROM", "100K"), || {
        let (runtime, done) = (Runtime::start(Profile::default()).unwrap(), &Barrier::new(RANKS));
        std::thread::scope(|scope| {
            for (rank, mesh) in meshes(&runtime).into_iter().enumerate() {
                scope.spawn(move || member(mesh, rank, done));
            }
        });
    });
    report.assert_lanes(&[lane]);
    assert_eq!(report.sent_on(lane), (block_sizes().iter().sum::<usize>() * RANKS * (RANKS - 1)) as u64);
    assert_eq!([" direct=", " pulled="].map(|way| report.text.contains(way)), [lane == "shm"; 2]);
    report
}

#[test]
fn members_that_drift_apart_exchange_every_block_on_shm() {
    exchange_on("shm");
}

#[test]
fn members_that_drift_apart_exchange_every_block_on_tcp() {
    exchange_on("tcp");
}

#[test]
fn members_that_drift_apart_exchange_every_block_compressed_and_encrypted() {
    assert!(exchange(compressed(encrypted(Setup::default())), "tcp").compression() > 1.0);
}

#[test]
fn members_that_drift_apart_exchange_every_block_on_ucx() {
    if putlane_tests::hosts::Ucx::System.prefix().is_some() {
        exchange_on("ucx");
    }
}

/// The UCC shim makes progress under its lock, which a call that copied whole blocks would hold for long.
#[test]
fn one_call_copies_only_a_part_of_a_long_block() {
    const BLOCK: usize = 48 << 20;
    const SAMPLE_EVERY: usize = 256 << 10;
    let report = isolated(&Setup::default().set("PUTLANE_COPY_THREADS", "0"), || {
        let mut meshes = meshes(&Runtime::start(Profile::default()).unwrap());
        let (source, len) = (vec![1u8; BLOCK], BLOCK * RANKS);
        // The first is written directly, and the others pull their blocks.
        let mut private = vec![0u8; 2 * len];
        let (first, second) = (private.as_mut_ptr(), private[len..].as_mut_ptr());
        let targets = [shareable::allocate(len).unwrap(), first, second];
        let landed = || {
            let samples = targets
                .iter()
                .flat_map(|target| (0..len).step_by(SAMPLE_EVERY).map(|at| target.wrapping_add(at)));
            // SAFETY: each lies in its target, which only this thread's calls write.
            SAMPLE_EVERY * samples.filter(|byte| unsafe { byte.read_volatile() } == 1).count()
        };
        // A receiver pulls only once the sender has heard that it can, which a first exchange gives time for.
        for (number, block) in [(0, 1024), (1, BLOCK as u64)] {
            for (rank, (mesh, &target)) in meshes.iter_mut().zip(&targets).enumerate() {
                let from = Operand { address: source.as_ptr() as u64, count: block, element: 1 };
                let to = Operand { address: target as u64, count: block * RANKS as u64, element: 1 };
                let layout =
                    BlockLayout::new(ExchangePattern::Allgather, Some(from), to, rank, RANKS).unwrap();
                let mapping =
                    MappedRange { id: rank as u64, span: Span { base: target as u64, len: len as u64 } };
                let target = ExchangeMemory { kind: MemoryKind::Host, mapping: Some(mapping) };
                // SAFETY: the buffers outlive the exchange.
                unsafe { mesh.post(Exchange { tag: 0, layout, source: ExchangeMemory::default(), target }) };
            }
            let mut before = landed();
            eventually(|| {
                for mesh in &mut meshes {
                    mesh.progress().unwrap();
                    let step = landed() - before;
                    assert!(step <= BLOCK / 2, "one call copied {step} bytes");
                    before += step;
                }
                meshes.iter().all(|mesh| mesh.finished() > number).then_some(())
            });
        }
        assert_eq!(landed(), RANKS * len);
    });
    report.assert_says(" direct=");
    report.assert_says(" pulled=");
}

//! A mesh whose members are threads of one process.

use std::sync::{Arc, Barrier};

use putlane_core::exchange::{Layout, Operand, Pattern};
use putlane_core::put::MAX_INLINE;
use putlane_core::region::{MemoryKind, Span};
use putlane_lanes::mesh::{Exchange, Mapped, Memory, Mesh};
use putlane_lanes::{Profile, Runtime};
use putlane_platform::host::shareable;
use putlane_tests::process::{Setup, isolated};
use putlane_tests::{assert_same, eventually, pattern};

const RANKS: usize = 3;
/// Several windows' worth, so that a member which runs ahead meets every limit.
const EXCHANGES: usize = 600;

fn meshes(runtime: &Arc<Runtime>) -> Vec<Mesh> {
    let (mut meshes, invitations): (Vec<_>, Vec<_>) =
        (0..RANKS).map(|rank| Mesh::new(runtime, rank).unwrap()).unzip();
    meshes.iter_mut().for_each(|mesh| mesh.join(&invitations).unwrap());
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
    let mapping = Mapped { id: rank as u64, span: Span { base: target as u64, len: source.len() as u64 } };
    let (mut rng, mut offset) = (fastrand::Rng::with_seed(rank as u64), 0);
    for (tag, len) in (0..).zip(&sizes) {
        let count = (len * RANKS) as u64;
        let operand = |base: u64| Operand { address: base + offset, count, element: 1 };
        let (from, to) = (operand(source.as_ptr() as u64), operand(target as u64));
        let layout = Layout::new(Pattern::Alltoall, Some(from), to, rank, RANKS).unwrap();
        let target = Memory { kind: MemoryKind::Host, mapping: Some(mapping) };
        // SAFETY: both buffers outlive the last exchange.
        let number = unsafe { mesh.post(Exchange { tag, layout, source: Memory::default(), target }) };
        mesh.progress().unwrap();
        if rng.u8(..80) == 0 || tag as usize == EXCHANGES - 1 {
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
    let report =
        isolated(&Setup::default().set("PUTLANE_LANES", lane).set("PUTLANE_PULL_FROM", "100K"), || {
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
}

#[test]
fn members_that_drift_apart_exchange_every_block_on_shm() {
    exchange_on("shm");
}

#[test]
fn members_that_drift_apart_exchange_every_block_on_ucx() {
    if putlane_tests::hosts::Ucx::System.prefix().is_some() {
        exchange_on("ucx");
    }
}

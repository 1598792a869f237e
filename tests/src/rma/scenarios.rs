//! What the GIN and RMA tables must do on the lanes of one machine and on RDMA adapters alike.

use std::time::Instant;

use nccl_sys::REMOTE_ERROR;
use nccl_sys::rma::{SIGNAL_ADD, SIGNAL_INCREMENT};

use super::tables::{Coll, QUEUES, Table, Transfer, VERSIONS};
use crate::conformance::UNTOUCHED;
use crate::lanes::OnLane;
use crate::paths::built;
use crate::plugin::{Memory, start};
use crate::process::{die, signal};
use crate::ranks::{Job, in_ranks, in_ranks_with_a_death};
use crate::{assert_same, eventually, patience, pattern};

/// NCCL's setting without which the newer tables offer no device.
pub const GIN_KERNELS: &str = "NCCL_SYM_GIN_KERNELS_ENABLE";

/// The length of a window in the scenarios with a fault.
pub const LEN: usize = 1 << 20;

/// Puts and gets each size between all ranks, and closes the group.
/// Each rank has a slot for its own data, and then one for each rank's. Its window is longer the higher its rank.
pub fn all_to_all(job: &Job, table: Table, coll: Coll, memory: Memory, sizes: &[usize]) {
    const GUARD: usize = 16;
    let &Job { rank, ranks, .. } = job;
    let slot = sizes.iter().max().unwrap().next_multiple_of(16) + 2 * GUARD;
    let mut data = coll.window(memory, (1 + ranks) * slot + rank * 8);
    let (mut values, mut signals) = (coll.window(Memory::Host, 8), coll.signals(memory, 2));
    for (round, &len) in sizes.iter().enumerate() {
        let sent_by = |sender: usize| pattern((round * ranks + sender) as u64, len);
        let place = |sender: usize| (1 + sender) * slot + GUARD;
        // Short data comes from the heap, as that of NCCL's putValue does.
        let source = if len <= 8 { &mut values } else { &mut data };
        source.storage.write(0, &sent_by(rank));
        let (from, queue) = (source.at(0), round as i32 * 7 % QUEUES);
        let put = |peer| {
            let transfer = Transfer { rank: peer, queue, from, to: data.at(place(rank)), len };
            coll.put_signal(transfer, signals.at(8), 77, SIGNAL_INCREMENT).unwrap()
        };
        Vec::from_iter((0..ranks).map(put)).into_iter().for_each(|request| coll.wait(request).unwrap());
        coll.await_word(&mut signals, 8, ((round + 1) * ranks) as u64);
        for sender in 0..ranks {
            let expected = [&[UNTOUCHED; GUARD], &sent_by(sender)[..], &[UNTOUCHED; GUARD]].concat();
            assert_same(&data.storage.read(place(sender) - GUARD, expected.len()), &expected);
        }
        job.meet();
        for peer in (0..ranks).filter(|_| table.has_gets()) {
            let transfer = Transfer { rank: peer, queue, from: data.at(place(peer)), to: data.at(0), len };
            coll.wait(coll.get(transfer).unwrap()).unwrap();
            assert_same(&data.storage.read(0, len), &sent_by(peer));
        }
        job.meet();
    }
    let alone =
        coll.put_signal(Transfer::nothing((rank + 1) % ranks), signals.at(0), u64::MAX - 1, SIGNAL_ADD);
    coll.wait(alone.unwrap()).unwrap();
    coll.await_word(&mut signals, 0, u64::MAX - 1);
    assert!(!coll.has_error());
    coll.destroy_context().unwrap();
    [signals, values, data].iter().for_each(|window| coll.deregister(window).unwrap());
    coll.close().unwrap();
}

/// Each rank signals the next, which shows that the group works.
pub fn pass_a_signal(job: &Job, coll: Coll, memory: Memory) {
    let mut word = coll.signals(memory, 1);
    let request =
        coll.put_signal(Transfer::nothing((job.rank + 1) % job.ranks), word.at(0), 0, SIGNAL_INCREMENT);
    coll.wait(request.unwrap()).unwrap();
    coll.await_word(&mut word, 0, 1);
    coll.deregister(&word).unwrap();
}

pub fn each_table_moves_data(lane: OnLane) {
    let report = in_ranks(&lane.setup.set(GIN_KERNELS, "0"), 3, |job| {
        let _network = start();
        for table in VERSIONS.map(Table::start) {
            assert_eq!((table.devices(), table.properties()), (1, ("putlane-rma".into(), [7, 2, 4])));
            all_to_all(&job, table, table.join(&job), lane.memory, &[0, 1, 8, 9, 4097, 65536, 1_300_003]);
        }
    });
    assert!(report.sent_on(lane.data) >= 5 * 6 * 1_300_003, "{}", report.text);
}

/// Eight ranks fill NCCL's queues to rank 0, and each counts its rounds in a byte of the queue's one signal. A round is
/// a long put and then a short one with the signal, so that nothing but the queue's order keeps the signal behind.
pub fn a_signal_follows_all_earlier_puts_of_its_queue(lane: OnLane) {
    const ROUNDS: usize = 64;
    const SLOT: usize = 1 << 15;
    const USED_QUEUES: [i32; 3] = [0, 1, 16];
    in_ranks(&lane.setup, 8, |job| {
        let coll = Table::start(14).join(&job);
        let slot = |writer: usize, queue: usize, round: usize| {
            ((writer * USED_QUEUES.len() + queue) * ROUNDS + round) * SLOT
        };
        let bytes =
            |at: usize| pattern(at as u64, fastrand::Rng::with_seed(at as u64).usize(32..SLOT) / 16 * 16);
        let mut source = coll.window(lane.memory, slot(1, 0, 0));
        let mut sink = coll.window(lane.memory, if job.rank == 0 { slot(job.ranks, 0, 0) } else { 8 });
        let mut signals = coll.signals(lane.memory, USED_QUEUES.len());
        let rounds = || (0..ROUNDS).flat_map(|round| (0..USED_QUEUES.len()).map(move |queue| (queue, round)));
        rounds().for_each(|(queue, round)| {
            source.storage.write(slot(0, queue, round), &bytes(slot(job.rank, queue, round)))
        });
        job.meet();

        let (mut requests, mut unsent, mut seen) = (Vec::new(), rounds(), [[0; 8]; USED_QUEUES.len()]);
        let mut is_finished = || {
            if let Some((queue, round)) = unsent.next() {
                let (from, to) = (slot(0, queue, round), slot(job.rank, queue, round));
                let part = |at, len| Transfer {
                    rank: 0,
                    queue: USED_QUEUES[queue],
                    from: source.at(from + at),
                    to: sink.at(to + at),
                    len,
                };
                requests.push(coll.put(part(16, bytes(to).len() - 16)).unwrap());
                requests.push(
                    coll.put_signal(part(0, 16), signals.at(8 * queue), 1 << (8 * job.rank), SIGNAL_ADD)
                        .unwrap(),
                );
            } else {
                requests.retain(|&request| !coll.test(request).unwrap());
                coll.progress().unwrap();
            }
            for (queue, seen) in seen.iter_mut().enumerate() {
                for (writer, count) in signals.word(8 * queue).to_le_bytes().into_iter().enumerate() {
                    for at in (seen[writer]..count).map(|round| slot(writer, queue, round.into())) {
                        assert_same(&sink.storage.read(at, bytes(at).len()), &bytes(at));
                    }
                    assert!(count >= std::mem::replace(&mut seen[writer], count));
                }
            }
            requests.is_empty() && (job.rank != 0 || seen == [[ROUNDS as u8; 8]; USED_QUEUES.len()])
        };
        eventually(|| is_finished().then_some(()));
        job.meet();
        coll.close().unwrap();
    });
}

pub fn operations_allocate_nothing(lane: OnLane) {
    let counter = built("doubles/count_allocations.so");
    // A busy connection would open its streams at a moment of its own choosing.
    let preloaded = [counter.as_os_str()].into_iter().chain(lane.setup.preloaded().map(AsRef::as_ref));
    let preloaded = std::env::join_paths(preloaded).unwrap();
    in_ranks(&lane.setup.set("LD_PRELOAD", preloaded).set("PUTLANE_TCP_STREAMS", "0"), 2, |job| {
        // SAFETY: it is our own double, and this is its prototype.
        let allocations = || unsafe {
            libloading::Library::new(&counter)
                .unwrap()
                .get::<unsafe extern "C" fn() -> u64>("putlane_allocations")
                .unwrap()()
        };
        let coll = Table::start(17).join(&job);
        let (data, mut signals) = (coll.window(lane.memory, 1 << 20), coll.signals(lane.memory, 1));
        let mut counts = Vec::new();
        // The first two rounds make what is made at first use.
        for (burst, total) in [(1, 1), (1, 2), (20, 22)] {
            counts.push(allocations());
            let mut requests = Vec::new();
            for len in [8, 5000, 300_000].repeat(burst) {
                let transfer =
                    Transfer { rank: 1 - job.rank, queue: 3, from: data.at(0), to: data.at(1 << 19), len };
                requests.push(coll.get(transfer).unwrap());
                requests.push(coll.put_signal(transfer, signals.at(0), 0, SIGNAL_INCREMENT).unwrap());
            }
            requests.into_iter().for_each(|request| coll.wait(request).unwrap());
            coll.await_word(&mut signals, 0, 3 * total);
            job.meet();
        }
        assert!(counts[2] > 0 && allocations() == counts[2], "{counts:?} and then {}", allocations());
        job.meet();
        coll.close().unwrap();
    });
}

/// Rank 1 puts until that fails, and rank 0 deregisters meanwhile.
pub fn nothing_lands_after_deregistration(lane: OnLane) {
    in_ranks(&lane.setup, 2, |job| {
        let coll = Table::start(14).join(&job);
        let mut data = coll.window(lane.memory, LEN);
        if job.rank == 1 {
            data.storage.write(0, &vec![1; LEN]);
            let put = || coll.put(Transfer { rank: 0, queue: 0, from: data.at(0), to: data.at(0), len: LEN });
            eventually(|| {
                [put(), put(), put()].into_iter().try_for_each(|request| coll.wait(request?)).err()
            });
        } else {
            eventually(|| (data.storage.read(LEN - 1, 1) == [1]).then_some(()));
            coll.deregister(&data).unwrap();
            data.storage.write(0, &vec![2; LEN]);
        }
        job.meet();
        assert_same(&data.storage.read(0, LEN), &vec![2 - job.rank as u8; LEN]);
        coll.close().unwrap();
    });
}

pub fn an_abort_needs_no_peer(lane: OnLane) {
    in_ranks(&lane.setup, 2, |job| {
        let coll = Table::start(17).join(&job);
        let windows = [(); 2].map(|()| coll.window(lane.memory, LEN));
        let ids = job.allgather(&std::process::id().to_le_bytes());
        if job.rank == 0 {
            let (peer, began) = (u32::from_le_bytes(ids[1][..].try_into().unwrap()), Instant::now());
            signal(peer, libc::SIGSTOP);
            let at = windows[1].at(0);
            coll.put(Transfer { rank: 1, queue: 0, from: at, to: at, len: LEN }).unwrap();
            let outcomes = [coll.deregister(&windows[0]), coll.close()];
            signal(peer, libc::SIGCONT);
            assert!(outcomes == [Ok(()); 2] && began.elapsed() < patience(10));
        }
        job.meet();
        if job.rank == 1 {
            coll.close().unwrap();
        }
    });
}

pub fn a_lost_peer_is_reported_once_and_a_new_group_works(lane: OnLane) {
    let report = in_ranks_with_a_death(&lane.setup, 3, |mut job| {
        let table = Table::start(14);
        let coll = table.join(&job);
        let data = coll.window(lane.memory, LEN);
        job.meet();
        if job.rank == 2 {
            die();
        }
        // Rank 0 is busy with the dead one, and rank 1 only asks.
        let transfer = Transfer { rank: 2, queue: 0, from: data.at(0), to: data.at(0), len: LEN };
        if job.rank == 0 {
            assert_eq!(
                eventually(|| coll.get(transfer).and_then(|request| coll.wait(request)).err()),
                REMOTE_ERROR
            );
        }
        eventually(|| coll.has_error().then_some(()));
        assert_eq!([coll.put(transfer).map(drop), coll.progress()], [Err(REMOTE_ERROR); 2]);
        coll.close().unwrap();
        job.ranks = 2;
        let coll = table.join(&job);
        pass_a_signal(&job, coll, lane.memory);
        coll.close().unwrap();
    });
    assert_eq!(report.text.lines().filter(|line| line.contains("rank 2: ")).count(), 2, "{}", report.text);
}

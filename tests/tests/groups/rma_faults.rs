//! The GIN and RMA tables with bad input, with peers that leave, stop or die, and with a driver that is slow to unmap.

use std::sync::mpsc;
use std::time::Duration;

use nccl_sys::rma::SIGNAL_ADD;
use nccl_sys::{CUDA_ERROR, INTERNAL_ERROR, INVALID_USAGE, REMOTE_ERROR};
use putlane_tests::conformance::{End, UNTOUCHED};
use putlane_tests::lanes::{OnLane, cuda};
use putlane_tests::plugin::{Comm, ask_the_fake_driver, start};
use putlane_tests::process::{Setup, isolated, two_sided};
use putlane_tests::ranks::in_ranks;
use putlane_tests::rma::scenarios::*;
use putlane_tests::rma::{NOWHERE, QUEUES, Table, Transfer};
use putlane_tests::storage::Memory;
use putlane_tests::{eventually, on_each_lane, patience};

on_each_lane!(nothing_lands_after_deregistration);
on_each_lane!(an_abort_needs_no_peer: shm cuda cuda_staged tcp system_ucx);
on_each_lane!(a_lost_peer_is_reported_once_and_a_new_group_works);

fn bad_input_gets_a_code_and_one_line_and_writes_nothing(lane: OnLane) {
    let report = in_ranks(&lane.setup, 2, |job| {
        let (coll, peer) = (Table::start(14).join(&job), 1 - job.rank);
        let (size_of, stale) = (|rank: usize| 64 + 64 * rank, coll.window(lane.memory, 64));
        coll.deregister(&stale).unwrap();
        let (mut data, mut signals) =
            (coll.window(lane.memory, size_of(job.rank)), coll.signals(lane.memory, 1));
        data.storage.write(0, &[1; 8]);
        let good = Transfer { rank: peer, queue: 0, from: data.at(0), to: data.at(8), len: 8 };
        let past_the_end = |rank| data.at(size_of(rank) - 7);
        let transfers = [
            Transfer { to: past_the_end(peer), ..good },
            Transfer { from: past_the_end(job.rank), ..good },
            Transfer { to: data.at(usize::MAX - 3), ..good },
            Transfer { len: usize::MAX, ..good },
            Transfer { to: stale.at(0), ..good },
            Transfer { from: stale.at(0), ..good },
            Transfer { to: NOWHERE, ..good },
            Transfer { rank: 2, ..good },
            Transfer { queue: QUEUES, ..good },
            Transfer { queue: -1, ..good },
        ];
        let mut outcomes = Vec::new();
        for bad in transfers {
            outcomes.extend([coll.put(bad), coll.put_signal(bad, signals.at(0), 1, SIGNAL_ADD)]);
            outcomes.push(coll.get(Transfer { from: bad.to, to: bad.from, ..bad }));
        }
        for (word, op) in [
            (signals.at(8), SIGNAL_ADD),
            (data.at(20), SIGNAL_ADD),
            (stale.at(0), SIGNAL_ADD),
            (signals.at(0), 3),
        ] {
            outcomes.push(coll.put_signal(good, word, 1, op));
        }
        assert_eq!(outcomes, [Err(INTERNAL_ERROR); 34]);

        // The last bytes of each part can be reached, and the request is good for one answer.
        let request = coll.put(Transfer { to: data.at(size_of(peer) - 8), ..good }).unwrap();
        coll.wait(request).unwrap();
        assert_eq!([coll.wait(request), coll.deregister(&stale)], [Err(INTERNAL_ERROR); 2]);
        pass_a_signal(&job, coll, lane.memory);
        let expected = [vec![1; 8], vec![UNTOUCHED; size_of(job.rank) - 16], vec![1; 8]].concat();
        assert_eq!((data.storage.read(0, expected.len()), signals.word(0)), (expected, 0));
        job.meet();
        coll.close().unwrap();
        assert_eq!([coll.progress(), coll.destroy_context(), coll.close()], [Err(INTERNAL_ERROR); 3]);
    });
    let lines = report.text.lines().filter(|line| line.starts_with("putlane: ") && !line.contains(" lane"));
    assert_eq!(lines.count(), 2 * 39, "{}", report.text);
}
on_each_lane!(bad_input_gets_a_code_and_one_line_and_writes_nothing: shm cuda tcp_gpu system_ucx);

/// Rank 0 exits with everything open, and the others go on among themselves.
fn a_rank_that_exits_with_success_is_not_lost(lane: OnLane) {
    in_ranks(&lane.setup, 3, |job| {
        let coll = Table::start(14).join(&job);
        let mut signals = coll.signals(lane.memory, 1);
        if job.rank == 0 {
            return std::mem::forget(signals);
        }
        std::thread::sleep(Duration::from_secs(1));
        coll.wait(coll.put_signal(Transfer::nothing(3 - job.rank), signals.at(0), 5, SIGNAL_ADD).unwrap())
            .unwrap();
        coll.await_word(&mut signals, 0, 5);
        assert!(!coll.has_error());
        coll.close().unwrap();
    });
}
on_each_lane!(a_rank_that_exits_with_success_is_not_lost: shm cuda tcp system_ucx);

/// Repeats `step` until `cause` has led to an unmap, and once more. Unmaps wait meanwhile, as they may for a kernel
/// that waits for us.
fn goes_on_beside_an_unmap(cause: impl FnOnce(), mut step: impl FnMut()) {
    ask_the_fake_driver::<()>("fake_hold_unmaps");
    let (finish, finished) = mpsc::channel();
    let watchdog = std::thread::spawn(move || {
        let outcome = finished.recv_timeout(patience(5));
        ask_the_fake_driver::<()>("fake_release_unmaps");
        outcome
    });
    cause();
    while ask_the_fake_driver::<i32>("fake_held_unmaps") == 0 && !watchdog.is_finished() {
        step();
    }
    step();
    let _ = finish.send(());
    assert!(watchdog.join().unwrap().is_ok(), "progress waited for an unmap, or none began");
}

#[test]
fn a_send_does_not_wait_for_the_unmap_of_a_revoked_buffer() {
    two_sided(&cuda(), &cuda(), |side| {
        let plugin = start();
        let mut comm = Comm::open(&plugin, &side, Memory::Vmm);
        let (revoked, kept) = (comm.pass_message(side.sends, 64), comm.buffer(64));
        if side.sends {
            goes_on_beside_an_unmap(|| side.meet(), || comm.send_pattern(kept, 2));
            comm.send_pattern(kept.part(0, 1), 2);
        } else {
            side.meet();
            comm.deregister(revoked);
            eventually(|| {
                let request = comm.receive(&[kept]);
                (comm.wait(request) == [1]).then_some(())
            });
        }
        side.meet();
    })
    .assert_lanes(&["cuda"]);
}

/// The link to rank 1 has pinned its staging ring, which is unpinned when that rank leaves.
fn a_group_does_not_wait_for_the_unmaps_of_a_closed_link(lane: OnLane) {
    in_ranks(&lane.setup, 2, |job| {
        let coll = Table::start(14).join(&job);
        let data = coll.window(lane.memory, LEN);
        let to = |rank| Transfer { rank, queue: 0, from: data.at(0), to: data.at(64), len: 64 };
        coll.wait(coll.get(to(1 - job.rank)).unwrap()).unwrap();
        job.meet();
        if job.rank == 0 {
            goes_on_beside_an_unmap(|| job.meet(), || coll.wait(coll.get(to(0)).unwrap()).unwrap());
        } else {
            job.meet();
        }
        coll.close().unwrap();
    });
}
on_each_lane!(a_group_does_not_wait_for_the_unmaps_of_a_closed_link: cuda_staged tcp_gpu);

#[test]
fn without_a_second_context_windows_register_and_only_operations_fail() {
    let report = in_ranks(&Setup::default().fake_gpu().set("FAKE_CUDA_REFUSE", "cuCtxCreate_v2"), 2, |job| {
        let coll = Table::start(14).join(&job);
        let (data, values) = (coll.window(Memory::Vmm, 64), coll.window(Memory::Host, 8));
        let transfer = Transfer { rank: 1 - job.rank, queue: 0, from: data.at(0), to: data.at(8), len: 8 };
        assert_eq!((coll.put(transfer), coll.has_error()), (Err(CUDA_ERROR), false));
        job.meet();
        if job.rank == 0 {
            coll.put(Transfer { rank: 0, from: values.at(0), ..transfer }).unwrap();
        }
        eventually(|| coll.progress().err());
        coll.close().unwrap();
    });
    report.assert_says("ncclPutSignal and GIN will fail");
}

#[test]
fn connect_refuses_bad_handles_by_name_and_ends_at_an_abort() {
    let report = isolated(&Setup::default(), || {
        let table = Table::start(17);
        let (_absent, theirs) = table.listen();
        let attempt = |theirs, ranks: usize, abort| {
            let (listener, ours) = table.listen();
            table.connect(listener, &mut [vec![ours], vec![theirs; ranks - 1]].concat(), 0, abort).err()
        };
        let mut newer = theirs;
        newer[4] += 1;
        let outcomes =
            [attempt([7; 128], 2, 0), attempt(newer, 2, 0), attempt(theirs, 1025, 0), attempt(theirs, 2, 1)];
        assert_eq!(outcomes, [INVALID_USAGE, INVALID_USAGE, INVALID_USAGE, REMOTE_ERROR].map(Some));
    });
    for words in ["rank 1: ", "has version 7", "1 to 1024 ranks", "joining was aborted"] {
        report.assert_says(words);
    }
}

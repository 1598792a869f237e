//! The GIN and RMA tables on every lane, when all goes well.

use nccl_sys::rma::{SIGNAL_ADD, SIGNAL_INCREMENT};
use putlane_tests::conformance::UNTOUCHED;
use putlane_tests::group::{WIDE_SIGNALS, assert_signals_were_whole};
use putlane_tests::lanes::{OnLane, on};
use putlane_tests::paths::built;
use putlane_tests::plugin::{Memory, ask_the_fake_driver, communicator, start};
use putlane_tests::process::{Report, Setup, children, count_entries, isolated};
use putlane_tests::ranks::{Job, in_ranks};
use putlane_tests::rma::{Coll, QUEUES, Table, Transfer, VERSIONS};
use putlane_tests::{assert_same, eventually, on_each_lane, on_each_lane_and_rdma, pattern};

const GIN_KERNELS: &str = "NCCL_SYM_GIN_KERNELS_ENABLE";

/// Each rank has a slot for its own data, and then one for each rank's. Its window is longer the higher its rank.
fn all_to_all(job: &Job, table: Table, coll: Coll, memory: Memory, sizes: &[usize]) {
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

fn each_table_moves_data(lane: OnLane) {
    let report = in_ranks(&lane.setup.set(GIN_KERNELS, "0"), 3, |job| {
        let _network = start();
        for table in VERSIONS.map(Table::start) {
            assert_eq!((table.devices(), table.properties()), (1, ("putlane-rma".into(), [7, 2, 4])));
            all_to_all(&job, table, table.join(&job), lane.memory, &[0, 1, 8, 9, 4097, 65536, 1_300_003]);
        }
    });
    assert!(report.sent_on(lane.data) >= 5 * 6 * 1_300_003, "{}", report.text);
}
on_each_lane_and_rdma!(each_table_moves_data);

#[test]
fn shareable_host_memory_is_mapped_and_cuda_malloc_memory_served() {
    in_ranks(&on("cuda").unwrap().setup, 2, |job| {
        for memory in [Memory::Shareable, Memory::Legacy] {
            let table = Table::start(14);
            all_to_all(&job, table, table.join(&job), memory, &[8, 300_000]);
        }
    });
}

#[test]
fn one_rank_is_a_group() {
    let table = || Table::start(17);
    in_ranks(&Setup::default().fake_gpu(), 1, |job| {
        all_to_all(&job, table(), table().join(&job), Memory::Vmm, &[8, 99])
    });
}

#[test]
fn thirty_two_ranks_exchange_data() {
    let table = || Table::start(17);
    in_ranks(&Setup::default(), 32, |job| {
        all_to_all(&job, table(), table().join(&job), Memory::Host, &[8, 5000])
    });
}

/// Eight ranks fill NCCL's queues to rank 0, and each counts its rounds in a byte of the queue's one signal. A round is
/// a long put and then a short one with the signal, so that nothing but the queue's order keeps the signal behind.
fn a_signal_follows_all_earlier_puts_of_its_queue(lane: OnLane) {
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
on_each_lane_and_rdma!(a_signal_follows_all_earlier_puts_of_its_queue);

fn a_sum_lands_whole(lane: OnLane) {
    const WATCHED: usize = 8;
    const SET_UP: &str = "the signals are zero";
    let report = in_ranks(&lane.setup.set("FAKE_CUDA_WATCH", WATCHED.to_string()), 2, |job| {
        let coll = Table::start(14).join(&job);
        let mut signals = coll.signals(lane.memory, 2);
        eprintln!("{SET_UP}");
        job.meet();
        for (before, sum) in [0].into_iter().chain(WIDE_SIGNALS).zip(WIDE_SIGNALS) {
            if job.rank == 0 {
                let request =
                    coll.put_signal(Transfer::nothing(1), signals.at(WATCHED), sum - before, SIGNAL_ADD);
                coll.wait(request.unwrap()).unwrap();
            } else {
                coll.await_word(&mut signals, WATCHED, sum);
            }
            job.meet();
        }
        coll.close().unwrap();
    });
    assert_signals_were_whole(&Report { text: report.text.rsplit(SET_UP).next().unwrap().into(), ..report });
}
on_each_lane!(a_sum_lands_whole: cuda cuda_by_kernel tcp_gpu);

#[test]
fn the_copy_kernel_stages_through_the_gpus_own_address_of_the_ring() {
    let setup = on("cuda_staged").unwrap().setup.set("FAKE_CUDA_MPS", "1").set("FAKE_CUDA_HOST_ALIAS", "1");
    in_ranks(&setup, 2, |job| {
        for memory in [Memory::Vmm, Memory::Legacy] {
            let table = Table::start(14);
            all_to_all(&job, table, table.join(&job), memory, &[64, 1_300_003]);
        }
    });
}

fn contexts_made() -> i32 {
    ask_the_fake_driver("fake_contexts_made")
}

/// The registrations are those that NCCL makes for its host calls at the first window. Rank 2 takes no part in the put.
fn only_the_ends_of_an_operation_make_a_context(lane: OnLane) {
    let report = in_ranks(&lane.setup, 3, |job| {
        let coll = Table::start(14).join(&job);
        let (mut signals, _for_graphs) = (coll.signals(Memory::Vmm, 1), coll.signals(Memory::Host, 1));
        let (mut data, _by_helper) = (coll.window(Memory::Vmm, 64), coll.window(Memory::Legacy, 64));
        assert_eq!((contexts_made(), children()), (0, vec![]));
        data.storage.write(0, &[job.rank as u8; 8]);
        job.meet();
        if job.rank == 0 {
            let transfer = Transfer { rank: 1, queue: 0, from: data.at(0), to: data.at(16), len: 8 };
            coll.wait(coll.put_signal(transfer, signals.at(0), 0, SIGNAL_INCREMENT).unwrap()).unwrap();
        } else if job.rank == 1 {
            coll.await_word(&mut signals, 0, 1);
            assert_eq!(data.word(16), 0);
        }
        job.meet();
        assert_eq!(contexts_made(), i32::from(job.rank < 2));
        coll.close().unwrap();
    });
    assert!(report.put_on(lane.data) >= 8, "{}", report.text);
}
on_each_lane!(only_the_ends_of_an_operation_make_a_context: cuda_by_kernel tcp_gpu);

/// It spares a kernel's first operation the wait.
#[test]
fn the_set_up_of_gin_makes_the_context() {
    contexts_after_the_set_up_of_gin(12, "22907", 1);
}

#[test]
fn a_release_that_sets_gin_up_unasked_gets_no_context() {
    contexts_after_the_set_up_of_gin(11, "22809", 0);
}

fn contexts_after_the_set_up_of_gin(version: u32, release: &str, expected: i32) {
    in_ranks(&Setup::default().fake_gpu().set("FAKE_NCCL_VERSION", release), 2, |job| {
        let (table, _network) = (Table::start(version), communicator(11));
        let coll = table.join(&job);
        let _signals = coll.signals(Memory::Vmm, 1);
        assert_eq!(contexts_made(), 0);
        let _sources_of_values = coll.window(Memory::Host, 8);
        assert_eq!(contexts_made(), expected);
        coll.close().unwrap();
    });
}

#[test]
fn the_setting_makes_the_context_at_the_first_window() {
    in_ranks(&Setup::default().fake_gpu().set("PUTLANE_RMA", "on"), 2, |job| {
        let coll = Table::start(14).join(&job);
        let _window = coll.window(Memory::Vmm, 64);
        assert_eq!(contexts_made(), 1);
        coll.close().unwrap();
    });
}

fn operations_allocate_nothing(lane: OnLane) {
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
on_each_lane!(operations_allocate_nothing: shm cuda cuda_by_kernel cuda_staged tcp system_ucx rdma rdma_gpudirect rdma_staged);

#[test]
fn life_cycles_leak_no_descriptor_and_no_thread() {
    in_ranks(&on("cuda").unwrap().setup, 2, |job| {
        let (_network, table) = (start(), Table::start(14));
        let cycle = |_| {
            all_to_all(&job, table, table.join(&job), Memory::Vmm, &[64]);
            let aborted = table.join(&job);
            let _open = (aborted.window(Memory::Vmm, 64), aborted.signals(Memory::Vmm, 1));
            aborted.close().unwrap();
        };
        let held = || (count_entries("/proc/self/fd"), count_entries("/proc/self/task"));
        (0..2).for_each(cycle);
        let before = held();
        (0..30).for_each(cycle);
        eventually(|| (held().0 <= before.0 && held().1 <= before.1).then_some(()));
    });
}

/// How many devices each table reports, with a communicator on our network or without.
fn offers(setup: Setup, has_network: bool, expected: i32) {
    isolated(&setup.by_default(GIN_KERNELS, "0").fake_gpu(), || {
        let context = putlane_platform::cuda::Context::primary(0).unwrap();
        let (_entered, _network) = (context.enter().unwrap(), has_network.then(start));
        assert_eq!(VERSIONS.map(|version| Table::start(version).devices()), [expected; 5]);
    });
}

macro_rules! offers {
    ($($name:ident: [$($variable:ident = $value:literal),*], $has_network:literal => $expected:literal;)*) => {
        $(#[test]
        fn $name() {
            offers(Setup::default()$(.set(stringify!($variable), $value))*, $has_network, $expected);
        })*
    };
}

offers! {
    a_device_is_offered_by_default: [NCCL_NET = "putlane"], true => 1;
    the_setting_withdraws_the_device: [PUTLANE_RMA = "off"], true => 0;
    another_named_network_gets_no_device: [NCCL_NET = "Socket", PUTLANE_RMA = "on"], true => 0;
    a_communicator_that_chose_another_network_gets_no_device: [], false => 0;
    host_buffers_get_no_device: [PUTLANE_BUFFERS = "host"], true => 0;
    host_buffers_get_a_device_on_request: [PUTLANE_BUFFERS = "host", PUTLANE_RMA = "on"], true => 1;
    a_job_too_large_for_a_group_gets_no_device: [WORLD_SIZE = "1025"], true => 0;
    an_exclusive_gpu_gets_no_device: [FAKE_CUDA_EXCLUSIVE = "1"], true => 0;
    gin_kernels_get_a_device_on_request: [NCCL_SYM_GIN_KERNELS_ENABLE = "1"], true => 1;
}

#[test]
fn no_device_moves_reduce_scatter_unasked() {
    let report = isolated(&Setup::default().set("PUTLANE_VERBOSE", "1"), || {
        let _network = start();
        assert_eq!([17, 14, 13, 12, 11].map(|version| Table::start(version).devices()), [0, 0, 0, 0, 1]);
    });
    report.assert_says("NCCL_SYM_GIN_KERNELS_ENABLE=0");
}

//! The safe Rust API between two processes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use putlane_api::{Buffer, Error, ErrorKind, Group, Handle, Import, LaneId, Map, MemoryKind, Signal, Window};
use putlane_platform::host::shareable;
use putlane_tests::collectives::the_safe_calls_give_exact_results;
use putlane_tests::group::{PATIENCE, WIDE_SIGNALS, assert_signals_were_whole, join, join_with_limit, swap};
use putlane_tests::hosts::Ucx;
use putlane_tests::process::{Setup, Side, isolated, signal, two_sided};
use putlane_tests::{assert_same, eventually, pattern};

const DATA: usize = 64;

fn import_the_other(side: &Side, map: &Map) -> Import {
    let mut handle = Handle([0; 256]);
    swap(side, &map.export().unwrap().0, &mut handle.0);
    Import::new(map.group(), &handle).unwrap()
}

fn allocate(kind: MemoryKind, len: usize) -> Buffer {
    if kind == MemoryKind::Gpu { Buffer::gpu(0, len) } else { Buffer::host(len) }.unwrap()
}

/// Each source is overwritten as soon as the API lets go of it.
fn borrowed_and_shared_sources_land(setup: &Setup, kind: MemoryKind, lane: LaneId) {
    const LONGEST: usize = 3 << 20;
    let report = two_sided(setup, setup, |side| {
        let group = join(&side);
        let (rank, other) = (group.rank() as u64, 1 - group.rank());
        let window = Window::register(&group, allocate(kind, DATA + LONGEST)).unwrap();
        let (target, mut shared) = (window.target(other).unwrap(), Arc::new(allocate(kind, LONGEST)));
        assert_eq!(target.lane(), lane);
        for (round, len) in (1..).zip([1, 4096, 4097, LONGEST].repeat(2)) {
            let (signal, mut bytes) = (Signal { offset: 0, value: round }, pattern(2 * round + rank, len));
            assert!(matches!(window.wait(signal, Duration::ZERO), Err(Error::TimedOut)));
            group.barrier().unwrap();
            if round <= 4 {
                target.put(DATA, &bytes, Some(signal)).unwrap();
            } else {
                Arc::get_mut(&mut shared).unwrap().write(0, &bytes).unwrap();
                let pending = target.try_put(DATA, &shared, 0..len, Some(signal)).unwrap();
                if round % 2 == 0 {
                    eventually(|| pending.is_done().unwrap().then_some(()));
                }
            }
            bytes.fill(0);
            Arc::get_mut(&mut shared).unwrap().write(0, &bytes).unwrap();
            window.wait(signal, PATIENCE).unwrap();
            window.read(DATA, &mut bytes).unwrap();
            assert_same(&bytes, &pattern(2 * round + 1 - rank, len));
        }
        window.deregister(PATIENCE).unwrap();
    });
    assert!(report.sent_on(lane.name()) > 4 * LONGEST as u64, "{}", report.text);
}

#[test]
fn puts_land_on_shm() {
    borrowed_and_shared_sources_land(&Setup::default(), MemoryKind::Host, LaneId::Shm);
}

#[test]
fn puts_land_on_tcp() {
    borrowed_and_shared_sources_land(
        &Setup::default().set("PUTLANE_LANES", "tcp"),
        MemoryKind::Host,
        LaneId::Tcp,
    );
}

/// The first put is too long for a batch, and the second for the sockets' buffers.
#[test]
fn a_put_waits_for_a_stopped_target_only_while_its_source_is_unread() {
    const LENGTHS: [usize; 2] = [50_000, 128 << 20];
    let setup = Setup::default().set("PUTLANE_LANES", "tcp");
    two_sided(&setup, &setup, |side| {
        let (group, mut peer) = (join_with_limit(&side, Duration::from_secs(5)), [0; 4]);
        let window = Window::register(&group, Buffer::host(DATA + LENGTHS[1]).unwrap()).unwrap();
        swap(&side, &std::process::id().to_le_bytes(), &mut peer);
        let arrived = Signal { offset: 0, value: 1 };
        let put_while_stopped = |bytes: &[u8]| {
            signal(u32::from_le_bytes(peer), libc::SIGSTOP);
            let put = window.target(0).unwrap().put(DATA, bytes, Some(arrived));
            signal(u32::from_le_bytes(peer), libc::SIGCONT);
            put.map_err(|error| error.kind())
        };
        if side.sends {
            assert_eq!(put_while_stopped(&pattern(1, LENGTHS[0])), Ok(()));
        } else {
            let mut bytes = vec![0; LENGTHS[0]];
            window.wait(arrived, PATIENCE).unwrap();
            window.read(DATA, &mut bytes).unwrap();
            assert_same(&bytes, &pattern(1, LENGTHS[0]));
        }
        side.meet();
        if side.sends {
            assert_eq!(put_while_stopped(&vec![0; LENGTHS[1]]), Err(Some(ErrorKind::Remote)));
            assert!(group.flush(PATIENCE).is_err());
        }
        side.meet();
    });
}

#[test]
fn puts_land_on_ucx() {
    if Ucx::System.prefix().is_some() {
        borrowed_and_shared_sources_land(
            &Setup::default().set("PUTLANE_LANES", "ucx"),
            MemoryKind::Host,
            LaneId::Ucx,
        );
    }
}

#[test]
fn puts_land_on_cuda() {
    borrowed_and_shared_sources_land(&Setup::default().fake_gpu(), MemoryKind::Gpu, LaneId::Cuda);
}

#[test]
fn puts_land_on_cuda_staged() {
    let setup = Setup::default().fake_gpu().set("PUTLANE_LANES", "cuda-staged,shm");
    borrowed_and_shared_sources_land(&setup, MemoryKind::Gpu, LaneId::CudaStaged);
}

fn a_relayed_signal_lands_whole(setup: Setup) {
    let setup = setup.fake_gpu().set("FAKE_CUDA_WATCH", "8");
    assert_signals_were_whole(&two_sided(&setup, &setup, |side| {
        let window = Window::register(&join(&side), allocate(MemoryKind::Gpu, 16)).unwrap();
        for signal in WIDE_SIGNALS.map(|value| Signal { offset: 8, value }) {
            if side.sends {
                window.target(0).unwrap().put(0, &[], Some(signal)).unwrap();
            } else {
                window.wait(signal, PATIENCE).unwrap();
            }
            side.meet();
        }
        window.deregister(PATIENCE).unwrap();
    }));
}

#[test]
fn a_staged_signal_lands_whole() {
    a_relayed_signal_lands_whole(Setup::default().set("PUTLANE_LANES", "cuda-staged,shm"));
}

#[test]
fn a_signal_from_the_network_lands_whole_under_mps() {
    a_relayed_signal_lands_whole(Setup::default().set("PUTLANE_LANES", "tcp").set("FAKE_CUDA_MPS", "1"));
}

/// The reads and the gets go to odd addresses, and the puts and the writes come from such.
#[test]
fn racing_threads_see_whole_words() {
    const LEN: usize = 8 * 1021;
    isolated(&Setup::default(), || {
        let group = Group::join(0, 1, PATIENCE, |ours, all| {
            all.copy_from_slice(ours);
            Ok(())
        })
        .unwrap();
        let window = Window::register(&group, Buffer::host(LEN).unwrap()).unwrap();
        let (target, began) = (window.target(0).unwrap(), Instant::now());
        let rounds = || (0usize..).take_while(|_| began.elapsed() < Duration::from_secs(1));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for round in rounds() {
                    let bytes = &[round as u8; LEN + 3][3..];
                    if round % 2 == 0 { target.put(0, bytes, None) } else { window.write(0, bytes) }.unwrap();
                }
            });
            for round in rounds() {
                let bytes = &mut [0; LEN + 5][5..];
                if round % 2 == 0 { window.read(0, bytes) } else { target.get(0, bytes) }.unwrap();
                assert_eq!(bytes.chunks(8).find(|word| **word != [word[0]; 8]), None);
            }
        });
    });
}

#[test]
fn a_member_leaves_with_its_last_object_and_gives_everything_back() {
    let entries = |path| std::fs::read_dir(path).unwrap().count();
    two_sided(&Setup::default(), &Setup::default(), |side| {
        let before = (entries("/proc/self/fd"), entries("/proc/self/task"));
        let map = Map::new(&join(&side), Buffer::host(8).unwrap()).unwrap();
        let import = import_the_other(&side, &map);
        import.target().unwrap().put(0, b"outlives", None).unwrap();
        map.group().barrier().unwrap();
        let mut landed = [0; 8];
        map.read(0, &mut landed).unwrap();
        assert_eq!(&landed, b"outlives");
        if side.sends {
            let error = map.group().barrier().unwrap_err();
            assert!(error.to_string().contains("rank 0 has left"), "{error}");
        }
        drop((map, import));
        eventually(|| ((entries("/proc/self/fd"), entries("/proc/self/task")) == before).then_some(()));
    });
}

#[test]
fn a_signal_needs_an_aligned_map_and_its_refusal_changes_nothing() {
    two_sided(&Setup::default(), &Setup::default(), |side| {
        let (group, mut private) = (join(&side), [0u64; 4]);
        // The peer maps the first kind of memory, and relays its puts into the second.
        for memory in [shareable::allocate(32).unwrap(), private.as_mut_ptr().cast()] {
            for (shift, expected, word) in [(4, Err(Some(ErrorKind::Argument)), 0), (0, Ok(()), 7)] {
                // SAFETY: the memory outlives the map.
                let map = unsafe { Map::new_raw(&group, memory.add(shift), 24) }.unwrap();
                let put = import_the_other(&side, &map).target().unwrap().put(
                    0,
                    &[],
                    Some(Signal { offset: 8, value: 7 }),
                );
                assert_eq!(put.map_err(|error| error.kind()), expected);
                group.barrier().unwrap();
                // SAFETY: the barriers keep the peer's put away from this read.
                assert_eq!(unsafe { memory.cast::<[u64; 4]>().read() }, [0, word, 0, 0]);
                group.barrier().unwrap();
            }
        }
    });
}

#[test]
fn collectives_are_exact_for_every_type_and_operation() {
    the_safe_calls_give_exact_results(&Setup::default().fake_gpu(), MemoryKind::Gpu, 1000);
}

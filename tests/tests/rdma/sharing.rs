//! Many connections on the same workers, and what the end of one does to the others.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use nccl_sys::REMOTE_ERROR;
use nccl_sys::host::Plugin;
use nccl_sys::net::HANDLE_BYTES;
use putlane_tests::conformance::{End, Slice, UNTOUCHED};
use putlane_tests::plugin::Memory::{self, Host, Vmm};
use putlane_tests::plugin::{Comm, start, transfer};
use putlane_tests::process::{Setup, die, isolated, signal, status_kib, two_sided};
use putlane_tests::ranks::{Job, in_ranks_with_a_death};
use putlane_tests::rdma::{GpuAccess, accounted_for, on_adapter, with_gpu};
use putlane_tests::{assert_same, eventually, pattern, stream};

/// What an end locks that has a worker of its own.
const PRIVATE_WORKER_KIB: usize = 15 << 10;

/// This process's objects of one kind, as the kernel lists them.
fn in_kernel(kind: &str, words: &str) -> usize {
    let listing = Command::new("rdma").args(["resource", "show", kind]).output().unwrap().stdout;
    // It names the thread that has made each.
    let is_ours = |line: &str| {
        let thread = line.split_once(" pid ").and_then(|(_, rest)| rest.split(' ').next());
        thread.is_some_and(|thread| Path::new("/proc/self/task").join(thread).exists())
    };
    String::from_utf8_lossy(&listing).lines().filter(|line| line.contains(words) && is_ours(line)).count()
}

/// Each has one queue pair for datagrams.
fn workers() -> usize {
    in_kernel("qp", " type UD ")
}

/// Makes connections to the ranks in `to` and from those in `from`, all at once. They are accepted in reverse order.
fn connect<'a>(
    plugin: &'a Plugin,
    job: &Job,
    to: &[usize],
    from: &[usize],
) -> (Vec<Comm<'a>>, Vec<Comm<'a>>) {
    let mut handles = vec![[0; HANDLE_BYTES]; from.len()];
    let listeners: Vec<_> = handles.iter_mut().map(|handle| plugin.listen(0, handle).unwrap()).collect();
    let invited = job.allgather(&from.iter().map(|&rank| rank as u8).collect::<Vec<_>>());
    let all_handles = job.allgather(handles.as_flattened());
    let mut ours: Vec<_> = (0..job.ranks)
        .map(|rank| {
            all_handles[rank]
                .as_chunks()
                .0
                .iter()
                .zip(&invited[rank])
                .filter(|(_, guest)| **guest as usize == job.rank)
        })
        .collect();
    let mut handles: Vec<[u8; HANDLE_BYTES]> = to.iter().map(|&rank| *ours[rank].next().unwrap().0).collect();
    let (mut senders, mut receivers) = (vec![None; to.len()], vec![None; from.len()]);
    eventually(|| {
        for (sender, handle) in senders.iter_mut().zip(&mut handles) {
            *sender = sender.or_else(|| plugin.connect(0, handle).unwrap());
        }
        for (receiver, &listener) in receivers.iter_mut().zip(&listeners).rev() {
            // SAFETY: the listener is open.
            *receiver = receiver.or_else(|| unsafe { plugin.accept(listener) }.unwrap());
        }
        senders.iter().chain(&receivers).all(Option::is_some).then_some(())
    });
    // SAFETY: each listener is open, and is not used again.
    listeners.into_iter().for_each(|listener| unsafe { plugin.close_listen(listener) }.unwrap());
    let comms = |ends: Vec<Option<_>>, sends| {
        ends.into_iter().map(|raw| Comm::new(plugin, raw.unwrap(), sends, None)).collect()
    };
    (comms(senders, true), comms(receivers, false))
}

/// Moves one verified message on each connection. Both sides must list the same ones.
fn use_all(senders: &mut [Comm], receivers: &mut [Comm], len: usize) {
    let post = |comm: &mut Comm| {
        let buffer = comm.buffer(len);
        (buffer, comm.receive(&[buffer]))
    };
    let posted: Vec<(Slice, usize)> = receivers.iter_mut().map(post).collect();
    let mut sizes = vec![None; receivers.len()];
    let mut poll = |receivers: &mut [Comm]| {
        for ((comm, &(_, request)), size) in receivers.iter_mut().zip(&posted).zip(&mut sizes) {
            *size = size.take().or_else(|| comm.test(request).unwrap());
        }
        sizes.iter().all(Option::is_some)
    };
    poll(receivers);
    for (seed, comm) in senders.iter_mut().enumerate() {
        let buffer = comm.buffer(len);
        comm.write(buffer, &pattern(seed as u64, len));
        let request =
            eventually(|| comm.try_send(buffer).unwrap().or_else(|| poll(receivers).then_some(0).and(None)));
        comm.wait(request);
        comm.release(buffer);
    }
    eventually(|| poll(receivers).then_some(()));
    for (seed, (comm, (buffer, _))) in receivers.iter_mut().zip(posted).enumerate() {
        comm.expect_pattern(buffer, seed);
        comm.release(buffer);
    }
}

#[test]
fn two_hundred_and_fifty_six_connections_share_two_workers_and_close_one_by_one() {
    const EACH_WAY: usize = 128;
    let Some(setup) = on_adapter() else { return };
    accounted_for(|| {
        putlane_tests::ranks::in_ranks(&setup, 2, |job| {
            let (plugin, peers) = (start(), [1 - job.rank; EACH_WAY]);
            let (mut senders, mut receivers) = connect(&plugin, &job, &peers, &peers);
            use_all(&mut senders, &mut receivers, 100_000);
            let locked = status_kib("VmPin:");
            eprintln!("figure: {} ends have {} workers and lock {locked} KiB", 2 * EACH_WAY, workers());
            assert!(workers() == 2 && locked <= 2 * EACH_WAY * PRIVATE_WORKER_KIB / 10);
            // If UCX had paired an endpoint with that of another connection, this would cut one that is left.
            while senders.len() > 1 {
                job.meet();
                for comms in [&mut senders, &mut receivers] {
                    let mut keeps = [true, false].into_iter().cycle();
                    comms.retain(|_| keeps.next().unwrap());
                }
                job.meet();
                use_all(&mut senders, &mut receivers, 40_000);
            }
            job.meet();
            drop((senders, receivers));
            assert_eq!(workers(), 0);
        })
    });
}

#[test]
fn connections_share_a_registration() {
    let Some(setup) = with_gpu(GpuAccess::PeerMemory) else { return };
    isolated(&setup, || {
        let plugin = start();
        let mut pairs: Vec<_> = (0..8).map(|_| Comm::pair(&plugin)).collect();
        let (sender, receiver) = &mut pairs[0];
        let (from, to) = (sender.buffer(1 << 20), receiver.buffer(1 << 20));
        transfer(sender, from, receiver, to, 1);
        let pool = putlane_tests::storage::Storage::new(Vmm, 8 << 20);
        let before = in_kernel("mr", " mrlen 8388608 ");
        // SAFETY: the comms are open, and the pool outlives its registrations.
        unsafe {
            let register =
                |comm: &Comm| plugin.register(comm.raw, pool.address() as _, 8 << 20, pool.kind()).unwrap();
            let handles: Vec<_> = pairs
                .iter()
                .flat_map(|(one, other)| [one, other])
                .map(|comm| (comm.raw, register(comm)))
                .collect();
            assert_eq!(in_kernel("mr", " mrlen 8388608 "), before + 1);
            handles.into_iter().for_each(|(comm, memory)| plugin.deregister(comm, memory).unwrap());
        }
        assert_eq!(in_kernel("mr", " mrlen 8388608 "), before);
    });
}

#[test]
fn a_killed_peer_harms_no_other_connection() {
    const LEN: usize = 1 << 20;
    let Some(setup) = on_adapter() else { return };
    in_ranks_with_a_death(&setup, 3, |mut job| {
        let (plugin, peers): (_, &[usize]) = (start(), if job.rank == 0 { &[1, 2] } else { &[0] });
        let (mut senders, mut receivers) = connect(&plugin, &job, peers, peers);
        let ids = job.allgather(&std::process::id().to_le_bytes());
        if job.rank == 2 {
            let (from, to) = (senders[0].buffer(LEN), receivers[0].buffer(LEN));
            let _posted = [(); 16].map(|()| receivers[0].receive(&[to]));
            receivers[0].test(_posted[0]).unwrap();
            senders[0].send(from);
            std::thread::sleep(putlane_tests::patience(60));
            die();
        }
        let mut open = None;
        if job.rank == 0 {
            let (from, to) = (senders[1].buffer(LEN), receivers[1].buffer(LEN));
            let receives = [(); 2].map(|()| receivers[1].receive(&[to]));
            receivers[1].test(receives[0]).unwrap();
            let first = senders[1].send(from);
            senders[1].wait(first);
            signal(u32::from_le_bytes(ids[2][..].try_into().unwrap()), libc::SIGKILL);
            // These puts stay in the shared worker's queues, since nobody answers them.
            std::thread::sleep(Duration::from_millis(200));
            let sends = [(); 8].map(|()| senders[1].try_send(from).unwrap());
            open = Some((sends.into_iter().flatten().last().unwrap(), receives[1]));
        }
        job.ranks = 2;
        use_all(&mut senders[..1], &mut receivers[..1], LEN);
        if let Some((send, receive)) = open {
            assert_eq!(eventually(|| senders[1].test(send).transpose()), Err(REMOTE_ERROR));
            assert_eq!(eventually(|| receivers[1].test(receive).transpose()), Err(REMOTE_ERROR));
        }
        for round in 0..20 {
            senders.truncate(if round < 10 { 2 } else { 1 });
            receivers.truncate(senders.len());
            use_all(&mut senders[..1], &mut receivers[..1], LEN);
        }
        job.meet();
    });
}

/// The buffer stays registered through another connection, so only the end of its own can stop the puts.
fn a_deregistration_stops_its_puts_and_no_others(setup: Option<Setup>, memory: Memory) {
    const LEN: usize = 4 << 20;
    let Some(setup) = setup else { return };
    let report = two_sided(&setup, &setup, |side| {
        let plugin = start();
        let (mut doomed, mut other) =
            (Comm::open(&plugin, &side, memory), Comm::open(&plugin, &side, memory));
        let buffer = doomed.buffer(LEN);
        if side.sends {
            doomed.write(buffer, &vec![1; LEN]);
            let mut put = || {
                let requests = [(); 8].map(|()| eventually(|| doomed.try_send(buffer).transpose()));
                requests.into_iter().try_for_each(|request| {
                    eventually(|| request.and_then(|id| doomed.test(id)).transpose()).map(drop)
                })
            };
            assert_eq!(eventually(|| put().err()), REMOTE_ERROR);
            side.meet();
        } else {
            let (part, kind) = (doomed.part(buffer), if memory == Host { 1 } else { 2 });
            // SAFETY: the comm is open, and the storage outlives the registration.
            let kept = unsafe { plugin.register(other.raw, part.data, LEN, kind) }.unwrap();
            let requests = [(); 32].map(|()| doomed.receive(&[buffer]));
            doomed.wait(requests[0]);
            doomed.deregister(buffer);
            doomed.write(buffer, &vec![UNTOUCHED; LEN]);
            side.meet();
            assert_same(&doomed.read(buffer), &vec![UNTOUCHED; LEN]);
            // SAFETY: the comm is open, and `kept` is its own registration.
            unsafe { plugin.deregister(other.raw, kept) }.unwrap();
        }
        stream::run(&mut other, side.sends, 1, 20, 100, drop).unwrap();
    });
    report.assert_says("memory was deregistered while a request was using it");
}

#[test]
fn a_deregistration_in_mid_put_harms_no_other_connection() {
    a_deregistration_stops_its_puts_and_no_others(on_adapter(), Host);
}

#[test]
fn a_deregistration_in_mid_put_harms_no_other_connection_with_gpudirect() {
    a_deregistration_stops_its_puts_and_no_others(with_gpu(GpuAccess::PeerMemory), Vmm);
}

#[test]
fn threads_drive_connections_of_one_worker_side_by_side() {
    let Some(setup) = on_adapter() else { return };
    accounted_for(|| {
        two_sided(&setup, &setup, |side| {
            let (plugin, turn) = (start(), std::sync::Mutex::new(0));
            let connect_and_stream = || {
                let mut seed = turn.lock().unwrap();
                *seed += 1;
                let (mut comm, ours) = (Comm::open(&plugin, &side, Host), *seed);
                drop(seed);
                stream::run(&mut comm, side.sends, ours, 18, 200, drop).unwrap();
            };
            std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(connect_and_stream)));
        })
    });
}

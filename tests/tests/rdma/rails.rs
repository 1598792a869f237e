//! Two adapters, fused into one device.

use putlane_tests::conformance::{CASES, End};
use putlane_tests::plugin::Memory::{self, Host, Vmm};
use putlane_tests::plugin::{Comm, start};
use putlane_tests::process::{Setup, two_sided};
use putlane_tests::rdma::{GpuAccess, on_adapter, packets_sent, with_gpu};
use putlane_tests::{eventually, stream};

const ADAPTERS: [&str; 2] = ["rxe0", "rxe1"];

fn with_both(setup: Option<Setup>) -> Option<Setup> {
    Some(setup?.set("NCCL_IB_HCA", ADAPTERS.join(",")))
}

/// Streams messages of up to `1 << bits` bytes, and returns the part of the packets that the second adapter sent.
fn share_of_the_second(setup: &Setup, memory: Memory, bits: u32, is_receiver_fused: bool) -> f64 {
    let before = ADAPTERS.map(packets_sent);
    let report = two_sided(setup, setup, |side| {
        let plugin = start();
        let device = if side.sends || is_receiver_fused { plugin.fuse(&[0, 1]).unwrap().unwrap() } else { 0 };
        stream::run(&mut Comm::open_on(&plugin, device, &side, memory), side.sends, 1, bits, 600, drop)
            .unwrap();
    });
    let [first, second] = [0, 1].map(|rail| packets_sent(ADAPTERS[rail]).unwrap() - before[rail].unwrap());
    assert!(first + second >= report.sent_on("ucx") / 4096, "{}", report.text);
    eprintln!("{} MiB in {first} and {second} packets", report.sent_on("ucx") >> 20);
    second as f64 / (first + second) as f64
}

fn is_shared_evenly(setup: Option<Setup>, memory: Memory) {
    let Some(setup) = with_both(setup) else { return };
    let share = share_of_the_second(&setup, memory, 22, true);
    assert!((0.4..0.6).contains(&share), "{share}");
}

#[test]
fn each_adapter_carries_half_of_a_host_stream() {
    is_shared_evenly(on_adapter(), Host);
}

#[test]
fn each_adapter_carries_half_of_a_gpu_stream() {
    is_shared_evenly(with_gpu(GpuAccess::PeerMemory), Vmm);
}

#[test]
fn each_adapter_carries_half_of_a_staged_stream() {
    is_shared_evenly(with_gpu(GpuAccess::None), Vmm);
}

#[test]
fn a_peer_with_one_adapter_gets_one_rail() {
    let Some(setup) = with_both(on_adapter()) else { return };
    let share = share_of_the_second(&setup, Host, 19, false);
    assert!(share < 0.01, "{share}");
}

#[test]
fn a_fused_device_conforms_and_flushes_every_rail() {
    let Some(setup) = with_both(with_gpu(GpuAccess::PeerMemory)) else { return };
    two_sided(&setup, &setup, |side| {
        let plugin = start();
        let device = plugin.fuse(&[0, 1]).unwrap().unwrap();
        for (_, case) in CASES {
            case(&mut Comm::open_on(&plugin, device, &side, Vmm), side.sends);
        }
        let mut comm = Comm::open_on(&plugin, device, &side, Vmm);
        let buffer = comm.buffer(8);
        for _ in (0..3).filter(|_| !side.sends) {
            let before = ADAPTERS.map(packets_sent);
            // SAFETY: the comm is open and the buffer registered.
            let flush = unsafe { plugin.flush(comm.raw, comm.part(buffer)) }.unwrap().unwrap();
            eventually(|| comm.test(flush as usize).unwrap());
            assert!([0, 1].iter().all(|&rail| packets_sent(ADAPTERS[rail]) > before[rail]));
        }
        side.meet();
    });
}

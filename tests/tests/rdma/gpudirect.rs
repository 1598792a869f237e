//! GPU buffers, on the fake driver. A made-up module lets the adapter reach them.

use nccl_sys::net::{Opaque, PTR_CUDA, PTR_HOST};
use nccl_sys::rma::PTR_DMABUF;
use putlane_platform::cuda::Context;
use putlane_tests::conformance::{End, every_size_arrives_and_nothing_beside_it};
use putlane_tests::plugin::Memory::{self, Host, Legacy, Vmm};
use putlane_tests::plugin::{Comm, ask_the_fake_driver, conform, start};
use putlane_tests::process::{Report, children, isolated, two_sided};
use putlane_tests::rdma::{GpuAccess, accounted_for, packets_sent, with_gpu};
use putlane_tests::storage::Storage;
use putlane_tests::{eventually, stream};

const ALL_PAIRINGS: [(Memory, Memory); 4] = [(Vmm, Vmm), (Host, Vmm), (Legacy, Host), (Host, Host)];
const STAGED: &str = "GPU buffers are staged on their way to the adapter";

fn copies() -> usize {
    ask_the_fake_driver("fake_streamed_copies")
}

/// The tests' own reads and writes use no stream, and so are not counted.
fn assert_nothing_was_copied() {
    let (contexts, pinned) = (
        ask_the_fake_driver::<i32>("fake_contexts_made"),
        ask_the_fake_driver::<usize>("fake_registered_bytes"),
    );
    assert_eq!((copies(), contexts, pinned, children()), (0, 0, 0, vec![]));
}

fn conforms_without_a_copy(access: GpuAccess) {
    let Some(setup) = with_gpu(access) else { return };
    let report = accounted_for(|| {
        two_sided(&setup, &setup, |side| {
            // NCCL's threads have the application's context current.
            let context = Context::primary(0).unwrap();
            let _entered = context.enter().unwrap();
            conform(&side, &ALL_PAIRINGS);
            assert_nothing_was_copied();
        })
    });
    report.assert_lanes(&["ucx"]);
    assert!(!report.text.contains(STAGED), "{}", report.text);
}

#[test]
fn every_pairing_conforms_without_a_copy_by_peer_memory() {
    conforms_without_a_copy(GpuAccess::PeerMemory);
}

#[test]
fn every_pairing_conforms_without_a_copy_by_dma_buf() {
    conforms_without_a_copy(GpuAccess::DmaBuf);
}

#[test]
fn every_pairing_conforms_where_the_adapter_cannot_reach_the_gpu() {
    let Some(setup) = with_gpu(GpuAccess::None) else { return };
    accounted_for(|| two_sided(&setup, &setup, |side| conform(&side, &ALL_PAIRINGS[..3])))
        .assert_says("nvidia_peermem is not loaded");
}

/// The other side must make no copy all the same.
fn one_side_stages(is_sender: bool) -> Option<Report> {
    const LEN: usize = 8 << 20;
    let direct = with_gpu(GpuAccess::PeerMemory)?;
    let refused = direct.clone().set("FAKE_PEER_MEMORY_FULL", "1");
    let (sender, receiver) = if is_sender { (&refused, &direct) } else { (&direct, &refused) };
    Some(accounted_for(|| {
        two_sided(sender, receiver, |side| {
            let plugin = start();
            let mut comm = Comm::open(&plugin, &side, Vmm);
            comm.pass_message(side.sends, LEN);
            let pieces = copies();
            every_size_arrives_and_nothing_beside_it(&mut comm, side.sends);
            stream::run(&mut comm, side.sends, 1, 21, 60, drop).unwrap();
            if side.sends == is_sender {
                assert!((8..=16).contains(&pieces), "{LEN} bytes took {pieces} copies");
            } else {
                assert_nothing_was_copied();
            }
        })
    }))
}

#[test]
fn a_source_that_is_refused_is_staged_in_large_pieces() {
    one_side_stages(true).inspect(|report| report.assert_says(STAGED));
}

#[test]
fn a_destination_that_is_refused_is_staged_in_large_pieces() {
    one_side_stages(false).inspect(|report| report.assert_says(STAGED));
}

fn flushes_by_a_read(access: GpuAccess) {
    let Some(setup) = with_gpu(access) else { return };
    two_sided(&setup, &setup, |side| {
        let plugin = start();
        for memory in [Host, Vmm] {
            let mut comm = Comm::open(&plugin, &side, memory);
            let buffer = comm.pass_message(side.sends, 100_000);
            side.meet();
            for _ in (0..3).filter(|_| !side.sends) {
                let before = packets_sent("rxe0").unwrap();
                // SAFETY: the comm is open and the buffer registered.
                let flushes =
                    [(); 32].map(|()| unsafe { plugin.flush(comm.raw, comm.part(buffer)) }.unwrap());
                assert_eq!(flushes.map(|flush| flush.is_some()), [memory == Vmm; 32]);
                for flush in flushes.into_iter().flatten().rev() {
                    eventually(|| comm.test(flush as usize).unwrap());
                }
                // Each read is a request and a response.
                assert!(memory == Host || packets_sent("rxe0").unwrap() >= before + 2 * 32);
            }
            side.meet();
        }
        assert_nothing_was_copied();
    });
}

#[test]
fn a_flush_is_a_read_through_the_adapter_by_peer_memory() {
    flushes_by_a_read(GpuAccess::PeerMemory);
}

#[test]
fn a_flush_is_a_read_through_the_adapter_by_dma_buf() {
    flushes_by_a_read(GpuAccess::DmaBuf);
}

#[test]
fn memory_that_comes_with_a_dma_buf_is_written() {
    let Some(setup) = with_gpu(GpuAccess::DmaBuf) else { return };
    two_sided(&setup, &setup, |side| {
        let (mut storage, plugin) = (Storage::new(Vmm, 4096), start());
        let mut comm = Comm::open(&plugin, &side, Vmm);
        let buffer = comm.buffer(4096);
        if side.sends {
            return comm.send_pattern(buffer, 1);
        }
        // SAFETY: the comm is open, and the storage outlives its registration.
        unsafe {
            let data = storage.address() as Opaque;
            let memory = plugin.register_dma_buf(comm.raw, data, 4096, 0).unwrap().unwrap();
            let part = nccl_sys::host::Part { data, memory, ..comm.part(buffer) };
            let request = eventually(|| plugin.receive(comm.raw, &[part], false).unwrap());
            comm.wait(request as usize);
            plugin.deregister(comm.raw, memory).unwrap();
        }
        assert_eq!(storage.read(0, 4096), putlane_tests::pattern(1, 4096));
        assert_nothing_was_copied();
    });
}

/// By default there are no GPU buffers unless the adapter reaches them.
fn offers(access: GpuAccess, setting: (&str, &str), expected: i32) {
    let Some(setup) = with_gpu(access) else { return };
    let setup = setup.set("PUTLANE_LANES", "cuda,ucx");
    isolated(&setup.set(setting.0, setting.1), || {
        let context = Context::primary(0).unwrap();
        let _entered = context.enter().unwrap();
        assert_eq!(start().properties(0).unwrap().ptr_support, PTR_HOST | expected);
        assert_nothing_was_copied();
    });
}

macro_rules! offers {
    ($($name:ident: $access:ident, $variable:ident = $value:literal => $expected:expr;)*) => {
        $(#[test]
        fn $name() {
            offers(GpuAccess::$access, (stringify!($variable), $value), $expected);
        })*
    };
}

offers! {
    peer_memory_brings_gpu_buffers: PeerMemory, PUTLANE_GPUDIRECT = "on" => PTR_CUDA;
    dma_buf_brings_gpu_buffers: DmaBuf, PUTLANE_GPUDIRECT = "on" => PTR_CUDA | PTR_DMABUF;
    without_either_there_are_host_buffers: None, PUTLANE_GPUDIRECT = "on" => 0;
    our_setting_turns_gpudirect_off: PeerMemory, PUTLANE_GPUDIRECT = "off" => 0;
    the_setting_of_ucx_turns_gpudirect_off: PeerMemory, UCX_IB_GPU_DIRECT_RDMA = "n" => 0;
    the_setting_of_nccl_turns_dma_buf_off: DmaBuf, NCCL_DMABUF_ENABLE = "0" => 0;
    a_failed_trial_leaves_host_buffers: PeerMemory, FAKE_PEER_MEMORY_FULL = "1" => 0;
}

//! GPU buffers are as right as host buffers: the program's memory is kept out, and nothing hangs or lands late.

use nccl_sys::REMOTE_ERROR;
use nccl_sys::host::Part;
use nccl_sys::net::{Opaque, PTR_CUDA};
use putlane_platform::cuda::Context;
use putlane_tests::conformance::{End, Slice};
use putlane_tests::lanes::OnLane;
use putlane_tests::needs::may_unshare;
use putlane_tests::plugin::{Comm, Memory, ask_the_fake_driver, communicator, start, transfer};
use putlane_tests::process::{Setup, children, isolated, two_sided};
use putlane_tests::rdma::with_made_up_adapters;
use putlane_tests::{eventually, on_each_lane, pattern};

use super::asking_for_gpu_buffers;

const POOL: usize = 8 << 20;
/// NCCL's buffers for the three protocols, in the order in which it registers them.
const PROTOCOL_BUFFERS: [usize; 3] = [512 << 10, 4_915_200, 4 << 20];

fn has_handle(comm: &Comm, buffer: Slice) -> bool {
    !comm.part(buffer).memory.is_null()
}

#[test]
fn nccl_gets_handles_for_its_own_buffers_and_none_for_the_programs() {
    isolated(&asking_for_gpu_buffers(), || {
        let plugin = communicator(12);
        for own in [&[POOL][..], &PROTOCOL_BUFFERS] {
            let (mut sender, mut receiver) = Comm::pair(&plugin);
            let [from, to] = [&mut sender, &mut receiver].map(|comm| {
                comm.memory = Memory::Vmm;
                let buffers: Vec<_> = own.iter().map(|&len| comm.buffer(len)).collect();
                assert!(buffers.iter().all(|&buffer| has_handle(comm, buffer)));
                for (memory, len) in [(Memory::Vmm, POOL), (Memory::Legacy, 4 << 20), (Memory::Legacy, 100)] {
                    comm.memory = memory;
                    let programs = comm.buffer(len);
                    assert!(!has_handle(comm, programs), "{len} bytes of {memory:?} behind {own:?}");
                }
                buffers[own.len() - 1].part(0, 100_000)
            });
            transfer(&mut sender, from, &mut receiver, to, 1);
        }
        assert!(children().is_empty(), "no helper is started for memory that is never copied");
    });
}

#[test]
fn the_pool_of_a_rank_that_shares_the_connection_works_without_a_handle() {
    if !may_unshare() {
        return;
    }
    let card = with_made_up_adapters(&[["mlx5_0", "InfiniBand", "/nowhere"]]);
    isolated(&asking_for_gpu_buffers().within(&card), || {
        let plugin = communicator(12);
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        (sender.memory, receiver.memory) = (Memory::Vmm, Memory::Vmm);
        let (_first, further, to) = (sender.buffer(POOL), sender.buffer(POOL), receiver.buffer(POOL));
        assert!(!has_handle(&sender, further), "it might be the program's");
        transfer(&mut sender, further.part(4096, 100_000), &mut receiver, to, 1);
        sender.deregister(further);
        assert!(sender.try_send(further.part(0, 8)).is_err(), "it has been let go");
    });
}

#[test]
fn a_helper_that_cannot_start_leaves_the_copies_to_the_second_context() {
    let report = isolated(&asking_for_gpu_buffers(), || {
        let context = Context::primary(0).unwrap();
        let (_entered, plugin) = (context.enter().unwrap(), communicator(12));
        assert_ne!(plugin.properties(0).unwrap().ptr_support & PTR_CUDA, 0);
        // SAFETY: no other thread reads the environment meanwhile.
        unsafe { std::env::set_var("FAKE_CUDA_REFUSE", "cuCtxCreate_v2") };
        let (mut sender, _receiver) = Comm::pair(&plugin);
        sender.memory = Memory::Legacy;
        let pool = sender.buffer(POOL);
        assert!(has_handle(&sender, pool) && children().is_empty());
    });
    report.assert_says("cudaMalloc memory is copied without the helper");
}

#[test]
fn the_helper_sees_our_gpus_whatever_the_program_has_set_since() {
    isolated(
        &Setup::default().fake_gpu().set("FAKE_CUDA_DEVICES", "21").set("CUDA_VISIBLE_DEVICES", "7"),
        || {
            let plugin = start();
            let (mut sender, _receiver) = Comm::pair(&plugin);
            sender.memory = Memory::Legacy;
            sender.buffer(1000);
            let environment = std::fs::read_to_string(format!("/proc/{}/environ", children()[0])).unwrap();
            let expected = "CUDA_VISIBLE_DEVICES=GPU-32323232-3232-3232-3232-323232323232,GPU-31313131-3131-3131-3131-313131313131";
            assert!(environment.split('\0').any(|variable| variable == expected), "{environment}");
        },
    );
}

/// The driver copies managed memory under the lock of the application's context.
#[test]
fn managed_memory_is_copied_by_the_cpu() {
    const LEN: usize = 100_000;
    let report = isolated(&Setup::default().fake_gpu(), || {
        let context = Context::primary(0).unwrap();
        let (_entered, plugin, mut data) = (context.enter().unwrap(), start(), std::ptr::null_mut());
        let (sender, mut receiver) = Comm::pair(&plugin);
        let to = receiver.buffer(LEN);
        let receive = receiver.receive(&[to]);
        // SAFETY: the fake driver's managed memory is the CPU's too, and is never freed. The comm is open.
        unsafe {
            let driver = libloading::Library::new("libcuda.so.1").unwrap();
            assert_eq!(
                driver.get::<extern "C" fn(&mut Opaque, usize) -> i32>("cuMemAllocManaged").unwrap()(
                    &mut data, LEN
                ),
                0
            );
            data.copy_from(pattern(1, LEN).as_ptr().cast(), LEN);
            let part = Part {
                data,
                len: LEN,
                tag: 0,
                memory: plugin.register(sender.raw, data, LEN, PTR_CUDA).unwrap(),
            };
            let send = eventually(|| plugin.send(sender.raw, part).unwrap());
            eventually(|| plugin.test(send).unwrap());
        }
        assert_eq!(receiver.wait(receive), [LEN]);
        receiver.expect_pattern(to, 1);
        assert!(ask_the_fake_driver::<i32>("fake_contexts_made") == 0 && children().is_empty());
    });
    report.assert_lanes(&["shm"]);
}

on_each_lane!(no_copy_begins_after_deregistration: cuda cuda_by_kernel);
/// The receiver has posted its buffer and given up by the time that the sender comes.
fn no_copy_begins_after_deregistration(lane: OnLane) {
    two_sided(&lane.setup, &lane.setup, |side| {
        let plugin = start();
        let mut comm = Comm::open(&plugin, &side, lane.memory);
        let buffer = comm.buffer(200_000);
        let (first, second) = (buffer.part(0, 100_000), buffer.part(100_000, 100_000));
        if side.sends {
            comm.write(second, &pattern(2, second.len));
            comm.send_pattern(first, 1);
            side.meet();
            side.meet();
            let mut send = None;
            let failure = eventually(|| match send {
                None => comm.try_send(second).map(|started| send = started).err(),
                Some(send) => comm.test(send).map(|done| assert!(done.is_none(), "it was sent")).err(),
            });
            assert_eq!(failure, REMOTE_ERROR);
            side.meet();
        } else {
            comm.receive_pattern(first, first.len, 1);
            comm.receive(&[second]);
            side.meet();
            comm.deregister(buffer);
            side.meet();
            side.meet();
            comm.expect_untouched(second);
        }
    });
}

//! The conformance suite and the event queues on a real GPU.

use putlane_core::Error;
use putlane_core::base::table::Slot;
use putlane_core::gpu::events::{EventQueues, Queue};
use putlane_platform::cuda::{Context, EventDriver, GpuBuffer};
use putlane_platform::storage::Growing;
use putlane_tests::needs::has_gpu;
use putlane_tests::plugin::Memory::{self, Host, Legacy, Vmm};
use putlane_tests::plugin::conform;
use putlane_tests::process::{Setup, two_sided};
use putlane_tests::{assert_same, eventually, pattern};

fn suite(lanes: &str, pairings: &[(Memory, Memory)], expected: &[&str]) {
    if has_gpu() {
        let setup = Setup::default().set("PUTLANE_LANES", lanes);
        two_sided(&setup, &setup, |side| conform(&side, pairings)).assert_lanes(expected);
    }
}

#[test]
fn cuda() {
    suite("cuda", &[(Vmm, Vmm)], &["cuda"]);
}

#[test]
fn cuda_with_legacy_memory() {
    suite("cuda", &[(Legacy, Legacy)], &["cuda"]);
}

#[test]
fn cuda_staged() {
    suite("cuda-staged", &[(Vmm, Vmm), (Host, Vmm), (Vmm, Host)], &["cuda-staged"]);
}

#[test]
fn tcp() {
    suite("tcp", &[(Vmm, Vmm), (Legacy, Legacy)], &["tcp"]);
}

#[test]
fn ucx() {
    suite("ucx", &[(Vmm, Vmm)], &["ucx"]);
}

#[test]
fn a_peer_cannot_overstate_a_legacy_buffer() {
    if has_gpu() {
        putlane_tests::imports::a_peer_cannot_overstate_a_legacy_buffer(&Setup::default());
    }
}

#[test]
fn event_queues_in_two_contexts_of_which_one_is_destroyed() {
    if !has_gpu() {
        return;
    }
    const LEN: usize = 64 << 20;
    let contexts = [Context::create(0).unwrap(), Context::create(0).unwrap()];
    let (driver, bytes) = (contexts[0].driver, pattern(1, LEN));
    // SAFETY: only the queues get it. The driver answers for the destroyed context, which is what this test shows.
    let events = &mut unsafe { EventDriver::new(driver) };
    let mut queues = EventQueues::<EventDriver, Growing<Slot<Queue<EventDriver>>>>::default();
    let work = contexts.each_ref().map(|context| {
        let (buffer, _entered) = (GpuBuffer::legacy(context, 2 * LEN).unwrap(), context.enter().unwrap());
        buffer.write(0, &bytes).unwrap();
        let (queue, base) = (queues.open(events, context.raw()).unwrap(), buffer.address());
        // SAFETY: both halves lie in the buffer, whose freeing waits for the copy.
        let copy =
            |stream| match unsafe { (driver.cuMemcpyDtoDAsync_v2)(base + LEN as u64, base, LEN, stream) } {
                0 => Ok(()),
                code => Err(code),
            };
        (queue, queues.submit(events, queue, copy).unwrap().unwrap(), buffer)
    });
    let ([(kept_queue, kept, buffer), (lost_queue, lost, lost_buffer)], [context, doomed]) = (work, contexts);
    drop((lost_buffer, doomed));
    let _entered = context.enter().unwrap();
    eventually(|| {
        queues.poll(events, 4);
        queues.is_done(kept).unwrap().then_some(())
    });
    queues.poll(events, 4);
    assert_eq!(queues.is_done(lost), Err(Error::ContextDestroyed));
    let mut copied = vec![0; LEN];
    buffer.read(LEN, &mut copied).unwrap();
    assert_same(&copied, &bytes);
    [kept_queue, lost_queue].into_iter().for_each(|queue| queues.close(events, queue));
}

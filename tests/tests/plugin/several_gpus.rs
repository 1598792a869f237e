//! Which GPU may write which, on the fake driver's several devices.

use putlane_api::{Buffer, LaneId, RawPut, Signal, Window};
use putlane_platform::cuda::{Context, GpuBuffer};
use putlane_tests::conformance::every_size_arrives_and_nothing_beside_it;
use putlane_tests::group::{PATIENCE, join};
use putlane_tests::plugin::Memory::{self, Legacy, Vmm};
use putlane_tests::plugin::{Comm, start};
use putlane_tests::process::{Report, Setup, two_sided};
use putlane_tests::{assert_same, pattern};

/// Each side works on its own first GPU, which is the other's second.
fn sides(settings: &[(&str, &str)]) -> [Setup; 2] {
    ["01", "10"].map(|devices| {
        let setup = Setup::default().fake_gpu().set("FAKE_CUDA_DEVICES", devices);
        settings.iter().fold(setup, |setup, (name, value)| setup.set(name, value))
    })
}

fn through_the_plugin([sender, receiver]: [Setup; 2], memory: Memory) -> Report {
    two_sided(&sender, &receiver, |side| {
        every_size_arrives_and_nothing_beside_it(&mut Comm::open(&start(), &side, memory), side.sends);
    })
}

const NVLINK: (&str, &str) = ("FAKE_CUDA_LINK", "nvlink");
const MPS: (&str, &str) = ("FAKE_CUDA_MPS", "1");
const ANYWHERE: (&str, &str) = ("NCCL_P2P_LEVEL", "SYS");
const LOSSY: (&str, &str) = ("FAKE_CUDA_LINK", "lossy");

/// One test for each entry: the settings, the memory, and the cause that must be given for staging, if any.
macro_rules! pairs {
    ($($test:ident: $settings:expr, $memory:expr, $cause:expr;)*) => {$(
        #[test]
        fn $test() {
            let (report, cause): (_, Option<&str>) = (through_the_plugin(sides(&$settings), $memory), $cause);
            report.assert_lanes(&[if cause.is_some() { "cuda-staged" } else { "cuda" }]);
            let notices: Vec<_> = report.text.lines().filter(|line| line.contains("which is slower")).collect();
            assert_eq!(notices.len(), usize::from(cause.is_some()), "{}", report.text);
            assert!(notices.iter().zip(cause).all(|(notice, cause)| notice.contains(cause)), "{}", report.text);
        }
    )*};
}

pairs! {
    nvlink_needs_no_mps: [NVLINK], Vmm, None;
    the_copy_kernel_writes_another_gpu: [NVLINK, MPS], Vmm, None;
    the_helper_writes_another_gpu: [NVLINK, MPS], Legacy, None;
    nvlink_is_within_its_own_level: [NVLINK, ("NCCL_P2P_LEVEL", "NVL")], Vmm, None;
    p2p_can_be_disabled: [NVLINK, ANYWHERE, ("NCCL_P2P_DISABLE", "1")], Vmm, Some("NCCL_P2P_DISABLE");
    p2p_can_be_disabled_for_the_helper: [NVLINK, ("NCCL_P2P_DISABLE", "1")], Legacy, Some("NCCL_P2P_DISABLE");
    an_unknown_way_is_not_taken_unasked: [MPS], Vmm, Some("NCCL_P2P_LEVEL");
    an_unknown_way_is_taken_on_request: [ANYWHERE], Vmm, None;
    lost_writes_are_found_before_any_message: [LOSSY, ANYWHERE, MPS], Vmm, Some("did not arrive");
    lost_writes_are_found_for_the_helper: [LOSSY, ANYWHERE], Legacy, Some("did not arrive");
    refused_peer_access_is_staged: [("FAKE_CUDA_LINK", "refused"), ANYWHERE], Vmm, Some("peer access");
    a_link_that_takes_turns_is_staged: [("FAKE_CUDA_LINK", "slow"), ANYWHERE], Vmm, Some("start MPS");
    one_gpu_without_mps_is_staged: [("FAKE_CUDA_DEVICES", "0")], Vmm, Some("start MPS");
    one_gpu_needs_no_p2p: [("FAKE_CUDA_DEVICES", "0"), MPS, ("NCCL_P2P_DISABLE", "1")], Vmm, None;
}

#[test]
fn a_hidden_gpu_is_staged() {
    let [sender, receiver] = sides(&[NVLINK, MPS]);
    let report = through_the_plugin([sender.set("FAKE_CUDA_DEVICES", "0"), receiver], Vmm);
    report.assert_lanes(&["cuda-staged"]);
    report.assert_says("the peer's GPU must be visible here");
}

/// Puts from a source on each of the two GPUs into the other side's window.
fn through_a_window(settings: &[(&str, &str)], lane: LaneId) {
    const LEN: usize = 4096;
    let [first, second] = sides(settings);
    two_sided(&first, &second, |side| {
        let (group, far_context) = (join(&side), Context::primary(1).unwrap());
        let window = Window::register(&group, Buffer::gpu(0, 2 * LEN).unwrap()).unwrap();
        let target = window.target(1 - group.rank()).unwrap();
        assert_eq!(target.lane(), lane);
        let (mut near, mut far) = (Buffer::gpu(0, LEN).unwrap(), Buffer::gpu(1, LEN).unwrap());
        let legacy = GpuBuffer::legacy(&far_context, LEN).unwrap();
        near.write(0, &pattern(1, LEN)).unwrap();
        legacy.write(0, &pattern(2, LEN)).unwrap();
        far.write(0, &pattern(3, LEN)).unwrap();
        for (value, source) in (1..).zip([near.as_ptr(), legacy.address() as *mut u8, far.as_ptr()]) {
            // Relaying from `cudaMalloc` memory needs the helper, which only an installed library finds.
            if lane != LaneId::Cuda && source as u64 == legacy.address() {
                continue;
            }
            let signal = Signal { offset: 0, value };
            // SAFETY: the sources outlive the barrier.
            let outcome =
                unsafe { target.put_raw(RawPut { offset: LEN, source, len: LEN, signal: Some(signal) }) };
            if lane == LaneId::Cuda && source == far.as_ptr() {
                let error = outcome.unwrap_err();
                assert!(error.to_string().contains("another GPU") && group.status().is_ok(), "{error}");
                continue;
            }
            outcome.unwrap();
            group.flush(PATIENCE).unwrap();
            window.wait(signal, PATIENCE).unwrap();
            let mut landed = vec![0; LEN];
            window.read(LEN, &mut landed).unwrap();
            assert_same(&landed, &pattern(value, LEN));
            group.barrier().unwrap();
        }
        window.deregister(PATIENCE).unwrap();
    });
}

#[test]
fn a_window_on_another_gpu_is_mapped() {
    through_a_window(&[], LaneId::Cuda);
}

#[test]
fn a_window_is_relayed_where_writes_are_lost() {
    through_a_window(&[LOSSY], LaneId::CudaStaged);
}

#[test]
fn a_window_is_relayed_where_p2p_is_disabled() {
    through_a_window(&[NVLINK, ("NCCL_P2P_DISABLE", "1")], LaneId::CudaStaged);
}

/// Both sides add to one word, which the fake driver refuses to a kernel across PCI, and then get all of it.
fn additions_and_gets(settings: &[(&str, &str)]) {
    const ROUNDS: usize = 50;
    let [first, second] = sides(settings);
    two_sided(&first, &second, |side| {
        let group = join(&side);
        let window = Window::register(&group, Buffer::gpu(0, 8 + 2 * ROUNDS).unwrap()).unwrap();
        let (target, expected) = (window.target(0).unwrap(), pattern(1, 2 * ROUNDS));
        assert_eq!(target.lane(), LaneId::Cuda);
        for at in (group.rank()..2 * ROUNDS).step_by(2) {
            target.put_add(8 + at, &expected[at..=at], Signal { offset: 0, value: 3 << 30 }).unwrap();
        }
        group.barrier().unwrap();
        let mut all = [0; 8 + 2 * ROUNDS];
        target.get(0, &mut all).unwrap();
        assert_same(&all, &[&(2 * ROUNDS as u64 * (3 << 30)).to_le_bytes(), &expected[..]].concat());
        window.deregister(PATIENCE).unwrap();
    });
}

#[test]
fn across_pci_the_owner_makes_every_addition() {
    additions_and_gets(&[]);
}

#[test]
fn across_nvlink_additions_are_atomic() {
    additions_and_gets(&[NVLINK]);
}

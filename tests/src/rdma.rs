//! The Soft-RoCE adapters of the guest that `make rdma-test` boots, and made-up ones for any other machine.

use crate::hosts::Ucx;
use crate::needs::say_skipped;
use crate::paths::built;
use crate::process::{Report, Setup, is_rerun};

/// How an adapter gets at the fake driver's memory.
#[derive(Clone, Copy, PartialEq)]
pub enum GpuAccess {
    None,
    PeerMemory,
    DmaBuf,
}

/// How many packets an adapter has sent, by its own count. `None` outside the guest.
pub fn packets_sent(adapter: &str) -> Option<u64> {
    // The kernel answers with a count that is up to 10 ms old.
    std::thread::sleep(std::time::Duration::from_millis(25));
    let counter =
        std::fs::read_to_string(format!("/sys/class/infiniband/{adapter}/ports/1/hw_counters/sent_pkts"));
    counter.ok()?.trim().parse().ok()
}

/// The `ucx` lane alone, on `rxe0`. `None` if the test has to skip.
pub fn on_adapter() -> Option<Setup> {
    on_adapter_with(Ucx::CondaForge)
}

/// The `ucx` lane alone, on `rxe0`, with this installation of UCX. `None` if the test has to skip.
pub fn on_adapter_with(ucx: Ucx) -> Option<Setup> {
    if packets_sent("rxe0").is_none() {
        say_skipped("run `make rdma-test`, which boots a guest with Soft-RoCE");
        return None;
    }
    let variables = [
        ("PUTLANE_LANES", "ucx"),
        ("PUTLANE_VERBOSE", "1"),
        ("NCCL_IB_DISABLE", "0"),
        ("NCCL_IB_HCA", "rxe0"),
        ("NCCL_SOCKET_IFNAME", "d0"),
        ("UCX_NET_DEVICES", "rxe0:1,rxe1:1,rxe2:1,rxe3:1"),
    ];
    let setup = Setup::default().library_path(ucx.prefix()?.join("lib"));
    Some(variables.into_iter().fold(setup, |setup, (name, value)| setup.set(name, value)))
}

/// Preloads tests/doubles/peer_memory.c, which lets an adapter take the fake driver's memory.
pub fn with_verbs_double(setup: Setup) -> Setup {
    setup.set("LD_PRELOAD", built("doubles/rdma/peer_memory.so"))
}

/// The `ucx` lane alone, on `rxe0`, with the fake CUDA driver. `None` if the test has to skip.
pub fn with_gpu(access: GpuAccess) -> Option<Setup> {
    const MODULE: &str = "mount -t tmpfs none /sys/module && mkdir /sys/module/nvidia_peermem && \
                          : >/sys/module/nvidia_peermem/version && exec \"$@\"";
    let setup = on_adapter()?.fake_gpu();
    Some(match access {
        GpuAccess::None => setup,
        GpuAccess::PeerMemory => {
            with_verbs_double(setup).wrapped(&["unshare", "--mount", "sh", "-c", MODULE, "sh"])
        }
        GpuAccess::DmaBuf => {
            with_verbs_double(setup).set("FAKE_CUDA_DMA_BUF", "1").library_path(built("doubles/rdma"))
        }
    })
}

/// Runs a test on `rxe0`, whose own counter must account for the bytes that the lane has sent.
pub fn accounted_for(test: impl FnOnce() -> Report) -> Report {
    const MTU: u64 = 4096;
    let before = if is_rerun() { 0 } else { packets_sent("rxe0").unwrap() };
    let report = test();
    report.assert_says("started on rxe0:1");
    let (packets, bytes) = (packets_sent("rxe0").unwrap() - before, report.sent_on("ucx"));
    assert!(packets > 0 && packets >= bytes / MTU, "{packets} packets for:\n{}", report.text);
    assert!(!report.text.contains("invalid configuration"), "{}", report.text);
    report.text.lines().filter(|line| line.starts_with("figure: ")).for_each(|line| eprintln!("{line}"));
    eprintln!("{} MiB in {packets} packets", bytes >> 20);
    report
}

/// A process that sees these adapters in sysfs, none of which is real. Each is its name, its link layer and the folder
/// of its PCI device. It can open all but those whose name starts with `other`. The caller needs namespaces.
pub fn with_made_up_adapters(adapters: &[[&str; 3]]) -> Setup {
    const SCRIPT: &str = r#"
        set -e
        view=$PUTLANE_DIR/view-$$ && mkdir -p $view/dev $view/class
        for folder in dev class; do
            real=$([ $folder = dev ] && echo /dev || echo /sys/class)
            mount --rbind $real $view/$folder && mount -t tmpfs none $real
            for entry in $(ls $view/$folder | grep -v infiniband); do
                if [ -d $view/$folder/$entry ]; then mkdir $real/$entry; else : >$real/$entry; fi
                mount --rbind $view/$folder/$entry $real/$entry 2>/dev/null || true
            done
        done
        mkdir /dev/infiniband
        while [ "$1" != -- ]; do
            adapter=/sys/class/infiniband/$1
            mkdir -p $adapter/ports/1 /sys/class/infiniband_verbs/uverbs-$1
            echo '4: ACTIVE' >$adapter/ports/1/state && echo '100 Gb/sec' >$adapter/ports/1/rate
            echo $2 >$adapter/ports/1/link_layer && echo $1 >/sys/class/infiniband_verbs/uverbs-$1/ibdev
            ln -s "$3" $adapter/device
            case $1 in other*) ;; *) : >/dev/infiniband/uverbs-$1;; esac
            shift 3
        done
        shift && exec "$@""#;
    let wrapper = [
        &["unshare", "--map-root-user", "--mount", "sh", "-c", SCRIPT, "sh"],
        adapters.as_flattened(),
        &["--"],
    ];
    Setup::default().wrapped(&wrapper.concat()).set("NCCL_IB_DISABLE", "0")
}

//! Running short of something is an error that names the limit, or leads to another way.

use std::fs::File;
use std::net::TcpListener;

use nccl_sys::SYSTEM_ERROR;
use nccl_sys::net::{HANDLE_BYTES, PTR_CUDA};
use putlane_tests::conformance::End;
use putlane_tests::lanes::OnLane;
use putlane_tests::needs::has_namespaces;
use putlane_tests::plugin::{Comm, load, start, transfer};
use putlane_tests::process::{Setup, isolated, limit_descriptors};
use putlane_tests::{eventually, on_each_lane};

use super::{holdings, life_cycle};

on_each_lane!(too_few_descriptors_is_an_error_that_names_the_limit: shm tcp system_ucx conda_forge_ucx);
fn too_few_descriptors_is_an_error_that_names_the_limit(lane: OnLane) {
    let report = isolated(&lane.setup.clone(), || {
        let plugin = start();
        life_cycle(&lane, false);
        let open = holdings()[0];
        // Each step of making a connection gets its turn to fail.
        let connects_with = |spare: usize| {
            limit_descriptors((open + spare) as u64);
            let (attempt, mut handle, mut ends) = (start(), [0; HANDLE_BYTES], [None; 2]);
            let outcome = attempt.listen(0, &mut handle).and_then(|listener| {
                eventually(|| {
                    let mut step = || {
                        ends[0] = if ends[0].is_none() { attempt.connect(0, &mut handle)? } else { ends[0] };
                        if ends[1].is_none() {
                            // SAFETY: the listener is open.
                            ends[1] = unsafe { attempt.accept(listener) }?;
                        }
                        Ok(ends[0].and(ends[1]))
                    };
                    step().transpose()
                })
            });
            // SAFETY: the comms are open, and closing either kind is the same call.
            ends.into_iter().flatten().for_each(|comm| unsafe { attempt.close_send(comm) }.unwrap());
            attempt.finalize().unwrap();
            limit_descriptors(1024);
            assert_eq!(holdings()[0], open, "with {spare} to spare");
            assert!([None, Some(SYSTEM_ERROR)].contains(&outcome.err()), "{outcome:?} with {spare} to spare");
            outcome.is_ok()
        };
        assert!((0..64).position(connects_with).unwrap() > 2);
        plugin.finalize().unwrap();
    });
    let errors: Vec<_> = report
        .text
        .lines()
        .filter(|line| {
            line.starts_with("putlane: ") && !line.contains(" sent ") && !line.contains(" sends on ")
        })
        .collect();
    // At least three attempts have failed, and each must have said why.
    assert!(errors.len() > 2, "{}", report.text);
    assert!(errors.iter().all(|line| line.contains("ulimit -n")), "{}", report.text);
}

on_each_lane!(a_start_without_descriptors_names_the_limit_and_is_not_remembered);
fn a_start_without_descriptors_names_the_limit_and_is_not_remembered(lane: OnLane) {
    let report = isolated(&lane.setup, || {
        let mut plugin = load(12);
        limit_descriptors(0);
        assert_eq!(plugin.init(None), Err(SYSTEM_ERROR));
        limit_descriptors(1024);
        life_cycle(&lane, false);
    });
    let error = report.text.lines().find(|line| line.starts_with("putlane: ")).unwrap();
    assert!(error.contains("init") && error.contains("`ulimit -n`"), "{}", report.text);
}

on_each_lane!(looking_for_spare_descriptors_takes_none_from_other_threads: system_ucx);
fn looking_for_spare_descriptors_takes_none_from_other_threads(lane: OnLane) {
    isolated(&lane.setup, || {
        let mut plugin = load(12);
        limit_descriptors(holdings()[0] as u64 + 4);
        std::thread::scope(|scope| {
            let host = scope.spawn(|| (0..50_000).for_each(|_| drop(File::open("/dev/null").unwrap())));
            while !host.is_finished() {
                assert_eq!(plugin.init(None), Err(SYSTEM_ERROR));
            }
        });
    });
}

#[test]
fn a_driver_that_could_not_be_opened_is_looked_for_again() {
    isolated(&Setup::default().fake_gpu().set("PUTLANE_BUFFERS", "gpu"), || {
        let plugin = start();
        let takes_gpu_pointers = |limit| {
            limit_descriptors(limit);
            plugin.properties(0).unwrap().ptr_support & PTR_CUDA != 0
        };
        assert_eq!([0, 1024].map(takes_gpu_pointers), [false, true]);
    });
}

/// From here on the system refuses netlink sockets, as a service's sandbox may.
fn forbid_netlink() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, seccomp_data};
    let step = |code: u32, k: u32, skip_unless: u8| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_unless,
        k,
    };
    let mut steps = [
        step(BPF_LD | BPF_ABS, std::mem::offset_of!(seccomp_data, nr) as u32, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_socket as u32, 3),
        step(BPF_LD | BPF_ABS, std::mem::offset_of!(seccomp_data, args) as u32, 0),
        step(BPF_JMP | BPF_JEQ, libc::AF_NETLINK as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EAFNOSUPPORT as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the program is a live local.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

on_each_lane!(too_few_ports_is_an_error_that_names_the_limit: tcp system_ucx);
fn too_few_ports_is_an_error_that_names_the_limit(lane: OnLane) {
    if !has_namespaces() {
        return;
    }
    let report = isolated(&lane.setup.own_network(), || {
        std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", "40000 40015").unwrap();
        let (plugin, mut handle) = (start(), [0; HANDLE_BYTES]);
        let mut taken: Vec<_> = std::iter::from_fn(|| TcpListener::bind("127.0.0.1:0").ok()).collect();
        assert_eq!(plugin.listen(0, &mut handle), Err(SYSTEM_ERROR));
        // All listeners share one port.
        taken.pop();
        (0..3).for_each(|_| _ = plugin.listen(0, &mut handle).unwrap());
        assert_eq!(plugin.connect(0, &mut handle), Err(SYSTEM_ERROR));
        drop(taken);
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to) = (sender.buffer(1000), receiver.buffer(1000));
        transfer(&mut sender, from, &mut receiver, to, 1);
    });
    assert_eq!(report.text.matches("widen net.ipv4.ip_local_port_range").count(), 2, "{}", report.text);
}

/// Connects until that fails, which UCX by itself would never do.
fn ucx_runs_out_of_ports(lane: OnLane, kernel_range: &str, ucx_range: &str, advice: &str) {
    if !has_namespaces() {
        return;
    }
    let report = isolated(&lane.setup.set("UCX_TCP_PORT_RANGE", ucx_range).own_network(), || {
        std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", kernel_range).unwrap();
        let (plugin, mut handle) = (start(), [0; HANDLE_BYTES]);
        let _working = Comm::pair(&plugin);
        let listener = plugin.listen(0, &mut handle).unwrap();
        assert_eq!(plugin.connect(0, &mut handle), Ok(None));
        let _taken: Vec<_> = (40000..40032).flat_map(|port| TcpListener::bind(("127.0.0.1", port))).collect();
        // SAFETY: the listener is open.
        let mut accept = || plugin.connect(0, &mut handle).and_then(|_| unsafe { plugin.accept(listener) });
        assert_eq!(eventually(|| accept().transpose()), Err(SYSTEM_ERROR));
    });
    report.assert_says(&format!("making a UCX worker: no port is free; widen {advice}"));
}

on_each_lane!(ucx_out_of_the_kernels_ports_is_an_error: system_ucx conda_forge_ucx);
fn ucx_out_of_the_kernels_ports_is_an_error(lane: OnLane) {
    ucx_runs_out_of_ports(lane, "40000 40031", "0", "net.ipv4.ip_local_port_range");
}

on_each_lane!(ucx_out_of_its_own_ports_is_an_error: system_ucx conda_forge_ucx);
fn ucx_out_of_its_own_ports_is_an_error(lane: OnLane) {
    ucx_runs_out_of_ports(lane, "50000 60000", "40000-40001", "UCX_TCP_PORT_RANGE");
}

on_each_lane!(hidden_interfaces_are_reported_and_leave_the_local_lanes: shm);
fn hidden_interfaces_are_reported_and_leave_the_local_lanes(lane: OnLane) {
    let report = isolated(&lane.setup, || {
        forbid_netlink();
        life_cycle(&lane, false);
    });
    report.assert_says("listing the network interfaces: Address family not supported");
    report.assert_lanes(&["shm"]);
}

#[test]
fn a_tiny_dev_shm_is_enough() {
    if !has_namespaces() {
        return;
    }
    let script = "mount -t tmpfs -o size=4k none /dev/shm && exec \"$@\"";
    let setup =
        Setup::default().wrapped(&["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]);
    let report = isolated(&setup.set("PUTLANE_DIR", ""), || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to) = (sender.buffer(100 << 20), receiver.buffer(100 << 20));
        transfer(&mut sender, from, &mut receiver, to, 1);
    });
    report.assert_lanes(&["shm"]);
}

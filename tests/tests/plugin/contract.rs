//! The plugin's contract beyond moving data: its life cycle, its settings, and what it refuses.

use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::ptr::null_mut;
use std::sync::Mutex;

use nccl_sys::host::Part;
use nccl_sys::net::{HANDLE_BYTES, Opaque, PTR_CUDA, PTR_HOST};
use nccl_sys::{INTERNAL_ERROR, INVALID_USAGE, LOG_INFO, LOG_WARN, Logger};
use putlane_tests::conformance::End;
use putlane_tests::eventually;
use putlane_tests::hosts::Ucx;
use putlane_tests::plugin::Memory::{self, Host, Vmm};
use putlane_tests::plugin::{Comm, load, start, transfer};
use putlane_tests::process::{Report, Setup, count_entries, isolated};

fn one_message(memory: Memory) {
    let plugin = start();
    let (mut sender, mut receiver) = Comm::pair(&plugin);
    (sender.memory, receiver.memory) = (memory, memory);
    let (from, to) = (sender.buffer(100_000), receiver.buffer(100_000));
    transfer(&mut sender, from, &mut receiver, to, 1);
    drop((sender, receiver));
    plugin.finalize().unwrap();
}

#[test]
fn init_is_counted_and_finalize_sweeps_what_an_abort_left() {
    isolated(&Setup::default(), || {
        let sockets = || count_entries(&std::env::var("PUTLANE_DIR").unwrap());
        let state = || (count_entries("/proc/self/fd"), count_entries("/proc/self/task"), sockets());
        let before = state();
        for _ in 0..3 {
            let (first, mut handle) = (start(), [0; HANDLE_BYTES]);
            first.listen(0, &mut handle).unwrap();
            assert_eq!(first.connect(0, &mut handle), Ok(None));
            one_message(Host);
            assert_eq!(first.devices(), Ok(1));
            first.finalize().unwrap();
            assert_eq!((first.devices(), first.finalize()), (Err(INTERNAL_ERROR), Err(INTERNAL_ERROR)));
            eventually(|| (state() == before).then_some(()));
        }
    });
}

static LOGGED: Mutex<Vec<(c_int, String)>> = Mutex::new(Vec::new());

extern "C" fn note(
    level: c_int,
    _: c_ulong,
    _: *const c_char,
    _: c_int,
    format: *const c_char,
    line: *const c_char,
) {
    // SAFETY: the plugin passes a format and its one string.
    let [format, line] = [format, line].map(|text| unsafe { CStr::from_ptr(text) }.to_str().unwrap());
    LOGGED.lock().unwrap().push((level, format.replace("%s", line)));
}

const FOREIGN_HANDLE: &str = "connect: the connection handle was not made by putlane: the peer runs without the plugin. \
                              Start every rank with `putlane run`";

/// `is_shown` says whether NCCL would print a warning under this setup, where the user sees it.
fn lines_go_through_nccls_logger(setup: Setup, is_shown: bool) {
    // The logger's file is this program, which the plugin would take for an NCCL that may encrypt.
    let report = isolated(&setup.set("PUTLANE_ENCRYPT", "off"), || {
        let mut plugin = load(12);
        // SAFETY: Linux passes a variadic pointer as it passes a named one.
        plugin.init(unsafe { std::mem::transmute::<*const (), Logger>(note as *const ()) }).unwrap();
        assert_eq!(plugin.connect(0, &mut [0x55; HANDLE_BYTES]), Err(INVALID_USAGE));
        let logged = LOGGED.lock().unwrap();
        assert!(logged[0].0 == LOG_INFO && logged[0].1.starts_with("NET/putlane: version "), "{logged:?}");
        assert_eq!(logged[1..], [(LOG_WARN, format!("NET/putlane: {FOREIGN_HANDLE}"))]);
    });
    let printed: Vec<_> = report.text.lines().filter_map(|line| line.strip_prefix("putlane: ")).collect();
    assert_eq!(printed, if is_shown { &[][..] } else { &[FOREIGN_HANDLE] });
}

#[test]
fn an_error_that_nccl_shows_is_not_printed_twice() {
    lines_go_through_nccls_logger(Setup::default().set("NCCL_DEBUG", "warn"), true);
}

#[test]
fn an_error_is_printed_without_nccl_debug() {
    lines_go_through_nccls_logger(Setup::default().set("NCCL_DEBUG", ""), false);
}

#[test]
fn an_error_is_printed_when_nccl_logs_to_a_file() {
    lines_go_through_nccls_logger(
        Setup::default().set("NCCL_DEBUG", "INFO").set("NCCL_DEBUG_FILE", "log"),
        false,
    );
}

fn refused_at_init(name: &str, value: &str) -> Report {
    isolated(&Setup::default().set(name, value), || {
        let mut plugin = load(12);
        assert_eq!((plugin.init(None), plugin.finalize()), (Err(INVALID_USAGE), Ok(())));
    })
}

#[test]
fn a_bad_setting_fails_init() {
    refused_at_init("PUTLANE_LANES", "shm,rdma")
        .assert_says(r#"PUTLANE_LANES takes a list of cuda, cuda-staged, shm, ucx and tcp, not "shm,rdma""#);
}

#[test]
fn an_unusable_directory_is_reported_once() {
    let report = isolated(&Setup::default().set("PUTLANE_DIR", "/nowhere"), || {
        let plugin = start();
        one_message(Host);
        one_message(Host);
        plugin.finalize().unwrap();
    });
    report.assert_lanes(&["tcp"]);
    assert_eq!(report.text.matches("listening in PUTLANE_DIR=/nowhere").count(), 1, "{}", report.text);
}

#[test]
fn ucx_reads_its_settings_under_nccls_prefix() {
    let Some(prefix) = Ucx::CondaForge.prefix() else { return };
    let setup = Setup::default().library_path(prefix.join("lib")).set("PUTLANE_LANES", "ucx");
    let report = isolated(&setup.set("NCCL_UCX_TLS", "nonesuch"), || {
        let (plugin, mut handle) = (start(), [0; HANDLE_BYTES]);
        let listener = plugin.listen(0, &mut handle).unwrap();
        // SAFETY: the listener is open.
        eventually(|| plugin.connect(0, &mut handle).and(unsafe { plugin.accept(listener) }).err());
    });
    report.assert_says("nonesuch");
    report.assert_says("starting UCX on lo");
}

#[test]
fn gpu_pointers_need_a_gpu_lane() {
    isolated(&Setup::default().fake_gpu().set("PUTLANE_BUFFERS", "gpu"), || {
        for (lanes, expected) in
            [("", PTR_HOST | PTR_CUDA), ("shm", PTR_HOST), ("CUDA-Staged", PTR_HOST | PTR_CUDA)]
        {
            // SAFETY: no other thread runs while the plugin is finalized.
            unsafe { std::env::set_var("PUTLANE_LANES", lanes) };
            let plugin = start();
            assert_eq!(plugin.properties(0).unwrap().ptr_support, expected);
            plugin.finalize().unwrap();
        }
    });
}

#[test]
fn each_bad_argument_gets_one_line_and_breaks_nothing() {
    let report = isolated(&Setup::default().set("PUTLANE_QUIET", "1"), || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to, gone) = (sender.buffer(1000), receiver.buffer(1000), sender.buffer(10));
        let (source, sink, stale) = (sender.part(from), receiver.part(to), sender.part(gone));
        sender.release(gone);
        // SAFETY: the plugin promises to refuse each of these.
        let outcomes = unsafe {
            [
                plugin.properties(1).err(),
                plugin.listen(-1, &mut [0; HANDLE_BYTES]).err(),
                plugin.accept(0x1234 as Opaque).err(),
                plugin.register(null_mut(), source.data, 1, PTR_HOST).err(),
                plugin.register(sender.raw, null_mut(), 1, PTR_HOST).err(),
                plugin.register(sender.raw, source.data, 1, 4).err(),
                plugin.deregister(sender.raw, stale.memory).err(),
                plugin.send(sender.raw, stale).err(),
                plugin.send(sender.raw, Part { len: 1001, ..source }).err(),
                plugin.send(sender.raw, Part { len: 1 << 31, ..source }).err(),
                plugin.send(receiver.raw, source).err(),
                plugin.receive(receiver.raw, &[], false).err(),
                plugin.receive(receiver.raw, &[sink; 9], false).err(),
                plugin.receive(receiver.raw, &[sink, Part { memory: null_mut(), ..sink }], false).err(),
                plugin.test(null_mut()).err(),
            ]
        };
        assert_eq!(outcomes, [Some(INTERNAL_ERROR); 15]);
        // NCCL's teardown passes these after a failed connect.
        assert_eq!(
            // SAFETY: both calls promise to take NULL for nothing.
            unsafe { plugin.deregister(null_mut(), null_mut()).and(plugin.close_send(null_mut())) },
            Ok(())
        );
        transfer(&mut sender, from, &mut receiver, to, 1);
    });
    let complaints =
        report.text.lines().filter(|line| line.starts_with("putlane: ") && !line.contains(" sent "));
    assert_eq!(complaints.count(), 15, "{}", report.text);
}

#[test]
fn registrations_have_no_limit() {
    isolated(&Setup::default(), || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let buffers: Vec<_> = (0..70_000).map(|_| (sender.buffer(16), receiver.buffer(16))).collect();
        buffers
            .iter()
            .step_by(999)
            .for_each(|&(from, to)| transfer(&mut sender, from, &mut receiver, to, to.buffer));
    });
}

/// Whether a receive whose completion is optional is done before anything has been sent.
fn skips_acknowledgements(setup: Setup, memory: Memory, expected: bool) {
    isolated(&setup.fake_gpu().set("FAKE_CUDA_MPS", "1"), || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        (sender.memory, receiver.memory) = (memory, memory);
        let (from, to) = (sender.buffer(64), receiver.buffer(64));
        // The receiver has to hear that its buffer was imported.
        for seed in 0..2 {
            transfer(&mut sender, from, &mut receiver, to, seed);
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        let request = receiver.try_receive(&[to], true).unwrap().unwrap();
        assert_eq!(receiver.test(request).unwrap().is_some(), expected);
        sender.send_pattern(from, 9);
        if !expected {
            receiver.wait(request);
        }
        receiver.expect_pattern(to, 9);
    });
}

#[test]
fn ack_skip_is_honoured_on_cuda() {
    skips_acknowledgements(Setup::default().set("NCCL_UCX_PUT_ACK_SKIP", "1"), Vmm, true);
}

#[test]
fn ack_skip_is_off_by_default() {
    skips_acknowledgements(Setup::default(), Vmm, false);
}

#[test]
fn ack_skip_is_ignored_where_the_receiver_has_work_to_do() {
    skips_acknowledgements(Setup::default().set("NCCL_UCX_PUT_ACK_SKIP", "1"), Host, false);
}

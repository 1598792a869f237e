//! The tuner, the refusal of LL128, and ranks that disagree, with the plugin called as NCCL calls it.
//! `mps_release` in the `gpu` program shows the same inside each real NCCL.

use std::ffi::c_int;
use std::ptr::null_mut;

use libloading::Library;
use nccl_sys::host::Outcome;
use nccl_sys::net::{HANDLE_BYTES, Opaque, PTR_HOST};
use nccl_sys::tuner::{TunerV4, TunerV5};
use nccl_sys::{INVALID_USAGE, REMOTE_ERROR, SUCCESS};
use putlane_core::link::control::ListenHandle;
use putlane_tests::conformance::End;
use putlane_tests::eventually;
use putlane_tests::paths::{built, plugin_path};
use putlane_tests::plugin::{Comm, Memory, communicator, logger, transfer};
use putlane_tests::process::{Report, Setup, isolated, status_kib, two_sided};

const LL: usize = 0;
const LL128: usize = 1;
const SIMPLE: usize = 2;
const MIB: usize = 1 << 20;
/// NCCL's buffers for the three protocols, in the order in which it registers them.
const BUFFERS: [usize; 3] = [512 << 10, 4_915_200, 4 * MIB];
/// The id that every [`communicator`] has.
const OURS: u64 = 0;

fn under(release: u32) -> Setup {
    Setup::default().set("FAKE_NCCL_VERSION", release.to_string()).set("NCCL_DEBUG", "WARN")
}

fn set(name: &str, value: &str) {
    // SAFETY: no other thread of these tests reads the environment meanwhile.
    unsafe { std::env::set_var(name, value) };
}

/// The protocol that NCCL takes from 2.31, which is the cheapest of those it offered, and the channels asked for.
/// Left alone, it takes LL128, then LL.
fn chosen(
    id: u64,
    (ranks, nodes): (usize, usize),
    offered: &[usize],
    bytes: usize,
) -> Outcome<(usize, c_int)> {
    const ALL_REDUCE: c_int = 4;
    let (mut context, mut costs, mut channels) = (null_mut(), [-1.0_f32; 3], 0);
    offered.iter().for_each(|&protocol| costs[protocol] = [2.0, 1.0, 3.0][protocol]);
    // SAFETY: it is our own library, called as NCCL calls it.
    let status = unsafe {
        let library = Library::new(plugin_path()).unwrap();
        let tuner = &**library.get::<*const TunerV5>("ncclTunerPlugin_v5").unwrap();
        assert_eq!((tuner.init)(&mut context, id, ranks, nodes, logger(), null_mut(), null_mut()), SUCCESS);
        let status =
            (tuner.get_coll_info)(context, ALL_REDUCE, bytes, 1, costs.as_mut_ptr(), 1, 3, 0, &mut channels);
        assert_eq!((tuner.finalize)(context), SUCCESS);
        status
    };
    let cheapest = offered.iter().copied().min_by(|&a, &b| costs[a].total_cmp(&costs[b])).unwrap();
    if status == SUCCESS { Ok((cheapest, channels)) } else { Err(status) }
}

const ALL: &[usize] = &[LL, LL128, SIMPLE];

#[test]
fn the_tuner_steers_only_traffic_that_crosses_our_network() {
    isolated(&under(23207), || {
        assert_eq!(chosen(OURS, (2, 2), ALL, MIB), Ok((LL128, 0)), "the plugin was not initialised");
        let _plugin = communicator(12);
        assert_eq!(chosen(OURS, (2, 2), ALL, 8), Ok((LL, 1)));
        assert_eq!(chosen(OURS, (2, 2), ALL, MIB), Ok((SIMPLE, 2)));
        assert_eq!(chosen(OURS, (16, 2), ALL, MIB), Ok((SIMPLE, 0)));
        assert_eq!(chosen(OURS, (8, 1), ALL, MIB), Ok((LL128, 0)), "one node needs no network");
        assert_eq!(chosen(OURS + 1, (2, 2), ALL, MIB), Ok((LL128, 0)), "it has chosen another network");
        set("NCCL_NET", "Socket");
        assert_eq!(chosen(OURS, (2, 2), ALL, MIB), Ok((LL128, 0)), "it has a context that it does not use");
        set("NCCL_NET", "putlane");
        assert_eq!(
            chosen(OURS + 1, (2, 2), ALL, MIB),
            Ok((SIMPLE, 2)),
            "it was split off, and shares our context"
        );
        set("NCCL_P2P_DISABLE", "1");
        set("NCCL_SHM_DISABLE", "1");
        assert_eq!(chosen(OURS, (8, 1), ALL, MIB), Ok((LL, 0)), "this node has nothing but the network");
    });
}

/// Before 2.28, NCCL gives a communicator no id, and the plugin one context for the process.
#[test]
fn the_older_tuner_goes_by_the_name_of_the_network() {
    // SAFETY: it is our own library, called as NCCL calls it.
    let is_steered = || unsafe {
        let (library, mut context) = (Library::new(plugin_path()).unwrap(), null_mut());
        let tuner = &**library.get::<*const TunerV4>("ncclTunerPlugin_v4").unwrap();
        assert_eq!((tuner.init)(2, 2, logger(), &mut context), SUCCESS);
        let mut costs = [1.0_f32; 3];
        assert_eq!((tuner.get_coll_info)(context, 0, MIB, 1, costs.as_mut_ptr(), 1, 3, 0, &mut 0), SUCCESS);
        assert_eq!((tuner.destroy)(context), SUCCESS);
        costs[LL] > costs[SIMPLE]
    };
    isolated(&under(22707), || {
        assert!(!is_steered());
        let _plugin = communicator(10);
        assert!(is_steered());
        set("NCCL_NET", "Socket");
        assert!(!is_steered());
    });
}

#[test]
fn the_tuner_keeps_ll128_off_even_when_it_is_off() {
    let report = isolated(&under(23207).set("PUTLANE_TUNER", "off").set("NCCL_PROTO", "^LL"), || {
        let _plugin = communicator(12);
        assert_eq!(chosen(OURS, (2, 2), ALL, MIB), Ok((LL, 0)));
        assert_eq!(chosen(OURS, (2, 2), &[LL128, SIMPLE], 8), Ok((SIMPLE, 0)));
        assert_eq!(chosen(OURS, (2, 2), &[LL128], 8), Err(INVALID_USAGE));
    });
    report.assert_says("NCCL_PROTO leaves this collective no protocol but LL128");
}

#[test]
fn a_newer_release_is_spared_ll128_and_nothing_else() {
    let report = isolated(&under(23208), || {
        let _plugin = communicator(12);
        assert_eq!([8, MIB].map(|bytes| chosen(OURS, (2, 2), ALL, bytes)), [Ok((LL, 0)); 2]);
    });
    assert_eq!(report.text.matches("putlane: this NCCL is newer").count(), 1, "{}", report.text);
}

#[test]
fn a_hidden_release_is_steered_if_its_table_is_an_old_one() {
    isolated(&Setup::default(), || {
        let _newest = communicator(12);
        assert_eq!(chosen(OURS, (2, 2), ALL, MIB), Ok((LL, 0)));
        let _older = communicator(11);
        assert_eq!(chosen(OURS, (2, 2), ALL, MIB), Ok((SIMPLE, 2)));
    });
}

#[test]
fn a_receive_of_ll128_is_refused_before_any_byte_moves() {
    let report = isolated(&under(23207), || {
        let plugin = communicator(12);
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to) = (BUFFERS.map(|len| sender.buffer(len)), BUFFERS.map(|len| receiver.buffer(len)));
        let user_buffer = receiver.buffer(BUFFERS[LL128]);
        for sink in [to[LL], to[SIMPLE], user_buffer] {
            transfer(&mut sender, from[SIMPLE].part(0, 4096), &mut receiver, sink, 1);
        }
        assert_eq!(receiver.try_receive(&[to[LL128].part(0, 128)], false), Err(INVALID_USAGE));
        assert_eq!(eventually(|| sender.try_send(from[LL128].part(0, 128)).transpose()), Err(REMOTE_ERROR));
        receiver.expect_untouched(to[LL128]);
    });
    assert_eq!(report.text.matches("NCCL chose LL128").count(), 2, "both ends say why:\n{}", report.text);
}

/// Registers NCCL's buffers for collectives, and lets go of them again.
fn prepare_collectives(comm: &Comm) -> Outcome<()> {
    BUFFERS.into_iter().try_for_each(|len| {
        let mut buffer = vec![0u8; len];
        // SAFETY: the comm is open, and the buffer outlives its registration.
        unsafe {
            let memory = comm.plugin.register(comm.raw, buffer.as_mut_ptr() as Opaque, len, PTR_HOST)?;
            comm.plugin.deregister(comm.raw, memory)
        }
    })
}

#[test]
fn a_ring_for_collectives_has_its_pages_before_the_first_message_and_after_a_silence() {
    isolated(&under(23207), || {
        let (plugin, shared_mib) = (communicator(12), || status_kib("RssShmem:") >> 10);
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        assert_eq!(shared_mib(), 0);
        let (from, to) = (BUFFERS.map(|len| sender.buffer(len)), BUFFERS.map(|len| receiver.buffer(len)));
        assert_eq!(shared_mib(), 8, "both ends map it");
        transfer(&mut sender, from[LL], &mut receiver, to[LL], 1);
        std::thread::sleep(std::time::Duration::from_secs(2));
        assert_eq!(shared_mib(), 8);
    });
}

fn another_tuner() -> Setup {
    under(23207).set("NCCL_TUNER_PLUGIN", built("doubles/nccl_identity.so"))
}

#[test]
fn a_later_communicator_that_allows_ll128_under_another_tuner_is_refused_when_it_connects() {
    let report = isolated(&another_tuner(), || {
        let first = communicator(12);
        set("NCCL_PROTO", "Simple,LL128");
        let second = communicator(12);
        for (plugin, expected) in [(&first, Ok(())), (&second, Err(INVALID_USAGE))] {
            let (sender, receiver) = Comm::pair(plugin);
            assert_eq!([prepare_collectives(&sender), prepare_collectives(&receiver)], [expected; 2]);
        }
        set("NCCL_TUNER_PLUGIN", "one-that-is-not-installed");
        assert_eq!(prepare_collectives(&Comm::pair(&communicator(12)).0), Ok(()), "NCCL then loads ours");
    });
    report.assert_says("NCCL_PROTO allows LL128, and NCCL has a tuner other than putlane's");
}

/// Sends and receives work whatever the settings. Collectives get `expected`, and then the receiver hears why.
fn between(sender: Setup, receiver: Setup, expected: Outcome<()>) -> Report {
    two_sided(&sender, &receiver, |side| {
        let plugin = communicator(12);
        let mut comm = Comm::open(&plugin, &side, Memory::Host);
        let pool = comm.buffer(1000);
        if side.sends {
            comm.send_pattern(pool, 1);
        } else {
            let request = comm.receive(&[pool]);
            comm.wait(request);
            comm.expect_pattern(pool, 1);
        }
        let mut comm = Comm::open(&plugin, &side, Memory::Host);
        assert_eq!(prepare_collectives(&comm), if side.sends { expected } else { Ok(()) });
        side.meet();
        if !side.sends && expected.is_err() {
            let sink = comm.buffer(8);
            let request = comm.receive(&[sink]);
            assert_eq!(eventually(|| comm.test(request).transpose()), Err(REMOTE_ERROR));
        }
    })
}

macro_rules! disagreements {
    ($($test:ident: $name:literal = $value:literal;)*) => {$(
        #[test]
        fn $test() {
            let report = between(under(23207), under(23207).set($name, $value), Err(INVALID_USAGE));
            let named = report.text.matches(concat!("two ranks disagree on ", $name)).count();
            assert_eq!(named, 2, "{}", report.text);
        }
    )*};
}

disagreements! {
    ranks_must_agree_on_our_tuner: "PUTLANE_TUNER" = "off";
    ranks_must_agree_on_whose_tuner_it_is: "NCCL_TUNER_PLUGIN" = "none";
    ranks_must_agree_on_the_protocols: "NCCL_PROTO" = "allreduce:Simple";
    ranks_must_agree_on_the_buffer_size: "NCCL_BUFFSIZE" = "8388608";
}

#[test]
fn a_linked_plugin_without_its_tuner_disagrees_with_one_that_has_it() {
    let linked = under(23207).set("NCCL_NET_PLUGIN", "STATIC_PLUGIN");
    between(linked.clone().set("NCCL_TUNER_PLUGIN", "STATIC_PLUGIN"), linked, Err(INVALID_USAGE))
        .assert_says("two ranks disagree on NCCL_TUNER_PLUGIN");
}

#[test]
fn other_spellings_and_local_settings_are_no_disagreement() {
    let spelt_out = [("PUTLANE_TUNER", " Yes"), ("NCCL_PROTO", "^ll128"), ("NCCL_BUFFSIZE", "0x400000")];
    let local = [("PUTLANE_STAGING", "1M"), ("PUTLANE_SPEED", "10000"), ("NCCL_NET_GDR_LEVEL", "SYS")];
    let receiver =
        spelt_out.iter().chain(&local).fold(under(23207), |setup, (name, value)| setup.set(name, value));
    between(under(23207), receiver, Ok(()));
}

#[test]
fn a_handle_without_terms_is_refused_for_collectives() {
    let report = isolated(&under(23007), || {
        let (plugin, mut handle) = (communicator(12), [0; HANDLE_BYTES]);
        let listener = plugin.listen(0, &mut handle).unwrap();
        handle[ListenHandle::BYTES..].fill(0);
        assert_eq!(prepare_collectives(&Comm::pair_through(&plugin, listener, handle).0), Err(INVALID_USAGE));
    });
    report.assert_says("list of NCCL settings");
}

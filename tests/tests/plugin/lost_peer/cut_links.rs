//! A link that goes silent is reported in the set time.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use nccl_sys::REMOTE_ERROR;
use putlane_tests::conformance::End;
use putlane_tests::faults::{CUT, filter_input};
use putlane_tests::lanes::OnLane;
use putlane_tests::needs::has_firewall;
use putlane_tests::on_each_lane;
use putlane_tests::plugin::{Comm, start, transfer};
use putlane_tests::process::isolated;

use super::{fails_soon, short_sends_fail_soon};

on_each_lane!(a_cut_link_is_reported_in_the_set_time: tcp system_ucx conda_forge_ucx);
fn a_cut_link_is_reported_in_the_set_time(lane: OnLane) {
    if !has_firewall() {
        return;
    }
    let report = isolated(&lane.setup.clone().set("PUTLANE_LINK_TIMEOUT", "2s").own_network(), || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to) = (sender.buffer(1000), receiver.buffer(1000));
        transfer(&mut sender, from, &mut receiver, to, 1);
        // Bytes that were in flight before a request would have the kernel try seldom by then.
        sleep(Duration::from_millis(100));
        filter_input(CUT);
        let request = receiver.receive(&[to]);
        fails_soon(REMOTE_ERROR, || receiver.test(request));
        short_sends_fail_soon(&mut sender, &lane, from);
    });
    report.assert_says("timed out");
}

on_each_lane!(only_our_own_sockets_probe_a_silent_link: system_ucx conda_forge_ucx);
fn only_our_own_sockets_probe_a_silent_link(lane: OnLane) {
    if !has_firewall() {
        return;
    }
    isolated(&lane.setup.own_network(), || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to) = (sender.buffer(1000), receiver.buffer(1000));
        transfer(&mut sender, from, &mut receiver, to, 1);
        // A socket shows its keepalive timer once nothing else is due on it.
        sleep(Duration::from_millis(500));
        let listing = Command::new("ss").args(["-tnoH", "state", "established"]).output().unwrap().stdout;
        let listing = String::from_utf8(listing).unwrap();
        assert!(listing.lines().count() >= 4 && listing.matches("keepalive").count() == 2, "{listing}");
    });
}

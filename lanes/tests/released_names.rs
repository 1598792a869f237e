//! The windows of the first release still work, and their safe calls are sound.
#![allow(deprecated)]

use std::time::Duration;

use putlane_core::region::Span;
use putlane_core::window::{Put, Signal};
use putlane_lanes::window::{Group, Window};
use putlane_lanes::{Runtime, shareable};

const PATIENCE: Duration = Duration::from_secs(60);

#[test]
fn a_window_does_not_read_its_memory_after_deregistration() {
    let alone = |ours: &[u8], everyones: &mut [u8]| {
        everyones.copy_from_slice(ours);
        Ok(())
    };
    let group = Group::join(Runtime::new(0), (0, 1), PATIENCE, alone).unwrap();
    let (memory, signal) = (shareable::allocate(8).unwrap(), Signal { offset: 0, value: 1 });
    // SAFETY: the memory stays until the window has been deregistered, and the put has no source.
    let window = unsafe {
        let window = Window::register(&group, Span { base: memory as u64, len: 8 }).unwrap();
        let put = Put { offset: 0, len: 0, signal: Some(signal) };
        assert!(group.put(window.target(0).unwrap(), put, 0, None).unwrap());
        window
    };
    assert!(window.glance(signal) && window.wait(signal, PATIENCE).unwrap());
    window.deregister(PATIENCE).unwrap();
    // The signal is still in the memory, so a look at it would succeed.
    assert!(!window.glance(signal) && window.wait(signal, PATIENCE).is_err());
    group.close(false);
}

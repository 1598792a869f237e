//! What connections on `tcp` hold while they are busy, and give back afterwards.

use std::time::Duration;

use putlane_tests::conformance::{End, Slice};
use putlane_tests::lanes::tcp;
use putlane_tests::needs::has_descriptors;
use putlane_tests::plugin::{Comm, start, transfer};
use putlane_tests::process::{count_entries, isolated, limit_descriptors, status_kib};
use putlane_tests::{eventually, pattern};

const LONG: usize = 200_000;

fn descriptors() -> usize {
    count_entries("/proc/self/fd")
}

/// Both ends of a connection, each with a buffer.
struct Pair<'a>(Comm<'a>, Slice, Comm<'a>, Slice);

impl<'a> Pair<'a> {
    fn new((mut sender, mut receiver): (Comm<'a>, Comm<'a>)) -> Self {
        let (from, to) = (sender.buffer(LONG), receiver.buffer(LONG));
        Self(sender, from, receiver, to)
    }

    fn transfer(&mut self, len: usize, seed: usize) {
        transfer(&mut self.0, self.1.part(0, len), &mut self.2, self.3, seed);
    }
}

#[test]
fn data_sockets_come_with_long_messages_and_go_when_those_end() {
    isolated(&tcp(), || {
        let plugin = start();
        let (mut pair, mut seeds) = (Pair::new(Comm::pair(&plugin)), 0..);
        let at_rest = descriptors();
        (0..200).for_each(|seed| pair.transfer(64 << 10, seed));
        assert_eq!(descriptors(), at_rest);
        let mut open_sockets = || {
            eventually(|| {
                pair.transfer(LONG, seeds.next().unwrap());
                (descriptors() == at_rest + 2 * 4).then_some(())
            });
            (0..50).for_each(|seed| pair.transfer(LONG, seed));
        };
        open_sockets();
        // The program makes no call meanwhile.
        eventually(|| {
            std::thread::sleep(Duration::from_millis(100));
            (descriptors() == at_rest).then_some(())
        });
        open_sockets();
    });
}

#[test]
fn idle_data_sockets_stay_open_until_a_late_receiver_has_read_them() {
    const PAST_IDLE_LIMIT: Duration = Duration::from_millis(11_500);
    isolated(&tcp(), || {
        let plugin = start();
        let mut pairs = [1, 8].map(|count| (Pair::new(Comm::pair(&plugin)), count));
        let (at_rest, mut seeds) = (descriptors(), 0..);
        eventually(|| {
            pairs.iter_mut().for_each(|(pair, _)| pair.transfer(LONG, seeds.next().unwrap()));
            (descriptors() == at_rest + 2 * 2 * 4).then_some(())
        });
        for (pair, count) in &mut pairs {
            (0..10).for_each(|seed| pair.transfer(LONG, seed));
            let Pair(sender, from, ..) = pair;
            for seed in 0..*count {
                sender.write(*from, &pattern(seed as u64, LONG));
                let send = eventually(|| sender.try_send(*from).unwrap());
                eventually(|| sender.test(send).unwrap());
            }
        }
        std::thread::sleep(PAST_IDLE_LIMIT);
        // The senders have closed theirs, and each receiver keeps all four until it has read them.
        assert_eq!(descriptors(), at_rest + 2 * 4);
        for (Pair(.., receiver, to), count) in &mut pairs {
            for seed in 0..*count {
                let request = receiver.receive(&[*to]);
                eventually(|| receiver.test(request).unwrap());
                receiver.expect_pattern(*to, seed);
            }
        }
        eventually(|| {
            std::thread::sleep(Duration::from_millis(20));
            (descriptors() == at_rest).then_some(())
        });
    });
}

#[test]
fn long_messages_pass_with_no_descriptor_to_spare_for_data_sockets() {
    isolated(&tcp(), || {
        let plugin = start();
        let mut pair = Pair::new(Comm::pair(&plugin));
        let at_rest = descriptors();
        limit_descriptors(at_rest as u64 + 100);
        (0..200).for_each(|seed| pair.transfer(LONG, seed));
        assert_eq!(descriptors(), at_rest);
    });
}

#[test]
fn connections_that_all_want_data_sockets_at_once_leave_the_program_its_descriptors() {
    isolated(&tcp(), || {
        let plugin = start();
        let mut pairs: Vec<_> = (0..64).map(|_| Pair::new(Comm::pair(&plugin))).collect();
        let at_rest = descriptors();
        limit_descriptors(at_rest as u64 + 300);
        for Pair(sender, from, ..) in &mut pairs {
            assert_eq!(sender.try_send(*from), Ok(None));
        }
        (0..8).for_each(|seed| pairs.iter_mut().for_each(|pair| pair.transfer(LONG, seed)));
        let taken = descriptors() - at_rest;
        assert!(0 < taken && taken <= 300 - 256, "{taken}");
    });
}

#[test]
fn a_thousand_busy_connections_take_little_more_than_a_descriptor_an_end() {
    const ENDS: usize = 2 * 1008;
    if !has_descriptors() {
        return;
    }
    isolated(&tcp().set("PUTLANE_STATS", "0"), || {
        limit_descriptors(8192);
        let (plugin, open, resident) = (start(), descriptors(), status_kib("VmRSS:"));
        let mut pairs: Vec<_> = (0..ENDS / 2).map(|_| Pair::new(Comm::pair(&plugin))).collect();
        (0..4).for_each(|seed| pairs.iter_mut().for_each(|pair| pair.transfer(LONG, seed)));
        let held = descriptors() - open;
        assert!(ENDS + 300 < held && held <= ENDS * 12 / 10, "{held}");
        for Pair(sender, from, receiver, to) in &mut pairs {
            sender.release(*from);
            receiver.release(*to);
        }
        // SAFETY: it only gives freed pages back.
        unsafe { libc::malloc_trim(0) };
        eventually(|| (status_kib("VmRSS:") < resident + 64 * ENDS).then_some(()));
    });
}

#[test]
fn short_messages_leave_before_their_receives_and_their_room_is_given_back() {
    const COUNT: usize = 40;
    const LEN: usize = 60_000;
    isolated(&tcp(), || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to) = (sender.buffer(COUNT * LEN), receiver.buffer(COUNT * LEN));
        sender.write(from, &pattern(1, from.len));
        let (slices, before) =
            (|whole: Slice| (0..COUNT).map(move |at| whole.part(at * LEN, LEN)), status_kib("RssAnon:"));
        let mut sends: Vec<_> = slices(from).map(|slice| sender.try_send(slice).unwrap().unwrap()).collect();
        for slice in slices(to) {
            // After a pause the receiver reads all that has come, and so holds what has no buffer yet.
            std::thread::sleep(Duration::from_millis(20));
            let request = receiver.receive(&[slice]);
            eventually(|| {
                sends.retain(|&send| sender.test(send).unwrap().is_none());
                receiver.test(request).unwrap()
            });
        }
        assert!(status_kib("RssAnon:") > before + COUNT * LEN / 2048);
        eventually(|| (status_kib("RssAnon:") < before + 512).then_some(()));
        receiver.expect_pattern(to, 1);
    });
}

#[test]
fn a_receiver_that_is_behind_leaves_later_messages_in_the_socket() {
    const HELD: usize = 10;
    const COUNT: usize = 40;
    const LEN: usize = 60_000;
    isolated(&tcp(), || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to) = (sender.buffer(LEN), receiver.buffer(LEN));
        sender.write(from, &pattern(1, LEN));
        let mut sends = Vec::new();
        let mut receive_after = |new_sends: usize, len: usize| {
            sends.extend((0..new_sends).map(|_| sender.try_send(from.part(0, len)).unwrap().unwrap()));
            // After a pause, a receiver that is not behind reads all that has come.
            std::thread::sleep(Duration::from_millis(20));
            let request = receiver.receive(&[to]);
            eventually(|| {
                sends.retain(|&send| sender.test(send).unwrap().is_none());
                receiver.test(request).unwrap()
            })
        };
        assert_eq!(receive_after(HELD, 8), [8]);
        let before = status_kib("RssAnon:");
        assert_eq!(receive_after(COUNT, LEN), [8]);
        (2..HELD).for_each(|_| assert_eq!(receive_after(0, 0), [8]));
        assert!(status_kib("RssAnon:") < before + COUNT * LEN / 2048);
        (0..COUNT).for_each(|_| assert_eq!(receive_after(0, 0), [LEN]));
        receiver.expect_pattern(to, 1);
    });
}

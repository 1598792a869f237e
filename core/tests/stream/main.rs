//! The stream protocol on a simulator of TCP, beside one plain socket in the same scenario.
//!
//! `SEED=n` runs one scenario of the comparison, and `SCENARIOS=n` so many.

mod cipher;
mod kernel;
mod machine;
mod memory;
mod ours;
mod pace;
mod plain;
mod run;
mod scenario;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::Error;
use putlane_core::base::time::Duration;
use putlane_core::put::stream::SHORT;

use crate::kernel::Path;
use crate::machine::Failure;
use crate::run::{Fate, LONGEST_PAUSE, Outcome};
use crate::scenario::{BLOCK, Fault, HOUR, Habit, RECEIVER, SENDER, Scenario};

const SCENARIOS: u64 = 10_000;

impl Outcome {
    fn has_delivered_all(&self) -> bool {
        self.fates.iter().all(|fate| fate.over_at.is_some() && fate.failure.is_none())
    }
}

impl Fate {
    /// Whether its program is no longer left waiting by then.
    fn knows_by(&self, time: Duration) -> bool {
        self.lost_at.is_some_and(|at| at <= time)
    }
}

/// The promise that our run has broken, if any.
fn broken_promise(scenario: &Scenario, ours: &Outcome, plain: &Outcome) -> Option<&'static str> {
    let ([sender, receiver], last_start) =
        (&ours.fates, scenario.starts[SENDER].max(scenario.starts[RECEIVER]));
    let has_plain_worked = plain.has_delivered_all() && plain.gave_up_at.is_none();
    // Which of the two is further along when a fault strikes for good says nothing. Neither does a fault that only one of
    // them lives to see, if it outlasts what the kernel does for a closed socket.
    let is_race = scenario.is_fault_lasting()
        && scenario.fault_at > scenario.starts[SENDER]
        && scenario.fault != Fault::Network([Path::Open, Path::ShortOnly], None);
    let was_spared = scenario.fault_at > scenario.starts[SENDER]
        && plain.fates[RECEIVER].over_at < Some(scenario.fault_at)
        && ours.gave_up_at.is_some();
    if has_plain_worked && !is_race && !was_spared && !ours.has_delivered_all() {
        return Some("a plain socket delivers, and we do not");
    }
    if ours
        .fates
        .iter()
        .any(|fate| matches!(fate.failure, Some(Failure::Core(Error::Protocol(_) | Error::Forged))))
    {
        return Some("an end has broken the protocol");
    }
    let is_after_outage = matches!(scenario.fault, Fault::Network(_, Some(time)) if scenario.starts == [scenario.fault_at + time; 2]);
    if is_after_outage && scenario.tuning.loss_percent == 0 {
        // Our ready records cost round trips, and the kernel's back-off costs far more.
        let allowed = plain.fates[RECEIVER].over_at.map(|at| {
            at + Duration::from_secs(1)
                + 4 * (at - last_start)
                + scenario.tuning.delay * 8 * scenario.messages.len() as u32
        });
        if receiver.over_at > allowed {
            return Some("an outage that is over holds us up, and not a plain socket");
        }
    }
    // A send that is done must survive its process, unless the kernel gives up on a receiver that is minutes late.
    if scenario.fault == Fault::Kill(SENDER)
        && scenario.habit != Habit::TwoSenders
        && ours.gave_up_at.is_none()
    {
        let is_whole = |receive: &&Vec<usize>| receive.iter().all(|&message| sender.is_done[message]);
        if scenario.receives.iter().take_while(is_whole).flatten().any(|&message| !receiver.is_done[message])
        {
            return Some("a send was done, and its message is lost");
        }
    }
    if ours.has_delivered_all() || !scenario.is_fault_lasting() {
        return None;
    }
    let deadline = |side: usize| match (scenario.fault, scenario.setup.link_timeout) {
        // The kernel's tries grow twice as far apart each time, and one must come after the limit. A receiver may hear
        // its sender until that has given up.
        (Fault::Network([to, from], _), Some(limit)) => {
            let time = last_start.saturating_sub(scenario.fault_at) + limit * 9 / 4 + Duration::from_secs(3);
            let is_noticed = side == SENDER || to == Path::Cut || from == Path::Cut;
            is_noticed.then(|| last_start.max(scenario.fault_at) + time * (1 + side as u32))
        }
        // Unless the receiver is silent, a send that waits for its ready record meets the fault only once that has come.
        (Fault::Network([_, from], _), None) => {
            let ready_at =
                last_start + last_start.saturating_sub(scenario.fault_at).min(Duration::from_secs(120));
            let at_least =
                if from == Path::Cut { Duration::ZERO } else { ready_at + scenario.kernel_limit() };
            plain.fates[side].lost_at.filter(|_| side == SENDER).map(|at| at.max(at_least))
        }
        // A reset or an end of stream may be lost and sent again, as any packet may.
        _ => plain.fates[side].lost_at.map(|at| at.max(last_start) + Duration::from_secs(60)),
    };
    let is_late = |side: usize| {
        let fate = &ours.fates[side];
        let has_gone =
            (fate.has_left && fate.failure.is_none()) || (side == RECEIVER && fate.over_at.is_some());
        deadline(side).is_some_and(|deadline| !has_gone && !fate.knows_by(deadline))
    };
    [SENDER, RECEIVER].into_iter().any(is_late).then_some("a plain socket fails, and we do so later or never")
}

#[test]
fn no_difference_from_a_plain_socket_goes_against_us() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let seeds = number("SEED").map_or(0..number("SCENARIOS").unwrap_or(SCENARIOS), |seed| seed..seed + 1);
    let (next, delivered) = (AtomicU64::new(seeds.start), AtomicU64::new(0));
    let check = |seed| {
        let scenario = Scenario::draw(seed);
        let Ok(ours) = std::panic::catch_unwind(|| run::ours(&scenario)) else {
            return Some((seed, "a panic"));
        };
        let plain = run::plain(&scenario);
        delivered.fetch_add(ours.has_delivered_all().into(), Relaxed);
        if seeds.end - seeds.start == 1 {
            println!("{scenario:?}\nours: {ours:?}\nplain: {plain:?}");
        }
        broken_promise(&scenario, &ours, &plain).map(|promise| (seed, promise))
    };
    let work = || {
        Vec::from_iter(
            std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
                .take_while(|&seed| seed < seeds.end)
                .filter_map(check),
        )
    };
    let mut broken: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..std::thread::available_parallelism().unwrap().get()).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    broken.sort();
    assert!(
        broken.is_empty(),
        "{} scenarios go against us, first {:#?}",
        broken.len(),
        &broken[..broken.len().min(12)]
            .iter()
            .map(|(seed, why)| format!("SEED={seed}: {why}"))
            .collect::<Vec<_>>()
    );
    // The comparison says little unless both outcomes are common.
    let (delivered, all) = (delivered.into_inner(), seeds.end - seeds.start);
    assert!(all < 1000 || (all / 2..all * 9 / 10).contains(&delivered), "{delivered} of {all} delivered");
}

#[test]
fn a_path_that_drops_long_packets_is_named_and_so_is_a_silent_machine() {
    for (len, link_timeout) in
        [4000, BLOCK, 3 * BLOCK].into_iter().zip([None, Some(Duration::from_secs(4)), None])
    {
        let failure = |path| {
            let mut scenario =
                Scenario { fault: Fault::Network([path; 2], None), ..Scenario::calm(&[len; 200]) };
            scenario.setup.link_timeout = link_timeout;
            run::ours(&scenario).fates[SENDER].failure
        };
        assert!(matches!(failure(Path::ShortOnly), Some(Failure::Core(Error::Undelivered(_)))), "{len}");
        assert!(matches!(failure(Path::Cut), Some(Failure::Core(Error::Silent(_)))), "{len}");
    }
}

#[test]
fn a_steady_flow_of_short_messages_needs_few_answers() {
    let outcome = run::ours(&Scenario::calm(&[8; 2000]));
    assert!(
        outcome.has_delivered_all() && outcome.bytes_to_sender < 2000 * 20 / 50,
        "{}",
        outcome.bytes_to_sender
    );
}

#[test]
fn a_receiver_that_is_behind_reads_messages_straight_into_their_buffers() {
    const LEN: usize = 20_000;
    let mut scenario = Scenario::calm(&[LEN; 1000]);
    (scenario.starts[RECEIVER], scenario.windows[SENDER]) = (LONGEST_PAUSE, 8);
    let outcome = run::ours(&scenario);
    // Its first call takes in what has come by then.
    assert!(
        outcome.has_delivered_all() && outcome.bytes_copied_again < 100 * LEN as u64,
        "{}",
        outcome.bytes_copied_again
    );
}

#[test]
fn a_send_waits_for_no_delayed_acknowledgement_while_its_receiver_polls() {
    for len in [8, 40_000, BLOCK, 3 * BLOCK] {
        let mut scenario = Scenario::calm(&vec![len; 2_000_000 / len.max(4000)]);
        scenario.windows[RECEIVER] = 2;
        let over_at = run::ours(&scenario).fates[SENDER].over_at;
        assert!(over_at.is_some_and(|time| time < Duration::from_millis(40)), "{len}: {over_at:?}");
    }
}

#[test]
fn early_messages_from_a_gpu_leave_room_for_another_sender() {
    // These leave only gaps that are too short for the last, unless they keep out of the staging ring's last quarter.
    const HALF: usize = SHORT as usize + 1;
    let mut scenario =
        Scenario::calm(&[HALF, HALF, HALF, BLOCK, BLOCK, HALF, BLOCK, HALF, 8, BLOCK, 8, HALF, HALF]);
    scenario.messages[12].tag = 1;
    scenario.receives[3..].rotate_right(1);
    (scenario.habit, scenario.warm, scenario.windows) = (Habit::TwoSenders, 3, [64, 1]);
    (scenario.setup.is_on_gpu[SENDER], scenario.starts[RECEIVER]) = (true, LONGEST_PAUSE);
    (scenario.tuning.send_buffer, scenario.tuning.receive_buffer) = (64 << 10, 6 << 10);
    assert!(run::ours(&scenario).has_delivered_all());
}

#[test]
fn a_sender_that_hears_nothing_stops_when_the_receiver_could_hold_no_more() {
    for (len, expected) in [(8, 256), (SHORT as usize, 7), (BLOCK + 1, 0)] {
        let mut scenario = Scenario {
            fault: Fault::Kill(SENDER),
            fault_at: 4 * LONGEST_PAUSE,
            ..Scenario::calm(&[len; 300])
        };
        (scenario.starts[RECEIVER], scenario.tuning.receive_buffer) = (HOUR, 4 << 20);
        scenario.windows[SENDER] = 64;
        let sent = run::ours(&scenario).fates[SENDER].is_done.iter().filter(|&&is_done| is_done).count();
        assert_eq!(sent, expected);
    }
}

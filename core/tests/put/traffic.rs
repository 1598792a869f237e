//! Carries a list of messages over the simulated lane, and checks every byte in and around their buffers.
//!
//! Each side is called in random bursts, and only while it has work, as NCCL calls a plugin.

use std::collections::VecDeque;

use fastrand::Rng;

use crate::sim::{Completion, Pair, Shape, Slice, Tally, UNTOUCHED};

/// Bytes behind each receive buffer, which must stay as they were.
const MARGIN: usize = 700;

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub len: usize,
    /// Where it starts in the memory of both sides.
    pub offset: usize,
    /// The room to spare in its receive buffer.
    pub spare: usize,
}

/// The messages of one receive.
#[derive(Clone, Debug)]
pub struct Group {
    pub messages: Vec<Message>,
    pub completion: Completion,
}

impl Group {
    /// Only a receive of one buffer that waits for its data may be filled inline.
    fn may_go_inline(&self) -> bool {
        self.messages.len() == 1 && self.completion == Completion::Required
    }
}

struct Receive<'a> {
    group: &'a Group,
    sinks: Vec<Slice>,
    /// The memory around each sink, with what it must hold in the end.
    expected: Vec<(Slice, Vec<u8>)>,
}

struct Traffic<'a> {
    pair: Pair,
    rng: Rng,
    unsent: VecDeque<(Slice, &'a Group)>,
    sends: VecDeque<(u32, Slice)>,
    unposted: VecDeque<Receive<'a>>,
    receives: VecDeque<(u32, Receive<'a>)>,
    finished: Vec<Receive<'a>>,
    /// A receiver that posts far ahead, as NCCL does, hardly ever finds a message that came before its receive.
    most_open_receives: usize,
}

impl<'a> Traffic<'a> {
    fn new(shape: Shape, groups: &'a [Group]) -> Self {
        let pair = Pair::new(shape);
        let mut rng = Rng::with_seed(shape.seed);
        let mut unsent = VecDeque::new();
        let mut unposted = VecDeque::new();
        for group in groups {
            let mut sources = Vec::new();
            let mut receive = Receive { group, sinks: Vec::new(), expected: Vec::new() };
            for (tag, &Message { len, offset, spare }) in group.messages.iter().enumerate() {
                let source = pair.buffer(2 * offset + len).part(2 * offset, len).tagged(tag);
                let around = pair.buffer(offset + len + spare + MARGIN);
                let mut bytes = vec![UNTOUCHED; around.len];
                bytes[offset..][..len].copy_from_slice(&pair.write_pattern(source, rng.u64(..)));
                sources.push((source, group));
                receive.sinks.push(around.part(offset, len + spare).tagged(tag));
                receive.expected.push((around, bytes));
            }
            rng.shuffle(&mut sources);
            unsent.extend(sources);
            unposted.push_back(receive);
        }
        let (sends, receives) = (VecDeque::new(), VecDeque::new());
        let most_open_receives = if shape.seed % 8 < 6 { usize::MAX } else { 1 };
        Self { pair, rng, unsent, sends, unposted, receives, finished: Vec::new(), most_open_receives }
    }

    fn is_done(&self) -> bool {
        self.unsent.is_empty()
            && self.sends.is_empty()
            && self.unposted.is_empty()
            && self.receives.is_empty()
    }

    fn start_send(&mut self) {
        let Some(&(source, group)) = self.unsent.front() else { return };
        let inline = group.may_go_inline() && self.rng.bool();
        let started = if inline { self.pair.send_inline(source) } else { self.pair.send(source) };
        if let Some(id) = started.unwrap() {
            self.unsent.pop_front();
            self.sends.push_back((id, source));
        }
    }

    fn finish_send(&mut self) {
        let Some(&(id, source)) = self.sends.front() else { return };
        if self.pair.test_send(id).unwrap() {
            // A copy that still read the source would now fail.
            self.pair.release(source);
            self.sends.pop_front();
        }
    }

    fn start_receive(&mut self) {
        if self.receives.len() == self.most_open_receives {
            return;
        }
        let Some(receive) = self.unposted.pop_front() else { return };
        if receive.group.may_go_inline()
            && self.rng.bool()
            && let Some(len) = self.pair.take_inline(receive.sinks[0]).unwrap()
        {
            return self.complete(receive, &[len as usize]);
        }
        match self.pair.post(&receive.sinks, receive.group.completion).unwrap() {
            Some(id) => self.receives.push_back((id, receive)),
            None => self.unposted.push_front(receive),
        }
    }

    fn finish_receive(&mut self) {
        let Some(&(id, _)) = self.receives.front() else { return };
        if let Some(sizes) = self.pair.test_receive(id).unwrap() {
            let (_, receive) = self.receives.pop_front().unwrap();
            self.complete(receive, &sizes);
        }
    }

    fn complete(&mut self, receive: Receive<'a>, sizes: &[usize]) {
        match receive.group.completion {
            Completion::Required => {
                let sent: Vec<_> = receive.group.messages.iter().map(|message| message.len).collect();
                assert_eq!(sizes, sent);
                self.check(&receive);
            }
            // It reports the posted size, and may do so before its data is there.
            Completion::Optional => assert_eq!(sizes, [receive.sinks[0].len]),
        }
        self.finished.push(receive);
    }

    fn check(&self, receive: &Receive) {
        for (around, bytes) in &receive.expected {
            self.pair.assert_holds(*around, bytes);
        }
    }
}

/// Runs until both sides are done, and returns which routes the messages took.
pub fn run(shape: Shape, groups: &[Group]) -> Tally {
    let mut traffic = Traffic::new(shape, groups);
    let mean_burst = if shape.seed.is_multiple_of(2) { 2 } else { 200 };
    let mut sender_runs = false;
    let mut steps = 0;
    while !traffic.is_done() {
        steps += 1;
        assert!(steps < 5_000_000, "stuck");
        sender_runs ^= traffic.rng.u8(..mean_burst) == 0;
        match (sender_runs, traffic.rng.bool()) {
            (true, true) => traffic.start_send(),
            (true, false) => traffic.finish_send(),
            (false, true) => traffic.start_receive(),
            (false, false) => traffic.finish_receive(),
        }
    }
    for receive in &traffic.finished {
        traffic.check(receive);
    }
    traffic.pair.tally()
}

//! The stream protocol between a sender and a receiver that take their steps in any order, over queues that stand for
//! the sockets.

use std::collections::VecDeque;

use fastrand::Rng;
use putlane_core::put::ring::MAX_GROUP;
use putlane_core::put::stream::{
    Arrival, BlockSource, Frame, Landing, MAX_DATA_SOCKETS, Matching, Receiver, SHORT, Sender, SocketChooser,
    SocketSet, StreamBlock, longest_block,
};

const STAGING: u32 = 512 << 10;
const BLOCK: u64 = STAGING as u64 / 4;

/// How a program uses tags.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Habit {
    OneTag,
    /// A receive has several buffers, whose messages are sent in any order.
    Groups,
    /// Each message has a tag of its own, and takes the next buffer.
    InOrder,
}

#[derive(Clone, Copy)]
struct Message {
    len: u64,
    tag: i32,
}

/// Bytes on their way: the number of their message, their offset in it, and their length.
type Bytes = (usize, u64, u32);

struct Simulation {
    messages: Vec<Message>,
    order: Matching,
    /// Each receive that is still to be posted, as the numbers of its messages. Those are the sinks too.
    unposted: VecDeque<Vec<usize>>,
    posted: VecDeque<(u32, Vec<usize>)>,
    sent: usize,
    sender: Sender,
    receiver: Receiver<usize>,
    open: SocketSet,
    chooser: SocketChooser,
    control_socket: VecDeque<(Frame, Bytes)>,
    data_sockets: [VecDeque<Bytes>; MAX_DATA_SOCKETS],
    answers: VecDeque<Frame>,
    answer_count: usize,
    /// What lies in the holding ring, and where.
    held: VecDeque<(u32, Bytes)>,
    landing: VecDeque<Landing<usize>>,
    filled: Vec<u64>,
}

impl Simulation {
    fn new(random: &mut Rng, habit: Habit, lengths: &[u64], receives: usize) -> Self {
        let (mut messages, mut unposted) = (Vec::new(), VecDeque::new());
        for _ in 0..receives {
            let (first, count) =
                (messages.len(), if habit == Habit::Groups { random.usize(1..=MAX_GROUP) } else { 1 });
            let tag = |index: usize| if habit == Habit::InOrder { first } else { index } as i32;
            messages.extend(
                (0..count).map(|index| Message { len: *random.choice(lengths).unwrap(), tag: tag(index) }),
            );
            random.shuffle(&mut messages[first..]);
            let mut sinks: Vec<_> = (first..messages.len()).collect();
            random.shuffle(&mut sinks);
            unposted.push_back(sinks);
        }
        Self {
            filled: vec![0; messages.len()],
            messages,
            order: if habit == Habit::InOrder { Matching::Next } else { Matching::ByTag },
            unposted,
            posted: VecDeque::new(),
            sent: 0,
            sender: Sender::new(STAGING),
            // The ids wrap around.
            receiver: Receiver::new(STAGING, u32::MAX - 20),
            open: SocketSet::default(),
            chooser: SocketChooser::default(),
            control_socket: VecDeque::new(),
            data_sockets: Default::default(),
            answers: VecDeque::new(),
            answer_count: 0,
            held: VecDeque::new(),
            landing: VecDeque::new(),
        }
    }

    fn send(&mut self) {
        let Some(&Message { len, tag }) = self.messages.get(self.sent) else { return };
        let Some(admission) = self.sender.admit(len, tag, self.order, !self.open.is_empty()).unwrap() else {
            if self.sender.ask() {
                self.control_socket.push_back((Frame::Ask, Bytes::default()));
            }
            return;
        };
        let open = if admission.may_use_data_sockets { self.open } else { SocketSet::default() };
        for offset in (0..len.max(1)).step_by(BLOCK as usize) {
            let block: StreamBlock = self.chooser.stripe((len - offset).min(BLOCK) as u32, open, 32 << 10);
            let frame =
                if offset == 0 { Frame::Message(admission.header, block) } else { Frame::More(block) };
            self.control_socket.push_back((frame, (self.sent, offset, block.len)));
            for (data_socket, at, len) in block.pieces() {
                self.data_sockets[data_socket].push_back((self.sent, offset + u64::from(at), len));
            }
        }
        self.sent += 1;
    }

    fn hear_answer(&mut self) {
        if let Some(frame) = self.answers.pop_front() {
            self.sender.hear(frame).unwrap();
        }
    }

    fn post(&mut self) {
        let Some(sinks) = self.unposted.front() else { return };
        let buffers = sinks.iter().map(|&sink| (sink, self.messages[sink].tag, self.messages[sink].len));
        if let Some(id) = self.receiver.post(buffers).unwrap() {
            self.posted.push_back((id, self.unposted.pop_front().unwrap()));
        }
    }

    /// Reads one frame. Unless it `drains`, it does so only if a buffer waits for one.
    fn read(&mut self, drains: bool) {
        while let Some(landing) = self.receiver.next_held().unwrap() {
            self.start(landing, None);
        }
        if (drains || self.receiver.awaits_frames())
            && let Some((frame, bytes)) = self.control_socket.pop_front()
        {
            match self.receiver.hear(frame).unwrap() {
                Arrival::Land(landing) => self.start(landing, Some(bytes)),
                Arrival::Hold { at, len } => {
                    let is_apart = |&(other, (.., its_len)): &(u32, Bytes)| {
                        its_len == 0 || other + its_len <= at || at + len <= other
                    };
                    assert!(at + len <= STAGING && (len == 0 || self.held.iter().all(is_apart)));
                    self.held.push_back((at, bytes));
                    self.receiver.filled_ring();
                }
                Arrival::Nothing => {}
            }
        }
        while let Some(frame) = self.receiver.next_report() {
            self.answers.push_back(frame);
            self.answer_count += 1;
        }
    }

    /// The bytes that are next where the landing says must be its own.
    fn start(&mut self, landing: Landing<usize>, on_control_socket: Option<Bytes>) {
        let Landing { sink, offset, block, origin, .. } = landing;
        match origin {
            BlockSource::ControlSocket => assert_eq!(on_control_socket, Some((sink, offset, block.len))),
            BlockSource::DataSockets => block.pieces().for_each(|(data_socket, at, len)| {
                assert_eq!(
                    self.data_sockets[data_socket].pop_front(),
                    Some((sink, offset + u64::from(at), len))
                );
            }),
            BlockSource::Held(room) => {
                assert_eq!(self.held.pop_front(), Some((room.at, (sink, offset, block.len))));
                self.receiver.taken_from_ring(room, block.len);
            }
        }
        self.landing.push_back(landing);
    }

    fn finish(&mut self) {
        if let Some(landing) = self.landing.pop_front() {
            assert_eq!(self.filled[landing.sink], landing.offset);
            self.filled[landing.sink] += u64::from(landing.block.len);
            self.receiver.landed(&landing);
        }
        if let Some((id, sinks)) = self.posted.front()
            && let Some(sizes) = self.receiver.take(*id).unwrap()
        {
            let expected: Vec<_> = sinks.iter().map(|&sink| self.messages[sink].len).collect();
            assert!(sizes[..] == expected && sinks.iter().map(|&sink| self.filled[sink]).eq(expected));
            self.posted.pop_front();
        }
    }

    fn is_over(&self) -> bool {
        self.unposted.is_empty() && self.posted.is_empty()
    }
}

#[test]
fn every_message_lands_in_its_buffer_whichever_side_is_slow() {
    const SHORT_ONES: [u64; 5] = [0, 1, 4000, 40_000, SHORT as u64];
    const ALL: [u64; 8] = [0, 8, SHORT as u64, SHORT as u64 + 1, BLOCK, BLOCK, BLOCK + 1, 3 * BLOCK + 5];
    assert_eq!(u64::from(longest_block(STAGING)), BLOCK);
    for seed in 0..600 {
        let mut random = Rng::with_seed(seed);
        let habit = [Habit::OneTag, Habit::Groups, Habit::InOrder][seed as usize % 3];
        let lengths = random.choice([&[8][..], &SHORT_ONES, &ALL[..6], &ALL]).unwrap();
        let mut simulation = Simulation::new(&mut random, habit, lengths, 400);
        // Each kind of step has its own pace in each run.
        let steps: Vec<_> = (0..6).flat_map(|step| vec![step; random.choice([1, 4, 16]).unwrap()]).collect();
        let (data_sockets_open_at, may_drain) = (random.usize(..800), random.bool());
        let ended = (0..2_000_000).any(|_| {
            match random.choice(&steps).unwrap() {
                0 => simulation.send(),
                1 => simulation.hear_answer(),
                2 => simulation.post(),
                3 => simulation.read(may_drain && random.bool()),
                4 => simulation.finish(),
                _ if simulation.sent >= data_sockets_open_at => {
                    simulation.open = simulation.open.with(random.usize(..4))
                }
                _ => {}
            }
            simulation.is_over()
        });
        assert!(ended && simulation.receiver.is_idle(), "stuck with seed {seed}, {habit:?}");
    }
}

#[test]
fn a_steady_flow_of_short_messages_needs_few_answers() {
    let mut simulation = Simulation::new(&mut Rng::with_seed(1), Habit::OneTag, &[8], 1000);
    for _ in 0..1000 {
        simulation.post();
        simulation.send();
        simulation.read(false);
        simulation.finish();
        simulation.hear_answer();
    }
    assert!(simulation.is_over() && simulation.answer_count <= 1000 / 64, "{}", simulation.answer_count);
}

#[test]
fn a_sender_that_hears_nothing_stops_when_the_receiver_could_hold_no_more() {
    for (len, expected) in [(8, 256), (SHORT.into(), 7), (BLOCK + 1, 0)] {
        let mut simulation = Simulation::new(&mut Rng::with_seed(1), Habit::OneTag, &[len], 300);
        for _ in 0..300 {
            simulation.send();
            simulation.read(true);
        }
        assert_eq!((simulation.sent, simulation.held.len()), (expected, expected));
    }
}

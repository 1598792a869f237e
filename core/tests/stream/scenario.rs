//! What the two programs do, and what happens to them. All of it follows from one seed.

use fastrand::Rng;
use putlane_core::base::time::Duration;
use putlane_core::link::silence::{Patience, plain_socket_limit};
use putlane_core::put::MAX_GROUP;
use putlane_core::put::stream::{Matching, SHORT};

use crate::kernel::{Path, Tuning};

pub const SENDER: usize = 0;
pub const RECEIVER: usize = 1;
pub const HOUR: Duration = Duration::from_secs(3600);
const STAGING: u32 = 512 << 10;
pub const BLOCK: usize = STAGING as usize / 4;

/// How the programs use tags.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Habit {
    OneTag,
    /// A receive has several buffers, whose messages are sent in any order.
    Groups,
    /// Each message has a tag of its own, and takes the next buffer.
    InOrder,
    /// Two senders share the connection. The first has a head start, and the receiver takes all of the second's first.
    TwoSenders,
}

/// What a program does once its last request is done.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Stays,
    Closes,
    Exits,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// The paths from the sender and to it, for some time or for good.
    Network([Path; 2], Option<Duration>),
    /// Something resets every connection.
    Reset,
    /// It resets the data sockets that have nothing unacknowledged, unless a send is open.
    ResetOfIdleDataSockets,
    Stop(usize, Duration),
    Kill(usize),
}

/// The settings and the machines of our two ends.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub staging_bytes: u32,
    pub data_sockets: u8,
    pub is_on_gpu: [bool; 2],
    pub polled_up_to: u64,
    pub compresses: bool,
    pub encrypts: bool,
    pub link_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub len: usize,
    pub tag: i32,
}

/// Some messages warm the connection up. The times count from when those have arrived, and the network is at rest.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub tuning: Tuning,
    pub setup: Setup,
    pub habit: Habit,
    pub messages: Vec<Message>,
    /// The numbers of each receive's messages.
    pub receives: Vec<Vec<usize>>,
    /// So many messages warm up, each with a receive of its own.
    pub warm: usize,
    /// By side: when it begins, how many requests it keeps open, and how it ends.
    pub starts: [Duration; 2],
    pub windows: [usize; 2],
    pub endings: [Ending; 2],
    pub tests_last_first: bool,
    /// Whether each side sends control messages along with its requests.
    pub has_control_messages: bool,
    pub fault: Fault,
    pub fault_at: Duration,
}

impl Scenario {
    /// Messages of these lengths on a sound network.
    pub fn calm(lengths: &[usize]) -> Self {
        let delay = Duration::from_micros(20);
        Self {
            seed: 0,
            tuning: Tuning {
                retries: 15,
                send_buffer: 256 << 10,
                receive_buffer: 256 << 10,
                delay,
                loss_percent: 0,
            },
            setup: Setup {
                staging_bytes: STAGING,
                data_sockets: 4,
                is_on_gpu: [false; 2],
                polled_up_to: 0,
                compresses: false,
                encrypts: false,
                link_timeout: None,
            },
            habit: Habit::OneTag,
            messages: lengths.iter().map(|&len| Message { len, tag: 0 }).collect(),
            receives: (0..lengths.len()).map(|message| vec![message]).collect(),
            warm: 0,
            starts: [Duration::ZERO; 2],
            windows: [1; 2],
            endings: [Ending::Stays; 2],
            tests_last_first: false,
            has_control_messages: false,
            fault: Fault::None,
            fault_at: Duration::ZERO,
        }
    }

    pub fn draw(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let mut scenario = Self { seed, ..Self::calm(&[]) };
        let buffer = |random: &mut Rng| pick(random, [6 << 10, 64 << 10, 64 << 10, 300 << 10, 4 << 20]);
        scenario.tuning = Tuning {
            retries: 15,
            send_buffer: buffer(random),
            receive_buffer: buffer(random),
            delay: Duration::from_micros(pick(random, [5, 100, 20_000])),
            loss_percent: pick(random, [0, 0, 2, 10]),
        };
        scenario.setup = Setup {
            data_sockets: pick(random, [0, 1, 4, 4]),
            is_on_gpu: [random.u8(..4) == 0, random.u8(..4) == 0],
            polled_up_to: pick(random, [0, 70_000]),
            compresses: random.u8(..4) == 0,
            encrypts: random.u8(..3) == 0,
            link_timeout: None,
            ..scenario.setup
        };
        scenario.draw_traffic(random);
        scenario.draw_fault(random);
        scenario
    }

    pub fn order(&self) -> Matching {
        if self.habit == Habit::InOrder { Matching::Next } else { Matching::ByTag }
    }

    pub fn patience(&self) -> Patience {
        let Setup { link_timeout, .. } = self.setup;
        Patience {
            limit: link_timeout.unwrap_or(self.kernel_limit()),
            is_set: link_timeout.is_some(),
            watches_idle: false,
        }
    }

    pub fn kernel_limit(&self) -> Duration {
        plain_socket_limit(self.tuning.retries, Duration::from_secs(120))
    }

    /// Whether the fault ends the connection, or lasts for ever.
    pub fn is_fault_lasting(&self) -> bool {
        matches!(self.fault, Fault::Network(_, None) | Fault::Reset | Fault::Kill(_))
    }

    fn draw_traffic(&mut self, random: &mut Rng) {
        const LONG: usize = SHORT as usize + 1;
        let (lengths, count): (&[usize], _) = match random.u8(..10) {
            0 => (&[0, 8, 300], random.usize(100..400)),
            1..=2 => (&[8, 300], random.usize(1..4)),
            3..=4 => (&[0, 1, 4000, 40_000, SHORT as usize], random.usize(1..24)),
            5 => (&[LONG], random.usize(1..48)),
            6..=7 => (&[8, LONG, BLOCK], random.usize(1..12)),
            _ => (&[0, 8, 4000, LONG, BLOCK, BLOCK + 1, 3 * BLOCK + 5], random.usize(1..8)),
        };
        let warm_up = pick(random, [&[][..], &[8], &[LONG; 3], &[LONG, LONG, 8, 8, 8, 8, 8, 8, 8, 8, 8]]);
        let Self { messages, receives, .. } = Self::calm(warm_up);
        (self.messages, self.receives, self.warm) = (messages, receives, warm_up.len());
        self.habit =
            pick(random, [Habit::OneTag, Habit::OneTag, Habit::Groups, Habit::InOrder, Habit::TwoSenders]);
        while self.messages.len() < self.warm + count {
            let (first, buffers) = (
                self.messages.len(),
                if self.habit == Habit::Groups { random.usize(1..=MAX_GROUP) } else { 1 },
            );
            for index in 0..buffers {
                let tag = match self.habit {
                    Habit::InOrder => first,
                    Habit::TwoSenders => usize::from(first - self.warm > count * 3 / 4),
                    _ => index,
                };
                self.messages.push(Message { len: *random.choice(lengths).unwrap(), tag: tag as i32 });
            }
            random.shuffle(&mut self.messages[first..]);
            self.receives.push((first..first + buffers).collect());
            random.shuffle(self.receives.last_mut().unwrap());
        }
        if self.habit == Habit::TwoSenders {
            self.receives[self.warm..].sort_by_key(|receive| -self.messages[receive[0]].tag);
        }
        self.windows = [pick(random, [1, 8, 64]), pick(random, [1, 8, 64])];
        self.tests_last_first = random.bool();
        self.endings = [0; 2].map(|_| pick(random, [Ending::Stays, Ending::Closes, Ending::Exits]));
        self.starts = [pick(random, [0, 0, 1, 11_000]), pick(random, [0, 0, 100, 1700, 12_000])]
            .map(Duration::from_millis);
        if random.u8(..40) == 0 {
            self.starts[RECEIVER] = pick(random, [Duration::from_secs(400), HOUR]);
        }
    }

    fn draw_fault(&mut self, random: &mut Rng) {
        use Path::{Cut, Open, ShortOnly};
        let cut = pick(random, [[Cut, Cut], [Cut, Cut], [Cut, Open], [Open, Cut]]);
        let offset =
            pick(random, [Duration::ZERO, Duration::ZERO, self.tuning.delay * 3, Duration::from_millis(50)]);
        self.fault_at = self.starts[SENDER] + offset;
        let link_timeout = Duration::from_secs(pick(random, [4, 12, 60]));
        self.fault = match random.u8(..100) {
            0..12 => Fault::None,
            12..32 => {
                Fault::Network(cut, Some(Duration::from_millis(pick(random, [50, 50, 1600, 4000, 70_000]))))
            }
            32..34 => Fault::Network(cut, Some(Duration::from_secs(780))),
            // An outage that is just shorter than the user's limit.
            34..44 => {
                self.setup.link_timeout = Some(link_timeout);
                Fault::Network(cut, Some(link_timeout * random.u32(50..100) / 100))
            }
            // One of any length, while no send is open. A receive may be, unless the user has set a limit.
            44..48 => {
                self.setup.link_timeout = Some(link_timeout).filter(|_| random.u8(..3) > 0);
                let outage = self.setup.link_timeout.map_or(HOUR, |limit| 3 * limit);
                self.fault_at = Duration::ZERO;
                self.starts = [
                    outage,
                    if self.setup.link_timeout.is_some() || random.bool() {
                        outage
                    } else {
                        self.starts[RECEIVER]
                    },
                ];
                Fault::Network(cut, Some(outage))
            }
            48..66 => {
                self.tuning.retries = pick(random, [5, 5, 5, 5, 5, 8, 8, 15]);
                self.setup.link_timeout = Some(link_timeout).filter(|_| random.u8(..4) == 0);
                Fault::Network(
                    pick(random, [cut, cut, [ShortOnly; 2], [ShortOnly, Open], [Open, ShortOnly]]),
                    None,
                )
            }
            66..71 => Fault::Reset,
            71..81 => {
                self.fault_at = pick(random, [self.fault_at, Duration::from_millis(1500)]);
                Fault::ResetOfIdleDataSockets
            }
            81..88 => {
                self.setup.link_timeout = Some(link_timeout).filter(|_| random.bool());
                let time =
                    if self.setup.link_timeout.is_none() && random.bool() { HOUR } else { 3 * link_timeout };
                Fault::Stop(random.usize(..2), time)
            }
            _ => Fault::Kill(pick(random, [SENDER, SENDER, RECEIVER])),
        };
        // Near a limit, one lost packet more or less decides, and the two runs do not lose the same ones.
        let is_near_limit = matches!(self.fault, Fault::Network(_, time) if time.is_none_or(|time| time > self.kernel_limit() / 2));
        if is_near_limit || self.setup.link_timeout.is_some() {
            self.tuning.loss_percent = 0;
        }
        // Behind a full buffer the kernel joins short messages into long packets, and our frames fill one a little sooner.
        if matches!(self.fault, Fault::Network([ShortOnly, _], _)) {
            self.tuning.send_buffer = self.tuning.send_buffer.max(64 << 10);
            self.tuning.receive_buffer = self.tuning.receive_buffer.max(64 << 10);
        }
        self.has_control_messages = self.endings == [Ending::Stays; 2] && !self.is_fault_lasting();
    }
}

fn pick<T, const N: usize>(random: &mut Rng, choices: [T; N]) -> T {
    random.choice(choices).unwrap()
}

//! Joins the records of a job's processes.

use std::collections::{BTreeMap, BTreeSet};

use putlane_lanes::stats::{PeakMemory, Sent, StatsRecord};

/// A process, or a peer that is known by less. They sort by rank.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    /// Its world rank, and its `HOST:PID`.
    Ranked(usize, String),
    /// Its host and process id, where no launcher has stated a rank.
    Unranked(String),
    /// A rank of some group, into whose memory the sender has copied.
    Member(usize),
}

#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
    pub after_compression: u64,
    pub busy_seconds: f64,
}

#[derive(Default)]
pub struct Process {
    /// By peer and lane.
    pub sent: BTreeMap<(Party, String), Traffic>,
    /// The calls that our kernels have run.
    pub collectives: Traffic,
    /// There are several if processes of several jobs have had this name.
    pub starts: BTreeSet<u64>,
    /// Of each library.
    memory: BTreeMap<String, PeakMemory>,
}

#[derive(Default)]
pub struct Job {
    pub processes: BTreeMap<Party, Process>,
    pub world_size: Option<usize>,
    /// With who has had each.
    pub warnings: BTreeMap<String, BTreeSet<Party>>,
}

impl Party {
    fn new(process: &str, world_rank: Option<usize>) -> Self {
        world_rank.map_or_else(|| Self::Unranked(process.into()), |rank| Self::Ranked(rank, process.into()))
    }

    fn peer_in(sent: &Sent) -> Self {
        match sent.peer_rank {
            Some(rank) if !sent.peer.contains(':') => Self::Member(rank),
            _ => Self::new(&sent.peer, sent.peer_world_rank),
        }
    }

    pub fn rank(&self) -> Option<usize> {
        if let Self::Ranked(rank, _) = self { Some(*rank) } else { None }
    }

    pub fn host(&self) -> &str {
        let (Self::Ranked(_, process) | Self::Unranked(process)) = self else { return "" };
        process.rsplit_once(':').map_or(process, |(host, _)| host)
    }

    /// How a list names these, such as `ranks 0-3, 6`.
    pub fn list<'a>(parties: impl IntoIterator<Item = &'a Self>) -> String {
        let (mut ranks, mut members, mut names) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        for party in parties {
            match party {
                Self::Ranked(rank, _) => ranks.insert(*rank),
                Self::Member(rank) => members.insert(*rank),
                Self::Unranked(process) => names.insert(process.clone()),
            };
        }
        let numbered = [numbered("rank", &ranks), numbered("group member", &members)];
        Vec::from_iter(numbered.into_iter().flatten().chain(names)).join(", ")
    }
}

/// `None` if there are no numbers.
pub fn numbered(noun: &str, numbers: &BTreeSet<usize>) -> Option<String> {
    let numbers = Vec::from_iter(numbers.iter().copied());
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let plural = if numbers.len() > 1 { "s" } else { "" };
    (!numbers.is_empty()).then(|| format!("{noun}{plural} {}", Vec::from_iter(runs).join(", ")))
}

pub fn bytes_label(bytes: u64) -> String {
    indicatif::BinaryBytes(bytes).to_string()
}

impl Traffic {
    pub fn add(&mut self, more: Self) {
        self.messages = self.messages.saturating_add(more.messages);
        self.bytes = self.bytes.saturating_add(more.bytes);
        self.after_compression = self.after_compression.saturating_add(more.after_compression);
        self.busy_seconds += more.busy_seconds;
    }
}

impl Process {
    /// Adds up one of its libraries' peaks.
    pub fn memory(&self, figure: fn(&PeakMemory) -> u64) -> u64 {
        self.memory.values().map(figure).fold(0, u64::saturating_add)
    }
}

impl Job {
    pub fn of(records: &[StatsRecord]) -> Self {
        let mut job = Self::default();
        for record in records {
            let party = Party::new(&record.process, record.world_rank);
            job.world_size = job.world_size.max(record.world_size);
            for warning in &record.warnings {
                job.warnings.entry(warning.clone()).or_default().insert(party.clone());
            }
            let process = job.processes.entry(party).or_default();
            process.starts.extend(record.process_start);
            for sent @ &Sent { messages, bytes, after_compression, busy_seconds, .. } in &record.sent {
                let total = match sent.peer == Sent::COLLECTIVES {
                    true => &mut process.collectives,
                    false => process.sent.entry((Party::peer_in(sent), sent.lane.clone())).or_default(),
                };
                total.add(Traffic { messages, bytes, after_compression, busy_seconds });
            }
            let (peak, more) = (process.memory.entry(record.library.clone()).or_default(), record.memory);
            *peak = PeakMemory {
                gpu_bytes: peak.gpu_bytes.max(more.gpu_bytes),
                pinned_bytes: peak.pinned_bytes.max(more.pinned_bytes),
                shared_bytes: peak.shared_bytes.max(more.shared_bytes),
                cuda_contexts: peak.cuda_contexts.max(more.cuda_contexts),
            };
        }
        job
    }

    /// Each sender, peer and lane, with what went that way.
    pub fn links(&self) -> impl Iterator<Item = (&Party, &Party, &str, Traffic)> {
        self.processes.iter().flat_map(|(sender, process)| {
            process.sent.iter().map(move |((peer, lane), &traffic)| (sender, peer, lane.as_str(), traffic))
        })
    }
}

//! A job's statistics, as text.

use std::collections::{BTreeMap, BTreeSet};

use putlane_lanes::stats::PeakMemory;

use super::job::{Job, Party, Traffic, bytes_label, numbered};

const MOST_ROWS: usize = 16;
/// A link's rate says something about its wire only if it has carried this much, in messages that are long on average.
const LEAST_BYTES: u64 = 1 << 20;
const LEAST_MEAN_BYTES: u64 = 16 << 10;

pub fn text(job: &Job, shows_all: bool) -> String {
    let sections = [
        ("Hosts", hosts(job)),
        ("Who sent to whom", routes(job)),
        ("Lanes", lanes(job)),
        ("Collectives run as putlane's kernels", collectives(job)),
        ("The most memory that putlane held in one process", memory(job)),
        ("Slowest link, while it had a send under way", slowest_link(job)),
        ("Fall-backs and errors", warnings(job)),
    ];
    let sections = sections.map(|(title, mut rows)| {
        if rows.is_empty() {
            rows.push("none".into());
        } else if rows.len() > MOST_ROWS && !shows_all {
            let hidden = rows.drain(MOST_ROWS - 1..).count();
            rows.push(format!("and {hidden} more, which --all shows"));
        }
        format!("{title}\n  {}\n", rows.join("\n  "))
    });
    sections.join("\n")
}

fn hosts(job: &Job) -> Vec<String> {
    let (mut hosts, mut seen, mut repeated) =
        (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new(), BTreeSet::new());
    for (party, process) in &job.processes {
        hosts.entry(party.host()).or_default().push(party);
        repeated.extend(party.rank().filter(|&rank| !seen.insert(rank) || process.starts.len() > 1));
    }
    let mut hosts = Vec::from_iter(hosts);
    hosts.sort_by_key(|(_, parties)| parties[0]);
    // The limit only keeps a damaged size from filling the memory.
    let absent = (0..job.world_size.unwrap_or(0).min(1 << 20)).filter(|rank| !seen.contains(rank));
    let remarks = [
        numbered("rank", &absent.collect()).map(|ranks| format!("There are no statistics from {ranks}.")),
        numbered("rank", &repeated)
            .map(|ranks| format!("Several processes call themselves {ranks}: these may be several jobs.")),
    ];
    let hosts = hosts.into_iter().map(|(host, parties)| format!("{host}: {}", Party::list(parties)));
    remarks.into_iter().flatten().chain(hosts).collect()
}

fn routes(job: &Job) -> Vec<String> {
    let mut routes = BTreeMap::<_, (Vec<_>, Traffic)>::new();
    for (sender, peer, lane, traffic) in job.links() {
        let (peers, total) = routes.entry((sender, lane)).or_default();
        peers.push(peer);
        total.add(traffic);
    }
    let row = |((sender, lane), (peers, total)): ((_, _), (_, Traffic))| {
        format!("{} to {} on {lane}: {}", Party::list([sender]), Party::list(peers), bytes_label(total.bytes))
    };
    routes.into_iter().map(row).collect()
}

fn lanes(job: &Job) -> Vec<String> {
    let mut lanes = BTreeMap::<_, Traffic>::new();
    job.links().for_each(|(_, _, lane, traffic)| lanes.entry(lane).or_default().add(traffic));
    let row = |(lane, Traffic { messages, bytes, after_compression: left, .. })| {
        let compression = match lane {
            _ if left < bytes => {
                format!(", compressed to {} ({:.2}x)", bytes_label(left), bytes as f64 / left as f64)
            }
            "tcp" => ", not compressed".into(),
            _ => String::new(),
        };
        format!("{lane}: {} in {messages} messages{compression}", bytes_label(bytes))
    };
    lanes.into_iter().map(row).collect()
}

fn collectives(job: &Job) -> Vec<String> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for (party, process) in job.processes.iter().filter(|(_, process)| process.collectives.messages > 0) {
        alike.entry((process.collectives.messages, process.collectives.bytes)).or_default().push(party);
    }
    let row = |((calls, bytes), parties)| {
        format!("{}: {calls} calls, of {} together", Party::list(parties), bytes_label(bytes))
    };
    alike.into_iter().map(row).collect()
}

fn memory(job: &Job) -> Vec<String> {
    let row = |name: &str, figure: fn(&PeakMemory) -> u64, label: fn(u64) -> String| {
        let (party, most) = job
            .processes
            .iter()
            .rev()
            .map(|(party, process)| (party, process.memory(figure)))
            .max_by_key(|&(_, amount)| amount)?;
        (most > 0).then(|| format!("{name}: {} ({})", label(most), Party::list([party])))
    };
    let rows = [
        row("GPU memory", |peak| peak.gpu_bytes, bytes_label),
        row("further CUDA contexts", |peak| peak.cuda_contexts, |count| count.to_string()),
        row("pinned host memory", |peak| peak.pinned_bytes, bytes_label),
        row("mapped shared memory", |peak| peak.shared_bytes, bytes_label),
    ];
    rows.into_iter().flatten().collect()
}

fn slowest_link(job: &Job) -> Vec<String> {
    let is_timed = |Traffic { messages, bytes, busy_seconds, .. }| {
        busy_seconds > 0.0 && bytes >= LEAST_BYTES.max(messages.saturating_mul(LEAST_MEAN_BYTES))
    };
    let rate = |traffic: Traffic| traffic.bytes as f64 / traffic.busy_seconds / 1e9;
    let mut links = Vec::from_iter(job.links().filter(|link| is_timed(link.3)));
    links.sort_by(|a, b| rate(a.3).total_cmp(&rate(b.3)));
    let Some(&(sender, peer, lane, traffic)) = links.first() else {
        return vec!["no link has carried enough long messages to tell".into()];
    };
    let alike = Vec::from_iter(links.iter().filter(|link| link.2 == lane));
    let (count, median) = (alike.len(), rate(alike[alike.len() / 2].3));
    let beside = if count > 2 {
        format!("; the median of {count} on that lane is {median:.2}")
    } else {
        String::new()
    };
    let [sender, peer] = [sender, peer].map(|party| Party::list([party]));
    vec![format!("{sender} to {peer} on {lane}: {:.2} GB/s{beside}", rate(traffic))]
}

fn warnings(job: &Job) -> Vec<String> {
    job.warnings.iter().map(|(line, parties)| format!("{}: {line}", Party::list(parties))).collect()
}

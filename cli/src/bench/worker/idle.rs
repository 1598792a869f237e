//! What connections cost while they carry nothing.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nccl_sys::host::Plugin;
use nccl_sys::net::PTR_HOST;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::clock::timed;
use super::comms::{Comms, MessageFlow};
use super::data::BenchData;
use crate::bench::messages::ConnectionCost;
use crate::bench::payload::Payload;

/// The plugin takes a connection for idle after a second, and looks twice a second.
const SETTLING: Duration = Duration::from_secs(2);
const MESSAGE: usize = 1 << 20;

/// The cores that this process uses once it has settled.
pub fn cores() -> Result<f64> {
    sleep(SETTLING);
    let timing = timed(|| {
        sleep(Duration::from_secs(2));
        Ok(())
    })?;
    Ok(timing.cpu_seconds / timing.seconds)
}

fn resident_bytes() -> Result<u64> {
    let statm = std::fs::read_to_string("/proc/self/statm")?;
    let pages: u64 = statm.split(' ').nth(1).context("reading /proc/self/statm")?.parse()?;
    Ok(pages * rustix::param::page_size() as u64)
}

/// Sends one message to this process, and waits until `receives` has it.
fn deliver(plugin: &Plugin, comms: &Comms, mut receives: MessageFlow) -> Result<()> {
    let mut sends = MessageFlow::new(1);
    while sends.finished + receives.finished < 2 {
        receives.advance(plugin, 1, |_| comms.receive(plugin, 0, MESSAGE))?;
        sends.advance(plugin, 1, |_| comms.send(plugin, 0, MESSAGE))?;
    }
    Ok(())
}

/// A connection of this process to itself, which has carried one message.
fn used_connection(plugin: &Plugin, data: &mut BenchData) -> Result<Comms> {
    let comms = Comms::open(plugin, data, PTR_HOST, Ok)?;
    deliver(plugin, &comms, MessageFlow::new(1))?;
    Ok(comms)
}

/// The median time of testing a receive whose message has not been sent, which drives its connection's progress.
fn progress_nanoseconds(plugin: &Plugin, comms: &Comms) -> Result<f64> {
    const CALLS: usize = 20_000;
    let mut receives = MessageFlow::new(1);
    let mut call = |_| receives.advance(plugin, 1, |_| comms.receive(plugin, 0, MESSAGE)).map(drop);
    let batch = |_| timed(|| (0..CALLS).try_for_each(&mut call)).map(|timing| timing.seconds);
    let mut batches = (0..9).map(batch).collect::<Result<Vec<f64>>>()?;
    ensure!(receives.finished == 0, "a receive ended with no send");
    deliver(plugin, comms, receives)?;
    batches.sort_by(f64::total_cmp);
    Ok(batches[4] * 1e9 / CALLS as f64)
}

pub fn connection_cost(plugin: &Plugin) -> Result<ConnectionCost> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let (mut data, mut connections) = (BenchData::new(Payload::Random, 0, MESSAGE, 1, None)?, Vec::new());
    let mut grow_to = |count: usize| -> Result<(u64, f64)> {
        while connections.len() < count {
            connections.push(used_connection(plugin, &mut data)?);
        }
        sleep(SETTLING);
        Ok((resident_bytes()?, progress_nanoseconds(plugin, &connections[0])?))
    };
    let (few, many) = (grow_to(10)?, grow_to(1000)?);
    connections.into_iter().try_for_each(|comms| comms.close(plugin))?;
    let resident_bytes = many.0.saturating_sub(few.0) / (2 * 990);
    Ok(ConnectionCost { resident_bytes, progress_nanoseconds: [few.1, many.1] })
}

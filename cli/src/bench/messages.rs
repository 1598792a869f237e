//! What the benchmark and its workers say to each other: one JSON value a line.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::payload::Payload;

/// What carries a worker's data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Carrier {
    Tcp,
    /// So many sockets, which take the messages in turn.
    TcpSockets(u8),
    Plugin {
        gpu: bool,
    },
    Nccl(PathBuf),
}

/// The first message. The worker answers with its contact, gets everyone's, and answers with a description.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub carrier: Carrier,
    pub rank: usize,
    pub ranks: usize,
    pub largest: usize,
    pub payload: Payload,
    /// Where rank 0 reaches rank 1, for TCP.
    pub address: IpAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum BenchOperation {
    #[value(skip)]
    PingPong,
    #[value(skip)]
    Stream,
    #[value(skip)]
    IntoIdleGpu,
    #[value(skip)]
    IntoBusyGpu,
    AllReduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    SendRecv,
}

impl BenchOperation {
    pub fn title(self) -> &'static str {
        match self {
            Self::PingPong => "latency, one way",
            Self::Stream => "bandwidth, 8 messages in flight",
            Self::IntoIdleGpu => "one message at a time, receiver's GPU idle",
            Self::IntoBusyGpu => "one message at a time, a kernel spinning in the receiver's context",
            Self::AllReduce => "all-reduce",
            Self::ReduceScatter => "reduce-scatter",
            Self::AllGather => "all-gather",
            Self::Broadcast => "broadcast",
            Self::SendRecv => "send/recv",
        }
    }
}

/// Some repetitions of one operation.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Batch {
    pub operation: BenchOperation,
    pub bytes: usize,
    pub iterations: usize,
    /// Whether they are replayed from a CUDA graph.
    pub in_graph: bool,
    /// Clears the destination first, and afterwards compares every byte of it.
    pub verify: bool,
}

#[derive(Serialize, Deserialize)]
pub enum WorkerRequest {
    /// Answered with a [`Timing`].
    Time(Batch),
    /// Answered with an [`IdleCost`].
    Idle,
    Finish,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Timing {
    pub seconds: f64,
    pub cpu_seconds: f64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct IdleCost {
    pub cores: f64,
    pub connections: Option<ConnectionCost>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ConnectionCost {
    /// The memory that one end of a connection keeps once it has carried data.
    pub resident_bytes: u64,
    /// The time of a progress call, beside 10 and 1000 idle connections.
    pub progress_nanoseconds: [f64; 2],
}

/// This is far more than any message needs.
const LONGEST_LINE: u64 = 1 << 20;

pub struct Line(BufReader<File>);

impl Line {
    pub fn new(socket: OwnedFd) -> Self {
        Self(BufReader::new(socket.into()))
    }

    /// How long [`Self::hear`] waits.
    pub fn set_patience(&self, limit: Duration) -> Result<()> {
        Ok(set_socket_timeout(self.0.get_ref(), Timeout::Recv, Some(limit))?)
    }

    pub fn say(&mut self, value: &impl Serialize) -> Result<()> {
        Ok(self.0.get_mut().write_all((serde_json::to_string(value)? + "\n").as_bytes())?)
    }

    pub fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut text = String::new();
        ensure!(self.0.by_ref().take(LONGEST_LINE).read_line(&mut text)? > 0, "the other process has ended");
        Ok(serde_json::from_str(&text)?)
    }
}

impl Timing {
    /// The share of one leg of a round trip.
    pub fn shared_by(self, legs: usize) -> Self {
        Self { seconds: self.seconds / legs as f64, cpu_seconds: self.cpu_seconds / legs as f64 }
    }
}

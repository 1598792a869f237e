//! The peer to compare with: plain TCP sockets, polled as NCCL's Socket transport polls them.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use rustix::net::getsockname;

use super::clock::timed;
use super::comms::IN_FLIGHT;
use super::data::{BenchBuffer, BenchData, shift};
use super::rank::{Introduce, Rank};
use crate::bench::messages::{Batch, BenchOperation, Start, Timing};

/// The shortest message has a byte for each.
const MOST_SOCKETS: usize = 4;

pub struct TcpRank {
    rank: usize,
    sockets: Vec<TcpStream>,
    data: BenchData,
}

/// The bytes that a non-blocking read or write has moved.
fn moved(outcome: io::Result<usize>) -> Result<usize> {
    match outcome {
        Ok(0) => bail!("the other process has ended"),
        Err(cause) if cause.kind() == ErrorKind::WouldBlock => Ok(0),
        outcome => Ok(outcome?),
    }
}

impl TcpRank {
    pub fn join(start: &Start, count: usize, introduce: Introduce) -> Result<Self> {
        ensure!((1..=MOST_SOCKETS).contains(&count), "a message cannot be cut into {count} parts");
        let sockets: Vec<_> = if start.rank == 1 {
            // It listens where its orders arrive, if they come over a network.
            let reached_at = getsockname(io::stdin()).ok().and_then(|name| SocketAddr::try_from(name).ok());
            let listener = TcpListener::bind((reached_at.map_or(start.address, |at| at.ip()), 0))?;
            introduce(&listener.local_addr()?.port().to_le_bytes())?;
            listener.incoming().take(count).collect::<io::Result<_>>()?
        } else {
            let port = u16::from_le_bytes(introduce(&[])?[1][..].try_into()?);
            (0..count).map(|_| TcpStream::connect((start.address, port))).collect::<io::Result<_>>()?
        };
        for socket in &sockets {
            socket.set_nodelay(true)?;
            socket.set_nonblocking(true)?;
        }
        Ok(Self {
            rank: start.rank,
            sockets,
            data: BenchData::new(start.payload, start.rank, start.largest, IN_FLIGHT, None)?,
        })
    }

    /// Moves the messages of some iterations from one rank to the other. Each socket carries one part of each.
    fn transfer(&mut self, from: usize, iterations: Range<usize>, bytes: usize, slots: usize) -> Result<()> {
        let (BenchBuffer::Host(source), BenchBuffer::Host(sink)) = (&self.data.source, &mut self.data.sink)
        else {
            bail!("TCP carries only host memory");
        };
        // For each socket, its open message and how much of its part is done.
        let mut open = [(iterations.start, 0); MOST_SOCKETS];
        let (count, mut left) = (self.sockets.len(), iterations.len() * bytes);
        while left > 0 {
            let before = left;
            for (index, (socket, (iteration, done))) in self.sockets.iter_mut().zip(&mut open).enumerate() {
                if !iterations.contains(iteration) {
                    continue;
                }
                let (at, end) = (index * bytes / count + *done, (index + 1) * bytes / count);
                let more = moved(if from == self.rank {
                    socket.write(&source[shift(*iteration)..][at..end])
                } else {
                    socket.read(&mut sink[*iteration % slots * bytes..][at..end])
                })?;
                (left, *done) = (left - more, *done + more);
                if at + more == end {
                    (*iteration, *done) = (*iteration + 1, 0);
                }
            }
            if left == before {
                std::thread::yield_now();
            }
        }
        Ok(())
    }
}

impl Rank for TcpRank {
    fn describe(&self) -> String {
        "host memory".into()
    }

    fn time(&mut self, batch: Batch) -> Result<Timing> {
        let (senders, slots) =
            if batch.operation == BenchOperation::PingPong { (2, 1) } else { (1, IN_FLIGHT) };
        self.data.clear(batch, slots)?;
        self.sockets[0].write_all(&[0])?;
        while moved(self.sockets[0].read(&mut [0]))? == 0 {
            std::thread::yield_now();
        }
        let timing = timed(|| match batch.operation {
            BenchOperation::PingPong => (0..batch.iterations).try_for_each(|turn| {
                (0..senders).try_for_each(|from| self.transfer(from, turn..turn + 1, batch.bytes, slots))
            }),
            _ => self.transfer(0, 0..batch.iterations, batch.bytes, slots),
        })?;
        if 1 - self.rank < senders {
            self.data.check_from(1 - self.rank, batch, slots)?;
        }
        Ok(timing.shared_by(senders))
    }
}

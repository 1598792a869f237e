//! The peer to compare with: one TCP socket, polled as NCCL's Socket transport polls it.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

use anyhow::{Result, bail};
use rustix::net::getsockname;

use super::clock::timed;
use super::comms::IN_FLIGHT;
use super::data::{Buffer, Data, shift, word};
use super::rank::{Introduce, Rank};
use crate::bench::messages::{Batch, Operation, Start, Timing};

pub struct TcpRank {
    rank: usize,
    socket: TcpStream,
    data: Data,
}

/// Repeats a non-blocking read or write until it has moved `len` bytes.
fn whole(len: usize, mut call: impl FnMut(usize) -> io::Result<usize>) -> Result<()> {
    let mut moved = 0;
    while moved < len {
        match call(moved) {
            Ok(0) => bail!("the other process has ended"),
            Ok(more) => moved += more,
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => std::thread::yield_now(),
            Err(cause) => return Err(cause.into()),
        }
    }
    Ok(())
}

impl TcpRank {
    pub fn join(start: &Start, introduce: Introduce) -> Result<Self> {
        let socket = if start.rank == 1 {
            // It listens where its orders arrive.
            let reached_at = getsockname(io::stdin()).ok().and_then(|name| SocketAddr::try_from(name).ok());
            let listener =
                TcpListener::bind((reached_at.map_or(Ipv4Addr::LOCALHOST.into(), |at| at.ip()), 0))?;
            introduce(&listener.local_addr()?.port().to_le_bytes())?;
            listener.accept()?.0
        } else {
            TcpStream::connect((start.address, u16::from_le_bytes(introduce(&[])?[1][..].try_into()?)))?
        };
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        Ok(Self { rank: start.rank, socket, data: Data::new(start.rank, start.largest, IN_FLIGHT, None)? })
    }

    fn transfer(&mut self, from: usize, iteration: usize, bytes: usize, slots: usize) -> Result<()> {
        let (Buffer::Host(source), Buffer::Host(sink)) = (&self.data.source, &mut self.data.sink) else {
            bail!("TCP carries only host memory");
        };
        if from == self.rank {
            whole(bytes, |moved| self.socket.write(&source[shift(iteration)..][moved..bytes]))
        } else {
            whole(bytes, |moved| self.socket.read(&mut sink[iteration % slots * bytes..][moved..bytes]))
        }
    }
}

impl Rank for TcpRank {
    fn describe(&self) -> String {
        "host memory".into()
    }

    fn time(&mut self, batch: Batch) -> Result<Timing> {
        let (senders, slots) = if batch.operation == Operation::PingPong { (2, 1) } else { (1, IN_FLIGHT) };
        self.data.clear(batch, slots)?;
        self.socket.write_all(&[0])?;
        whole(1, |_| self.socket.read(&mut [0]))?;
        let timing = timed(|| {
            (0..batch.iterations).try_for_each(|turn| {
                (0..senders).try_for_each(|from| self.transfer(from, turn, batch.bytes, slots))
            })
        })?;
        if 1 - self.rank < senders {
            self.data.check(batch, slots, |index| word(1 - self.rank, index))?;
        }
        Ok(timing.shared_by(senders))
    }
}

//! Passes a message round a ring of processes, each of which adds its rank.
//!
//! `cargo run -p putlane-api --example ring -- 4`

use std::error::Error;
use std::io::{Read, Write, stdin, stdout};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use putlane_api::{Buffer, Group, Signal, Window};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const PATIENCE: Duration = Duration::from_secs(30);
/// The window holds this signal, and after it one byte for each rank.
const ARRIVED: Signal = Signal { offset: 0, value: 1 };
const MESSAGE_AT: usize = 8;

fn main() -> Outcome {
    let numbers: Vec<usize> = std::env::args().skip(1).map(|word| word.parse()).collect::<Result<_, _>>()?;
    match numbers[..] {
        [ranks] => lead(ranks),
        [ranks, rank] => pass_on(&Group::join(rank, ranks, PATIENCE, gather_through_parent)?).map(drop),
        _ => Err("usage: ring RANKS".into()),
    }
}

/// Rank 0 starts the others, and carries the allgather over their standard streams.
fn lead(ranks: usize) -> Outcome {
    let start = |rank: usize| {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args([ranks.to_string(), rank.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
    };
    let mut children: Vec<Child> = (1..ranks).map(start).collect::<Result<_, _>>()?;
    let group = Group::join(0, ranks, PATIENCE, |ours, everyones| {
        gather_from_children(&mut children, ours, everyones)
    })?;
    println!("the message has passed ranks {:?}", pass_on(&group)?);
    for mut child in children {
        if !child.wait()?.success() {
            return Err("a rank has failed".into());
        }
    }
    Ok(())
}

/// Returns the message as it came to this rank.
fn pass_on(group: &Group) -> Outcome<Vec<u8>> {
    let (rank, ranks) = (group.rank(), group.ranks());
    let window = Window::register(group, Buffer::host(MESSAGE_AT + ranks)?)?;
    let next = window.target((rank + 1) % ranks)?;
    if rank == 0 {
        next.put(MESSAGE_AT, &[0], Some(ARRIVED))?;
    }
    window.wait(ARRIVED, PATIENCE)?;
    let mut message = vec![0; if rank == 0 { ranks } else { rank }];
    window.read(MESSAGE_AT, &mut message)?;
    if rank > 0 {
        next.put(MESSAGE_AT, &[&message[..], &[rank as u8]].concat(), Some(ARRIVED))?;
    }
    window.deregister(PATIENCE)?;
    Ok(message)
}

fn gather_from_children(children: &mut [Child], ours: &[u8], everyones: &mut [u8]) -> Outcome {
    let (own, theirs) = everyones.split_at_mut(ours.len());
    own.copy_from_slice(ours);
    for (child, part) in children.iter_mut().zip(theirs.chunks_mut(ours.len())) {
        child.stdout.as_mut().ok_or("no pipe")?.read_exact(part)?;
    }
    for child in children {
        child.stdin.as_mut().ok_or("no pipe")?.write_all(everyones)?;
    }
    Ok(())
}

fn gather_through_parent(ours: &[u8], everyones: &mut [u8]) -> Outcome {
    stdout().write_all(ours)?;
    stdout().flush()?;
    Ok(stdin().read_exact(everyones)?)
}

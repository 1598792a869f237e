//! The calls that start, inspect and free requests, mark their partitions, and end a split collective on a file.
//!
//! `MPI_Cancel` needs no stand-in: a cancelled request must still be completed, and its status then says so.
//!
//! # Safety of the handlers
//! Each must be given the program's arguments to the call that it serves.

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::Range;
use std::slice;

use putlane_core::ompi::requests::{CallOutcome, MpiStatus, SUCCESS};
use putlane_platform::lock;

use super::interpose::{Invocation, Served, interpose};
use super::stager::{Stager, is_busy};
use crate::library::HandlerOwner;

interpose! {
    MPI_Start(request) if is_busy() => start_one;
    MPI_Startall(count, requests) if is_busy() => start_all;
    MPI_Request_get_status(request, flag, status) if is_busy() => get_status;
    MPI_Request_free(request) if is_busy() => free;
    MPI_Pready(partition, request) if is_busy() => ready_one;
    MPI_Pready_range(first, last, request) if is_busy() => ready_range;
    MPI_Pready_list(count, partitions, request) if is_busy() => ready_list;
    MPI_Parrived(request, partition, flag) if is_busy() => arrived;
    MPI_File_read_all_end(file, buffer, status) if is_busy() => end_split;
    MPI_File_read_at_all_end(file, buffer, status) if is_busy() => end_split;
    MPI_File_read_ordered_end(file, buffer, status) if is_busy() => end_split;
    MPI_File_write_all_end(file, buffer, status) if is_busy() => end_split;
    MPI_File_write_at_all_end(file, buffer, status) if is_busy() => end_split;
    MPI_File_write_ordered_end(file, buffer, status) if is_busy() => end_split;
}

/// An array of the program's. It is empty where Open MPI would refuse it.
unsafe fn array<'a, T>(address: usize, count: usize) -> &'a [T] {
    let count = (count as c_int).max(0) as usize;
    // SAFETY: the program passed that many.
    if address == 0 { &[] } else { unsafe { slice::from_raw_parts(address as *const T, count) } }
}

unsafe fn start_one(stager: &Stager, invocation: &mut Invocation) -> Served {
    // SAFETY: a handler is given the program's arguments.
    unsafe { start(stager, invocation.words[0], invocation) }
}

/// MPI defines this as starting each request in turn, so ours are started alone and the rest in runs between them.
unsafe fn start_all(stager: &Stager, invocation: &mut Invocation) -> Served {
    let [count, requests, ..] = invocation.words;
    // SAFETY: a handler is given the program's arguments. Each call is given a part of the program's array that is not
    // yet started.
    unsafe {
        let (count, mut done) = (array::<usize>(requests, count).len(), 0);
        while done < count {
            let next = requests + done * size_of::<usize>();
            let rest = array::<usize>(next, count - done);
            let is_other = |request: &&usize| stager.find(**request).is_none();
            let others = invocation.guard(|_| Ok(rest.iter().take_while(is_other).count()))?;
            if others == count {
                return Ok(None);
            }
            invocation.words[..2].copy_from_slice(&[others.max(1), next]);
            let served = if others == 0 { start(stager, next, invocation)? } else { None };
            match served.unwrap_or_else(|| invocation.run()) {
                SUCCESS => done += others.max(1),
                code => return Ok(Some(code)),
            }
        }
        Ok((count > 0).then_some(SUCCESS))
    }
}

/// Makes a call that starts the one request at `place`.
unsafe fn start(stager: &Stager, place: usize, invocation: &mut Invocation) -> Served {
    // SAFETY: the place is NULL or the program's handle.
    let handle = || unsafe { array::<usize>(place, 1) }.first().copied();
    let Some(request) = handle() else { return Ok(None) };
    let started = invocation.guard(|_| {
        let Some(operation) = stager.claim_one(request) else { return Ok(None) };
        let before = lock(&operation).state;
        let started = lock(&operation).start(&stager.context);
        if let Err(error) = started {
            stager.settle(request, operation, Some(request));
            return Err(error);
        }
        Ok(Some((operation, before)))
    })?;
    let Some((operation, before)) = started else { return Ok(None) };
    let settle = |code| {
        if code != SUCCESS {
            lock(&operation).state = before;
        }
        // Open MPI replaces the request of a buffered send whose last message is still on its way.
        stager.settle(request, operation, handle());
        Ok(())
    };
    // SAFETY: the arguments are the program's, or a part of its array.
    unsafe { invocation.run_then(settle) }
}

unsafe fn get_status(stager: &Stager, invocation: &mut Invocation) -> Served {
    let [request, flag, ..] = invocation.words;
    let Some(operation) = invocation.guard(|_| Ok(stager.claim_one(request)))? else { return Ok(None) };
    let own_status = Cell::new(MpiStatus::default());
    let status = invocation.keep_status(Some(2), &own_status);
    // SAFETY: the arguments are the program's but for the status. The outputs are read only after a success.
    unsafe {
        invocation.run_then(|code| {
            let mut delivered = Ok(());
            if code == SUCCESS && (flag as *const c_int).read() != 0 {
                delivered = lock(&operation).deliver(&stager.context, CallOutcome::of(code, status.read()));
            }
            stager.settle(request, operation, Some(request));
            delivered
        })
    }
}

unsafe fn free(stager: &Stager, invocation: &mut Invocation) -> Served {
    let place = invocation.words[0];
    // SAFETY: the place is NULL or the program's handle.
    let Some(&request) = unsafe { array::<usize>(place, 1) }.first() else { return Ok(None) };
    let Some(operation) = invocation.guard(|_| Ok(stager.claim_one(request)))? else { return Ok(None) };
    if lock(&operation).state.is_active() {
        // SAFETY: the place is the program's handle, which no longer names the request after this.
        return invocation.guard(|_| unsafe {
            (place as *mut usize).write(stager.context.library.null_request);
            stager.adopt(request, operation).map(|()| Some(SUCCESS))
        });
    }
    let settle = |code| {
        stager.settle(request, operation, (code != SUCCESS).then_some(request));
        Ok(())
    };
    // SAFETY: the arguments are the program's.
    unsafe { invocation.run_then(settle) }
}

unsafe fn ready_one(stager: &Stager, invocation: &mut Invocation) -> Served {
    let [partition, request, ..] = invocation.words;
    ready(stager, invocation, request, [partitions(partition as c_int, partition as c_int)])
}

unsafe fn ready_range(stager: &Stager, invocation: &mut Invocation) -> Served {
    let [first, last, request, ..] = invocation.words;
    ready(stager, invocation, request, [partitions(first as c_int, last as c_int)])
}

unsafe fn ready_list(stager: &Stager, invocation: &mut Invocation) -> Served {
    let [count, list, request, ..] = invocation.words;
    // SAFETY: a handler is given the program's arguments.
    let list = unsafe { array::<c_int>(list, count) };
    ready(stager, invocation, request, list.iter().map(|&partition| partitions(partition, partition)))
}

/// A negative number comes out beyond every partition.
fn partitions(first: c_int, last: c_int) -> Range<usize> {
    first as u32 as usize..last as u32 as usize + 1
}

/// Copies partitions to the host, and then leaves the call to Open MPI.
fn ready(
    stager: &Stager,
    invocation: &mut Invocation,
    request: usize,
    ranges: impl IntoIterator<Item = Range<usize>>,
) -> Served {
    invocation.guard(|_| {
        if let Some(operation) = stager.find(request) {
            ranges
                .into_iter()
                .try_for_each(|range| lock(&operation).fill_partitions(&stager.context, range))?;
        }
        Ok(None)
    })
}

unsafe fn arrived(stager: &Stager, invocation: &mut Invocation) -> Served {
    let [request, partition, flag, ..] = invocation.words;
    let Some(operation) = invocation.guard(|_| Ok(stager.find(request)))? else { return Ok(None) };
    // SAFETY: the arguments are the program's, and a call that succeeds has written the flag.
    unsafe {
        invocation.run_then(|code| {
            let mut operation = lock(&operation);
            if code == SUCCESS && (flag as *const c_int).read() != 0 && operation.state.is_active() {
                operation.deliver_partition(&stager.context, partition as u32 as usize)?;
            }
            Ok(())
        })
    }
}

/// The buffer that this call names again is passed on as it is, since Open MPI's file components ignore it.
unsafe fn end_split(stager: &Stager, invocation: &mut Invocation) -> Served {
    let file = invocation.words[0];
    let Some(operation) = invocation.guard(|_| Ok(stager.claim_one(file)))? else { return Ok(None) };
    invocation.owner = HandlerOwner::File(file);
    let settle = |code| {
        let outcome = if code == SUCCESS { CallOutcome::WHOLE } else { CallOutcome::Nothing };
        let delivered = lock(&operation).deliver(&stager.context, outcome);
        stager.settle(file, operation, None);
        delivered
    };
    // SAFETY: the arguments are the program's.
    unsafe { invocation.run_then(settle) }
}

//! Our stand-ins for the adopted NCCL's functions, with the prototypes of `nccl.h`.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;

use nccl_sys::{SUCCESS, Status};
use putlane_core::base::codec::digest;
use putlane_core::collective::{Call, Collective, Element, Reduction, element_numbered, operation_numbered};
use putlane_core::nccl::collectives::size_of_type;
use putlane_platform::cuda::ordered::Stream;

use crate::communicator::{self, Communicator};
use crate::making::{self, Birth};
use crate::nccl::{Comm, Config, UniqueId, Word, guard, real};
use crate::turns;

const NO_COLOR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

/// Defines entries. Each body's call of NCCL is sound because it passes on the program's own arguments.
macro_rules! entries {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        pub unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            // SAFETY: the program keeps the contract of NCCL's function, which is all that the body relies on.
            guard(stringify!($name), || unsafe { $body })
        }
    )*};
}

/// Defines the entries of calls on a stream. One with an expression for its [`Call`] may be taken, and the rest only take their
/// turn. A second name is that of the variant with a configuration, which is the plain call if that is NULL.
macro_rules! on_streams {
    ($($name:ident $(| $configured:ident)? ($($arguments:tt)*) => $call:expr;)*) => {$(
        on_streams!(@entry $name ($($arguments)*) $call);
        on_streams!(@configured $($configured)? ($($arguments)*) $call);
    )*};
    (@entry $name:ident ($($argument:ident: $type:ty),*) $call:expr) => {
        entries! {
            fn $name($($argument: $type,)* comm: Comm, stream: Stream) {
                turns::submit(comm, stream, $call, || real!($name($($argument,)* comm, stream)))
            }
        }
    };
    (@configured ($($rest:tt)*) $call:expr) => {};
    (@configured $name:ident ($($argument:ident: $type:ty),*) $call:expr) => {
        entries! {
            fn $name($($argument: $type,)* comm: Comm, stream: Stream, config: Word) {
                let call = Option::filter($call, |_| config == 0);
                turns::submit(comm, stream, call, || real!($name($($argument,)* comm, stream, config)))
            }
        }
    };
}

on_streams! {
    ncclAllReduce | ncclAllReduceConfig (input: u64, output: u64, count: u64, kind: c_int, operation: c_int) =>
        call(reduction(kind, operation).map(Collective::AllReduce), input, output, count, kind);
    ncclReduceScatter | ncclReduceScatterConfig (input: u64, output: u64, count: u64, kind: c_int, operation: c_int) =>
        call(reduction(kind, operation).map(Collective::ReduceScatter), input, output, count, kind);
    ncclAllGather | ncclAllGatherConfig (input: u64, output: u64, count: u64, kind: c_int) =>
        call(Some(Collective::AllGather), input, output, count, kind);
    ncclBroadcast | ncclBroadcastConfig (input: u64, output: u64, count: u64, kind: c_int, root: u32) =>
        call(Some(Collective::Broadcast { root }), input, output, count, kind);
    ncclBcast (buffer: u64, count: u64, kind: c_int, root: u32) =>
        call(Some(Collective::Broadcast { root }), buffer, buffer, count, kind);
    ncclReduce | ncclReduceConfig (input: Word, output: Word, count: Word, kind: c_int, operation: c_int, root: c_int) => None;
    ncclAlltoAll | ncclAlltoAllConfig (input: Word, output: Word, count: Word, kind: c_int) => None;
    ncclGather | ncclGatherConfig (input: Word, output: Word, count: Word, kind: c_int, root: c_int) => None;
    ncclScatter | ncclScatterConfig (input: Word, output: Word, count: Word, kind: c_int, root: c_int) => None;
    ncclSend (input: Word, count: Word, kind: c_int, peer: c_int) => None;
    ncclRecv (output: Word, count: Word, kind: c_int, peer: c_int) => None;
    ncclPutSignal (
        input: Word, count: Word, kind: c_int, peer: c_int, window: Word, offset: Word, signal: c_int, context: c_int, flags: u32
    ) => None;
    ncclSignal (peer: c_int, signal: c_int, context: c_int, flags: u32) => None;
    ncclWaitSignal (count: c_int, signals: Word) => None;
}

fn reduction(kind: c_int, operation: c_int) -> Option<Reduction> {
    Some(Reduction { element: element_numbered(kind)?, operation: operation_numbered(operation)? })
}

fn call(collective: Option<Collective>, input: u64, output: u64, count: u64, kind: c_int) -> Option<Call> {
    Some(Call { collective: collective?, input, output, len: count.checked_mul(size_of_type(kind)?)? })
}

/// Undoes [`call`].
///
/// # Safety
/// The program must have made the call with this communicator and stream.
unsafe fn give_to_nccl(comm: Comm, stream: Stream, Call { collective, input, output, len }: Call) -> Status {
    let bytes = Element::U8 as c_int;
    let numbered =
        |Reduction { element, operation }| (len / element.size(), element as c_int, operation as c_int);
    // SAFETY: every release has these, and the arguments are the program's own.
    unsafe {
        match collective {
            // No entry makes one.
            Collective::AllToAll => nccl_sys::INTERNAL_ERROR,
            Collective::AllGather => real!(ncclAllGather(input, output, len, bytes, comm, stream)),
            Collective::Broadcast { root } => {
                real!(ncclBroadcast(input, output, len, bytes, root, comm, stream))
            }
            Collective::AllReduce(reduction) => {
                let (count, kind, operation) = numbered(reduction);
                real!(ncclAllReduce(input, output, count, kind, operation, comm, stream))
            }
            Collective::ReduceScatter(reduction) => {
                let (count, kind, operation) = numbered(reduction);
                real!(ncclReduceScatter(input, output, count, kind, operation, comm, stream))
            }
        }
    }
}

/// Has NCCL make a communicator. Without a key, we will not know it, and so forward all its calls.
///
/// # Safety
/// The output and the configuration must be as NCCL would need them.
unsafe fn make(
    key: Option<u64>,
    parent: Comm,
    config: *const u8,
    output: *mut Comm,
    forward: impl FnOnce(*mut Comm) -> Status,
) -> Status {
    let Some(key) = key.filter(|_| !output.is_null()) else { return forward(output) };
    let inherited = || communicator::find(parent).map(|parent| parent.config).unwrap_or_default();
    // SAFETY: the caller has promised the output and the configuration.
    let (status, birth) = unsafe {
        Birth::begin(
            Communicator::new(key, Config::read(config).unwrap_or_else(inherited)),
            parent,
            output,
            forward,
        )
    };
    birth.into_iter().for_each(|birth| turns::add_birth(birth, status));
    status
}

/// Has NCCL end a communicator, once `prepare` has dealt with our kernels.
fn end(comm: Comm, prepare: impl FnOnce(&Communicator), forward: impl FnOnce() -> Status) -> Status {
    let Some(communicator) = communicator::find(comm) else { return forward() };
    prepare(&communicator);
    communicator.delist();
    making::hand_over_children(comm, &communicator);
    let status = forward();
    turns::add_ended(communicator);
    status
}

entries! {
    fn ncclCommInitRank(output: *mut Comm, ranks: c_int, id: UniqueId, rank: c_int) {
        let forward = |output: *mut Comm| real!(ncclCommInitRank(output, ranks, id, rank));
        Ok(make(Some(digest(0, &id.0)), null_mut(), std::ptr::null(), output, forward))
    }

    fn ncclCommInitRankConfig(output: *mut Comm, ranks: c_int, id: UniqueId, rank: c_int, config: *const u8) {
        let forward = |output: *mut Comm| real!(ncclCommInitRankConfig(output, ranks, id, rank, config));
        Ok(make(Some(digest(0, &id.0)), null_mut(), config, output, forward))
    }

    fn ncclCommInitRankScalable(
        output: *mut Comm, ranks: c_int, rank: c_int, count: c_int, ids: *const UniqueId, config: *const u8,
    ) {
        let forward = |output: *mut Comm| real!(ncclCommInitRankScalable(output, ranks, rank, count, ids, config));
        Ok(make(ids.as_ref().filter(|_| count > 0).map(|id| digest(0, &id.0)), null_mut(), config, output, forward))
    }

    fn ncclCommSplit(comm: Comm, color: c_int, order: c_int, output: *mut Comm, config: *const u8) {
        let key = communicator::find(comm).map(|parent| {
            let words = [parent.splits.fetch_add(1, Relaxed), color as u64];
            digest(parent.key, words.map(u64::to_le_bytes).as_flattened())
        });
        let forward = |output: *mut Comm| real!(ncclCommSplit(comm, color, order, output, config));
        Ok(make(key.filter(|_| color != NO_COLOR), comm, config, output, forward))
    }

    fn ncclCommShrink(comm: Comm, excluded: *const c_int, count: c_int, output: *mut Comm, config: *const u8, flags: c_int) {
        let parent = communicator::find(comm).filter(|_| !excluded.is_null() && count > 0);
        if let Some(parent) = parent.as_ref().filter(|_| flags & SHRINK_ABORT != 0) {
            parent.release();
        }
        // The excluded ranks do not call, so the parent's ranks share no count of shrinks. The list may be in any order.
        let key = parent.map(|parent| {
            let excluded = std::slice::from_raw_parts(excluded, count as usize).iter();
            excluded.fold(0, |sum: u64, rank| sum.wrapping_add(digest(parent.key, &rank.to_le_bytes())))
        });
        Ok(make(key, comm, config, output, |output| real!(ncclCommShrink(comm, excluded, count, output, config, flags))))
    }

    fn ncclCommFinalize(comm: Comm) {
        let Some(communicator) = communicator::find(comm) else { return Ok(real!(ncclCommFinalize(comm))) };
        communicator.end_pending_turn()?;
        communicator.close();
        let status = real!(ncclCommFinalize(comm));
        // A non-blocking communicator's kernels are waited for when it is destroyed.
        if communicator.nccl_state() == Some(SUCCESS) {
            communicator.settle();
        }
        Ok(status)
    }

    fn ncclCommRevoke(comm: Comm, flags: c_int) {
        communicator::find(comm).inspect(|communicator| communicator.release());
        Ok(real!(ncclCommRevoke(comm, flags)))
    }

    fn ncclCommDestroy(comm: Comm) {
        Ok(end(comm, Communicator::settle, || real!(ncclCommDestroy(comm))))
    }

    fn ncclCommAbort(comm: Comm) {
        Ok(end(comm, Communicator::release, || real!(ncclCommAbort(comm))))
    }

    fn ncclCommGetAsyncError(comm: Comm, state: *mut Status) {
        let forward = |comm: Comm| real!(ncclCommGetAsyncError(comm, state));
        let Some(communicator) = communicator::find(comm) else { return Ok(forward(comm)) };
        let status = communicator.ask(forward).unwrap_or_else(|| forward(comm));
        if let (SUCCESS, Some(state)) = (status, state.as_mut()) {
            making::hand_over_children(comm, &communicator);
            if *state == SUCCESS {
                *state = guard("ncclCommGetAsyncError", || communicator.state());
            }
        }
        Ok(status)
    }

    fn ncclGroupStart() {
        turns::start_group();
        Ok(real!(ncclGroupStart()))
    }

    fn ncclGroupEnd() {
        turns::end_group(|| real!(ncclGroupEnd()))
    }

    fn ncclGroupSimulateEnd(estimate: Word) {
        // Nothing is launched, and the estimate is NCCL's own for all the calls.
        turns::withdraw(|comm, stream, call| _ = give_to_nccl(comm, stream, call));
        turns::end_group(|| real!(ncclGroupSimulateEnd(estimate)))
    }
}

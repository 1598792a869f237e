//! The calls that take buffers. Each row of the core's table is exported, and one function serves them all.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use putlane_core::ompi::calls::{CALLS, Mode, Name, Parameter};
use putlane_core::ompi::layout::Layout;
use putlane_core::ompi::operands::{Arguments, IN_PLACE, Piece, count_and_type, is_near_bottom};
use putlane_core::ompi::requests::{CallOutcome, MpiStatus, SUCCESS};
use putlane_core::ompi::support::{Support, Traits};
use putlane_platform::cuda::Location;
use putlane_platform::cuda::blocking::BlockingCopier;
use putlane_platform::{Result, lock};

use super::interpose::{Invocation, Served, interpose};
use super::library::{self, HandlerOwner, Library};
use super::operation::SharedOperation;
use super::operation::{Operation, StagingContext};
use super::stager::Stager;
use crate::session;

macro_rules! export {
    ($($name:ident: $mode:ident $pattern:ident ($($parameter:ident),*);)*) => { interpose! {$(
        $name($($parameter),*) if ($((Parameter::$parameter.is_buffer() && may_be_ours(Name::$name, $parameter)))||*),
            and ($((Parameter::$parameter.is_buffer() && may_need_staging(Name::$name, $parameter)))||*)
            // SAFETY: a handler is given the program's arguments.
            => |stager, invocation| unsafe { serve(stager, Name::$name, invocation) };
    )*} };
}
putlane_core::ompi_calls!(export);

/// For each call, whether [`Support::serves_any`]. Its first use finds that out, whatever the buffers.
static IS_SERVED_UNSEEN: [AtomicBool; CALLS.len()] = [const { AtomicBool::new(false) }; CALLS.len()];

/// Whether a call's buffer needs a closer look.
#[inline(always)]
fn may_be_ours(name: Name, buffer: usize) -> bool {
    may_be_on_gpu(buffer) && (is_near_bottom(buffer) || !IS_SERVED_UNSEEN[name as usize].load(Relaxed))
}

/// Whether it takes more than a glance to know that a buffer is host memory.
#[inline(always)]
pub fn may_be_on_gpu(buffer: usize) -> bool {
    buffer != IN_PLACE
        && session::current().is_some_and(|session| !session.copier.is_surely_host(buffer as u64))
}

/// Whether a call's buffer may need a host copy, once the driver has been asked about it.
fn may_need_staging(name: Name, buffer: usize) -> bool {
    is_near_bottom(buffer) || buffer != IN_PLACE && place_to_stage(name, buffer).is_some()
}

/// The GPU memory of a call's buffer, unless Open MPI can treat that as host memory. Its `cuda` component takes a
/// reduction's managed memory for the GPU's.
fn place_to_stage(name: Name, buffer: usize) -> Option<Location> {
    let session = session::current()?;
    let stages_managed = || session.engine_knows_gpu.load(Relaxed) && name.call().is_blocking_reduction();
    session.copier.place(buffer as u64).filter(|place| !place.managed || stages_managed())
}

/// The GPU memory at an address, unless the CPU can reach it.
pub fn place_beyond_cpu(copier: &BlockingCopier, address: u64) -> Option<Location> {
    copier.place(address).filter(|place| !place.managed)
}

/// What is known of a buffer before its datatype is looked at.
#[derive(Clone, Copy)]
enum Memory {
    Host,
    Gpu(Location),
    /// `MPI_BOTTOM`, whose datatype holds the addresses.
    Bottom,
}

/// # Safety
/// The arguments must be the program's.
unsafe fn serve(stager: &'static Stager, name: Name, invocation: &mut Invocation) -> Served {
    let (words, own_status) = (invocation.words, Cell::new(MpiStatus::default()));
    let Some((operation, status)) = invocation.guard(|invocation| {
        let Some(operation) = prepare(stager, name, invocation)? else { return Ok(None) };
        Ok(Some((operation, invocation.keep_status(name.call().position(Parameter::Status), &own_status))))
    })?
    else {
        return Ok(None);
    };
    // SAFETY: the arguments are the program's, but for host copies that hold what its buffers did. The status is ours
    // or the program's, and the call has ended when the step reads it.
    unsafe {
        invocation.run_then(|code| match name.call() {
            call if call.mode == Mode::Blocking => {
                finish(stager, operation, CallOutcome::of_call(call, code, status.read()))
            }
            _ if code != SUCCESS => finish(stager, operation, CallOutcome::Nothing),
            call => keep(stager, &Arguments { call, words: &words, mpi: &stager.context.library }, operation),
        })
    }
}

/// The operation that holds the call's host copies, if it needs any. They are then in its arguments.
fn prepare(stager: &Stager, name: Name, invocation: &mut Invocation) -> Result<Option<SharedOperation>> {
    let (call, words, context) = (name.call(), invocation.words, &stager.context);
    let arguments = Arguments { call, words: &words, mpi: &context.library };
    let Some(support) = stager.support() else { return Ok(None) };
    if support.serves_any(call) {
        IS_SERVED_UNSEEN[name as usize].store(true, Relaxed);
    }
    let mut buffers = [None; 3];
    for (slot, buffer) in buffers.iter_mut().zip(call.buffers()) {
        let memory = match arguments.word(buffer).unwrap_or(IN_PLACE) {
            IN_PLACE => continue,
            address if context.copier.is_surely_host(address as u64) => Memory::Host,
            address if is_near_bottom(address) => {
                let may_be_used = arguments.may_have_items(buffer) && context.copier.is_driver_in_use();
                if may_be_used { Memory::Bottom } else { Memory::Host }
            }
            _ if support.serves_any(call) => continue,
            address => place_to_stage(name, address).map_or(Memory::Host, Memory::Gpu),
        };
        *slot = Some((buffer, memory));
    }
    if buffers.iter().flatten().all(|(_, memory)| matches!(memory, Memory::Host)) {
        return Ok(None);
    }
    let owners = [
        (Parameter::Comm, HandlerOwner::Comm as fn(_) -> _),
        (Parameter::Window, HandlerOwner::Window),
        (Parameter::File, HandlerOwner::File),
    ];
    let owner = owners.into_iter().find_map(|(parameter, owner)| arguments.word(parameter).map(owner));
    invocation.owner = owner.unwrap_or(HandlerOwner::World);

    let operation = stager.new_operation();
    let staged = stage(&mut lock(&operation), context, support, &arguments, &buffers, invocation);
    if !matches!(staged, Ok(true)) {
        stager.recycle(operation);
        return staged.map(|_| None);
    }
    stager.count(name as usize);
    Ok(Some(operation))
}

/// Gives a host copy to each buffer that needs one, and puts it in the call's arguments. Returns whether any did.
fn stage(
    operation: &mut Operation,
    context: &StagingContext,
    support: &Support,
    arguments: &Arguments<Library>,
    buffers: &[Option<(Parameter, Memory)>],
    invocation: &mut Invocation,
) -> Result<bool> {
    let call = arguments.call;
    let is_beside_host = buffers.iter().flatten().any(|(_, memory)| !matches!(memory, Memory::Gpu(_)));
    for &(buffer, memory) in buffers.iter().flatten().filter(|(_, memory)| !matches!(memory, Memory::Host)) {
        let first = operation.pieces.len();
        let flow = arguments.describe(buffer, |piece| operation.pieces.push(piece));
        let pieces = &operation.pieces[first..];
        let place = match memory {
            Memory::Gpu(place) => Some(place),
            _ => find_gpu_block(context, pieces)?,
        };
        let traits = Traits { is_beside_host, ..Traits::of(arguments, buffer, pieces) };
        let is_ours = !pieces.is_empty() && !support.serves(call, buffer, traits);
        let (true, Some(flow), Some(place), Some(position)) = (is_ours, flow, place, call.position(buffer))
        else {
            operation.pieces.truncate(first);
            continue;
        };
        let base = arguments.words[position] as u64;
        if support.reduces_in_place(call, traits)
            && let Some(input) = call.position(Parameter::Send)
            && let Some(host) = operation.add_in_place(base, arguments.words[input] as u64, first)
        {
            (invocation.words[input], invocation.words[position]) = (IN_PLACE, host as usize);
            continue;
        }
        let (layout, host) = operation.add(context, call, (base, flow, &place), first)?;
        invocation.words[position] = host as usize;
        if let (Layout::Packed { len }, Some([count, datatype])) = (layout, count_and_type(call, buffer)) {
            invocation.words[count] = len as usize;
            invocation.words[datatype] = context.library.datatypes.byte;
        }
    }
    if !operation.is_empty() && call.mode != Mode::Persistent {
        operation.start(context)?;
    }
    Ok(!operation.is_empty())
}

/// The first GPU memory among the blocks of some pieces, which may lie anywhere.
fn find_gpu_block(context: &StagingContext, pieces: &[Piece]) -> Result<Option<Location>> {
    /// GPU memory is mapped in larger units than this, so one question serves for all the blocks in it.
    const GRANULE: u64 = 4096;
    let (mut found, mut asked) = (None, u64::MAX);
    for piece in pieces {
        // SAFETY: the datatype is that of a call which is running.
        unsafe {
            context.library.datatypes.walk(piece, |block| {
                if found.is_none()
                    && std::mem::replace(&mut asked, block.base / GRANULE) != block.base / GRANULE
                {
                    found = place_beyond_cpu(context.copier, block.base);
                }
                if found.is_none() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            })
        }?;
    }
    Ok(found)
}

/// Ends an operation that does not outlive its call.
fn finish(stager: &Stager, operation: SharedOperation, outcome: CallOutcome) -> Result<()> {
    let delivered = lock(&operation).deliver(&stager.context, outcome);
    stager.recycle(operation);
    delivered
}

/// Keeps an operation that may go on after its call.
///
/// # Safety
/// The call must have succeeded with these arguments, and not yet have returned to the program.
unsafe fn keep(stager: &Stager, arguments: &Arguments<Library>, operation: SharedOperation) -> Result<()> {
    let (mode, context) = (arguments.call.mode, &stager.context);
    // SAFETY: a call that succeeds has stored its request.
    let request =
        arguments.word(Parameter::Request).map(|request| unsafe { (request as *const usize).read() });
    // Open MPI has one handle for all requests that are complete from the start, so those cannot be tracked.
    if let (Mode::Immediate, Some(request)) = (mode, request)
        // SAFETY: the program has not seen the request yet.
        && let Some(outcome) = unsafe { library::peek(request) }?
    {
        return finish(stager, operation, outcome);
    }
    lock(&operation).hold_datatypes(context);
    match (arguments.word(Parameter::Window).zip(arguments.int(Parameter::Target)), request) {
        (Some((window, target)), _) => stager.track_access(request, window, target, operation),
        (None, Some(request)) => stager.track(request, operation),
        // What is left is a split collective, which always has a file.
        (None, None) => stager.track(arguments.word(Parameter::File).unwrap_or_default(), operation),
    }
    Ok(())
}

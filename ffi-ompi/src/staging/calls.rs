//! The calls that take buffers. Each row of the core's table is exported, and one function serves them all.

use std::cell::Cell;

use putlane_core::ompi::calls::{Mode, Name, Parameter};
use putlane_core::ompi::collectives::is_voted_on;
use putlane_core::ompi::operands::{Arguments, IN_PLACE};
use putlane_core::ompi::positions::Positions;
use putlane_core::ompi::requests::{CallOutcome, MpiStatus, SUCCESS};
use putlane_core::ompi::support::{Support, Traits};
use putlane_platform::cuda::Location;
use putlane_platform::{Result, lock};

use super::interpose::{Interposed, Invocation, Served, interpose};
use super::operation::{Operation, SharedOperation, StagingContext};
use super::search::{self, Buffers, Memory, may_be_ours};
use super::stager::Stager;
use crate::collectives;
use crate::library::{self, HandlerOwner, Library};

macro_rules! export {
    ($($name:ident: $mode:ident $pattern:ident ($($parameter:ident),*);)*) => { interpose! {$(
        $name($($parameter),*) if may_be_ours::<{ Name::$name as usize }, false>(&[$($parameter),*])
                || !abstains(Name::$name, &ROUTE, &[$($parameter),*]),
            and may_be_ours::<{ Name::$name as usize }, true>(&[$($parameter),*])
                || !abstains(Name::$name, &ROUTE, &[$($parameter),*])
            // SAFETY: a handler is given the program's arguments.
            => |stager, invocation| unsafe { serve(stager, Name::$name, invocation) };
    )*} };
}
putlane_core::ompi_calls!(export);

/// Tells the other ranks, if they vote on this call, that it goes to Open MPI. False if that is left to the handler.
#[inline(always)]
fn abstains(name: Name, route: &Interposed, words: &[usize]) -> bool {
    // The communicator is the last argument of each.
    !is_voted_on(name) || !route.is_last() || collectives::abstain_at_once(words[words.len() - 1])
}

/// # Safety
/// The arguments must be the program's.
unsafe fn serve(stager: &'static Stager, name: Name, invocation: &mut Invocation) -> Served {
    let (words, own_status) = (invocation.words, Cell::new(MpiStatus::default()));
    let operation = match invocation.guard(|invocation| prepare(stager, name, invocation))? {
        Course::Unchanged => return Ok(None),
        Course::Done => return Ok(Some(SUCCESS)),
        Course::Staged(operation) => operation,
    };
    let status = invocation.keep_status(name.call().position(Parameter::Status), &own_status);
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

/// What becomes of a call.
enum Course {
    /// Open MPI gets it as it came.
    Unchanged,
    /// The GPUs have run it.
    Done,
    /// Open MPI gets it with this operation's host copies, which are in its arguments now.
    Staged(SharedOperation),
}

fn prepare(stager: &Stager, name: Name, invocation: &mut Invocation) -> Result<Course> {
    let (call, words, context) = (name.call(), invocation.words, &stager.context);
    let arguments = Arguments { call, words: &words, mpi: &context.library };
    let Some(support) = stager.support() else { return Ok(Course::Unchanged) };
    let owners = [
        (Parameter::Comm, HandlerOwner::Comm as fn(_) -> _),
        (Parameter::Window, HandlerOwner::Window),
        (Parameter::File, HandlerOwner::File),
    ];
    let owner = owners.into_iter().find_map(|(parameter, owner)| arguments.word(parameter).map(owner));
    invocation.owner = owner.unwrap_or(HandlerOwner::World);

    let buffers = search::find_gpu_memory(context, support, name, &arguments)?;
    if is_voted_on(name) && collectives::offer(stager.session, support, name, &arguments, on_gpu(&buffers))? {
        stager.on_gpus.count(name);
        return Ok(Course::Done);
    }
    if buffers.iter().flatten().all(|(_, memory)| matches!(memory, Memory::Host)) {
        return Ok(Course::Unchanged);
    }
    let operation = stager.new_operation();
    let staged = stage(&mut lock(&operation), context, support, &arguments, &buffers, invocation);
    if !matches!(staged, Ok(true)) {
        stager.recycle(operation);
        return staged.map(|_| Course::Unchanged);
    }
    stager.staged.count(name);
    Ok(Course::Staged(operation))
}

/// Where a collective's input and its output lie, if both are GPU memory. They may be one buffer.
fn on_gpu(buffers: &Buffers) -> Option<[Location; 2]> {
    let mut places = buffers.iter().flatten().map(|&(_, memory)| match memory {
        Memory::Gpu(place) => Some(place),
        _ => None,
    });
    let first = places.next()??;
    Some([first, places.next().unwrap_or(Some(first))?])
}

/// Gives a host copy to each buffer that needs one, and puts it in the call's arguments. Returns whether any did.
fn stage(
    operation: &mut Operation,
    context: &StagingContext,
    support: &Support,
    arguments: &Arguments<Library>,
    buffers: &Buffers,
    invocation: &mut Invocation,
) -> Result<bool> {
    /// Stands in for a GPU buffer that a reduction ignores, which the `cuda` component of 4.1 would read and write.
    static IGNORED: [u8; 2] = [0; 2];
    let call = arguments.call;
    let is_beside_host = buffers.iter().flatten().any(|(_, memory)| !matches!(memory, Memory::Gpu(_)));
    for &(buffer, memory) in buffers.iter().flatten() {
        let (Memory::Gpu(place) | Memory::LeadsToGpu(place), Some(positions)) =
            (memory, Positions::of(call, buffer))
        else {
            continue;
        };
        let first = operation.pieces.len();
        let usage = arguments.describe(buffer, |piece| operation.pieces.push(piece));
        let pieces = &operation.pieces[first..];
        let is_indirect = matches!(memory, Memory::LeadsToGpu(_));
        let traits = Traits { is_beside_host, is_indirect, ..Traits::of(arguments, pieces) };
        if pieces.is_empty() && call.is_reduction() {
            invocation.words[positions.buffer] =
                &raw const IGNORED[usize::from(buffer == Parameter::Recv)] as usize;
        }
        let Some(usage) = usage.filter(|_| !pieces.is_empty() && !support.serves(call, buffer, traits))
        else {
            operation.pieces.truncate(first);
            continue;
        };
        let base = arguments.words[positions.buffer] as u64;
        if support.reduces_in_place(call, traits)
            && let Some(input) = call.position(Parameter::Send)
            && let Some(host) = operation.add_in_place(base, arguments.words[input] as u64, first)
        {
            (invocation.words[input], invocation.words[positions.buffer]) = (IN_PLACE, host as usize);
            continue;
        }
        operation.add(context, (call, &mut invocation.words), (positions, usage, &place), first)?;
    }
    if !operation.is_empty() && call.mode != Mode::Persistent {
        operation.start(context)?;
    }
    Ok(!operation.is_empty())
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

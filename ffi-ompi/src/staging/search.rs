//! Finds the GPU memory that a call uses, and lets a call that uses none go by at a glance.

use std::ops::ControlFlow;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use putlane_core::ompi::calls::{CALLS, Call, Name, Parameter};
use putlane_core::ompi::operands::{Arguments, IN_PLACE, Piece, is_near_bottom};
use putlane_core::ompi::positions::Positions;
use putlane_core::ompi::reach::{HostReach, Reach};
use putlane_core::ompi::support::Support;
use putlane_platform::Result;
use putlane_platform::cuda::Location;
use putlane_platform::cuda::blocking::BlockingCopier;

use super::interpose::{Invocation, Served, interpose};
use super::operation::StagingContext;
use super::stager::Stager;
use crate::library::Library;
use crate::session;

/// For each call, whether [`Support::serves_any`]. Its first use finds that out, whatever the buffers.
static IS_SERVED_UNSEEN: [AtomicBool; CALLS.len()] = [const { AtomicBool::new(false) }; CALLS.len()];
/// For each call, whether its latest use that we served had a GPU buffer. The next will most likely have one too, and
/// need not ask the driver before the handler does.
static WAS_ON_GPU: [AtomicBool; CALLS.len()] = [const { AtomicBool::new(false) }; CALLS.len()];
static REACH: HostReach = HostReach::new();

// No new datatype can be used in a call without passing one of these.
interpose! {
    MPI_Type_commit(datatype) if session::current().is_some() => note_new_datatype;
    MPI_Type_dup(datatype, copy) if session::current().is_some() => note_new_datatype;
}

unsafe fn note_new_datatype(_: &Stager, _: &mut Invocation) -> Served {
    REACH.forget_pieces();
    Ok(None)
}

/// Whether a buffer of the call in row `CALL` may need a host copy. Only with `ASKS` is the driver asked.
///
/// It is written out flat, so that for each call it shrinks to a few comparisons.
#[inline(always)]
pub fn may_be_ours<const CALL: usize, const ASKS: bool>(words: &[usize]) -> bool {
    let Some(session) = session::current() else { return false };
    let [first, second, third] = const { Positions::of_each_buffer(&CALLS[CALL]) };
    may_be_ours_at::<CALL, ASKS>(&session.copier, first, words)
        || may_be_ours_at::<CALL, ASKS>(&session.copier, second, words)
        || may_be_ours_at::<CALL, ASKS>(&session.copier, third, words)
}

#[inline(always)]
fn may_be_ours_at<const CALL: usize, const ASKS: bool>(
    copier: &BlockingCopier,
    positions: Option<Positions>,
    words: &[usize],
) -> bool {
    let Some(positions) = positions else { return false };
    let address = words[positions.buffer];
    match REACH.glance(&CALLS[CALL], positions, words) {
        _ if address == IN_PLACE => false,
        Reach::Host if copier.is_surely_host(address as u64) => false,
        Reach::Host if !is_near_bottom(address) => {
            !IS_SERVED_UNSEEN[CALL].load(Relaxed)
                && (!ASKS
                    || WAS_ON_GPU[CALL].load(Relaxed)
                    || place_to_stage(&CALLS[CALL], address as u64).is_some())
        }
        Reach::Displaced if copier.is_far_from_gpus(address as u64) => false,
        _ => !ASKS || copier.is_driver_in_use(),
    }
}

/// Whether it takes more than a glance to know that an address is host memory.
#[inline(always)]
pub fn may_be_on_gpu(address: usize) -> bool {
    session::current().is_some_and(|session| !session.copier.is_surely_host(address as u64))
}

/// The GPU memory of a call's buffer, unless Open MPI can treat that as host memory. Its `cuda` component takes a
/// reduction's managed memory for the GPU's.
fn place_to_stage(call: &Call, address: u64) -> Option<Location> {
    let session = session::current()?;
    let stages_managed = || session.engine_knows_gpu.load(Relaxed) && call.is_blocking_reduction();
    session.copier.place(address).filter(|place| !place.managed || stages_managed())
}

/// The GPU memory at an address, unless the CPU can reach it.
pub fn place_beyond_cpu(copier: &BlockingCopier, address: u64) -> Option<Location> {
    copier.place(address).filter(|place| !place.managed)
}

/// Where a buffer lies.
#[derive(Clone, Copy)]
pub enum Memory {
    Host,
    Gpu(Location),
    /// Its address is host memory or `MPI_BOTTOM`, but a datatype or a displacement leads to this.
    LeadsToGpu(Location),
}

pub type Buffers = [Option<(Parameter, Memory)>; 3];

/// Where each buffer of a running call lies, but for those that are in place or that Open MPI serves wherever they lie.
pub fn find_gpu_memory(
    context: &StagingContext,
    support: &Support,
    name: Name,
    arguments: &Arguments<Library>,
) -> Result<Buffers> {
    let (call, mut buffers) = (arguments.call, [None; 3]);
    // Any other predefined datatype is noted when a program that uses a GPU first has data of it.
    static NOTED: Once = Once::new();
    NOTED.call_once(|| context.library.common_datatypes().for_each(|handle| REACH.note_predefined(handle)));
    let is_served = support.serves_any(call);
    if is_served {
        IS_SERVED_UNSEEN[name as usize].store(true, Relaxed);
    }
    for (slot, buffer) in buffers.iter_mut().zip(call.buffers()) {
        let Some(address) = arguments.word(buffer).filter(|&address| address != IN_PLACE) else { continue };
        let place = if is_near_bottom(address) { None } else { place_to_stage(call, address as u64) };
        let memory = match place {
            Some(_) if is_served => continue,
            Some(place) => Memory::Gpu(place),
            None => follow(context, arguments, buffer, address)?.map_or(Memory::Host, Memory::LeadsToGpu),
        };
        *slot = Some((buffer, memory));
    }
    let is_on_gpu = buffers.iter().flatten().any(|(_, memory)| matches!(memory, Memory::Gpu(_)));
    WAS_ON_GPU[name as usize].store(is_on_gpu, Relaxed);
    Ok(buffers)
}

/// The first GPU memory among the blocks of a buffer whose own address is none.
fn follow(
    context: &StagingContext,
    arguments: &Arguments<Library>,
    buffer: Parameter,
    address: usize,
) -> Result<Option<Location>> {
    let (is_bottom, mut found) = (is_near_bottom(address), Ok(None));
    if !arguments.may_have_items(buffer) || !context.copier.is_driver_in_use() {
        return found;
    }
    let mut asked = address as u64;
    arguments.describe(buffer, |piece| {
        // With absolute addresses, nothing shows that the memory behind them is still what it was.
        let may_be_noted = !is_bottom && !piece.datatype.is_predefined;
        if piece.datatype.is_predefined {
            REACH.note_predefined(piece.datatype.handle);
        }
        if matches!(found, Ok(None)) && !(may_be_noted && REACH.knows(&piece)) {
            found = find_gpu_block(context, &piece, &mut asked);
            if may_be_noted && matches!(found, Ok(None)) {
                REACH.note(&piece);
            }
        }
    });
    found
}

/// The first GPU memory among a piece's blocks. `asked` is the latest address that was found to be host memory.
fn find_gpu_block(context: &StagingContext, piece: &Piece, asked: &mut u64) -> Result<Option<Location>> {
    /// The driver reserves addresses in whole units of this, so host memory shares none with a GPU's.
    const GRANULE: u64 = 2 << 20;
    let (span, datatypes) = (piece.span(), &context.library.datatypes);
    let ends = [span.base, span.base.wrapping_add(span.len - 1)];
    if context.copier.is_surely_all_host(span) || ends.iter().all(|end| end / GRANULE == *asked / GRANULE) {
        return Ok(None);
    }
    let mut ask = |address: u64| {
        let is_new = std::mem::replace(asked, address) / GRANULE != address / GRANULE;
        is_new.then(|| place_beyond_cpu(context.copier, address)).flatten()
    };
    let mut found = None;
    // SAFETY: the datatype is that of a call which is running.
    unsafe {
        // A walk costs as much as packing does.
        if datatypes.is_regular(piece.datatype) {
            return Ok(ends.into_iter().find_map(ask));
        }
        datatypes.walk(piece, |block| {
            found = ask(block.base);
            if found.is_none() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })
    }?;
    Ok(found)
}

//! The calls that start MPI and make communicators, of which the collectives must know. Duplicates show by their
//! attributes.
//!
//! # Safety of the handlers
//! Each must be given the program's arguments to the call that it serves.

use std::ffi::c_int;

use putlane_core::ompi::requests::SUCCESS;
use putlane_platform::Error;

use super::interpose::{Invocation, Served, interpose};
use super::stager::Stager;
use crate::collectives::{self, Announcement, communicators};
use crate::library::HandlerOwner;
use crate::session;

interpose! {
    MPI_Init(count, words) if session::current().is_some() => start;
    MPI_Init_thread(count, words, wanted, given) if session::current().is_some() => start;
    MPI_Comm_create(parent, group, child) if communicators().is_some() => make::<2>;
    MPI_Comm_create_group(parent, group, tag, child) if communicators().is_some() => make_among_some;
    MPI_Comm_split(parent, color, key, child) if communicators().is_some() => make::<3>;
    MPI_Comm_split_type(parent, kind, key, info, child) if communicators().is_some() => make::<4>;
    MPI_Cart_create(parent, count, sizes, periods, reorders, child) if communicators().is_some() => make::<5>;
    MPI_Cart_sub(parent, kept, child) if communicators().is_some() => make::<2>;
    MPI_Graph_create(parent, count, ends, edges, reorders, child) if communicators().is_some() => make::<5>;
    MPI_Dist_graph_create(parent, count, sources, degrees, targets, weights, info, reorders, child)
        if communicators().is_some() => make::<8>;
    MPI_Dist_graph_create_adjacent(
        parent, in_degree, sources, in_weights, out_degree, targets, out_weights, info, reorders, child
    ) if communicators().is_some() => make::<9>;
}

/// MPI must start whatever becomes of the collectives, so their failure is only told.
unsafe fn start(stager: &Stager, invocation: &mut Invocation) -> Served {
    let settings = stager.session.settings;
    let tell = |cause: Error| session::say(format_args!("collectives are left to Open MPI, because {cause}"));
    let announced = invocation.guard(|_| match settings.collectives {
        Some(false) => Ok(None),
        _ => Ok(Announcement::make(&settings.directory).map_err(tell).unwrap_or_default()),
    });
    // SAFETY: the arguments are the program's.
    unsafe {
        invocation.run_then(|code| {
            // Open MPI's own temporary buffers are often blocks that its other threads once allocated.
            stager.session.copier.note_threads();
            if let (SUCCESS, Ok(Some(announcement))) = (code, announced) {
                collectives::start(&stager.context.library, announcement).unwrap_or_else(tell);
            }
            Ok(())
        })
    }
}

/// Serves a call that all ranks of the parent make. `CHILD` is the position of its output.
unsafe fn make<const CHILD: usize>(stager: &Stager, invocation: &mut Invocation) -> Served {
    // SAFETY: a handler is given the program's arguments.
    unsafe { adopt(stager, invocation, CHILD, None) }
}

unsafe fn make_among_some(stager: &Stager, invocation: &mut Invocation) -> Served {
    // SAFETY: a handler is given the program's arguments.
    unsafe { adopt(stager, invocation, 3, Some(invocation.words[2] as c_int)) }
}

unsafe fn adopt(stager: &Stager, invocation: &mut Invocation, child: usize, tag: Option<c_int>) -> Served {
    let Some(communicators) = communicators() else { return Ok(None) };
    let (parent, child) = (invocation.words[0], invocation.words[child] as *const usize);
    invocation.owner = HandlerOwner::Comm(parent);
    // SAFETY: the arguments are the program's, and a call that succeeds has stored the child.
    unsafe {
        invocation.run_then(|code| match code {
            SUCCESS => communicators.adopt(&stager.context.library, parent, child.read(), tag),
            _ => Ok(()),
        })
    }
}

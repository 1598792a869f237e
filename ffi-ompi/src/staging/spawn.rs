//! Passes the shim and its settings on to the processes that a program spawns, which get mpirun's environment and not
//! their parent's.
//!
//! # Safety of the handlers
//! Each must be given the program's arguments to the call that it serves.

use std::ffi::{CStr, CString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::{env, slice};

use putlane_core::ompi::operands::Mpi;
use putlane_platform::{Error, Result, log};

use super::interpose::{Invocation, Served, interpose};
use super::stager::Stager;
use crate::symbols::{self, functions};
use crate::{library, session};

functions! {
    CREATE: unsafe extern "C" fn(*mut usize) -> c_int = c"PMPI_Info_create";
    DUPLICATE: unsafe extern "C" fn(usize, *mut usize) -> c_int = c"PMPI_Info_dup";
    GET: unsafe extern "C" fn(usize, *const c_char, c_int, *mut u8, *mut c_int) -> c_int = c"PMPI_Info_get";
    SET: unsafe extern "C" fn(usize, *const c_char, *const c_char) -> c_int = c"PMPI_Info_set";
    FREE: unsafe extern "C" fn(*mut usize) -> c_int = c"PMPI_Info_free";
}

interpose! {
    MPI_Comm_spawn(command, words, most, info, root, comm, children, codes)
        if session::current().is_some() => spawn_one;
    MPI_Comm_spawn_multiple(count, commands, words, most, infos, root, comm, children, codes)
        if session::current().is_some() => spawn_several;
}

/// The longest value that Open MPI takes in an info.
const LONGEST_VALUE: usize = 255;

unsafe fn spawn_one(stager: &Stager, invocation: &mut Invocation) -> Served {
    let [_, _, _, info, root, comm, ..] = invocation.words;
    // SAFETY: a handler is given the program's arguments.
    unsafe { spawn(stager, invocation, [root, comm], || vec![info], |words, infos| words[3] = infos[0]) }
}

unsafe fn spawn_several(stager: &Stager, invocation: &mut Invocation) -> Served {
    let [count, _, _, _, infos, root, comm, ..] = invocation.words;
    // SAFETY: a handler is given the program's arguments, in which the root has an info for each command.
    unsafe {
        let given = || match (count as c_int, infos) {
            (..=0, _) | (_, 0) => Vec::new(),
            (count, _) => slice::from_raw_parts(infos as *const usize, count as usize).to_vec(),
        };
        spawn(stager, invocation, [root, comm], given, |words, infos| words[4] = infos.as_ptr() as usize)
    }
}

/// Makes the call with copies of its infos that name our variables. Only the root's infos count, or may be looked at.
unsafe fn spawn(
    stager: &Stager,
    invocation: &mut Invocation,
    [root, comm]: [usize; 2],
    given: impl FnOnce() -> Vec<usize>,
    replace: impl FnOnce(&mut [usize], &[usize]),
) -> Served {
    let infos = invocation.guard(|_| {
        let is_root =
            stager.context.library.group(comm).is_some_and(|group| group.rank == root as u32 as usize);
        // Open MPI reports an info that is NULL.
        let infos = Some(if is_root { given() } else { Vec::new() }).filter(|infos| !infos.contains(&0));
        // SAFETY: they are the root's own.
        infos
            .into_iter()
            .flatten()
            .map(|info| unsafe { with_our_variables(info) })
            .collect::<Result<Vec<_>>>()
    })?;
    if infos.is_empty() {
        return Ok(None);
    }
    replace(&mut invocation.words, &infos);
    // SAFETY: the arguments are the program's but for the infos, which are ours to free once the call has ended.
    unsafe {
        invocation.run_then(|_| {
            let free = FREE.get()?;
            infos.iter().for_each(|&info| _ = free(&mut { info }));
            Ok(())
        })
    }
}

/// A copy of an info that also sets `LD_PRELOAD` and our settings, except where it sets them itself.
///
/// # Safety
/// The info must be live, or `MPI_INFO_NULL`.
unsafe fn with_our_variables(info: usize) -> Result<usize> {
    // Open MPI 5, which has accelerators, warns of the older key.
    let key = if symbols::variable::<()>(c"opal_accelerator").is_some() { c"PMIX_ENVAR" } else { c"env" };
    let mut copy = 0;
    // SAFETY: the caller has promised the info, the copy is ours, and each buffer has the room that its call is told.
    unsafe {
        match info == library::predefined(c"ompi_mpi_info_null")? {
            true => CREATE.get()?(&mut copy),
            false => DUPLICATE.get()?(info, &mut copy),
        };
        let (get, mut text) = (GET.get()?, [0; LONGEST_VALUE + 1]);
        get(copy, key.as_ptr(), LONGEST_VALUE as c_int, text.as_mut_ptr(), &mut 0);
        let lines = add_our_variables(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_bytes());
        if !lines.is_empty() {
            SET.get()?(copy, key.as_ptr(), CString::new(lines).map_err(Error::argument)?.as_ptr());
        }
    }
    Ok(copy)
}

/// Appends to lines of `NAME=VALUE`.
fn add_our_variables(given: &[u8]) -> Vec<u8> {
    let settings = env::vars_os().filter(|(name, _)| name.as_bytes().starts_with(b"PUTLANE_"));
    let preload = env::var_os("LD_PRELOAD").map(|value| ("LD_PRELOAD".into(), value));
    let mut lines = given.to_vec();
    for (name, value) in preload.into_iter().chain(settings).filter(|(_, value)| !value.is_empty()) {
        let start = [name.as_bytes(), b"="].concat();
        if given.split(|&byte| byte == b'\n').any(|line| line.starts_with(&start)) {
            continue;
        }
        let line = [if lines.is_empty() { &b""[..] } else { b"\n" }, &start, value.as_bytes()].concat();
        if lines.len() + line.len() <= LONGEST_VALUE {
            lines.extend(line);
        } else {
            let name = name.display();
            log::warn(format_args!(
                "{name} is too long to pass on to spawned processes; set it before mpirun"
            ));
        }
    }
    lines
}

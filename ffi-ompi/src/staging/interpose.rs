//! Exports a stand-in for one of MPI's calls, under both of its names.
//!
//! C programs call `MPI_Send`, and Open MPI's Fortran bindings and profiling tools `PMPI_Send`. We stage where the call
//! is about to enter libmpi, so a tool sees the program's own buffers whichever side of us it was loaded on.
//!
//! Every parameter of these calls is an integer or a pointer, and Linux's 64-bit calling conventions pass each as one
//! word, so one signature of words serves for all. It also lets the calls of any other MPI through unchanged.

use std::ffi::{CStr, c_int};

use putlane_core::ompi::calls::MOST_PARAMETERS;
use putlane_platform::{Result, boundary};

use super::library::Owner;
use super::orphans;
use super::stager::{self, Stager};
use crate::symbols::Function;

/// A call of the longest kind. The caller removes the arguments, so a function that takes fewer ignores the rest.
#[rustfmt::skip]
pub type Entry = unsafe extern "C-unwind" fn(
    usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize,
) -> c_int;

/// A call that the program has made, and Open MPI has not seen yet.
pub struct Invocation {
    pub words: [usize; MOST_PARAMETERS],
    /// Whose error handler learns of a failure of ours.
    pub owner: Owner,
    stock: Entry,
}

impl Invocation {
    /// Makes the call with the arguments as they are now.
    ///
    /// # Safety
    /// They must be as valid as the program's were.
    pub unsafe fn run(&self) -> c_int {
        let [a, b, c, d, e, f, g, h, i, j, k, l, m] = self.words;
        // SAFETY: the caller's promise.
        unsafe { (self.stock)(a, b, c, d, e, f, g, h, i, j, k, l, m) }
    }
}

/// Serves a call and returns its code, or returns `None` to leave it to Open MPI as it came.
pub type Handler = unsafe fn(&'static Stager, &mut Invocation) -> Result<Option<c_int>>;

/// One exported name.
pub struct Route {
    /// The next function of this name, which is libmpi's or a tool's.
    pub next: Function<Entry>,
    /// The next of the name that begins with `P`.
    stock: Function<Entry>,
    handler: Handler,
}

impl Route {
    /// Each name must end in NUL, and be that of one of MPI's calls.
    pub const fn new(name: &'static str, stock: &'static str, handler: Handler) -> Self {
        const fn function(name: &'static str) -> Function<Entry> {
            let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("no C string") };
            // SAFETY: the module's comment says why this type serves for each call.
            unsafe { Function::new(name) }
        }
        Self { next: function(name), stock: function(stock), handler }
    }

    /// # Safety
    /// The arguments must be the program's.
    #[inline(never)]
    pub unsafe fn serve(&self, arguments: &[usize]) -> c_int {
        const ERR_UNSUPPORTED_OPERATION: c_int = 52;
        let name = || self.next.name();
        // The stager comes first, because a thread that finds the next function known takes its absence as final.
        let found = boundary::guard_named(name, || Ok((stager::get(), self.next.get()?)));
        let Ok((stager, next)) = found else { return ERR_UNSUPPORTED_OPERATION };
        let mut call = Invocation { words: [0; MOST_PARAMETERS], owner: Owner::World, stock: next };
        call.words[..arguments.len()].copy_from_slice(arguments);
        let served = boundary::guard_named(name, || match stager {
            // A tool behind us gets the call first, and brings it back under the other name.
            Some(stager) if self.stock.get().is_ok_and(|stock| stock as usize == next as usize) => {
                // SAFETY: the caller's promise.
                unsafe { (self.handler)(stager, &mut call) }
            }
            _ => Ok(None),
        });
        // A program's calls may all end without a round of progress.
        orphans::sweep();
        // SAFETY: the caller's promise. An error handler of the program may throw, so these run outside the guard.
        unsafe {
            match served {
                Ok(Some(code)) => code,
                Ok(None) => call.run(),
                Err(kind) => call.owner.raise(kind),
            }
        }
    }
}

/// Exports `$name` and its profiling name. Unless `$may_be_ours`, a call costs that test and a jump. `$is_ours` is a
/// dearer test, which still spares a call the handler.
macro_rules! interpose {
    ($($name:ident($($parameter:ident),*) if $may_be_ours:expr $(, and $is_ours:expr)? => $handler:expr;)*) => {$(
        interpose!(@export "", $name($($parameter),*), $may_be_ours, true $(&& $is_ours)?, $handler);
        interpose!(@export "P", $name($($parameter),*), $may_be_ours, true $(&& $is_ours)?, $handler);
    )*};
    (@export $prefix:literal, $name:ident($($parameter:ident),*), $may_be_ours:expr, $is_ours:expr, $handler:expr) => {
        #[allow(non_snake_case, clippy::too_many_arguments, clippy::useless_transmute)]
        const _: () = {
            use std::ffi::c_int;

            use $crate::staging::interpose::{Entry, Route};

            type Exact = unsafe extern "C-unwind" fn($($parameter: usize),*) -> c_int;
            static ROUTE: Route = Route::new(
                concat!($prefix, stringify!($name), "\0"),
                concat!("P", stringify!($name), "\0"),
                $handler,
            );

            #[unsafe(export_name = concat!($prefix, stringify!($name)))]
            unsafe extern "C-unwind" fn exported($($parameter: usize),*) -> c_int {
                // SAFETY: the arguments are the program's, and the next function takes exactly these.
                unsafe {
                    match ROUTE.next.known() {
                        Some(next) if !$may_be_ours => std::mem::transmute::<Entry, Exact>(next)($($parameter),*),
                        _ => look_closer($($parameter),*),
                    }
                }
            }

            // It stands apart so that the function above needs no frame.
            #[inline(never)]
            unsafe extern "C-unwind" fn look_closer($($parameter: usize),*) -> c_int {
                // SAFETY: as above.
                unsafe {
                    match ROUTE.next.known() {
                        Some(next) if !$is_ours => std::mem::transmute::<Entry, Exact>(next)($($parameter),*),
                        _ => ROUTE.serve(&[$($parameter),*]),
                    }
                }
            }
        };
    };
}
pub(super) use interpose;

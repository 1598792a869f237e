//! Exports a stand-in for one of MPI's calls, under both of its names.
//!
//! C programs call `MPI_Send`, and Open MPI's Fortran bindings and profiling tools `PMPI_Send`. We stage where the call
//! is about to enter libmpi, so a tool sees the program's own buffers whichever side of us it was loaded on.
//!
//! Every parameter of these calls is an integer or a pointer, and Linux's 64-bit calling conventions pass each as one
//! word, so one signature of words serves for all. It also lets the calls of any other MPI through unchanged.
//!
//! The program's error handler may throw a C++ exception from within Open MPI's call, and one that meets the panic
//! guard aborts the process. So a handler guards its steps before and after that call, and makes the call between them.

use std::cell::Cell;
use std::ffi::{CStr, c_int};

use putlane_core::ompi::calls::MOST_PARAMETERS;
use putlane_core::ompi::requests::{ERR_UNKNOWN, MpiStatus};
use putlane_platform::{ErrorKind, Result, boundary};

use super::stager::{self, Stager};
use crate::library::HandlerOwner;
use crate::symbols::Function;

/// A call of the longest kind. The caller removes the arguments, so a function that takes fewer ignores the rest.
#[rustfmt::skip]
pub type MpiFunction = unsafe extern "C-unwind" fn(
    usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize, usize,
) -> c_int;

/// A call that the program has made, and Open MPI has not seen yet.
pub struct Invocation {
    pub words: [usize; MOST_PARAMETERS],
    /// Whose error handler learns of a failure of ours.
    pub owner: HandlerOwner,
    route: &'static Interposed,
    stock: MpiFunction,
}

impl Invocation {
    /// Where the status at this position will be. Where the program ignores it, `own` stands in.
    pub fn keep_status(&mut self, position: Option<usize>, own: &Cell<MpiStatus>) -> *const MpiStatus {
        let Some(word) = position.and_then(|position| self.words.get_mut(position)) else {
            return own.as_ptr();
        };
        if *word == 0 {
            *word = own.as_ptr() as usize;
        }
        *word as *const MpiStatus
    }

    /// Runs a step of ours, which must not make the call. An error or a panic is logged under the call's name.
    pub fn guard<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Guarded<T> {
        let route = self.route;
        boundary::guard_named(|| route.next.name(), || step(self))
    }

    /// Makes the call, and then gives its code to a guarded step. If the call throws, the step gets [`ERR_UNKNOWN`] as
    /// the exception passes.
    ///
    /// # Safety
    /// The arguments must be as valid as the program's were.
    pub unsafe fn run_then(&self, step: impl FnOnce(c_int) -> Result<()>) -> Served {
        struct Sequel<F: FnOnce(c_int) -> Guarded<()>>(Option<F>);
        impl<F: FnOnce(c_int) -> Guarded<()>> Sequel<F> {
            fn run(&mut self, code: c_int) -> Guarded<()> {
                self.0.take().map_or(Ok(()), |step| step(code))
            }
        }
        impl<F: FnOnce(c_int) -> Guarded<()>> Drop for Sequel<F> {
            fn drop(&mut self) {
                let _ = self.run(ERR_UNKNOWN);
            }
        }
        let mut sequel = Sequel(Some(|code| boundary::guard_named(|| self.route.next.name(), || step(code))));
        // SAFETY: the arguments are valid, as the caller has promised.
        let code = unsafe { self.run() };
        sequel.run(code).map(|()| Some(code))
    }

    /// Makes the call with the arguments as they are now.
    ///
    /// # Safety
    /// They must be as valid as the program's were.
    pub unsafe fn run(&self) -> c_int {
        let [a, b, c, d, e, f, g, h, i, j, k, l, m] = self.words;
        // SAFETY: the caller has promised arguments as valid as the program's.
        unsafe { (self.stock)(a, b, c, d, e, f, g, h, i, j, k, l, m) }
    }
}

/// What comes of a guarded step. Its error has been logged, and is still to be raised.
pub type Guarded<T> = std::result::Result<T, ErrorKind>;

/// A call's code, or `None` to leave the call to Open MPI as it came.
pub type Served = Guarded<Option<c_int>>;

/// Serves a call. It runs outside the guard, so it must do nothing that could panic but in its guarded steps.
pub type Handler = unsafe fn(&'static Stager, &mut Invocation) -> Served;

/// One exported name.
pub struct Interposed {
    /// The next function of this name, which is libmpi's or a tool's.
    pub next: Function<MpiFunction>,
    /// The next of the name that begins with `P`.
    stock: Function<MpiFunction>,
    handler: Handler,
}

impl Interposed {
    /// Each name must end in NUL, and be that of one of MPI's calls.
    pub const fn new(name: &'static str, stock: &'static str, handler: Handler) -> Self {
        const fn function(name: &'static str) -> Function<MpiFunction> {
            let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("no C string") };
            // SAFETY: the module's comment says why this type serves for each call.
            unsafe { Function::new(name) }
        }
        Self { next: function(name), stock: function(stock), handler }
    }

    /// False if a tool behind us gets the call first, and brings it back under the other name.
    #[inline(always)]
    pub fn is_last(&self) -> bool {
        matches!((self.stock.known(), self.next.known()), (Some(stock), Some(next)) if stock as usize == next as usize)
    }

    /// # Safety
    /// The arguments must be the program's.
    #[inline(never)]
    pub unsafe fn serve(&'static self, arguments: &[usize]) -> c_int {
        const ERR_UNSUPPORTED_OPERATION: c_int = 52;
        let find = || {
            // The next function comes last, because a thread that finds it known takes the others' absence as final.
            let (stager, _, next) = (stager::get(), self.stock.get(), self.next.get()?);
            let mut words = [0; MOST_PARAMETERS];
            words[..arguments.len()].copy_from_slice(arguments);
            Ok((
                stager.filter(|_| self.is_last()),
                Invocation { words, owner: HandlerOwner::World, route: self, stock: next },
            ))
        };
        let Ok((stager, mut call)) = boundary::guard_named(|| self.next.name(), find) else {
            return ERR_UNSUPPORTED_OPERATION;
        };
        // SAFETY: the arguments are the program's, and a handler that declines leaves them valid.
        let code = unsafe {
            match stager.map_or(Ok(None), |stager| (self.handler)(stager, &mut call)) {
                Ok(Some(code)) => code,
                Ok(None) => call.run(),
                Err(kind) => call.owner.raise(kind),
            }
        };
        // A program's calls may all end without a round of progress.
        stager::sweep_orphans();
        code
    }
}

/// Exports `$name` and its profiling name. Unless `$may_be_ours`, a call costs that test and a jump. `$is_ours` is a
/// dearer test, which still spares a call the handler. Both may use its `ROUTE`.
macro_rules! interpose {
    ($($name:ident($($parameter:ident),*) if $may_be_ours:expr $(, and $is_ours:expr)? => $handler:expr;)*) => {$(
        interpose!(@export "", $name($($parameter),*), $may_be_ours, true $(&& $is_ours)?, $handler);
        interpose!(@export "P", $name($($parameter),*), $may_be_ours, true $(&& $is_ours)?, $handler);
    )*};
    (@export $prefix:literal, $name:ident($($parameter:ident),*), $may_be_ours:expr, $is_ours:expr, $handler:expr) => {
        #[allow(non_snake_case, clippy::too_many_arguments, clippy::useless_transmute)]
        const _: () = {
            use std::ffi::c_int;

            use $crate::staging::interpose::{MpiFunction, Interposed};

            type Exact = unsafe extern "C-unwind" fn($($parameter: usize),*) -> c_int;
            static ROUTE: Interposed = Interposed::new(
                concat!($prefix, stringify!($name), "\0"),
                concat!("P", stringify!($name), "\0"),
                $handler,
            );

            #[unsafe(export_name = concat!($prefix, stringify!($name)))]
            unsafe extern "C-unwind" fn exported($($parameter: usize),*) -> c_int {
                // SAFETY: the arguments are the program's, and the next function takes exactly these.
                unsafe {
                    match ROUTE.next.known() {
                        Some(next) if !$may_be_ours => std::mem::transmute::<MpiFunction, Exact>(next)($($parameter),*),
                        _ => look_closer($($parameter),*),
                    }
                }
            }

            // It stands apart so that the function above needs no frame.
            #[inline(never)]
            unsafe extern "C-unwind" fn look_closer($($parameter: usize),*) -> c_int {
                // SAFETY: the arguments are the program's, and the next function takes exactly these.
                unsafe {
                    match ROUTE.next.known() {
                        Some(next) if !$is_ours => std::mem::transmute::<MpiFunction, Exact>(next)($($parameter),*),
                        _ => ROUTE.serve(&[$($parameter),*]),
                    }
                }
            }
        };
    };
}
pub(super) use interpose;

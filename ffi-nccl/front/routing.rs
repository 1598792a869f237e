//! Finds the function that a caller would have reached without us, and decides whether its call goes to the engine instead.
//!
//! A process may hold several NCCLs, or none, and each caller must keep the one that it would have had. So NCCL is
//! looked up for each place that calls, in that place's own scope. The engine adopts one, and every call to another goes
//! straight there.

use core::ffi::{CStr, c_int};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use nccl_functions::Function;

use crate::engine::{self, is_ours};
use crate::loader::{self, RTLD_DEFAULT, RTLD_NEXT, Scope, is_same_file, lookup, pin, scope_of};

const SONAME: &CStr = c"libnccl.so.2";
const NCCL_SYSTEM_ERROR: c_int = 2;

/// In the order in which they are searched.
type Scopes = [Option<Scope>];

/// Where the calls from one place go. Each word is 0 until it is written, and is written once.
struct Route {
    /// The return address, and the function below it.
    key: AtomicUsize,
    address: AtomicUsize,
}

/// A hash table. PyTorch calls from about a hundred places, and one that finds no room is looked up at each call.
static ROUTES: [Route; 2048] =
    [const { Route { key: AtomicUsize::new(0), address: AtomicUsize::new(0) } }; 2048];

/// The address that a call of an export goes to.
pub fn route(function: Function, caller: usize) -> usize {
    let key = caller << 8 | function as usize;
    let first = key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    let route = (0..16).map(|step| &ROUTES[(first + step) % ROUTES.len()]).find(|route| {
        let is_claimed = || route.key.compare_exchange(0, key, Relaxed, Relaxed).is_ok();
        route.key.load(Relaxed) == key || is_claimed()
    });
    if let Some(known @ 1..) = route.map(|route| route.address.load(Acquire)) {
        return known;
    }
    let address = linked_destination(function, caller);
    if address == 0 {
        loader::say(function.name(), c" was called, and there is no NCCL that has it");
        return refuse as *const () as usize;
    }
    if let Some(route) = route {
        route.address.store(address, Release);
    }
    address
}

extern "C" fn refuse() -> c_int {
    NCCL_SYSTEM_ERROR
}

/// What `dlsym` answers for a function, or 0 if no NCCL that the caller can reach has it.
pub fn asked_destination(function: Function, handle: Scope, caller: usize) -> usize {
    // A search that meets our export would have gone on behind it.
    let scopes = match is_ours(lookup(handle, function.name())) {
        false => [Some(handle), None],
        true if handle == RTLD_DEFAULT => [Some(RTLD_NEXT), scope_of(caller)],
        true if Some(handle) == pin(None) => [Some(RTLD_NEXT), None],
        // The handle is ours, or that of a library which is linked to us.
        true => return linked_destination(function, caller),
    };
    destination(function, &scopes)
}

fn linked_destination(function: Function, caller: usize) -> usize {
    // NCCL may end one of its functions by jumping to another, which leaves the engine's return address.
    if is_ours(caller)
        && let Some(theirs @ 1..) = engine::adopted().map(|nccl| nccl.theirs[function as usize])
    {
        return theirs;
    }
    // What the program has loaded globally comes first. Under Python, NCCL is often only among the caller's own libraries.
    let own_scope = scope_of(caller);
    let mut scopes = [Some(RTLD_NEXT), own_scope, pin(Some(SONAME))];
    if own_scope.is_some_and(|scope| is_same_file(lookup(scope, function.name()), caller)) {
        // The caller is NCCL itself.
        return find(&scopes, function);
    }
    if find(&scopes, Function::ncclGetVersion) == 0 {
        // The linker drops NCCL from a program that needs nothing of it but what we export.
        scopes[2] = loader::open(SONAME);
    }
    destination(function, &scopes)
}

/// The engine's entry if these scopes lead to its NCCL, and otherwise the function that they lead to.
fn destination(function: Function, scopes: &Scopes) -> usize {
    let address = find(scopes, function);
    if address == 0 {
        return 0;
    }
    if engine::adopted().is_none() {
        engine::offer(&core::array::from_fn(|index| find(scopes, Function::ALL[index])));
    }
    let adopted = engine::adopted().filter(|nccl| nccl.theirs[function as usize] == address);
    adopted.map_or(address, |nccl| nccl.ours[function as usize])
}

/// The first definition in these scopes that is not ours, or 0.
fn find(scopes: &Scopes, function: Function) -> usize {
    let mut found = scopes.iter().flatten().map(|&scope| lookup(scope, function.name()));
    let address = found.find(|&address| address != 0 && !is_ours(address));
    // The program must not find the errors of our lookups.
    loader::take_error();
    address.unwrap_or(0)
}

//! Finds the function that a caller would have reached without us, and decides whether its call comes to us instead.
//!
//! A process may hold several NCCLs, or none, and each caller must keep the one that it would have had. So NCCL is
//! looked up for each place that calls, in that place's own scope. We adopt one, and every call to another goes straight there.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Once, PoisonError, RwLock};

use libc::{RTLD_DEFAULT, RTLD_LAZY, RTLD_NEXT, RTLD_NOLOAD};
use nccl_sys::Status;
use putlane_core::base::values;
use putlane_core::nccl::collectives::KNOWN_RELEASES;
use putlane_platform::{log, settings};

use crate::nccl::{self, ADOPTED, Function, Nccl};

const SONAME: &CStr = c"libnccl.so.2";
/// The first version of `dlsym`, which every glibc still has.
const DLSYM_VERSION: &CStr = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

/// Handles and pseudo-handles, in the order in which they are searched.
type Scopes = [Option<*mut c_void>];
type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// By function and return address: where the call goes.
static ROUTES: RwLock<BTreeMap<(Function, usize), usize>> = RwLock::new(BTreeMap::new());

/// Where a call ends up.
pub enum Destination {
    /// Our entry.
    Ours,
    /// The function at this address.
    Theirs(usize),
    /// No NCCL that the caller can reach has the function.
    Missing,
}

/// The `dlsym` that the program would have called. It may be asked for before libc is ready, and so does nothing else.
pub fn next_dlsym() -> Dlsym {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: both lookups find a `dlsym`, since we depend on the library that has glibc's.
    unsafe {
        if NEXT.load(Relaxed) == 0 {
            let glibcs = std::mem::transmute::<*mut c_void, Dlsym>(libc::dlvsym(
                RTLD_NEXT,
                c"dlsym".as_ptr(),
                DLSYM_VERSION.as_ptr(),
            ));
            // Another preloaded library may stand in for it too.
            NEXT.store(glibcs(RTLD_NEXT, c"dlsym".as_ptr()) as usize, Relaxed);
        }
        std::mem::transmute::<usize, Dlsym>(NEXT.load(Relaxed))
    }
}

/// The address that a call of an export goes to, given that of our entry for it.
pub fn route(function: Function, caller: usize, entry: usize) -> usize {
    if let Some(&known) = ROUTES.read().unwrap_or_else(PoisonError::into_inner).get(&(function, caller)) {
        return known;
    }
    let address = match linked_destination(function, caller) {
        Destination::Ours => entry,
        Destination::Theirs(address) => address,
        Destination::Missing => {
            log::to_stderr(format_args!(
                "{} was called, and there is no NCCL that has it",
                function.name().to_string_lossy()
            ));
            return refuse as *const () as usize;
        }
    };
    ROUTES.write().unwrap_or_else(PoisonError::into_inner).insert((function, caller), address);
    address
}

extern "C" fn refuse() -> Status {
    nccl_sys::SYSTEM_ERROR
}

/// Where the function that `dlsym` is asked for leads.
pub fn asked_destination(function: Function, handle: *mut c_void, caller: usize) -> Destination {
    // A search that meets our export would have gone on behind it.
    let scopes = match is_ours(lookup(handle, function)) {
        false => [Some(handle), None],
        true if handle == RTLD_DEFAULT => [Some(RTLD_NEXT), scope_of(caller)],
        true if Some(handle) == pin(std::ptr::null()) => [Some(RTLD_NEXT), None],
        // The handle is ours, or that of a library which is linked to us.
        true => return linked_destination(function, caller),
    };
    destination(function, &scopes)
}

fn linked_destination(function: Function, caller: usize) -> Destination {
    // NCCL may end one of its functions by jumping to another, which leaves our return address.
    if is_ours(caller) && nccl::address(function) != 0 {
        return Destination::Theirs(nccl::address(function));
    }
    // What the program has loaded globally comes first. Under Python, NCCL is often only among the caller's own libraries.
    let own_scope = scope_of(caller);
    let mut scopes = [Some(RTLD_NEXT), own_scope, pin(SONAME.as_ptr())];
    if own_scope.is_some_and(|scope| is_same_file(lookup(scope, function), caller)) {
        // The caller is NCCL itself.
        return Destination::Theirs(find(&scopes, function));
    }
    if find(&scopes, Function::ncclGetVersion) == 0 {
        // The linker drops NCCL from a program that needs nothing of it but what we export.
        // SAFETY: the program is about to call NCCL.
        scopes[2] =
            Some(unsafe { libc::dlopen(SONAME.as_ptr(), RTLD_LAZY) }).filter(|handle| !handle.is_null());
    }
    destination(function, &scopes)
}

/// Adopts the NCCL in these scopes, if it is the first that suits.
fn destination(function: Function, scopes: &Scopes) -> Destination {
    let is_off =
        values::switch(&settings::variable("PUTLANE_COLLECTIVES")) == Some(false) || settings::is_disabled();
    let address = find(scopes, function);
    if address != 0 && ADOPTED.get().is_none() && !is_off {
        adopt(Function::ALL.iter().map(|&function| find(scopes, function)).collect());
    }
    match address {
        0 => Destination::Missing,
        _ if address == nccl::address(function) => Destination::Ours,
        _ => Destination::Theirs(address),
    }
}

fn adopt(addresses: Vec<usize>) {
    static SAID: Once = Once::new();
    let (version, mut release) = (addresses[Function::ncclGetVersion as usize], 0);
    if version != 0 {
        // SAFETY: this is its prototype in nccl.h, and the output is a live local.
        unsafe {
            std::mem::transmute::<usize, unsafe extern "C" fn(*mut c_int) -> Status>(version)(&mut release)
        };
    }
    if !KNOWN_RELEASES.contains(&(release as u32)) {
        return SAID.call_once(|| {
            log::to_stderr(format_args!(
                "NCCL runs all collectives, because we do not know its release {release}"
            ))
        });
    }
    // Its functions must outlast a `dlclose`.
    scope_of(version);
    let _ = ADOPTED.set(Nccl { addresses, release: release as u32 });
}

/// The first definition in these scopes that is not ours, or 0.
fn find(scopes: &Scopes, function: Function) -> usize {
    let mut found = scopes.iter().flatten().map(|&scope| lookup(scope, function));
    let address = found.find(|&address| address != 0 && !is_ours(address));
    // The program must not find the errors of our lookups.
    // SAFETY: it takes nothing.
    unsafe { libc::dlerror() };
    address.unwrap_or(0)
}

pub fn lookup(scope: *mut c_void, function: Function) -> usize {
    // SAFETY: the scope is a live handle or a pseudo-handle, and the name is a C string.
    let address = unsafe { next_dlsym()(scope, function.name().as_ptr()) };
    // `RTLD_NEXT` counts from the return address, which a jump would make our caller's.
    std::hint::black_box(address as usize)
}

/// The file around an address, and the libraries that it needs.
fn scope_of(address: usize) -> Option<*mut c_void> {
    pin(file_around(address)?.dli_fname)
}

/// A handle of a file that is loaded, which then stays so. NULL names the program.
fn pin(name: *const c_char) -> Option<*mut c_void> {
    // SAFETY: the name is NULL or a C string, and nothing is loaded.
    Some(unsafe { libc::dlopen(name, RTLD_LAZY | RTLD_NOLOAD) }).filter(|handle| !handle.is_null())
}

fn file_around(address: usize) -> Option<libc::Dl_info> {
    let mut file = MaybeUninit::uninit();
    // SAFETY: the output is a live local, which the loader fills in unless it returns 0.
    unsafe { (libc::dladdr(address as *const c_void, file.as_mut_ptr()) != 0).then(|| file.assume_init()) }
}

fn is_same_file(one: usize, other: usize) -> bool {
    file_around(one).zip(file_around(other)).is_some_and(|(one, other)| one.dli_fbase == other.dli_fbase)
}

pub fn is_ours(address: usize) -> bool {
    is_same_file(address, refuse as *const () as usize)
}

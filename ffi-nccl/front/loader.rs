//! The dynamic loader, by calls that glibc and musl have always had.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::{null, null_mut};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

/// A handle of `dlopen`, or a pseudo-handle.
pub type Scope = *mut c_void;
type Dlsym = unsafe extern "C" fn(Scope, *const c_char) -> usize;
type Dlvsym = unsafe extern "C" fn(Scope, *const c_char, *const c_char) -> Option<Dlsym>;

pub const RTLD_DEFAULT: Scope = null_mut();
pub const RTLD_NEXT: Scope = usize::MAX as Scope;
const RTLD_LAZY: c_int = 1;
const RTLD_NOLOAD: c_int = 4;
const RTLD_DI_ORIGIN: c_int = 6;
const PATH_MAX: usize = 4096;
/// The first version of `dlsym`, which every glibc still has.
const DLSYM_VERSION: &CStr = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

/// `Dl_info`.
#[repr(C)]
struct File {
    name: *const c_char,
    base: usize,
    nearest_symbol: [usize; 2],
}

// musl has no `dlvsym`, and stable Rust no weak reference.
core::arch::global_asm!(
    ".weak dlvsym",
    ".pushsection .data.rel.ro",
    ".balign 8",
    ".globl putlane_dlvsym; .hidden putlane_dlvsym",
    "putlane_dlvsym: .8byte dlvsym",
    ".popsection",
);

unsafe extern "C" {
    safe static putlane_dlvsym: Option<Dlvsym>;
    /// On glibc, this may be our own.
    fn dlsym(scope: Scope, name: *const c_char) -> usize;
    fn dlopen(name: *const c_char, flags: c_int) -> Scope;
    fn dladdr(address: usize, file: *mut File) -> c_int;
    fn dlinfo(scope: Scope, request: c_int, answer: *mut c_char) -> c_int;
    safe fn dlerror() -> *const c_char;
    fn snprintf(text: *mut c_char, room: usize, format: *const c_char, ...) -> c_int;
    fn dprintf(descriptor: c_int, format: *const c_char, ...) -> c_int;
}

/// The `dlsym` that the program would have called. It may be asked for before libc is ready, and so does nothing else.
pub fn next_dlsym() -> Dlsym {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    // musl does not see our `dlsym`, which is offered only under glibc's versions.
    let Some(dlvsym) = putlane_dlvsym else { return dlsym };
    // SAFETY: both lookups find a `dlsym`, since we depend on the library that has glibc's.
    unsafe {
        if NEXT.load(Relaxed) == 0 {
            let glibcs = dlvsym(RTLD_NEXT, c"dlsym".as_ptr(), DLSYM_VERSION.as_ptr()).unwrap_unchecked();
            // Another preloaded library may stand in for it too.
            NEXT.store(glibcs(RTLD_NEXT, c"dlsym".as_ptr()), Relaxed);
        }
        core::mem::transmute::<usize, Dlsym>(NEXT.load(Relaxed))
    }
}

/// The address of a symbol, or 0.
pub fn lookup(scope: Scope, name: &CStr) -> usize {
    // SAFETY: the scope is a live handle or a pseudo-handle, and the name is a C string.
    let address = unsafe { next_dlsym()(scope, name.as_ptr()) };
    // `RTLD_NEXT` counts from the return address, which a jump would make our caller's.
    core::hint::black_box(address)
}

/// The error of this thread's last call, which the program then no longer finds. It lasts until the next call.
pub fn take_error<'a>() -> Option<&'a CStr> {
    let error = dlerror();
    // SAFETY: it is NULL or a C string.
    (!error.is_null()).then(|| unsafe { CStr::from_ptr(error) })
}

/// Loads a library for good.
pub fn open(name: &CStr) -> Option<Scope> {
    open_with(name.as_ptr(), RTLD_LAZY)
}

/// Loads a library from the folder of another, wherever the program's working directory has gone since.
pub fn open_beside(other: Scope, name: &CStr) -> Option<Scope> {
    let (mut folder, mut path) = ([0; PATH_MAX], [0; PATH_MAX]);
    // SAFETY: the handle is live, a folder's name fits in `PATH_MAX`, and the format takes two C strings.
    unsafe {
        (dlinfo(other, RTLD_DI_ORIGIN, folder.as_mut_ptr()) == 0).then_some(())?;
        snprintf(path.as_mut_ptr(), PATH_MAX, c"%s/%s".as_ptr(), folder.as_ptr(), name.as_ptr());
    }
    open_with(path.as_ptr(), RTLD_LAZY)
}

/// A handle of a file that is loaded, which then stays so. `None` names the program.
pub fn pin(name: Option<&CStr>) -> Option<Scope> {
    open_with(name.map_or(null(), CStr::as_ptr), RTLD_LAZY | RTLD_NOLOAD)
}

fn open_with(name: *const c_char, flags: c_int) -> Option<Scope> {
    // SAFETY: the name is NULL or a C string. What is loaded is our engine, or the NCCL that the program is calling.
    Some(unsafe { dlopen(name, flags) }).filter(|handle| !handle.is_null())
}

/// The file around an address, and the libraries that it needs. They stay loaded.
pub fn scope_of(address: usize) -> Option<Scope> {
    open_with(file_around(address)?.name, RTLD_LAZY | RTLD_NOLOAD)
}

fn file_around(address: usize) -> Option<File> {
    let mut file = File { name: null(), base: 0, nearest_symbol: [0; 2] };
    // SAFETY: the output is a live local.
    (unsafe { dladdr(address, &mut file) } != 0).then_some(file)
}

pub fn is_same_file(one: usize, other: usize) -> bool {
    file_around(one).zip(file_around(other)).is_some_and(|(one, other)| one.base == other.base)
}

/// Writes one line of two parts to stderr.
pub fn say(first: &CStr, second: &CStr) {
    // SAFETY: the format takes two C strings.
    unsafe { dprintf(2, c"putlane: %s%s\n".as_ptr(), first.as_ptr(), second.as_ptr()) };
}

//! Finds Open MPI's own functions and variables, wherever it was loaded.

use std::ffi::{CStr, CString, c_int, c_void};
use std::marker::PhantomData;
use std::mem::{self, MaybeUninit};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use putlane_platform::{Error, ErrorKind, Result};

/// One of Open MPI's functions, of type `F`. It is looked up at first use, and is never ours of the same name.
pub struct Function<F> {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
    signature: PhantomData<F>,
}

impl<F: Copy> Function<F> {
    /// # Safety
    /// `F` must be a pointer to a function with that symbol's prototype.
    pub const unsafe fn new(name: &'static CStr) -> Self {
        Self { name, address: AtomicPtr::new(ptr::null_mut()), signature: PhantomData }
    }

    pub fn name(&self) -> &'static str {
        self.name.to_str().unwrap_or_default()
    }

    /// The function, if it has been looked up.
    #[inline]
    pub fn known(&self) -> Option<F> {
        // SAFETY: the promise made to `new`.
        NonNull::new(self.address.load(Relaxed)).map(|address| unsafe { mem::transmute_copy(&address) })
    }

    #[inline]
    pub fn get(&self) -> Result<F> {
        self.known().map_or_else(|| self.resolve(), Ok)
    }

    #[cold]
    fn resolve(&self) -> Result<F> {
        if let Some(address) = find(libc::RTLD_NEXT, self.name) {
            self.address.store(address.as_ptr(), Relaxed);
        }
        self.known().ok_or_else(|| {
            Error::new(ErrorKind::Usage, format_args!("no Open MPI in this process has {:?}", self.name))
        })
    }
}

/// Declares statics for Open MPI's functions.
macro_rules! functions {
    ($($visibility:vis $static:ident: $signature:ty = $name:literal;)*) => {$(
        $visibility static $static: $crate::symbols::Function<$signature> =
            // SAFETY: each declaration gives the prototype from Open MPI's headers.
            unsafe { $crate::symbols::Function::new($name) };
    )*};
}
pub(crate) use functions;

/// One of Open MPI's variables. The program may hold the copy that counts, so the search starts there.
pub fn variable<T>(name: &CStr) -> Option<NonNull<T>> {
    find(libc::RTLD_DEFAULT, name).map(NonNull::cast)
}

/// Whether callers of this function get libmpi's, because that was loaded before us.
pub fn is_shadowed_by_libmpi(name: &CStr) -> bool {
    let is_libmpi = |object: libc::Dl_info| {
        // SAFETY: the loader's name of a loaded object is a C string.
        let path = unsafe { CStr::from_ptr(object.dli_fname) }.to_bytes();
        path.rsplit(|&byte| byte == b'/').next().is_some_and(|file| file.starts_with(b"libmpi"))
    };
    foreign(libc::RTLD_DEFAULT, name).is_some_and(|(_, object)| is_libmpi(object))
}

/// Python loads libmpi outside the global scope, and Open MPI may do so with its components, so each loaded
/// object is tried as well. The one that has the symbol stays loaded from then on.
fn find(scope: *mut c_void, name: &CStr) -> Option<NonNull<c_void>> {
    const IF_LOADED: c_int = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
    let within = |path: &CString| {
        // SAFETY: nothing new is loaded, and the close undoes only this open.
        unsafe {
            let handle = NonNull::new(libc::dlopen(path.as_ptr(), IF_LOADED))?.as_ptr();
            let found = foreign(handle, name);
            libc::dlclose(handle);
            found
        }
    };
    let found = foreign(scope, name).or_else(|| loaded_objects().iter().find_map(within));
    // SAFETY: nothing new is loaded. Reading the error keeps our misses from the application's next `dlerror`.
    unsafe {
        if let Some((_, object)) = found {
            libc::dlopen(object.dli_fname, IF_LOADED);
        }
        libc::dlerror();
    }
    found.map(|(address, _)| address)
}

/// A symbol and its object, unless that is this library.
fn foreign(scope: *mut c_void, name: &CStr) -> Option<(NonNull<c_void>, libc::Dl_info)> {
    // SAFETY: the scope is a live handle or one of the loader's constants.
    let address = NonNull::new(unsafe { libc::dlsym(scope, name.as_ptr()) })?;
    let (theirs, ours) = (object_at(address.as_ptr())?, object_at(object_at as *const c_void)?);
    (theirs.dli_fbase != ours.dli_fbase).then_some((address, theirs))
}

fn object_at(address: *const c_void) -> Option<libc::Dl_info> {
    let mut object = MaybeUninit::uninit();
    // SAFETY: the loader fills the output when it succeeds.
    unsafe { (libc::dladdr(address, object.as_mut_ptr()) != 0).then(|| object.assume_init()) }
}

fn loaded_objects() -> Vec<CString> {
    unsafe extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader passes a live record, and the list below.
        let (path, paths) =
            unsafe { (CStr::from_ptr((*object).dlpi_name), &mut *paths.cast::<Vec<CString>>()) };
        // The program itself has no name, and its handle would be the global scope.
        if !path.is_empty() {
            paths.push(path.into());
        }
        0
    }
    let mut paths = Vec::<CString>::new();
    // SAFETY: the list outlives the walk.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut paths).cast()) };
    paths
}

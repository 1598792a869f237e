//! Finds Open MPI's own functions and variables, wherever it was loaded.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::mem::{self, MaybeUninit};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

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
    #[inline(always)]
    pub fn known(&self) -> Option<F> {
        // SAFETY: `new` was promised that the symbol is a function of type `F`.
        NonNull::new(self.address.load(Acquire)).map(|address| unsafe { mem::transmute_copy(&address) })
    }

    #[inline]
    pub fn get(&self) -> Result<F> {
        self.known().map_or_else(|| self.resolve(), Ok)
    }

    #[cold]
    fn resolve(&self) -> Result<F> {
        if let Some(address) = find(libc::RTLD_NEXT, self.name) {
            self.address.store(address.as_ptr(), Release);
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

/// The bytes that a variable takes, by its library's table of symbols.
pub fn size_of_variable(name: &CStr) -> Option<usize> {
    const SYMBOL_ENTRY: c_int = 1;
    let (mut object, mut symbol) = (MaybeUninit::uninit(), ptr::null_mut());
    // SAFETY: the outputs are live, and the loader points the second at a symbol of a library that stays loaded.
    unsafe {
        libc::dladdr1(variable(name)?.as_ptr(), object.as_mut_ptr(), &mut symbol, SYMBOL_ENTRY);
        symbol.cast::<libc::Elf64_Sym>().as_ref().map(|symbol| symbol.st_size as usize)
    }
}

/// The name of the component that this variable holds. It is empty until one has been selected.
pub fn component_name(variable_name: &CStr) -> Option<&'static CStr> {
    /// Where the name is in `mca_base_component_t`: behind three versions and two other names.
    const NAME_OFFSET: usize = 84;
    let component = variable::<c_char>(variable_name)?;
    // SAFETY: a component begins with that structure, whose name is an array that ends in NUL.
    Some(unsafe { CStr::from_ptr(component.add(NAME_OFFSET).as_ptr()) })
}

/// Whether a library behind us has this function.
pub fn has_function(name: &CStr) -> bool {
    find(libc::RTLD_NEXT, name).is_some()
}

/// Whether a library is loaded whose file's name has this part.
pub fn is_loaded(part: &str) -> bool {
    loaded_objects().iter().any(|object| object.path.to_string_lossy().contains(part))
}

/// Whether an address lies in this library.
pub fn is_ours(address: *const c_void) -> bool {
    let start = |address| object_at(address).map(|object| object.dli_fbase);
    start(address) == start(object_at as *const c_void)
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
    // A profiling tool that stands before us passes its calls on to us, and must not get them back.
    let is_candidate = |object: &&LoadedObject| scope != libc::RTLD_NEXT || object.is_behind_us;
    let found = foreign(scope, name)
        .or_else(|| loaded_objects().iter().filter(is_candidate).find_map(|object| within(&object.path)));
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
    (!is_ours(address.as_ptr())).then_some((address, object_at(address.as_ptr())?))
}

fn object_at(address: *const c_void) -> Option<libc::Dl_info> {
    let mut object = MaybeUninit::uninit();
    // SAFETY: the loader fills the output when it succeeds.
    unsafe { (libc::dladdr(address, object.as_mut_ptr()) != 0).then(|| object.assume_init()) }
}

struct LoadedObject {
    path: CString,
    /// Whether it was loaded after this library.
    is_behind_us: bool,
}

fn loaded_objects() -> Vec<LoadedObject> {
    let ours = object_at(object_at as *const c_void).map(|object| object.dli_fbase as u64);
    let (mut objects, mut is_behind_us) = (Vec::new(), false);
    each_object(&mut |object| {
        // SAFETY: the loader's name of a loaded object is a C string.
        let path = unsafe { CStr::from_ptr(object.dlpi_name) };
        // The program itself has no name, and its handle would be the global scope.
        if !path.is_empty() {
            objects.push(LoadedObject { path: path.into(), is_behind_us });
        }
        is_behind_us |= Some(object.dlpi_addr) == ours;
    });
    objects
}

/// Shows each loaded object to `visit`, which must not call the loader.
pub fn each_object(mut visit: &mut dyn FnMut(&libc::dl_phdr_info)) {
    unsafe extern "C" fn show(object: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a live record, and the closure below.
        unsafe { (*visit.cast::<&mut dyn FnMut(&libc::dl_phdr_info)>())(&*object) };
        0
    }
    // SAFETY: the closure outlives the walk.
    unsafe { libc::dl_iterate_phdr(Some(show), (&raw mut visit).cast()) };
}

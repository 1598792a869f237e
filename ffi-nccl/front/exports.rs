//! The symbols by which callers reach us: NCCL's own, and `dlsym` for programs that open NCCL themselves.
//!
//! Each asks a router for an address and jumps there with the caller's arguments and return address untouched. So a call
//! that is not for us is as if we were not there, even `dlsym` with `RTLD_NEXT`.

use core::arch::{global_asm, naked_asm};
use core::ffi::{CStr, c_char};

use nccl_functions::{Function, with_exported};

use crate::engine::is_ours;
use crate::loader::{self, RTLD_DEFAULT, RTLD_NEXT, Scope};
use crate::routing;

/// A router's answer, which comes back in two registers.
#[repr(C)]
struct Jump {
    to: usize,
    first_argument: usize,
}

/// Calls `router(first argument, second argument, return address)`, and makes its [`Jump`].
macro_rules! jump_by {
    ($router:path) => {
        #[cfg(target_arch = "x86_64")]
        naked_asm!(
            "push rsi; push rdx; push rcx; push r8; push r9",
            "mov rdx, [rsp + 40]",
            "call {router}",
            "mov rdi, rdx",
            "pop r9; pop r8; pop rcx; pop rdx; pop rsi",
            "jmp rax",
            router = sym $router,
        );
        #[cfg(target_arch = "aarch64")]
        naked_asm!(
            "stp x29, x30, [sp, -80]!",
            "str x1, [sp, 16]; stp x2, x3, [sp, 32]; stp x4, x5, [sp, 48]; stp x6, x7, [sp, 64]",
            "mov x2, x30",
            "bl {router}",
            "mov x16, x0; mov x0, x1",
            "ldr x1, [sp, 16]; ldp x2, x3, [sp, 32]; ldp x4, x5, [sp, 48]; ldp x6, x7, [sp, 64]",
            "ldp x29, x30, [sp], 80",
            "br x16",
            router = sym $router,
        );
    };
}

macro_rules! exports {
    ($($name:ident)*) => {
        const EXPORTED: &[Function] = &[$(Function::$name,)*];

        $(const _: () = {
            extern "C" fn router(first_argument: usize, _: usize, caller: usize) -> Jump {
                Jump { to: routing::route(Function::$name, caller), first_argument }
            }

            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            extern "C" fn $name() {
                jump_by!(router);
            }
        };)*
    };
}

with_exported!(exports);

#[unsafe(no_mangle)]
#[unsafe(naked)]
extern "C" fn putlane_dlsym() {
    jump_by!(dlsym_router);
}

// None of these is the default version, so musl passes them over. It would give us no way to find its own `dlsym`.
global_asm!(
    ".symver putlane_dlsym, dlsym@GLIBC_2.2.5",
    ".symver putlane_dlsym, dlsym@GLIBC_2.17",
    ".symver putlane_dlsym, dlsym@GLIBC_2.34",
);

/// Allocators and sanitizers call `dlsym` before they are ready, so it calls nothing of libc until it has seen NCCL's prefix.
unsafe extern "C" fn dlsym_router(handle: Scope, name: *const c_char, caller: usize) -> Jump {
    let next = Jump { to: loader::next_dlsym() as usize, first_argument: handle as usize };
    // SAFETY: the name is a C string, and the comparison stops at its end.
    let is_of_nccl =
        !name.is_null() && (0..4).all(|at| unsafe { name.add(at).read_volatile() } as u8 == b"nccl"[at]);
    // Whoever asks for the next definition stands in front of NCCL too. If it is ahead of us, it gets our export.
    if !is_of_nccl || handle == RTLD_NEXT {
        return next;
    }
    // SAFETY: the name is a C string.
    let name = unsafe { CStr::from_ptr(name) };
    let Some(&function) = EXPORTED.iter().find(|function| function.name() == name) else { return next };
    // The search may fail, or find a library that is ahead of us.
    let found = loader::lookup(handle, name);
    if found == 0 || (handle == RTLD_DEFAULT && !is_ours(found)) {
        return next;
    }
    let address = routing::asked_destination(function, handle, caller);
    if address == 0 {
        // A lookup that fails leaves the error that the program may ask for.
        loader::lookup(RTLD_NEXT, name);
    }
    Jump { to: answer as *const () as usize, first_argument: address }
}

extern "C" fn answer(address: usize) -> usize {
    address
}

/// AddressSanitizer would otherwise refuse to start a program in which any library is preloaded.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

//! The symbols by which callers reach us: NCCL's own, and `dlsym` for programs that open NCCL themselves.
//!
//! Each asks a router for an address and jumps there with the caller's arguments and return address untouched. So a call
//! that is not for us is as if we were not there, even `dlsym` with `RTLD_NEXT`.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};

use crate::entries;
use crate::nccl::{Function, with_exported};
use crate::routing::{self, Destination};

/// Calls `router(first argument, second argument, return address)`, and jumps to what that returns.
macro_rules! jump_by {
    ($router:path) => {
        #[cfg(target_arch = "x86_64")]
        naked_asm!(
            "push rdi; push rsi; push rdx; push rcx; push r8; push r9; push rax",
            "mov rdx, [rsp + 56]",
            "call {router}",
            "pop r9; pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
            "jmp rax",
            router = sym $router,
        );
        #[cfg(target_arch = "aarch64")]
        naked_asm!(
            "stp x29, x30, [sp, -80]!",
            "stp x0, x1, [sp, 16]; stp x2, x3, [sp, 32]; stp x4, x5, [sp, 48]; stp x6, x7, [sp, 64]",
            "mov x2, x30",
            "bl {router}",
            "mov x16, x0",
            "ldp x0, x1, [sp, 16]; ldp x2, x3, [sp, 32]; ldp x4, x5, [sp, 48]; ldp x6, x7, [sp, 64]",
            "ldp x29, x30, [sp], 80",
            "br x16",
            router = sym $router,
        );
    };
}

macro_rules! exports {
    ($($name:ident)*) => {
        $(const _: () = {
            extern "C" fn router(_: usize, _: usize, caller: usize) -> usize {
                routing::route(Function::$name, caller, entries::$name as *const () as usize)
            }

            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            extern "C" fn $name() {
                jump_by!(router);
            }
        };)*

        /// The function of this name and our entry for it, if we export it.
        fn entry_named(name: &CStr) -> Option<(Function, usize)> {
            let all = [$((Function::$name, entries::$name as *const () as usize),)*];
            all.into_iter().find(|(function, _)| function.name() == name)
        }
    };
}

with_exported!(exports);

#[unsafe(no_mangle)]
#[unsafe(naked)]
extern "C" fn dlsym() {
    jump_by!(dlsym_router);
}

thread_local! {
    /// What this thread's `dlsym` is about to return.
    static ANSWER: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// Allocators and sanitizers call `dlsym` before they are ready, so it calls nothing of libc until it has seen NCCL's prefix.
unsafe extern "C" fn dlsym_router(handle: *mut c_void, name: *const c_char, caller: usize) -> usize {
    let next = routing::next_dlsym() as usize;
    // SAFETY: the name is a C string, and the comparison stops at its end.
    let is_of_nccl =
        !name.is_null() && (0..4).all(|at| unsafe { name.add(at).read_volatile() } as u8 == b"nccl"[at]);
    // Whoever asks for the next definition stands in front of NCCL too. If it is ahead of us, it gets our export.
    if !is_of_nccl || handle == libc::RTLD_NEXT {
        return next;
    }
    // SAFETY: the name is a C string.
    let Some((function, entry)) = entry_named(unsafe { CStr::from_ptr(name) }) else { return next };
    // The search may fail, or find a library that is ahead of us.
    let found = routing::lookup(handle, function);
    if found == 0 || (handle == libc::RTLD_DEFAULT && !routing::is_ours(found)) {
        return next;
    }
    ANSWER.set(match routing::asked_destination(function, handle, caller) {
        Destination::Ours => entry,
        Destination::Theirs(address) => address,
        Destination::Missing => {
            // A lookup that fails leaves the error that the program may ask for.
            routing::lookup(libc::RTLD_NEXT, function);
            0
        }
    });
    answer as *const () as usize
}

extern "C" fn answer() -> usize {
    ANSWER.get()
}

/// AddressSanitizer would otherwise refuse to start a program in which any library is preloaded.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

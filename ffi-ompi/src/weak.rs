//! Takes back the calls that we export and this Open MPI lacks.
//!
//! A program that is built for several releases, as mpi4py's wheel is, tests a weak symbol to learn whether MPI has a
//! call. On Open MPI 4 it would find our stand-ins for the calls of MPI 4.0, and use what is not there. A library cannot
//! export a symbol on a condition, so such references are set to NULL, as the loader leaves them without us.

use std::ffi::{CStr, c_char, c_void};
use std::slice;

use libc::{Elf64_Phdr, Elf64_Rela, Elf64_Sym, dl_phdr_info};
use rustix::mm::{MprotectFlags, mprotect};

use crate::symbols;

/// A word that the loader has bound to a weak symbol.
struct Reference {
    slot: *mut *const c_void,
    name: &'static CStr,
    /// Whether the loader has made its page read-only since.
    is_protected: bool,
}

/// Serves the objects that are loaded now, which is when MPI starts.
pub fn withdraw_absent_calls() {
    let mut references = Vec::new();
    // SAFETY: the record is the loader's.
    symbols::each_object(&mut |object| _ = unsafe { find_references(object, &mut references) });
    for Reference { slot, name, is_protected } in references {
        let page_size = rustix::param::page_size();
        let page = slot.map_addr(|address| address / page_size * page_size).cast();
        // SAFETY: the slot is a word of an object that is using MPI, and so stays loaded. Its page stays readable.
        unsafe {
            if !symbols::is_ours(slot.read_unaligned()) || symbols::has_function(name) {
                continue;
            }
            if mprotect(page, page_size, MprotectFlags::READ | MprotectFlags::WRITE).is_ok() {
                slot.write_unaligned(std::ptr::null());
            }
            if is_protected {
                let _ = mprotect(page, page_size, MprotectFlags::READ);
            }
        }
    }
}

/// Adds an object's weak references to MPI's calls.
///
/// # Safety
/// The record must be that of a loaded object.
unsafe fn find_references(object: &dl_phdr_info, found: &mut Vec<Reference>) -> Option<()> {
    // The tags of a dynamic section, and a symbol's binding.
    const STRINGS: u64 = 5;
    const SYMBOLS: u64 = 6;
    const RELOCATIONS: u64 = 7;
    const RELOCATION_BYTES: u64 = 8;
    const WEAK: u8 = 2;
    let base = object.dlpi_addr;
    // SAFETY: the caller has promised a loaded object's record. The tables are the object's own, and are indexed as the
    // loader has done.
    unsafe {
        let headers = slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
        let segment = |kind| headers.iter().find(|header: &&Elf64_Phdr| header.p_type == kind);
        let dynamic = segment(libc::PT_DYNAMIC)?;
        let entries =
            slice::from_raw_parts((base + dynamic.p_vaddr) as *const [u64; 2], dynamic.p_memsz as usize / 16);
        let value = |tag| entries.iter().find(|entry| entry[0] == tag).map(|entry| entry[1]);
        // The loader has added the base to the addresses of a section that it can write.
        let address = |tag| value(tag).map(|value| if value < base { base + value } else { value });
        let (strings, symbols) = (address(STRINGS)? as *const c_char, address(SYMBOLS)? as *const Elf64_Sym);
        let count = value(RELOCATION_BYTES)? as usize / size_of::<Elf64_Rela>();
        let relocations = address(RELOCATIONS).filter(|_| count > 0)? as *const Elf64_Rela;
        // Only whole pages are protected.
        let page_size = rustix::param::page_size() as u64;
        let protected = segment(libc::PT_GNU_RELRO)
            .map_or(0..0, |header| header.p_vaddr..(header.p_vaddr + header.p_memsz) / page_size * page_size);
        for relocation in slice::from_raw_parts(relocations, count) {
            let symbol = &*symbols.add((relocation.r_info >> 32) as usize);
            if symbol.st_info >> 4 != WEAK {
                continue;
            }
            let name = CStr::from_ptr(strings.add(symbol.st_name as usize));
            if name.to_bytes().starts_with(b"MPI") || name.to_bytes().starts_with(b"PMPI") {
                let is_protected = protected.contains(&relocation.r_offset);
                found.push(Reference { slot: (base + relocation.r_offset) as _, name, is_protected });
            }
        }
    }
    Some(())
}
